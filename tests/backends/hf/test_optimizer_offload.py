"""`offload_adam_states` keeps Adam's state in host memory while no step needs it.

Each test runs on a simulated accelerator, and with TEST_ON_GPU on a real one too.
"""

from contextlib import nullcontext

import numpy as np
import pytest
import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from aligner.actor.model_specs import policy_spec
from aligner.backends.hf.backend import HFBackend
from aligner.backends.hf.optimizer import local_shard
from aligner.backends.hf.sharded import ShardedBackend
from aligner.backends.interfaces import Row
from aligner.config.actor import ActorConfig
from aligner.config.critic import CriticConfig
from aligner.config.load import load_config
from aligner.critic.spec import critic_spec
from aligner.distributed.device import ComputeDevice
from aligner.distributed.world import World
from aligner.models.model_files import open_model
from tests.support import backends
from tests.support.processes import ON_GPU

HOST = torch.device("cpu")
SIMULATED = torch.device("cpu", 1)  # PyTorch computes on it as on the CPU, but it does not equal HOST
CUDA = torch.device("cuda", 0)
POLICY_ROWS = [backends.row([1, 3, 4, 5, 2], 2)]


class SimulatedAccelerator(TorchFunctionMode):
    """Every tensor reports SIMULATED as its device, except the copies that `to(HOST)` has made.

    Meta and fake CUDA tensors would not do: they hold no values, so they cannot go through a step or be saved.
    """

    def __torch_function__(self, function, types, args=(), kwargs=None):
        if function == Tensor.device.__get__:
            return HOST if getattr(args[0], "on_host", False) else SIMULATED
        if function is Tensor.to and len(args) > 1 and isinstance(args[1], str | torch.device):
            copy = function(args[0], HOST, *args[2:], **(kwargs or {})).clone()
            copy.on_host = torch.device(args[1]) == HOST
            return copy
        return function(*args, **(kwargs or {}))


@pytest.fixture(
    params=[
        pytest.param(SIMULATED, id="simulated"),
        pytest.param(CUDA, id="cuda", marks=pytest.mark.skipif(not ON_GPU, reason="needs TEST_ON_GPU and a GPU")),
    ]
)
def device(request):
    had_process_group = torch.distributed.is_initialized()
    yield request.param
    if torch.distributed.is_initialized() and not had_process_group:  # FSDP needs one, even for a single rank
        torch.distributed.destroy_process_group()


def build(backend_class, spec, device):
    real_device = HOST if device == SIMULATED else device
    return backend_class(spec, World(ComputeDevice(real_device, torch.float32)))


def running_on(device):
    """A back end is built outside this block, because FSDP checks its parameters' real device at the start."""
    return SimulatedAccelerator() if device == SIMULATED else nullcontext()


def build_policy(models, backend_class, device, offload):
    config = load_config(ActorConfig, [f"model.ppo.offload_adam_states={offload}", "model.optim.lr=0.01"])
    spec = policy_spec(config, open_model(str(models.policy), "policy", "policy", None))
    return build(backend_class, spec, device)


def step(backend, rows=POLICY_ROWS):
    backend.train_step(rows, lambda outputs, _: outputs[:, 0].sum(), 1.0)


@torch.no_grad()
def state_devices(backend):
    """Where Adam's moments and step counts are. The set is empty if there is no state."""
    return {local_shard(tensor).device for tensor in backend._trainer.optimizer.state().values()}


def record_state_devices_at_each_update(backend):
    recorded = []
    adam = backend._trainer.optimizer._optimizer
    adam.register_step_pre_hook(lambda *_: recorded.append(state_devices(backend)))
    return recorded


@pytest.mark.parametrize("offload", [True, False], ids=["offloaded", "not offloaded"])
@pytest.mark.parametrize("backend_class", [HFBackend, ShardedBackend])
def test_the_policys_state_leaves_the_device_only_if_asked_and_is_back_for_each_step(
    models, tmp_path, device, backend_class, offload
):
    backend = build_policy(models, backend_class, device, offload)
    between_steps = {HOST if offload else device}
    with running_on(device):
        step(backend)
        assert state_devices(backend) == {device}
        at_each_update = record_state_devices_at_each_update(backend)

        with backend.generation_model():
            assert state_devices(backend) == between_steps
        step(backend)
        assert at_each_update == [{device}]

        backend.save_optimizer(tmp_path)
        assert state_devices(backend) == between_steps
        step(backend)
        assert at_each_update == [{device}, {device}]


@pytest.mark.parametrize("offload", [True, False], ids=["offloaded", "not offloaded"])
def test_the_critics_state_follows_its_own_key(models, device, offload):
    config = load_config(CriticConfig, [f"model.offload_adam_states={offload}"])
    spec = critic_spec(config, open_model(str(models.reward), "critic", "critic", None))
    backend = build(HFBackend, spec, device)
    with running_on(device):
        step(backend, [Row(np.array([1, 3, 4]), first=0)])
        backend.offload_optimizer()
        assert state_devices(backend) == {HOST if offload else device}


def test_offloading_changes_no_bit(models, device):
    digests = set()
    for offload in (True, False):
        backend = build_policy(models, HFBackend, device, offload)
        with running_on(device):
            for _ in range(3):
                step(backend)
                backend.offload_optimizer()
        digests.add(backend.digest())
    assert len(digests) == 1
