"""Loads the optimizer's state from a checkpoint of format 1, which holds it as megatron-core's distributed checkpoint.

Each rank then needs its whole tensor- and pipeline-parallel part of the state in host memory.
"""

import pickle
import warnings
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from pathlib import Path

import torch
from megatron.core import dist_checkpointing
from megatron.core.distributed import DistributedDataParallel
from megatron.core.optimizer.optimizer import ChainedOptimizer, MegatronOptimizer
from torch import Tensor

from aligner.errors import UserError

# A checkpoint's metadata may refer to a class that one of these modules defines, to these names, and to dtypes.
_RECORD_MODULES = ("torch.distributed.checkpoint.metadata", "torch.distributed.checkpoint.planner")
_ALLOWED_NAMES = {
    "collections.OrderedDict",
    "pathlib.PosixPath",
    "torch.Size",
    "torch.distributed.checkpoint.filesystem._StorageInfo",
    "torch.serialization._get_layout",
}


def load_dist_checkpoint(chain: ChainedOptimizer, ddp: DistributedDataParallel, folder: Path) -> None:
    """Collective."""
    _check_metadata(folder / ".metadata")
    _count_padding_in_buckets(ddp)
    (wrapper,) = chain.chained_optimizers
    model = ddp.module
    metadata = {"distrib_optim_sharding_type": "fully_reshardable", "dp_cp_group": model.pg_collection.dp_cp}
    is_torch_adam = isinstance(wrapper.optimizer, torch.optim.Adam)
    with warnings.catch_warnings(action="ignore"), _loading_step_counts(wrapper) if is_torch_adam else nullcontext():
        model_state = model.sharded_state_dict(metadata=metadata)
        wanted = chain.sharded_state_dict(model_state, ddp.ddp_config.use_distributed_optimizer, metadata=metadata)
        chain.load_state_dict(dist_checkpointing.load({"optimizer": wanted}, str(folder))["optimizer"])


def _count_padding_in_buckets(ddp: DistributedDataParallel) -> None:
    """megatron-core 0.16 joins the buckets without their padding, then reads at offsets that include it."""
    for buffer in ddp.buffers:
        buffer.numel_unpadded = buffer.numel
        for bucket in buffer.buckets:
            bucket.numel_unpadded = bucket.grad_data.numel()


@contextmanager
def _loading_step_counts(wrapper: MegatronOptimizer) -> Iterator[None]:
    """Works around two faults that megatron-core 0.16 has when it loads the state of torch's Adam.

    It drops `step` and then looks it up. And it gives all parameters one shared `step` tensor, which each of them would
    then increment.
    """
    get_state = wrapper._get_main_param_and_optimizer_states
    set_state = wrapper._set_main_param_and_optimizer_states

    def set_state_keeping_step(parameter: Tensor, loaded: dict[str, Tensor]) -> None:
        set_state(parameter, get_state(parameter) | loaded)

    wrapper._set_main_param_and_optimizer_states = set_state_keeping_step
    try:
        yield
    finally:
        del wrapper._set_main_param_and_optimizer_states
    for state in wrapper.optimizer.state.values():
        state["step"] = state["step"].clone()


class _MetadataUnpickler(pickle.Unpickler):
    """Refuses everything except the plain records that a checkpoint's metadata is made of."""

    def find_class(self, module: str, name: str) -> object:
        if module in _RECORD_MODULES:
            if "." not in name:
                record = super().find_class(module, name)
                if isinstance(record, type) and record.__module__ in _RECORD_MODULES:  # not what they only import
                    return record
        else:
            is_dtype = module == "torch" and isinstance(getattr(torch, name, None), torch.dtype)
            if is_dtype or f"{module}.{name}" in _ALLOWED_NAMES:
                return super().find_class(module, name)
        raise pickle.UnpicklingError(f"it refers to {module}.{name}")


def _check_metadata(path: Path) -> None:
    """torch reads this file with plain pickle, which would run whatever it names."""
    try:
        with path.open("rb") as file:
            _MetadataUnpickler(file).load()
    except pickle.UnpicklingError as error:
        raise UserError(f"{path} is not a checkpoint's metadata: {error}. Use another checkpoint.") from None
