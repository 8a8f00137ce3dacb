"""Digests and host copies of a model's tensors, by name."""

import hashlib
from collections.abc import Iterable

import torch
from torch import Tensor

from aligner.digests import digest
from aligner.distributed.world import World


def weights_digest(weights: Iterable[tuple[str, Tensor]], world: World) -> str:
    """Collective. The digest does not depend on the order of the weights, so it is the same under every layout.

    The weights are read one at a time, so that no rank needs a whole model in memory. The ranks take turns to hash one.
    """
    own = {i: (name, _checksum(weight)) for i, (name, weight) in enumerate(weights) if i % world.size == world.rank}
    return digest(dict(world.all_gather_dicts(own).values()))


def host_copy(tensors: dict[str, Tensor]) -> dict[str, Tensor]:
    return {name: tensor.detach().to("cpu", copy=True) for name, tensor in tensors.items()}


def _checksum(weight: Tensor) -> str:
    flat = weight.detach().cpu().contiguous().view(-1)
    as_bytes = flat.view(torch.uint8)  # numpy has no bf16
    return hashlib.sha256(as_bytes.numpy().data).hexdigest()
