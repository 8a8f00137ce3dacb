"""Whole steps on episodes, through the real servers and workers."""

import numpy as np
import pytest
import torch

from aligner.backends.hf import packed_decoder
from aligner.backends.hf.generation_model import HFGenerationModel
from aligner.cli import main
from aligner.errors import Paused, UserError
from tests.support import environments, episodes, plain, plain_recipes, recipes, runs, tiny
from tests.support.episodes import factory
from tests.support.processes import Server

SGD = "model.optim={name:sgd,lr:0.1,weight_decay:0,sched:{name:Constant,warmup_steps:0}}"
LETTERS = factory("Letters"), "environment.workers=1", "model.ppo.length_params.max_length=5"
ALONE = "remote_critic_rm.reward_model.enabled=false", "trainer.ppo.advantage_estimator=reinforce_plus_plus"
ONE_STEP = "trainer.ppo={max_steps:1,val_check_interval:0,save_interval:0}"
PPO_SETTINGS = (
    *LETTERS,
    SGD,
    "trainer.ppo={max_steps:2,initial_policy_kl_penalty:0.3}",
    "model={encoder_seq_length:27,micro_batch_size:3,ppo:{entropy_bonus:0.05,sampling_params:{temperature:0.8}}}",
)


def turns_of(row):
    response = np.array(row["tokens"][row["prompt_length"] :])
    turns = np.split(response[row["mask"]], np.cumsum(row["turn_lengths"])[:-1])
    return ["".join(tiny.PIECES[token] for token in turn if token > tiny.EOS) for turn in turns]


def assert_equals_plain_ppo(models, actor, critic):
    """For a run with PPO_SETTINGS."""
    ppo = plain.PPO(models.policy, models.reward, lambda m: torch.optim.SGD(m.parameters(), 0.1), 0.8, 0.3, 0.05, 4)
    seen = set()
    for step in (1, 2):
        dumped = runs.dump(actor, step)
        samples = [{name: row[name] for name in ("tokens", "prompt_length", "finished", "mask")} for row in dumped]
        for row, sample in zip(dumped, samples, strict=True):
            sample["turn_rewards"] = [environments.reward_of(turn) for turn in turns_of(row)]
            seen |= {row["finish_reason"], row["turns"], "early reward" if any(row["turn_rewards"][:-1]) else None}
        ppo.step(samples)
        for row, sample in zip(dumped, samples, strict=True):
            mask = np.array(row["mask"])
            assert row["reward"] == pytest.approx(sample["reward"].item(), abs=1e-4)
            for name in ("logprobs", "ref_logprobs", "values", "returns", "advantages"):
                np.testing.assert_allclose(np.array(row[name])[mask], sample[name], atol=1e-4, err_msg=name)
            assert not np.array([row["logprobs"], row["advantages"]])[:, ~mask].any()
    assert seen >= {"environment", "length", 2, 3, "early reward"}
    for ours, theirs in (
        (runs.weights(actor), ppo.policy.state_dict()),
        (runs.weights(critic), ppo.critic.state_dict()),
    ):
        print("largest difference in a weight", max((ours[name] - theirs[name]).abs().max() for name in ours))
        torch.testing.assert_close(ours, {name: theirs[name] for name in ours}, atol=1e-4, rtol=0)


def test_two_steps_match_an_independent_ppo_and_can_be_read(models, reward_server, start_critic, tmp_path, capsys):
    """A reward model's score adds to the turns' rewards."""
    critic = start_critic(SGD)
    rows = runs.train(models, actor := tmp_path / "actor", reward_server, critic, *PPO_SETTINGS)
    assert_equals_plain_ppo(models, actor, critic.folder)
    dumped = runs.dump(actor, 2)
    expected = {
        "turns": [row["turns"] for row in dumped],
        "length": [sum(row["mask"]) for row in dumped],
        "context_tokens": [row["mask"].count(False) for row in dumped],
        "finished": [row["finish_reason"] != "length" for row in dumped],
        "reward/environment": [sum(row["turn_rewards"]) for row in dumped],
    }
    assert {name: rows[2][f"rollout/{name}"] for name in expected} == {
        k: pytest.approx(np.mean(v)) for k, v in expected.items()
    }
    assert rows[2]["time/wait_environment"] > 0 and rows[2]["val/turns"] > 1

    longest = max(dumped, key=lambda row: row["turns"])
    assert main(["rollouts", str(actor), "--id", str(longest["id"])]) == 0
    assert f"3 turns (earning {', '.join(f'{r:g}' for r in longest['turn_rewards'])})" in capsys.readouterr().out


@pytest.mark.parametrize("name", recipes.NAMES)
def test_a_recipe_ends_with_the_weights_of_plain_autograd(models, start_critic, tmp_path, name):
    critic = start_critic(recipes.OPTIM) if name == "vapo" else None
    settings = f"recipe={name}", *recipes.settings(name, tmp_path), ALONE[0], factory("Letters", turns=5), *LETTERS[1:]
    runs.train(models, actor := tmp_path / "actor", None, critic, *settings, "environment.max_turns=5")
    reference = recipes.teacher_in(tmp_path) if name == "distillation" else models.policy
    expected = plain_recipes.Recipe(name, models.policy, reference, models.reward, recipes.LR, 4, recipes.MAX_LENGTH)
    for step in (1, 2, 3):
        dumped = runs.dump(actor, step)
        for row, sample in zip(dumped, expected.step(dumped), strict=True):
            np.testing.assert_allclose(np.array(row["advantages"])[row["mask"]], sample["advantages"], atol=1e-3)
    torch.testing.assert_close(
        plain.causal(actor / "model").state_dict(), expected.policy.state_dict(), atol=1e-4, rtol=0
    )


@pytest.mark.parametrize("kind", ["llama", "gemma2", "gpt2", "bloom", "mamba"])
def test_episodes_do_not_depend_on_the_batch_the_workers_or_the_kept_caches(models, tmp_path, monkeypatch, kind):
    policy = tiny.save_model(tmp_path / "policy", kind)
    settings = *LETTERS, *ALONE, ONE_STEP, f"pretrained_checkpoint.restore_from_path={policy}"
    runs.train(models, tmp_path / "a", None, None, *settings)
    monkeypatch.setattr(HFGenerationModel, "cache_bytes", 3000)  # only a few caches can be kept
    narrow = "model.ppo.rollout_micro_batch_size=3", "environment={workers:2,max_episodes:5}"
    runs.train(models, tmp_path / "b", None, None, *settings, *narrow)
    reference = plain.causal(policy)
    for a, b in zip(runs.dump(tmp_path / "a", 1), runs.dump(tmp_path / "b", 1), strict=True):
        assert (a["tokens"], a["mask"], a["turn_rewards"]) == (b["tokens"], b["mask"], b["turn_rewards"])
        expected = plain.logprobs(reference, a["tokens"], a["prompt_length"])[0].detach().numpy() * a["mask"]
        np.testing.assert_allclose([a["logprobs"], b["logprobs"]], [expected, expected], atol=5e-5)


@pytest.mark.parametrize("turns", [3, 30])
def test_each_token_goes_through_the_model_once_however_many_turns_follow(models, tmp_path, monkeypatch, turns):
    computed = []
    forward = packed_decoder.packed_forward

    def counted(model, input_ids, *rest):
        computed.append(len(input_ids))
        return forward(model, input_ids, *rest)

    monkeypatch.setattr(packed_decoder, "packed_forward", counted)
    settings = (
        f"pretrained_checkpoint.restore_from_path={tiny.save_model(tmp_path / 'policy', max_position_embeddings=256)}",
        factory("Steady"),
        f"environment.max_turns={turns}",
        "model.ppo.length_params={min_length:4,max_length:4}",
    )
    runs.train(models, tmp_path / "actor", None, None, *ALONE, ONE_STEP, *settings)
    dumped = runs.dump(tmp_path / "actor", 1)
    after_prompts = 7 * (turns * 4 + (turns - 1) * 2 - 1)  # an episode's last token is never an input
    print(f"{turns} turns: {sum(computed)} tokens computed, of {sum(len(row['tokens']) for row in dumped)}")
    assert after_prompts < sum(computed) <= after_prompts + sum(row["prompt_length"] for row in dumped)


def test_a_pause_a_kill_and_lost_workers_change_no_bit_while_the_run_is_ahead(models, tmp_path):
    faults = episodes.plan_faults(tmp_path / "faults")
    settings = *LETTERS, *ALONE, factory("Letters", faults=faults), *runs.BUFFERED, "model.ppo.buffer.steps_ahead=1"
    runs.train(models, tmp_path / "a", None, None, *settings)
    for i, kind in enumerate(["kill", "raise", "exit"]):
        (tmp_path / f"faults/{i}-{kind}.fault").touch()
    with pytest.raises(Paused):
        runs.train(models, tmp_path / "b", None, None, *settings, on_step=runs.pause_after(1))
    with pytest.raises(runs.Killed):
        runs.train(models, tmp_path / "b", None, None, *settings, on_step=runs.kill_after(4))
    runs.train(models, tmp_path / "b", None, None, *settings)
    assert len(list(tmp_path.glob("faults/*.fired"))) == 3
    assert [runs.dump(tmp_path / "a", s) == runs.dump(tmp_path / "b", s) for s in range(1, 7)] == [True] * 6
    torch.testing.assert_close(runs.weights(tmp_path / "a"), runs.weights(tmp_path / "b"), atol=0, rtol=0)

    runs.train(models, tmp_path / "c", None, None, *settings, f"trainer.ppo.replay_from={tmp_path}/a/rollouts")
    torch.testing.assert_close(runs.weights(tmp_path / "a"), runs.weights(tmp_path / "c"), atol=1e-4, rtol=0)


def test_a_failing_environment_saves_the_finished_steps_and_its_repair_must_be_accepted(models, tmp_path):
    file = tmp_path / "game.py"
    flag = tmp_path / "flag"
    source = f"""import os
class Game:
    def reset(self, row, seed): return None
    def step(self, action): return "a", 1 / (not os.path.exists({str(flag)!r})) * len(action), True
"""
    file.write_text(source)
    settings = (
        *ALONE,
        f"environment={{factory:'{file}:Game',retries:0}}",
        "trainer.ppo={save_interval:5,val_check_interval:0}",
    )
    with pytest.raises(UserError, match=r"ZeroDivisionError.*game.py.*4"):
        runs.train(
            models, tmp_path / "run", None, None, *settings, on_step=lambda r, _: r["step"] == 2 and flag.touch()
        )
    assert (tmp_path / "run/checkpoints/step_000002").exists()
    file.write_text(source.replace("1 / ", ""))
    with pytest.raises(UserError, match="code of the environment"):
        runs.train(models, tmp_path / "run", None, None, *settings)
    rows = runs.train(models, tmp_path / "run", None, None, *settings, "exp_manager.accept_changes=true")
    assert [row["step"] for row in rows] == [1, 2, 3, 4, 5, 6]


def test_a_reward_function_gets_the_whole_conversation(models, tmp_path):
    (tmp_path / "reward.py").write_text(
        "def ours(prompts, responses, rows, messages): return [len(conversation) for conversation in messages]\n"
        "def trls(prompts, completions, **_): return [len(turns) for turns in completions]\n"
    )
    both = [f"reward_functions.{name}.function={tmp_path}/reward.py:{name}" for name in ("ours", "trls")]
    with Server("reward", tmp_path / "reward", *both) as reward:
        reward.ready()
        runs.train(
            models,
            tmp_path / "actor",
            reward,
            None,
            *LETTERS,
            ALONE[1],
            ONE_STEP,
            "model.data.apply_chat_template=true",
        )
    for row in runs.dump(tmp_path / "actor", 1):
        parts = {"ours": 2 * row["turns"], "trls": 2 * row["turns"] - 1, "environment": sum(row["turn_rewards"])}
        assert dict(row["reward_parts"]) == parts
        assert row["reward"] == sum(parts.values())


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ("model.data.apply_chat_template=false", "the keys that read it"),
        ("model.encoder_seq_length=60", "encoder_seq_length"),
        ("environment.kwargs.turns=2", "environment.kwargs"),
    ],
)
def test_a_resume_notices_what_changes_episodes_even_with_no_data(models, tmp_path, change, message):
    no_data = "model.data.data_prefix={train:null,validation:null}"
    settings = *ALONE, *LETTERS, factory("Opening", turns=1), no_data, "trainer.ppo.max_steps=1"
    runs.train(models, tmp_path, None, None, *settings)
    with pytest.raises(UserError, match=message):
        runs.train(models, tmp_path, None, None, *settings, change, "trainer.ppo.max_steps=2")
