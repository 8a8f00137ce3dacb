"""Applies an LM head to a bounded number of positions at a time, in the backward pass too."""

from collections.abc import Callable

import torch
from torch import Tensor
from torch.utils.checkpoint import checkpoint

LOGITS_AT_ONCE = 2**25


def in_chunks(read: Callable[[Tensor, Tensor], Tensor], inputs: Tensor, targets: Tensor, vocabulary: int) -> Tensor:
    size = max(1, LOGITS_AT_ONCE // vocabulary)
    if len(inputs) <= size:
        return read(inputs, targets)
    parts = list(zip(inputs.split(size), targets.split(size), strict=True))
    if torch.is_grad_enabled():  # one whole chunk is kept, and goes last so that the backward pass frees it first
        recomputed = [checkpoint(read, *part, use_reentrant=False) for part in parts[1:]]
        return torch.cat([read(*parts[0]), *recomputed])
    return torch.cat([read(*part) for part in parts])
