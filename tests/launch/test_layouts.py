"""Whole runs on several ranks, against the same run on one."""

import signal
import sys
import time
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from safetensors.torch import load_file

from aligner import RewardClient
from aligner.report.compare import first_difference
from tests.backends.test_layouts import CP, EP, GENERATION, PP, SP, TP
from tests.support import mixtures, runs, tiny
from tests.support.faults import fault, run_with_faults
from tests.support.processes import ALIGNER, ON_GPU, Child, Server, needs_devices, new_port, wait_until

OPTIM = "model.optim={lr:0.003,eps:1e-4}"  # a large epsilon keeps rounding from becoming whole updates
ACTOR = [OPTIM, "trainer.ppo={max_steps:4,val_check_interval:4,num_inner_epochs:1}", "model.ppo.num_val_samples=5"]
LAYOUTS = {
    "one": "",
    "FSDP2": "trainer.devices=2",
    "DP2": "trainer.devices=2 model.backend=megatron",
    "TP2": f"trainer.devices=2 {TP}2",
    "PP2": f"trainer.devices=2 {PP}2",
    "PP3": f"trainer.devices=3 {PP}3",
    "CP2": f"trainer.devices=2 {CP}2",
    "TP2xPP2": f"trainer.devices=4 {TP}2 {PP}2 {SP} {GENERATION}2",
    "CP2xDP2": f"trainer.devices=4 {CP}2",
    "EP2": f"trainer.devices=2 {EP}2",
    "EP2 with TP2": f"trainer.devices=2 {EP}2 {TP}2",
    "EP2xTP2": f"trainer.devices=4 {EP}2 {TP}2",
    "EP2xPP2": f"trainer.devices=4 {EP}2 {PP}2",
}
REPLAY = "actor.model.ppo.replay_routing=true"
LORA = "model.peft={peft_scheme:lora,lora_tuning:{target_modules:[all],adapter_dim:2}}"
full = pytest.mark.full


@pytest.fixture(scope="module")
def deep(models, tmp_path_factory):
    folder = tmp_path_factory.mktemp("deep")
    sizes = {"num_hidden_layers": 6, "tie_word_embeddings": True}
    policy = tiny.save_model(folder / "policy", **sizes)
    reward = tiny.save_model(folder / "reward", labels=1, seed=1, **sizes)
    return SimpleNamespace(policy=policy, reward=reward, prompts=models.prompts)


def settings(deep, run, actor="one", servers="one"):
    needs_devices(max(4 if "x" in name else 3 if name == "PP3" else 2 for name in (actor, servers)))
    per_role = {
        "actor": [*ACTOR, *LAYOUTS[actor].split()],
        "critic": [OPTIM, *LAYOUTS[servers].split()],
        "reward": LAYOUTS[servers].split(),
    }
    machine = ["trainer.precision=32", f"trainer.accelerator={'gpu' if ON_GPU else 'cpu'}"]
    return [
        *runs.run_settings(deep, run),
        *(f"{role}.{key}" for role, keys in per_role.items() for key in keys + machine),
    ]


def finished(deep, folder, *layouts, faults=(), more=()):
    launches = run_with_faults(folder, [*settings(deep, folder / "run", *layouts), *more], faults)
    assert launches[-1][0] == 0, launches
    return folder / "run"


@pytest.fixture(scope="module")
def one_process(deep, tmp_path_factory):
    return finished(deep, tmp_path_factory.mktemp("one"))


def assert_close_runs(a, b):
    """Dumps, metrics and both final models."""
    assert first_difference(a / "actor", b / "actor", 1e-3) is None
    for role in ("actor", "critic"):
        ours = runs.weights(a / role)
        theirs = runs.weights(b / role)
        gap = max((ours[name] - theirs[name]).abs().max().item() for name in ours)
        print(f"{role}: largest difference in a weight {gap:.1e}")
        assert set(ours) == set(theirs) and gap < 1e-4


@pytest.mark.parametrize(
    ("actor", "servers"),
    [
        ("PP2", "DP2"),
        pytest.param("PP3", "TP2", marks=full),
        pytest.param("CP2", "PP3", marks=full),
        pytest.param("TP2xPP2", "one", marks=full),
        pytest.param("CP2xDP2", "one", marks=full),
    ],
)
def test_a_run_ends_with_the_weights_of_one_process(deep, one_process, tmp_path, actor, servers):
    run = finished(deep, tmp_path, actor, servers)
    assert_close_runs(one_process, run)
    assert len(runs.dump(run / "actor", 4, "validation")) == 5  # no prompt is dropped or repeated to even out ranks
    for row in runs.dump(run / "actor", 2):
        np.testing.assert_allclose(row["sampler_logprobs"], row["logprobs"], atol=1e-4)


@full
@pytest.mark.parametrize("layout", ["DP2", "FSDP2"])
def test_a_killed_run_on_several_ranks_equals_the_unbroken_one(deep, one_process, tmp_path, layout):
    """The servers' ranks are killed under DP2 alone, as the back ends share that code."""
    servers = "CP2" if layout == "DP2" else "one"
    unbroken = finished(deep, tmp_path / "unbroken", layout, servers)
    assert_close_runs(one_process, unbroken)
    victims = ["actor", "critic"] if layout == "DP2" else ["actor"]
    runs.assert_same_run(
        unbroken, finished(deep, tmp_path / "killed", layout, servers, faults=[fault("actor", "logged", 4, victims)])
    )


@full
def test_a_run_saved_under_tp2_carries_on_under_pp2(deep, one_process, tmp_path):
    paused = [*settings(deep, tmp_path / "run", "TP2"), "actor.trainer.max_time=0:00:00:00"]
    assert [code for code, _ in run_with_faults(tmp_path / "first", paused, [])] == [75]
    assert [code for code, _ in run_with_faults(tmp_path / "second", settings(deep, tmp_path / "run", "PP2"), [])] == [
        0
    ]
    assert_close_runs(one_process, tmp_path / "run")


@full
def test_a_run_under_tp2(deep, one_process, tmp_path):
    assert_close_runs(one_process, finished(deep, tmp_path, "TP2"))


@pytest.fixture(scope="module")
def moe(models, tmp_path_factory):
    return mixtures.save_models(tmp_path_factory.mktemp("moe"), models.prompts)


@pytest.fixture(scope="module")
def moe_in_one_process(moe, tmp_path_factory):
    return finished(moe, tmp_path_factory.mktemp("moe_one"), more=[REPLAY])


@full
@pytest.mark.parametrize(("actor", "servers"), [("EP2xTP2", "one"), ("EP2xPP2", "one"), ("FSDP2", "EP2 with TP2")])
def test_a_mixture_ends_with_the_weights_of_one_process(moe, moe_in_one_process, tmp_path, actor, servers):
    assert_close_runs(moe_in_one_process, finished(moe, tmp_path, actor, servers, more=[REPLAY]))


@full
def test_a_killed_run_under_ep2_equals_the_unbroken_one(moe, moe_in_one_process, tmp_path):
    unbroken = finished(moe, tmp_path / "unbroken", "EP2", "EP2", more=[REPLAY])
    assert_close_runs(moe_in_one_process, unbroken)
    faults = [fault("actor", "logged", 4, ["actor", "critic"])]
    runs.assert_same_run(unbroken, finished(moe, tmp_path / "killed", "EP2", "EP2", faults=faults, more=[REPLAY]))


@full
def test_lora_under_pp2_ends_as_on_hf(deep, tmp_path):
    lora = [f"actor.{LORA}", f"critic.{LORA}"]
    on_hf = finished(deep, tmp_path / "hf", more=lora)
    faults = [fault("actor", "logged", 4, ["actor", "critic"])]
    on_megatron = finished(deep, tmp_path / "megatron", "PP2", "PP2", faults=faults, more=lora)
    assert_close_runs(on_hf, on_megatron)
    ours, theirs = (run / "actor/model/adapter" for run in (on_megatron, on_hf))
    assert (ours / "adapter_config.json").read_text() == (theirs / "adapter_config.json").read_text()
    adapters = [load_file(folder / "adapter_model.safetensors") for folder in (ours, theirs)]
    torch.testing.assert_close(*adapters, atol=1e-4, rtol=0)


@pytest.mark.parametrize("launcher", ["itself", pytest.param("torchrun", marks=full)])
def test_idle_ranks_sleep_and_a_dead_one_takes_its_server_down(models, tmp_path, launcher):
    torchrun = [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node=2", "--master-addr=127.0.0.1"]
    command = (
        [*torchrun, f"--master-port={new_port()}", "-m", "aligner", "serve-reward"] if launcher == "torchrun" else None
    )
    overrides = f"rm_model_file={models.reward}", "trainer.devices=2", "trainer.accelerator=cpu"
    with Server("reward", tmp_path, *overrides, command=command, env={"GLOO_SOCKET_IFNAME": "lo"}) as server:
        assert RewardClient(server.ready().address).score(["a", "b", "c"]).shape == (3,)
        (follower,) = [process for process in server.family() if process.environ().get("RANK") == "1"]
        assert follower.cpu_percent(1.0) < 20
        follower.kill()
        assert server.wait(30) != 0
        wait_until(lambda: not server.family(), 10)


@full
def test_a_second_ctrl_c_stops_every_rank_at_once(models, reward_server, start_critic, tmp_path):
    """The first asks for a pause, which waits for the step's many updates."""
    overrides = *runs.actor_settings(models), *runs.addresses(tmp_path / "actor", reward_server, start_critic())
    slow = "trainer={devices:2,accelerator:cpu,ppo:{num_inner_epochs:5000}}"
    with Child([*ALIGNER, "train-actor", *overrides, slow], tmp_path / "log") as actor:
        wait_until((tmp_path / "actor/rollouts/step_000001.parquet").exists)
        for _ in range(2):
            time.sleep(1)
            actor.process.send_signal(signal.SIGINT)
        assert actor.wait(15) == 75
