"""Saves the optimizer's state as whole tensors under the weights' Hugging Face names, so that any layout can load it.

megatron-core's own reshardable format would gather a whole data-parallel group's state in each rank's host memory.
"""

from collections.abc import Iterator
from functools import partial
from pathlib import Path

import torch
from torch import Tensor

from aligner.backends.megatron.optimizer import DistributedOptimizer
from aligner.backends.megatron.weight_map import WeightMap
from aligner.backends.named_tensors import open_optimizer, placeholder, write_optimizer
from aligner.distributed.world import World

_STEP = "step"


def save_state(optimizer: DistributedOptimizer, weights: WeightMap, folder: Path, world: World) -> None:
    """Collective. The keys are such as `lm_head.weight/exp_avg`."""

    def gathered() -> Iterator[tuple[str, Tensor]]:
        yield _STEP, torch.tensor(optimizer.steps)  # it comes first, so rank 0 writes it
        for kind in optimizer.state_kinds:
            for name, tensor in weights.gather_state(partial(optimizer.gather_state, kind), torch.float32):
                yield f"{name}/{kind}", tensor

    placeholders = {_STEP: placeholder((), torch.int64)}
    for kind in optimizer.state_kinds:
        placeholders |= {f"{name}/{kind}": placeholder(shape) for name, shape in weights.shapes.items()}
    write_optimizer(gathered(), placeholders, folder, world)


def load_state(optimizer: DistributedOptimizer, weights: WeightMap, folder: Path) -> None:
    """Each rank reads only its own parameters' state. What was not saved stays as in a new optimizer."""
    stored = open_optimizer(folder)
    if _STEP in stored:
        optimizer.set_steps(int(stored[_STEP][...]))
    for kind in optimizer.state_kinds:
        of_kind = {key.removesuffix(f"/{kind}"): tensor for key, tensor in stored.items() if key.endswith(f"/{kind}")}
        if of_kind:
            for parameter, state in weights.read_state(of_kind, optimizer.updates):
                optimizer.set_state(kind, parameter, state)
