"""A resume trains from what is on disk, and a failure saves first. Rewards are random, so a second call shows."""

import shutil
import threading
import time
from types import SimpleNamespace

import pytest
import torch

from aligner.actor.validation import Validator
from aligner.errors import AlignerError, Paused, UserError
from aligner.files import DiskFull
from tests.support import runs
from tests.support.judge import Judge
from tests.support.processes import Server
from tests.support.runs import Killed, kill_after
from tests.support.small_disk import SmallDisk

GRPO = (
    "trainer.ppo={advantage_estimator:grpo,save_interval:0,max_epochs:99,train_on_unfinished:true}",
    "model.ppo={num_rollouts_per_prompt:4,num_rollout_samples:8,buffer:{generate_samples:12}}",
)


def cut_off(path):
    path.write_bytes(path.read_bytes()[:-40])


def finished_files(folder):
    return {path: path.read_bytes() for kind in ("rollouts", "validation") for path in (folder / kind).iterdir()}


@pytest.fixture(scope="module")
def judge(tmp_path_factory):
    """It takes four rollouts in a request, so a step of eight has two."""
    folder = tmp_path_factory.mktemp("judge")
    judge = Judge(folder)
    settings = *judge.settings(repeatable=False), "reward_function_retries=0", "inference.max_request_rows=4"
    with Server("reward", folder / "server", *settings) as judge.server:
        yield judge


@pytest.fixture
def train(models, judge, tmp_path):
    def train(*settings, folder=tmp_path, **options):
        return runs.train(models, folder, judge.server, None, *GRPO, *settings, **options)

    return train


def test_forty_finished_steps_cost_no_generation_and_no_reward(train, judge, generations, tmp_path):
    """The copy is what a kill just before the export leaves: forty dumps, and no checkpoint."""
    settings = "trainer.ppo.max_steps=40", "model.ppo.length_params.max_length=4"

    def copy(row, pause):
        if row["step"] == 40:
            shutil.copytree(tmp_path / "a", tmp_path / "b")

    first = train(*settings, folder=tmp_path / "a", on_step=copy)
    before = finished_files(tmp_path / "b")
    calls = len(judge.calls())
    generations.clear()
    assert train(*settings, folder=tmp_path / "b") == first
    assert (generations, len(judge.calls()), finished_files(tmp_path / "b")) == ([], calls, before)
    torch.testing.assert_close(runs.weights(tmp_path / "a"), runs.weights(tmp_path / "b"), atol=0, rtol=0)


def test_a_failing_reward_saves_first_and_what_had_arrived_is_not_made_again(train, judge, generations, tmp_path):
    """Step 2 generates, gets the first of its two replies, and fails on the second."""

    def fail_in_the_second_request(row, pause):
        if row["step"] == 1:
            judge.hold_after(len(judge.calls()) + 1)
            threading.Thread(target=fail_when_held, args=[len(judge.calls()) + 1]).start()

    def fail_when_held(calls):
        while len(judge.calls()) < calls:
            time.sleep(0.01)
        judge.fail_once()
        judge.hold_after(10**9)

    with pytest.raises(AlignerError, match="429"):
        train("trainer.ppo.max_steps=2", on_step=fail_in_the_second_request)
    assert [path.name for path in (tmp_path / "checkpoints").iterdir()] == ["step_000001"]
    calls = judge.calls()
    generations.clear()
    train("trainer.ppo.max_steps=2")
    second_half, _validation = judge.calls()[len(calls) :]
    assert [row["reward"] for row in runs.dump(tmp_path, 2)] == calls[-1]["rewards"] + second_half["rewards"]
    assert generations == [3] and not (tmp_path / "pending").exists()  # only the validation's


def test_a_cut_off_dump_is_named_and_made_again_with_its_stored_rewards(train, judge, tmp_path, caplog):
    with pytest.raises(Killed):
        train(on_step=kill_after(5))
    before = finished_files(tmp_path)
    rows = runs.metrics(tmp_path)
    cut_off(tmp_path / "rollouts/step_000002.parquet")
    calls = len(judge.calls())
    assert train()[:6] == rows
    assert "rollouts/step_000002.parquet is missing, damaged" in caplog.text
    assert before.items() <= finished_files(tmp_path).items()
    assert len(judge.calls()) == calls + 3  # step 6, and its validation


def test_a_step_that_is_lost_for_good_is_taken_anew_with_those_after_it(train, judge, tmp_path, caplog):
    with pytest.raises(Killed):
        train(on_step=kill_after(5))
    rows = runs.metrics(tmp_path)
    cut_off(tmp_path / "rollouts/step_000003.parquet")
    (tmp_path / "pending/rollouts/step_000003.rewards.json").write_text('{"format_v')
    calls = len(judge.calls())
    resumed = train()
    assert "Step 3 is not whole on disk" in caplog.text and "step_000003.rewards.json is damaged" in caplog.text
    assert resumed[:3] == rows[:3] and [row["step"] for row in resumed] == list(range(7))
    assert len(judge.calls()) == calls + 4 * 2 + 2
    assert [row["actor/ratio_error"] < 1e-3 for row in resumed[1:]] == [True] * 6


def test_extending_a_killed_run_keeps_the_learning_rates_of_its_finished_steps(train, tmp_path):
    with pytest.raises(Paused):
        train(folder=tmp_path / "saved", on_step=runs.pause_after(4))
    shutil.copytree(tmp_path / "saved", tmp_path / "killed", ignore=shutil.ignore_patterns("checkpoints"))
    with pytest.raises(Paused):
        train("trainer.ppo.max_steps=50", folder=tmp_path / "killed", on_step=runs.pause_after(4))
    saved, killed = (runs.weights(tmp_path / name / "checkpoints/step_000004") for name in ("saved", "killed"))
    torch.testing.assert_close(saved, killed, atol=0, rtol=0)


@pytest.mark.parametrize(("step", "lr", "new_calls"), [(2, 0.01, 0), (2, 0.02, 4), (0, 0.01, 4), (0, 0.02, 5)])
def test_only_a_changed_setting_drops_the_stored_steps(train, judge, step, lr, new_calls):
    """A step takes two calls, and the validation of step 0 takes one."""
    with pytest.raises(Killed):
        train(on_step=kill_after(step))
    calls = len(judge.calls())
    with pytest.raises(Killed):
        train("exp_manager.accept_changes=true", f"model.optim.lr={lr}", on_step=kill_after(2))
    assert len(judge.calls()) == calls + new_calls


@pytest.mark.full
def test_a_changed_setting_of_the_critic_drops_the_stored_steps(models, judge, start_critic, tmp_path):
    """Their values came from the old setting. If that made the critic diverge, they would do so again."""
    critic = start_critic()
    with pytest.raises(Killed):
        runs.train(models, tmp_path / "actor", judge.server, critic, on_step=kill_after(1))
    critic.kill()
    calls = len(judge.calls())
    critic = start_critic("model.optim.lr=0.002", "exp_manager.accept_changes=true")
    with pytest.raises(Killed):
        runs.train(models, tmp_path / "actor", judge.server, critic, on_step=kill_after(1))
    assert len(judge.calls()) == calls + 2


def test_a_critic_that_needs_a_cut_off_dump_takes_the_run_back(
    unbroken, models, reward_server, start_critic, tmp_path, caplog
):
    critic = start_critic()
    with pytest.raises(Killed):
        runs.train(models, tmp_path / "actor", reward_server, critic, *runs.BUFFERED, on_step=kill_after(5))
    critic.kill()
    cut_off(tmp_path / "critic/checkpoints/step_000004/model/model.safetensors")
    cut_off(tmp_path / "actor/rollouts/step_000003.parquet")
    runs.train(models, tmp_path / "actor", reward_server, start_critic(), *runs.BUFFERED)
    assert "step_000003.parquet is missing, damaged" in caplog.text and "goes back to step 2" in caplog.text
    runs.assert_same_run(unbroken, tmp_path)


@pytest.mark.full
def test_a_critic_on_the_wrong_folder_cannot_take_a_pruned_run_back(models, reward_server, start_critic, tmp_path):
    settings = *runs.BUFFERED, "exp_manager.keep_dumps=0"
    with pytest.raises(Killed):
        runs.train(models, tmp_path / "actor", reward_server, start_critic(), *settings, on_step=kill_after(5))
    checkpoints = runs.snapshot(tmp_path / "actor/checkpoints")
    with pytest.raises(UserError, match="step_000001.parquet is missing.* holds its checkpoints"):
        runs.train(models, tmp_path / "actor", reward_server, start_critic(folder=tmp_path / "empty"), *settings)
    assert runs.snapshot(tmp_path / "actor/checkpoints") == checkpoints


@pytest.mark.parametrize("full_for", ["actor", pytest.param("critic", marks=pytest.mark.full)])
def test_every_write_waits_while_its_disk_is_full(
    unbroken, models, reward_server, start_critic, tmp_path, caplog, full_for
):
    """After every step the disk is full until the next write has begun to wait."""
    with SmallDisk(tmp_path / "disk") as disk:
        folders = {role: (disk.outside if role == full_for else tmp_path) / role for role in ("actor", "critic")}
        state = SimpleNamespace(thread=None, is_over=False)

        def fill_until_a_write_waits(is_full):
            waits = caplog.text.count("Waiting up to")
            with disk.full():
                is_full.set()
                while caplog.text.count("Waiting up to") == waits and not state.is_over:
                    time.sleep(0.01)

        def fill(row, pause):
            if state.thread is None or not state.thread.is_alive():
                is_full = threading.Event()
                state.thread = threading.Thread(target=fill_until_a_write_waits, args=[is_full])
                state.thread.start()
                is_full.wait()

        critic = start_critic(f"exp_manager.explicit_log_dir={folders['critic']}")
        try:
            runs.train(models, folders["actor"], reward_server, critic, *runs.BUFFERED, on_step=fill)
        finally:
            state.is_over = True
            state.thread.join()
        shutil.copytree(folders[full_for], tmp_path / full_for, dirs_exist_ok=True)
    assert caplog.text.count("Waiting up to") >= 4
    runs.assert_same_run(unbroken, tmp_path)


def test_a_disk_that_stays_full_stops_the_run_with_its_steps_kept(train, judge, tmp_path):
    with SmallDisk(tmp_path / "disk") as disk:
        filling = disk.full()
        settings = {"folder": disk.outside / "run", "on_step": lambda row, _: row["step"] == 2 and filling.__enter__()}
        with pytest.raises(DiskFull, match="No space left on device. It was still full after .*=0.5. .*Free some"):
            train("exp_manager.full_disk_seconds=0.5", **settings)
        filling.__exit__(None, None, None)
        rows = runs.metrics(disk.outside / "run")
        assert train(folder=disk.outside / "run")[:3] == rows and len(rows) == 3


def test_a_changed_setting_drops_the_generation_of_the_step_that_failed(train, judge, tmp_path):
    """The save after the failure must not hold it. A response that made the reward fail would do so again."""
    with pytest.raises(AlignerError, match="429"):
        train("trainer.ppo.max_steps=2", on_step=lambda row, _: row["step"] == 1 and judge.fail_once())
    assert [path.name for path in (tmp_path / "checkpoints").iterdir()] == ["step_000001"]
    train("trainer.ppo.max_steps=2", "model.ppo.length_params.max_length=1", "exp_manager.accept_changes=true")
    fresh = [row for row in runs.dump(tmp_path, 2) if row["policy_version"] == 1]
    assert [len(row["logprobs"]) for row in fresh] == [1] * 4


def test_a_kill_in_a_validation_that_is_made_up_keeps_the_steps_metrics(train, judge, tmp_path, monkeypatch):
    """Step 1's validation fails, so the step is saved without it. The copy is what a kill in the next try leaves."""
    settings = "trainer.ppo.max_steps=1"
    validate = Validator.run

    def fail(self, step):
        if step == 1:
            judge.fail_once()
        return validate(self, step)

    def copy(self, step):
        shutil.copytree(tmp_path / "a", tmp_path / "b")
        return validate(self, step)

    with monkeypatch.context() as patch:
        patch.setattr(Validator, "run", fail)
        with pytest.raises(AlignerError, match="429"):
            train(settings, folder=tmp_path / "a")
        saved = runs.metrics(tmp_path / "a")[1]
        patch.setattr(Validator, "run", copy)
        train(settings, folder=tmp_path / "a")
    for name in ("a", "b"):
        _, row = train(settings, folder=tmp_path / name)
        assert "actor/loss" in saved and saved.items() <= row.items() and "val/reward" in row


def test_a_shortened_run_warns_of_the_steps_that_it_deletes(train, caplog):
    with pytest.raises(Killed):
        train(on_step=kill_after(2))
    assert [row["step"] for row in train("trainer.ppo.max_steps=1")] == [0, 1]
    assert "had reached step 2, and max_steps and max_epochs now end it at step 1" in caplog.text
