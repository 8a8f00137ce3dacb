"""Kill any process, and the run ends with the same weights."""

import json
import signal

import pytest

from aligner.serving.protocol import HEARTBEAT_SECONDS
from tests.support import runs
from tests.support.faults import fault, run_with_faults
from tests.support.processes import ALIGNER, ROOT, Child, aligner, wait_until
from tests.support.small_disk import SmallDisk

ALL = ["reward", "critic", "actor"]


def during_each_phase(victims):
    """In the generation for step 3, with three rollouts waiting; in an update; and half way through a save."""
    return [
        fault("actor", "generate", 330, victims),
        fault("actor", "train", 6, victims),
        fault("actor", "save", 1, victims),
    ]


CASES = {
    # The critic dies before any checkpoint; the actor with a part-full buffer; then all, in a save.
    "one of each kind": [
        fault("critic", "train", 6, ["critic", "reward"]),
        fault("actor", "generate", 40),
        fault("actor", "save", 2, "everything"),
    ],
    "reward": [*during_each_phase(["reward"]), fault("reward", "score", 1)],
    "critic": [*during_each_phase(["critic"]), fault("critic", "save", 1)],
    "actor": [*during_each_phase(["actor"]), fault("actor", "saved", 1), fault("actor", "logged", 1)],
    "all roles": during_each_phase(ALL),
}


@pytest.mark.parametrize("case", [pytest.param(c, marks=() if "kind" in c else pytest.mark.full) for c in CASES])
def test_a_killed_run_equals_the_unbroken_one(unbroken, models, tmp_path, case):
    launches = run_with_faults(tmp_path, [*runs.run_settings(models, tmp_path / "run"), "max_restarts=9"], CASES[case])
    assert launches[-1][0] == 0, launches
    assert "was killed by signal 9. Restart 1 of 9" in launches[0][1]
    runs.assert_same_run(unbroken, tmp_path / "run")


@pytest.mark.full
@pytest.mark.parametrize("number", [signal.SIGKILL, signal.SIGSTOP], ids=["killed", "frozen"])
def test_a_run_that_is_two_steps_ahead_ends_the_same_whichever_role_is_hit(models, tmp_path, number):
    """Each fault comes while later steps are being generated or scored."""

    def settings(name):
        ahead = "actor.model.ppo.buffer={steps_ahead:2,generate_samples:9}", "actor.trainer.ppo.max_steps=9"
        return [*runs.run_settings(models, tmp_path / name), *ahead, "max_restarts=9", "actor.trainer.stall_seconds=5"]

    assert aligner("run", *settings("unbroken")).returncode == 0
    faults = [
        fault("reward", "score", 3, number=number),
        fault("actor", "generate", 100, ["critic"], number),
        fault("actor", "generate", 100, number=number),
        fault("actor", "train", 6, number=number),
    ]
    ((code, output),) = run_with_faults(tmp_path, settings("run"), faults)
    assert code == 0 and output.count("Restart ") == 4, output
    runs.assert_same_run(tmp_path / "unbroken", tmp_path / "run")


@pytest.mark.full
@pytest.mark.parametrize(
    "faults",
    [
        [fault("actor", "train", 10, "everything", signal.SIGTERM)],
        [
            fault("actor", "generate", 330, "everything", signal.SIGINT),
            # The actor hears of this at its next heartbeat. A fast machine could finish the run before that.
            fault("actor", "train", 2, ["critic"], signal.SIGTERM, wait=3 * HEARTBEAT_SECONDS),
        ],
    ],
    ids=["in an update", "in generation, then the critic alone"],
)
def test_a_signal_to_every_process_saves_and_pauses(unbroken, models, tmp_path, faults):
    *paused, last = run_with_faults(tmp_path, runs.run_settings(models, tmp_path / "run"), faults)
    assert [(code, "is saved" in output) for code, output in paused] == [(75, True)] * len(faults), paused
    assert last[0] == 0
    runs.assert_same_run(unbroken, tmp_path / "run")


def test_restarts_are_bounded(models, tmp_path):
    settings = [*runs.run_settings(models, tmp_path / "run"), "max_restarts=0"]
    ((code, output),) = run_with_faults(tmp_path, settings, [fault("critic", "train", 1)])
    assert code == 1 and "The critic was killed by signal 9, and max_restarts=0 are used up" in output


@pytest.mark.full
def test_a_restarted_role_resumes_even_if_the_user_asked_for_an_empty_folder(unbroken, models, tmp_path):
    empty_folder = [f"{role}.exp_manager.resume_if_exists=false" for role in ("actor", "critic")]
    settings = [*runs.run_settings(models, tmp_path / "run"), *empty_folder]
    ((code, output),) = run_with_faults(tmp_path, settings, [fault("actor", "logged", 4, ["actor", "critic"])])
    assert code == 0, output
    runs.assert_same_run(unbroken, tmp_path / "run")


@pytest.mark.full
def test_two_ranks_whose_disk_fills_during_a_save_restart_and_end_the_same(models, tmp_path):
    """Space is checked before a save, so the disk fills only once the weights are written and the optimizer is not."""
    two_ranks = "actor.trainer.devices=2"
    assert aligner("run", *runs.run_settings(models, tmp_path / "unbroken"), two_ranks).returncode == 0
    plans = tmp_path / "faults"
    plans.mkdir()
    (plans / "0.json").write_text(json.dumps(fault("actor", "save", 1, number=signal.SIGSTOP)))
    env = {"PYTHONPATH": f"{ROOT}/tests/support/saboteur:{ROOT}", "TEST_FAULTS": str(plans)}
    with SmallDisk(tmp_path / "disk") as disk:
        command = [*disk.enter, *ALIGNER, "run", *runs.run_settings(models, disk.inside / "run"), two_ranks]
        with Child(command, tmp_path / "launch.log", env) as launch:
            stopped = wait_until(launch.stopped_member, 300)
            with disk.full():
                stopped.resume()
                wait_until(lambda: "Restart 1 of" in launch.output, what="the restart")
            assert launch.wait() == 0, launch.output
        runs.assert_same_run(tmp_path / "unbroken", disk.outside / "run")
