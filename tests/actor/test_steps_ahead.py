"""Running ahead, on the built-in engine."""

import shutil
from concurrent.futures import Future
from queue import Queue

import numpy as np
import pytest
import torch

from aligner.actor.group_stream import send_complete_groups
from aligner.background import in_background
from aligner.errors import Paused, UserError
from aligner.report.page import write_page
from tests.support import plain, runs
from tests.support.judge import Judge
from tests.support.processes import Server, wait_until

REINFORCE = "trainer.ppo={advantage_estimator:reinforce_plus_plus,train_on_unfinished:true}"
TWO_AHEAD = "model.ppo.buffer.steps_ahead=2"


def versions(actor, steps):
    return [sorted({row["policy_version"] for row in runs.dump(actor, step)}) for step in range(1, steps + 1)]


@pytest.fixture
def train(models, reward_server, tmp_path):
    def train(*settings, folder=tmp_path / "run", **options):
        return runs.train(models, folder, reward_server, None, REINFORCE, *settings, **options)

    return train


def test_the_stated_weights_sample_each_step_and_the_decoupled_loss_corrects_for_them(train, models, tmp_path):
    """Against plain autograd. Only the second of two global batches needs a forward pass for its old log-probs."""
    # At a rate of 0.3, these ten steps blow float32's own rounding up to 1e-4.
    sgd = "model.optim={name:sgd,lr:0.15,weight_decay:0,sched:{name:Constant,warmup_steps:0}}"
    rows = train(TWO_AHEAD, sgd, "trainer.ppo={max_steps:5,gradient_clip_val:0}")
    assert versions(tmp_path / "run", 5) == [[0], [0], [0], [1], [2]]
    assert [row["buffer/staleness"] for row in rows[1:]] == [0, 1, 2, 2, 2]
    assert [row["buffer/generated"] for row in rows[1:]] == [7] * 5
    policy = plain.causal(models.policy)
    optimizer = torch.optim.SGD(policy.parameters(), 0.15)
    history = []
    weights = []
    for step in range(1, 6):
        history.append(plain.causal(models.policy))
        history[-1].load_state_dict(policy.state_dict())
        dump = runs.dump(tmp_path / "run", step)
        for batch in (dump[:4], dump[4:]):
            losses = []
            for row in batch:
                sampler, old, new = (
                    plain.logprobs(model, row["tokens"], row["prompt_length"])[0]
                    for model in (history[row["policy_version"]], history[-1], policy)
                )
                np.testing.assert_allclose(row["logprobs"], sampler.detach(), atol=1e-4)
                weights.append((old - sampler).detach().exp().clamp(max=2))
                ratio = (new - old.detach()).exp()
                advantages = torch.tensor(row["advantages"])
                losses.append(weights[-1] * torch.max(-advantages * ratio, -advantages * ratio.clip(0.8, 1.2)))
            optimizer.zero_grad()
            torch.cat(losses).mean().backward()
            optimizer.step()
    assert (torch.cat(weights) - 1).abs().max() > 0.3
    torch.testing.assert_close(
        plain.causal(tmp_path / "run/model").state_dict(), policy.state_dict(), atol=1e-4, rtol=0
    )


def test_a_paused_and_killed_run_with_a_critic_and_a_surplus_ends_bit_equal(
    models, reward_server, start_critic, tmp_path, generations
):
    def train(name, **options):
        settings = TWO_AHEAD, "model.ppo.buffer.generate_samples=9", "trainer.ppo={max_steps:8,save_interval:3}"
        return runs.train(models, tmp_path / name / "actor", reward_server, critics[name], *settings, **options)

    critics = {name: start_critic(folder=tmp_path / name / "critic") for name in ("unbroken", "broken")}
    train("unbroken")
    assert versions(tmp_path / "unbroken/actor", 8) == [[0], [0], [0], [0, 1], [1], [1, 3], [3, 4], [4, 5]]
    work = list(generations)
    generations.clear()
    with pytest.raises(Paused, match="Step 1 is saved"):
        train("broken", on_step=runs.pause_after(1))
    shutil.rmtree(tmp_path / "broken/actor/pending/rollouts")  # the checkpoint holds all that was generated
    for step in (2, 5):
        with pytest.raises(runs.Killed):
            train("broken", on_step=runs.kill_after(step))
    train("broken")
    runs.assert_same_run(tmp_path / "unbroken", tmp_path / "broken")
    assert generations == work


def test_where_the_stated_weights_are_gone_the_oldest_that_exist_sample(train, tmp_path):
    train(TWO_AHEAD, "trainer.ppo.max_steps=2")
    with pytest.raises(Paused):
        train(TWO_AHEAD, "trainer.ppo.max_steps=9", on_step=runs.pause_after(5))  # extends the run
    with pytest.raises(UserError, match=r"steps_ahead=2, and now it is 1\. .*accept_changes"):
        train("model.ppo.buffer.steps_ahead=1", "trainer.ppo.max_steps=9")
    changed = "model.ppo.buffer.steps_ahead=1", "trainer.ppo.max_steps=9", "exp_manager.accept_changes=true"
    with pytest.raises(runs.Killed):  # the next resume sees no change, but must still not use the checkpoint's rollouts
        train(*changed, "trainer.ppo.save_interval=0", on_step=runs.kill_after(6))
    train(*changed)
    assert versions(tmp_path / "run", 9) == [[0], [0], [2], [2], [2], [5], [5], [6], [7]]
    assert [row["id"] for step in range(1, 10) for row in runs.dump(tmp_path / "run", step)] == list(range(63))


def test_later_steps_are_scored_while_one_trains_and_a_failure_among_them_waits_for_its_step(models, tmp_path):
    """Step 3's function fails at once. Step 1's returns only when step 2's has begun, which needs a second worker."""
    (tmp_path / "reward.py").write_text(
        "import pathlib, time\n"
        "def reward(prompts, responses, rows, step):\n"
        "    assert step != 3, 'no rewards for step 3'\n"
        "    (here := pathlib.Path(__file__)).with_name(f'began_{step}').touch()\n"
        "    while step == 1 and not here.with_name('began_2').exists():\n"
        "        time.sleep(0.01)\n"
        "    return [len(response) for response in responses]\n"
    )
    function = f"reward_function={tmp_path}/reward.py:reward", "reward_function_retries=0"
    workers = "reward_function_workers=2", "reward_function_batch_size=7", "reward_function_timeout_seconds=30"
    with Server("reward", tmp_path / "server", *function, *workers) as server, pytest.raises(Exception, match="step 3"):
        runs.train(models, tmp_path / "run", server, None, REINFORCE, TWO_AHEAD, "trainer.ppo.val_check_interval=0")
    assert [row["step"] for row in runs.metrics(tmp_path / "run")] == [1, 2]
    assert (tmp_path / "run/checkpoints/step_000002").is_dir()


def test_no_reward_that_arrived_ahead_is_paid_for_again_and_the_report_names_the_setting(models, tmp_path):
    judge = Judge(tmp_path / "judge")

    def kill_once_all_is_scored(row, pause):
        if row["step"] == 3:
            wait_until((tmp_path / "run/pending/rollouts/step_000005.rewards.json").exists)
            raise runs.Killed

    with Server("reward", tmp_path / "server", *judge.settings(repeatable=False)) as server:
        settings = REINFORCE, TWO_AHEAD, "trainer.ppo.val_check_interval=0"
        with pytest.raises(runs.Killed):
            runs.train(models, tmp_path / "run", server, None, *settings, on_step=kill_once_all_is_scored)
        runs.train(models, tmp_path / "run", server, None, *settings)
    dumped = [[row["reward"] for row in runs.dump(tmp_path / "run", step)] for step in range(1, 7)]
    assert sorted(dumped) == sorted(call["rewards"] for call in judge.calls())
    write_page([tmp_path / "run"], tmp_path / "report.html")
    assert "The trainer waited for rollouts" in (tmp_path / "report.html").read_text()


def test_a_group_is_sent_when_complete_and_those_that_wait_for_a_thread_go_together():
    rollouts = [Future() for _ in range(8)]
    sent = Queue()
    replies = Queue()
    sending = in_background(send_complete_groups, rollouts, 2, lambda members: (sent.put(members), replies.get()), 1)
    for index in (0, 5, 4):
        rollouts[index].set_result(None)
    assert sent.get(timeout=30) == [4, 5]
    for index in (7, 6, 1, 2):
        rollouts[index].set_result(None)
    replies.put(None)
    assert sent.get(timeout=30) == [0, 1, 6, 7]
    rollouts[3].set_result(None)
    replies.put(None)
    replies.put(None)
    sending.result(30)
    assert sent.get_nowait() == [2, 3]
