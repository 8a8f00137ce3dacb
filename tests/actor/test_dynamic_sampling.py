"""Dynamic sampling, with a real reward server. A record says whether the rewards of its groups are all equal."""

import json
import shutil
from statistics import fmean
from types import SimpleNamespace

import pytest
import torch

from aligner.cli import main
from aligner.config.actor import ActorConfig
from aligner.config.load import load_config
from aligner.data.order import PromptOrder
from aligner.errors import Paused, UserError
from aligner.generation.builtin.engine import BuiltinEngine
from aligner.report.compare import first_difference
from aligner.storage.dumps import read_rollouts
from aligner.storage.rollout_store import RolloutStore
from tests.support import runs, tiny
from tests.support.processes import Server
from tests.support.runs import Killed

REWARD = """
import json

def reward(prompts, responses, rows):
    with open({calls!r}, "a") as file:
        file.write(json.dumps([row["number"] for row in rows]) + "\\n")
    return [row["number"] + (i % 2 if row["signal"] else 0) for i, row in enumerate(rows)]
"""
SETTINGS = (
    "trainer.ppo={dynamic_sampling:true,max_epochs:1,max_steps:99,train_on_unfinished:true,val_check_interval:5}",
    "model.ppo={num_rollouts_per_prompt:2,num_rollout_samples:4,num_val_samples:1,length_params:{max_length:4}}",
    "model.seed=1",
)
GRPO = "trainer.ppo.advantage_estimator=grpo"
SURPLUS = "model.ppo.buffer.generate_samples=8"
# In the order of the first epoch, 1 is a prompt with a signal. The steps take 1001, 11 and 0101, and 000 is left.
PATTERN = "1001110101000"


def write_prompts(path, pattern):
    order = PromptOrder(len(pattern), 1, seed=1)
    records = {
        order[number]: {"text": tiny.PROMPTS[number % len(tiny.PROMPTS)], "number": number, "signal": signal == "1"}
        for number, signal in enumerate(pattern)
    }
    path.write_text("".join(json.dumps(records[index]) + "\n" for index in sorted(records)))
    return path


@pytest.fixture(scope="module")
def trainer(models, tmp_path_factory):
    """`train` returns the metrics. `work` returns the generations' sizes and the reward calls since its last call."""
    folder = tmp_path_factory.mktemp("dynamic")
    calls = folder / "calls.jsonl"
    (folder / "reward.py").write_text(REWARD.format(calls=str(calls)))
    sizes = []
    generate = BuiltinEngine.generate

    def counted(self, requests, max_rows):
        sizes.append(len(requests))
        return generate(self, requests, max_rows)

    def work():
        done = list(sizes), [json.loads(line) for line in calls.read_text().splitlines()]
        sizes.clear()
        calls.write_text("")
        return done

    def train(run, *settings, pattern=PATTERN, critic=None, **options):
        prompts = write_prompts(folder / f"{pattern}.jsonl", pattern)
        data = f"model.data.data_prefix={{train:[{prompts}],validation:[{prompts}]}}"
        estimator = [] if critic else [GRPO]
        work()
        return runs.train(models, run / "actor", server, critic, *SETTINGS, data, *estimator, *settings, **options)

    calls.touch()
    with (
        Server("reward", folder / "server", f"reward_function={folder}/reward.py:reward") as server,
        pytest.MonkeyPatch.context() as patch,
    ):
        patch.setattr(BuiltinEngine, "generate", counted)
        yield SimpleNamespace(train=train, work=work)


@pytest.fixture(scope="module")
def whole(trainer, tmp_path_factory):
    """An unbroken run with no surplus, and the work that it took."""
    run = tmp_path_factory.mktemp("whole")
    trainer.train(run)
    sizes, calls = trainer.work()
    return SimpleNamespace(run=run, sizes=sizes, calls=calls)


def groups(run, step, kind="rollouts"):
    return [row["id"] // 2 for row in runs.dump(run / "actor", step, kind)][::2]


def steps_in(folder):
    return sorted(int(path.name[5:11]) for path in folder.iterdir())


def assert_same(a, b):
    assert first_difference(a / "actor", b / "actor", 0) is None
    for kind in ("rollouts", "dropped", "validation"):
        ours, theirs = ({path.name: path.read_bytes() for path in (run / "actor" / kind).iterdir()} for run in (a, b))
        assert ours == theirs


def test_equal_groups_are_dropped_and_later_prompts_fill_the_batch(whole):
    run = whole.run
    assert [groups(run, step) for step in (1, 2, 3)] == [[0, 3], [4, 5], [7, 9]]
    assert steps_in(run / "actor/dropped") == [1, 3, 4]
    assert [groups(run, step, "dropped") for step in (1, 3, 4)] == [[1, 2], [6, 8], [10, 11, 12]]
    assert whole.sizes == [1, 4, 2, 2, 4, 4, 2, 2, 4, 2, 1]  # the first and the last are validations
    assert [number for call in whole.calls[1:-1] for number in call] == sorted([*range(13)] * 2)
    rows = runs.metrics(run / "actor")[1:]
    assert [row["rollout/dropped_share"] for row in rows] == [0.5, 0, 0.5]
    assert [row["rollout/sampling_rounds"] for row in rows] == [3, 1, 3]
    assert rows[0]["rollout/reward_before_dropping"] == fmean([0, 1, 1, 1, 2, 2, 3, 4])
    assert rows[0]["rollout/reward"] == fmean([0, 1, 3, 4])
    assert [row["buffer/generated"] for row in rows] == [8, 4, 8]
    assert {(row["buffer/staleness"], row["buffer/skipped_share"]) for row in rows} == {(0, 0)}
    assert {len(row["ref_logprobs"]) for row in runs.dump(run / "actor", 1, "dropped")} == {0}


def test_the_real_last_step_validates_saves_and_exports_and_the_run_can_be_extended(whole, trainer, tmp_path, caplog):
    run = shutil.copytree(whole.run, tmp_path / "run")
    assert [row["step"] for row in runs.metrics(run / "actor") if "val/reward" in row] == [0, 3]
    saved = runs.weights(run / "actor/checkpoints/step_000003")
    torch.testing.assert_close(runs.weights(run / "actor"), saved, atol=0, rtol=0)
    before = runs.snapshot(run)
    trainer.train(run)
    assert "holds a finished run" in caplog.text and runs.snapshot(run) == before
    rows = trainer.train(run, "trainer.ppo.max_epochs=2", "exp_manager.keep_dumps=0")
    assert rows[:4] == runs.metrics(whole.run / "actor") and rows[-1]["step"] == 6
    assert not any(call[0] == 10 and call[-1] == 11 for call in trainer.work()[1][:1])  # they were on disk
    assert min(steps_in(run / "actor/dropped")) >= min(steps_in(run / "actor/rollouts")) > 3


def test_a_run_with_no_checkpoint_whose_last_prompts_have_a_signal_is_finished_too(trainer, tmp_path, caplog):
    rows = trainer.train(tmp_path, "trainer.ppo.save_interval=0", pattern="0001101")
    assert [groups(tmp_path, step) for step in (1, 2)] == [[3, 4], [6]] and "val/reward" in rows[2]
    assert trainer.train(tmp_path, "trainer.ppo.save_interval=0", pattern="0001101") == rows
    assert "holds a finished run" in caplog.text and "Raise that for full batches" not in caplog.text


@pytest.mark.parametrize("lost", ["nothing", "pending", "dropped"])
def test_a_resume_repeats_no_generation_and_no_reward(whole, trainer, tmp_path, monkeypatch, lost):
    """The kill comes after step 3's rounds, before its dump. Without pending/, only that step is made again."""
    write_dump = RolloutStore.write_dump

    def kill(self, step, *arguments):
        if step == 3:
            raise Killed
        write_dump(self, step, *arguments)

    with monkeypatch.context() as patch, pytest.raises(Killed):
        patch.setattr(RolloutStore, "write_dump", kill)
        trainer.train(tmp_path, "trainer.ppo.save_interval=0")
    if lost != "nothing":
        shutil.rmtree(tmp_path / "actor" / lost)
    trainer.train(tmp_path)
    sizes, calls = trainer.work()
    assert sizes == {"nothing": [], "pending": [4, 2], "dropped": [4, 2]}[lost] + whole.sizes[-3:]
    assert calls == ([[6, 6, 7, 7], [9, 9]] if lost == "pending" else []) + whole.calls[-3:]
    assert_same(whole.run, tmp_path)


def test_a_pause_between_rounds_loses_nothing(whole, trainer, tmp_path, monkeypatch):
    generate = BuiltinEngine.generate
    pauses = []

    def pause_after_a_make_up(self, requests, max_rows):
        completions = generate(self, requests, max_rows)
        if requests[0].seed[-1] == 16:
            pauses[0].request("the test")
        return completions

    with monkeypatch.context() as patch, pytest.raises(Paused, match="Step 2 is saved"):
        patch.setattr(BuiltinEngine, "generate", pause_after_a_make_up)
        trainer.train(tmp_path, on_step=lambda row, pause: pauses.append(pause))
    sizes, calls = trainer.work()
    trainer.train(tmp_path)
    later_sizes, later_calls = trainer.work()
    assert (sizes + later_sizes, calls + later_calls) == (whole.sizes, whole.calls)
    assert_same(whole.run, tmp_path)


def test_a_replay_ignores_the_key_and_ends_with_the_same_weights(whole, trainer, tmp_path):
    trainer.train(tmp_path, f"trainer.ppo.replay_from={whole.run}/actor/rollouts")
    assert trainer.work() == ([], [])
    torch.testing.assert_close(runs.weights(tmp_path / "actor"), runs.weights(whole.run / "actor"), atol=0, rtol=0)


def test_the_limit_gives_a_short_batch_and_no_signal_saves_and_stops(trainer, tmp_path, caplog):
    settings = "trainer.ppo={dynamic_sampling_max_batches:2,save_interval:0}"
    for _ in range(2):
        with pytest.raises(UserError, match=r"No group has a signal in step 2: .* 4 groups.*\(4 to 7\).*max_steps=1"):
            trainer.train(tmp_path, settings, pattern="0010000011")
    assert trainer.work() == ([], [])
    assert "Step 1 trains on 2 of its 4 rollouts" in caplog.text
    assert groups(tmp_path, 1) == [2] and groups(tmp_path, 2, "dropped") == [4, 5, 6, 7]
    assert steps_in(tmp_path / "actor/checkpoints") == [1]
    trainer.train(tmp_path, "exp_manager.accept_changes=true", pattern="0010000011")
    assert groups(tmp_path, 2) == [8, 9]


def test_prompts_with_no_signal_at_all_are_an_error_and_export_nothing(trainer, tmp_path, capsys):
    with pytest.raises(UserError, match=r"No group has a signal in step 1.*`aligner rollouts \S+ --dropped`"):
        trainer.train(tmp_path, pattern="000")
    assert not (tmp_path / "actor/model").exists()
    assert main(["rollouts", str(tmp_path), "--dropped"]) == 0
    assert "Step 1: 6 rollouts, mean reward 1.000" in capsys.readouterr().out


@pytest.mark.full
def test_a_critic_and_surplus_rollouts_resume_to_the_bit(trainer, start_critic, tmp_path):
    critic = start_critic(folder=tmp_path / "a/critic")

    def copy(row, pause):
        if row["step"] == 3 and not (tmp_path / "b").exists():
            shutil.copytree(tmp_path / "a", tmp_path / "b")

    rows = trainer.train(tmp_path / "a", SURPLUS, critic=critic, on_step=copy)[1:]
    sizes, _ = trainer.work()
    assert [groups(tmp_path / "a", step) for step in (1, 2, 3)] == [[0, 3], [4, 5], [7, 9]]
    assert sizes == [1, 8, 8, 6, 4, 1] and [row["buffer/staleness"] for row in rows] == [0, 0, 1]
    assert all(len(row["values"]) == len(row["logprobs"]) for row in runs.dump(tmp_path / "a/actor", 3))
    critic.kill()
    trainer.train(tmp_path / "b", SURPLUS, critic=start_critic(folder=tmp_path / "b/critic"))
    assert trainer.work()[0] == [4, 1]
    runs.assert_same_run(tmp_path / "a", tmp_path / "b")


def test_max_staleness_counts_the_remainders_that_dropping_leaves():
    """Without dropping, 8 rollouts last exactly two steps. With it, they may queue behind one group."""
    settings = [*SETTINGS, SURPLUS, "model.ppo.buffer.max_staleness=1"]
    load_config(ActorConfig, [*settings, "trainer.ppo.dynamic_sampling=false"])
    load_config(ActorConfig, [*SETTINGS, "model.ppo.buffer.max_staleness=0"])
    with pytest.raises(UserError, match="model.ppo.buffer.max_staleness=1 would waste .* some wait 2 steps"):
        load_config(ActorConfig, settings)


def test_ahead_a_step_is_made_up_from_the_next_unused_prompts_with_the_newest_weights(trainer, tmp_path):
    """Step 3 is given prompts 5 and 6 during step 2, and step 4 is given 7 and 8 before step 3 has to make up for 5."""
    trainer.train(tmp_path, "model.ppo.buffer.steps_ahead=1", pattern="1011101111")
    assert [groups(tmp_path, step) for step in (1, 2, 3, 4)] == [[0, 4], [2, 3], [6, 9], [7, 8]]
    versions = [[row["policy_version"] for row in runs.dump(tmp_path / "actor", step)][::2] for step in (1, 2, 3, 4)]
    assert versions == [[0, 0], [0, 0], [1, 2], [2, 2]]
    assert sorted(number for call in trainer.work()[1][1:-1] for number in call) == sorted([*range(10)] * 2)


@pytest.mark.parametrize("surplus", [[], [SURPLUS]], ids=["no surplus", "surplus"])
def test_ahead_the_last_prompts_go_to_the_earliest_step_and_are_scored_once(trainer, tmp_path, surplus):
    settings = "model.ppo.buffer.steps_ahead=2", "trainer.ppo.save_interval=1", *surplus
    trainer.train(tmp_path / "whole", *settings, pattern="11001111")
    assert sorted(number for call in trainer.work()[1][1:-1] for number in call) == sorted([*range(8)] * 2)
    steps = steps_in(tmp_path / "whole/actor/rollouts")
    assert [sorted(groups(tmp_path / "whole", step)) for step in steps] == [[0, 1], [6, 7], [4, 5]]
    for step in (1, 2):
        with pytest.raises(Killed):
            trainer.train(tmp_path / "killed", *settings, pattern="11001111", on_step=runs.kill_after(step))
    trainer.train(tmp_path / "killed", *settings, pattern="11001111")
    assert_same(tmp_path / "whole", tmp_path / "killed")


def test_ahead_a_make_up_from_a_later_steps_surplus_generates_nothing_twice(trainer, tmp_path):
    settings = "model.ppo.buffer={steps_ahead:1,generate_samples:6}", "trainer.ppo.val_check_interval=0"
    rows = trainer.train(tmp_path, *settings, pattern="101101110111")
    assert sum(trainer.work()[0]) == sum(row["buffer/generated"] for row in rows) == 24
    last_checkpoint = max((tmp_path / "actor/checkpoints").iterdir())
    assert read_rollouts(last_checkpoint / "resume/buffer.parquet")[0] == []


def test_ahead_a_resume_with_more_steps_keeps_the_finished_ones(trainer, tmp_path):
    """Step 2 makes up for prompt 3 after step 3 is requested, whether or not the run has a step 3."""
    settings = "model.ppo.buffer.steps_ahead=1", "trainer.ppo={save_interval:0,val_check_interval:0}"
    pattern = "1110111111"
    with pytest.raises(Killed):
        trainer.train(tmp_path, *settings, "trainer.ppo.max_steps=2", pattern=pattern, on_step=runs.kill_after(2))
    assert sorted(trainer.work()[1]) == [[0, 0, 1, 1], [2, 2, 3, 3], [6, 6]]
    finished = runs.dump(tmp_path / "actor", 2)
    trainer.train(tmp_path, *settings, "trainer.ppo.max_steps=3", pattern=pattern)
    assert runs.dump(tmp_path / "actor", 2) == finished
    assert trainer.work() == ([4], [[4, 4, 5, 5]])
