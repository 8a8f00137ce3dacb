"""A run over four hosts that share only its directory ends as it does on one, even if a link is cut."""

import json
import sys
import time

import pytest

from tests.support import runs
from tests.support.hosts import Hosts
from tests.support.processes import ALIGNER, aligner, wait_until

STEPS = 12
NAMES = ["reward", "critic", "actor0", "actor1"]


def settings(models, run, nodes):
    ranks = f"actor.trainer={{num_nodes:{nodes},devices:{2 // nodes}}}"
    return [
        *runs.run_settings(models, run),
        f"actor.trainer.ppo.max_steps={STEPS}",
        "actor.trainer.ppo.max_epochs=20",
        ranks,
    ]


def steps_done(run):
    metrics = run / "actor/metrics.jsonl"
    return max(0, metrics.read_text().count("\n") - 1) if metrics.exists() else 0


@pytest.fixture(scope="module")
def on_one_host(models, tmp_path_factory):
    run = tmp_path_factory.mktemp("one_host")
    result = aligner("run", *settings(models, run, nodes=1))
    assert result.returncode == 0, result.stderr
    return run


@pytest.mark.parametrize("seconds", [3, pytest.param(60, marks=pytest.mark.full)])
def test_a_run_whose_links_are_cut_ends_with_the_same_bits(models, on_one_host, tmp_path, seconds):
    run = tmp_path / "run"
    run.mkdir()
    env = {"ALIGNER_TOKEN": "secret", "ALIGNER_LAUNCH": "1"}
    with Hosts(NAMES, tmp_path, shared=run, copied=models.policy.parent) as hosts:
        servers = [
            hosts.start(role, [*ALIGNER, "run", "--role", role, *settings(models, run, 2)], env) for role in NAMES[:2]
        ]
        torchrun = [sys.executable, "-m", "torch.distributed.run", "--nnodes=2", "--master-addr=actor0"]
        actor = ["-m", "aligner", "run", "--role", "actor", *settings(models, run, 2)]
        actors = [hosts.start(f"actor{node}", [*torchrun, f"--node-rank={node}", *actor], env) for node in range(2)]

        def has_done(steps):
            for child in servers + actors:
                assert child.process.poll() is None, child.output
            return steps_done(run) >= steps

        done = 0
        for name in ("critic", "actor1", "reward"):
            wait_until(lambda after=done: has_done(after + 1), what="the next step")
            with hosts.cut_off(name):
                before = steps_done(run)
                time.sleep(seconds)
                done = steps_done(run)
            assert done <= before + 3 < STEPS  # the run waited; its buffer has rewards for two more steps
        assert [child.wait() for child in actors] == [0, 0], actors[0].output
    for role in NAMES[:2]:
        published = json.loads((run / role / "address.json").read_text())
        assert (published["node"], published["host"]) == (role, hosts.addresses[role])
    runs.assert_same_run(run, on_one_host)
