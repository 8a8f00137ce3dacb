"""Matrix products on CPU, with no gradient. Each uses the library and the memory layout that are fastest for it."""

from collections.abc import Callable, Sequence
from functools import cache, wraps
from pathlib import Path
from typing import ParamSpec, TypeVar

import torch
from torch import Tensor
from torch.nn.functional import channel_shuffle

P = ParamSpec("P")
T = TypeVar("T")
_MIN_ELEMENTS_TO_SHUFFLE = 2**14


@cache
def prefers_onednn() -> bool:
    """In float32, PyTorch multiplies with MKL. On AMD's processors with AVX-512, oneDNN is up to twice as fast."""
    if torch.backends.cpu.get_cpu_capability() != "AVX512" or not torch.backends.mkldnn.is_available():
        return False
    try:
        return "AuthenticAMD" in Path("/proc/cpuinfo").read_text()
    except OSError:
        return False


def without_autocast(function: Callable[P, T]) -> Callable[P, T]:
    """torch.autocast as a decorator is one object for all threads, and would restore another thread's settings."""

    @wraps(function)
    def call(*args: P.args, **kwargs: P.kwargs) -> T:
        with torch.autocast("cpu", enabled=False):
            return function(*args, **kwargs)

    return call


def product_dtype(weight: Tensor) -> torch.dtype:
    """The dtype in which a linear layer with this weight would multiply here."""
    return torch.get_autocast_dtype("cpu") if torch.is_autocast_enabled("cpu") else weight.dtype


def onednn_linear(inputs: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    # The last three arguments ask for no fused activation.
    return torch.ops.mkldnn._linear_pointwise.default(inputs, weight, bias, "none", [], "")


def product(a: Tensor, b: Tensor) -> Tensor:
    """`a @ b` for a matrix `b`."""
    if _uses_onednn(b) and (b.is_contiguous() or b.T.is_contiguous()):
        return onednn_linear(a, b.T)
    return a @ b


def sum_of_products(lefts: Sequence[Tensor], rights: Sequence[Tensor]) -> Tensor:
    """The sum of `a @ b` over pairs of matrices. Each product adds its own result, which saves a pass over the sum."""
    total = product(lefts[0], rights[0])
    for a, b in zip(lefts[1:], rights[1:], strict=True):
        if _uses_onednn(b):
            total = torch.ops.mkldnn._linear_pointwise.binary(a, total, b.T, None, "add")
        else:
            total.addmm_(a, b)
    return total


def weight_gradient(a: Tensor, b: Tensor) -> Tensor:
    """From [..., M] and [..., N] to a contiguous [M, N]: their outer products, summed over all tokens."""
    a = a.flatten(0, -2)
    b = b.flatten(0, -2)
    if not _uses_onednn(a):
        return a.T @ b
    # oneDNN's left factor must be contiguous. Transpose whichever is less: `a`, or else `b` and the result.
    if a.numel() <= b.numel() + a.shape[1] * b.shape[1]:
        return product(transposed(a), b)
    return transposed(product(transposed(b), a))


def transposed(matrix: Tensor) -> Tensor:
    """A contiguous copy of `matrix.T`. Shuffling channels is a transposition, three times as fast as torch's copy."""
    size = matrix.numel()
    if size < _MIN_ELEMENTS_TO_SHUFFLE or not matrix.is_contiguous():
        return matrix.T.contiguous()
    as_channels_last = matrix.as_strided((1, size, 1, 1), (size, 1, size, size))
    return channel_shuffle(as_channels_last, len(matrix)).view(matrix.shape[1], -1)


def _uses_onednn(factor: Tensor) -> bool:
    """In bf16, PyTorch calls oneDNN by itself."""
    return factor.dtype == torch.float32 and prefers_onednn()
