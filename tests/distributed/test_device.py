"""What a rank on a GPU asks of torch. None of this needs a GPU."""

import os
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

from aligner.config.actor import ActorConfig
from aligner.config.critic import CriticConfig
from aligner.config.load import load_config
from aligner.config.reward import RewardConfig
from aligner.distributed.device import ComputeDevice, check_gpus, choose_gpu_kernels
from aligner.distributed.ranks import Ranks
from aligner.distributed.world import World
from aligner.errors import UserError
from tests.support.backends import CPU


@pytest.fixture(autouse=True)
def restore_torchs_settings(monkeypatch):
    monkeypatch.setattr(os, "environ", dict(os.environ))
    yield
    torch.use_deterministic_algorithms(False)
    torch.utils.deterministic.fill_uninitialized_memory = True
    torch.backends.cuda.enable_cudnn_sdp(True)


@pytest.mark.parametrize(
    ("role", "settings", "mode"),
    [
        (ActorConfig, [], "error"),
        (CriticConfig, [], "error"),
        (CriticConfig, ["trainer.deterministic=false"], "default"),
        (RewardConfig, [], "warn"),
    ],
)
def test_a_role_that_trains_gets_only_deterministic_kernels_unless_it_declines(role, settings, mode):
    choose_gpu_kernels(load_config(role, settings).trainer)
    assert ["default", "warn", "error"][torch.get_deterministic_debug_mode()] == mode
    assert not torch.backends.cuda.cudnn_sdp_enabled()
    assert mode == "default" or not torch.utils.deterministic.fill_uninitialized_memory


def test_an_operation_with_no_deterministic_kernel_names_the_setting():
    choose_gpu_kernels(load_config(ActorConfig, []).trainer)
    with pytest.raises(UserError, match="uses put_, .* Set trainer.deterministic=false"):
        Ranks(World(CPU)).create_on_every_rank(lambda _: torch.zeros(2).put_(torch.tensor([0]), torch.ones(1)))


def test_a_single_rank_selects_its_gpu_on_every_thread(monkeypatch):
    selected = []
    monkeypatch.setattr(torch.cuda, "set_device", selected.append)
    ranks = Ranks(World(ComputeDevice(torch.device("cuda", 3), torch.float32)))
    with ThreadPoolExecutor() as threads:
        threads.submit(ranks.create_on_every_rank, id).result()
    assert selected == [torch.device("cuda", 3)]


def test_each_task_of_srun_may_see_only_its_own_gpu(monkeypatch):
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 1)
    machine = load_config(ActorConfig, ["trainer={accelerator:gpu,devices:4}"]).trainer
    os.environ["SLURM_STEP_NUM_TASKS"] = "4"
    with pytest.raises(UserError, match="need 4 GPUs"):
        check_gpus(machine)
    os.environ["SLURM_GPUS_PER_TASK"] = "1"
    check_gpus(machine)
