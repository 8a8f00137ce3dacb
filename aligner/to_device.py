"""Copies small arrays to a device without waiting for it."""

import torch
from numpy.typing import ArrayLike
from torch import Tensor


def to_device(array: ArrayLike, device: torch.device, dtype: torch.dtype | None = None) -> Tensor:
    """A plain copy to a GPU would first wait for all of the work that is queued there."""
    tensor = torch.as_tensor(array, dtype=dtype)
    if device.type == "cuda":
        tensor = tensor.pin_memory()
    return tensor.to(device, non_blocking=True)
