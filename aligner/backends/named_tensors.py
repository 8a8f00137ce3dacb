"""Hashes, saves and copies a model's tensors, which arrive one at a time so that no rank needs them all in memory."""

import hashlib
from collections.abc import Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import TypeVar

import torch
from torch import Tensor

from aligner.digests import digest
from aligner.distributed.world import World
from aligner.errors import UserError
from aligner.tensor_files import LazyTensor, NamedTensors, host_bytes, open_tensors, stream_tensors

T = TypeVar("T")


def weights_digest(weights: NamedTensors, world: World) -> str:
    """Collective. The digest does not depend on the order of the weights, so it is the same under every layout."""
    own = {name: hashlib.sha256(host_bytes(weight)).hexdigest() for name, weight in _own_turns(weights, world)}
    by_rank = world.all_gather_dicts({world.rank: own})
    return digest({name: checksum for checksums in by_rank.values() for name, checksum in checksums.items()})


def write_optimizer(state: NamedTensors, placeholders: Mapping[str, Tensor], folder: Path, world: World) -> None:
    """Collective. Each rank writes some of the whole tensors, which come in the order of their `placeholders`."""
    own = dict(list(placeholders.items())[world.rank :: world.size])
    stem = "optimizer" if world.size == 1 else f"optimizer-rank{world.rank}"
    stream_tensors(_own_turns(state, world), own, folder, stem)
    world.barrier()
    if world.rank == 0 and open_optimizer(folder).keys() != placeholders.keys():
        raise UserError(f"Rank 0 cannot see what the other ranks wrote to {folder}. Share that folder among the nodes.")


def open_optimizer(folder: Path) -> dict[str, LazyTensor]:
    return open_tensors(folder.glob("optimizer*.safetensors"))


def placeholder(shape: Sequence[int], dtype: torch.dtype = torch.float32) -> Tensor:
    return torch.empty(shape, dtype=dtype, device="meta")


def help_to_gather(tensors: NamedTensors) -> None:
    """For a rank that has no use for these tensors. Gathering each one is collective."""
    for _ in tensors:
        pass


def host_copy(tensors: dict[str, Tensor]) -> dict[str, Tensor]:
    return {name: tensor.detach().to("cpu", copy=True) for name, tensor in tensors.items()}


def _own_turns(items: Iterable[T], world: World) -> Iterator[T]:
    """Deals the items out to the ranks. Each is held back until every rank has one, so that they all work at once."""
    held = []
    for i, item in enumerate(items):
        if i % world.size == world.rank:
            held.append(item)
        if i % world.size == world.size - 1:
            yield held.pop()
    yield from held
