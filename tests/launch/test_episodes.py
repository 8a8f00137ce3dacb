"""Episodes through `aligner run`: on several ranks, and with kills in the middle of them."""

import signal
import subprocess
import sys

import pytest

from tests.actor.test_episodes import LETTERS, PPO_SETTINGS, SGD, assert_equals_plain_ppo
from tests.launch.test_layouts import LAYOUTS
from tests.support import episodes, runs
from tests.support.faults import fault, run_with_faults
from tests.support.processes import ON_GPU, ROOT, aligner, needs_devices

full = pytest.mark.full


@pytest.mark.parametrize("layout", ["PP2", *(pytest.param(name, marks=full) for name in ("CP2", "TP2", "FSDP2"))])
def test_two_steps_match_an_independent_ppo(models, tmp_path, layout):
    needs_devices(2)
    machine = [f"trainer={{precision:32,accelerator:{'gpu' if ON_GPU else 'cpu'}}}", *LAYOUTS[layout].split()]
    actor = *PPO_SETTINGS, *machine, "model.ppo.buffer.generate_samples=7", "trainer.ppo.num_inner_epochs=1"
    settings = (
        *runs.run_settings(models, tmp_path / "run"),
        *(f"actor.{setting}" for setting in actor),
        *(f"critic.{setting}" for setting in (SGD, *machine)),
        f"reward.{machine[0]}",
    )
    ((code, output),) = run_with_faults(tmp_path, settings, [])
    assert code == 0, output
    assert_equals_plain_ppo(models, tmp_path / "run/actor", tmp_path / "run/critic")


@full
def test_kills_and_freezes_of_every_role_and_of_workers_change_no_bit(models, tmp_path):
    """Each role's fault comes between two tokens of a turn, and each worker's inside a step of its environment."""
    folder = episodes.plan_faults(tmp_path / "worker faults")
    actor = *LETTERS, episodes.factory("Letters", faults=folder), "environment.workers=2", "trainer.stall_seconds=8"

    def launch(name, faults):
        settings = *runs.run_settings(models, tmp_path / name / "run"), *(f"actor.{setting}" for setting in actor)
        launches = run_with_faults(tmp_path / name, [*settings, "max_restarts=9"], faults)
        assert launches[-1][0] == 0, launches
        return tmp_path / name / "run"

    unbroken = launch("unbroken", [])
    for i, kind in enumerate(["kill", "freeze"]):
        (tmp_path / f"worker faults/{i}-{kind}.fault").touch()
    faults = [
        *(fault("actor", "generate", 90, victims) for victims in (["reward"], ["critic"], ["actor"], "everything")),
        fault("actor", "generate", 90, number=signal.SIGSTOP),
    ]
    runs.assert_same_run(unbroken, launch("broken", faults))
    assert len(list(tmp_path.glob("worker faults/*.fired"))) == 2


@full
@pytest.mark.parametrize(("estimator", "experts"), [("grpo", 0), ("gae", 0), ("grpo", 4)])
def test_the_guessing_game_is_learnt_from_random_weights(tmp_path, estimator, experts):
    """A policy that ignores the feedback wins at most 3/7."""
    writer = [sys.executable, ROOT / "examples/environments/guessing.py", "runs/guessing-policy", str(experts)]
    subprocess.run(writer, cwd=tmp_path, check=True)
    settings = f"actor.trainer.ppo.advantage_estimator={estimator}", "actor.trainer.threads=1"
    if experts:
        settings += "actor.trainer.devices=2", "actor.model={expert_model_parallel_size:2,ppo:{replay_routing:true}}"
    result = aligner("run", "--config-name", "guessing", *settings, cwd=tmp_path, timeout=900)
    assert result.returncode == 0, result.stderr
    wins = [row["rollout/reward"] for row in runs.metrics(tmp_path / "runs/guessing/actor")[1:]]
    assert sum(wins[:10]) / 10 < 3 / 7 and sum(wins[-10:]) / 10 > 0.7
    assert not (tmp_path / "runs/guessing/reward").exists()
