"""`aligner run` starts vLLM, and supervises it."""

import signal
import threading

import pytest

from tests.support import episodes, runs, vllm
from tests.support.faults import fault, run_with_faults
from tests.support.judge import Judge
from tests.support.processes import ALIGNER, Child, wait_until

pytestmark = pytest.mark.vllm


def test_lora_sends_only_its_adapter_and_a_signal_to_the_whole_job_saves_the_rollouts_under_way(vllm_models, tmp_path):
    """SIGUSR1 goes to every process, as under Slurm."""
    judge = Judge(tmp_path / "judge")
    judge.hold_after(8)
    settings = (
        *vllm.run_settings(vllm_models, tmp_path / "run", judge),
        "actor.model={peft:{peft_scheme:lora,lora_tuning:{adapter_dim:4,target_modules:[all]}},optim:{lr:0.02}}",
        "actor.trainer.ppo={max_steps:99,val_check_interval:1,save_interval:0}",
        "actor.model.ppo.buffer.steps_ahead=1",
    )
    actor = tmp_path / "run/actor"
    with Child([*ALIGNER, "run", *settings], tmp_path / "launch.log") as launch:
        wait_until(lambda: judge.calls() or launch.process.poll() is not None, 600)
        sent = {path.name for path in actor.glob("pending/weights/*/*/*.safetensors")}
        judge.hold_after(10**9)
        wait_until(lambda: "step 4/" in launch.output or launch.process.poll() is not None)
        launch.member("serve-generator").send_signal(signal.SIGUSR1)
        launch.process.send_signal(signal.SIGUSR1)
        for process in launch.member("serve-generator").children(recursive=True):
            process.send_signal(signal.SIGUSR1)
        assert launch.wait() == 75 and "is saved" in launch.output, launch.output
        wait_until(lambda: not launch.family(), 10, "every process to end")
    assert sent == {"adapter_model.safetensors"} and "merged weights" not in launch.output
    rows = runs.metrics(actor)
    vllm.assert_on_schedule(actor, steps_ahead=1, steps=rows[-1]["step"])
    assert abs(rows[3]["val/kl"]) > 0.05  # the adapter has moved


@pytest.mark.parametrize("environment", [None, "Steady"])
def test_kills_and_freezes_of_every_role_change_no_finished_step_and_lose_no_rollout(
    vllm_models, tmp_path, environment
):
    """Each fault comes while vLLM's responses are arriving. Rewards are random, so a step that is redone shows."""
    steps = 16
    judge = Judge(tmp_path / "judge")
    settings = (
        *vllm.run_settings(vllm_models, tmp_path / "run", judge),
        *(f"critic.{setting}" for setting in runs.critic_settings(vllm_models)),
        f"actor.trainer={{stall_seconds:8,ppo:{{advantage_estimator:gae,max_steps:{steps},save_interval:3}}}}",
        "actor.model.ppo.buffer.steps_ahead=1",
        "actor.model.ppo.length_params.min_length=12",  # so that there are enough tokens for every fault
        "max_restarts=9",
    )
    if environment:
        turns = "environment.max_turns=3", "model.ppo.length_params={min_length:4,max_length:5}"
        settings += tuple(f"actor.{setting}" for setting in (episodes.factory(environment), *turns))
    faults = [
        fault("actor", "generate", 150, [role], number)
        for number in (signal.SIGKILL, signal.SIGSTOP)
        for role in ("reward", "critic", "generator", "actor")
    ]
    actor = tmp_path / "run/actor"
    contents_seen = set()
    done = threading.Event()

    def watch_dumps():
        while not done.wait(0.1):
            contents_seen.update((path, path.read_bytes()) for path in actor.glob("rollouts/step_*.parquet"))

    watcher = threading.Thread(target=watch_dumps)
    watcher.start()
    try:
        ((code, output),) = run_with_faults(tmp_path, settings, faults)
    finally:
        done.set()
        watcher.join()
    assert code == 0, output
    assert len(contents_seen) == len(dict(contents_seen)) == steps
    vllm.assert_on_schedule(actor, steps_ahead=1, steps=steps)
    needed = steps * vllm.ROLLOUTS + 3 * len(list(actor.glob("validation/*")))
    under_way = 4 * 2 * vllm.ROLLOUTS  # at most two steps' requests, in the four faults that can lose a reward
    assert 0 <= sum(len(call["rewards"]) for call in judge.calls()) - needed <= under_way
