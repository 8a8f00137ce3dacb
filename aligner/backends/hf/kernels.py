"""Faster forms of a few layers, for float32 on CPU. They change nothing but rounding."""

from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any

import torch
from torch import Tensor
from transformers.pytorch_utils import Conv1D

from aligner.backends.device import Compute

_LIKE_LLAMA = ("llama", "mistral", "qwen2", "qwen3", "smollm3")
_FEWEST_WEIGHTS = 2**16  # a smaller matrix stays in the cache, and gains nothing from another layout


def applies(compute: Compute) -> bool:
    return compute.device.type == "cpu" and compute.dtype == torch.float32 and torch.backends.mkldnn.is_available()


def fuse_layers(model: Any) -> None:
    """Norms and gated MLPs that keep less for the backward pass, and go over their data less often."""
    for module in model.modules() if model.config.model_type in _LIKE_LLAMA else ():
        if type(module).__name__.endswith("RMSNorm"):
            module.forward = partial(_norm, module)
        elif type(module).__name__.endswith("MLP") and model.config.hidden_act == "silu":
            module.forward = partial(_mlp, module)


def transpose_storage(model: Any) -> None:
    """For a frozen model. MKL multiplies by a matrix that is stored [in, out] about a tenth faster."""
    for module in model.base_model.modules():
        if type(module) is torch.nn.Linear and module.weight.numel() >= _FEWEST_WEIGHTS:
            module.weight.data = module.weight.data.T.contiguous().T


@contextmanager
def packed_weights(model: Any) -> Iterator[None]:
    """For decoding. With few rows MKL spends most of its time rearranging the weights, so that is done once here."""
    layers = [
        m for m in model.modules() if type(m) in (torch.nn.Linear, Conv1D) and m.weight.numel() >= _FEWEST_WEIGHTS
    ]
    try:
        for layer in layers:
            weight = layer.weight.detach().T if isinstance(layer, Conv1D) else layer.weight.detach()
            packed = torch.ops.mkldnn._reorder_linear_weight(weight.contiguous(), 16)
            layer.forward = partial(_linear, weight=packed, bias=layer.bias)
        yield
    finally:
        for layer in layers:
            vars(layer).pop("forward", None)


def head_logits(head: Any, hidden: Tensor) -> Tensor:
    """MKL is slow on a matrix as tall as a vocabulary."""
    return _Head.apply(hidden, head.weight) if head.bias is None else head(hidden)


def attend_to_cache(query: Tensor, keys: Tensor, values: Tensor, visible: Tensor, scale: float | None) -> Tensor:
    """For the few queries of a decode step, two plain products beat the flash kernel."""
    scores = (query * (query.shape[-1] ** -0.5 if scale is None else scale)) @ keys.mT
    return torch.where(visible, scores, -torch.inf).softmax(-1) @ values


def _linear(inputs: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    return torch.ops.mkldnn._linear_pointwise(inputs, weight, bias, "none", [], "")


def _norm(module: Any, hidden: Tensor) -> Tensor:
    return _RMSNorm.apply(hidden, module.weight, module.variance_epsilon)


def _mlp(module: Any, hidden: Tensor) -> Tensor:
    return module.down_proj(_Gate.apply(module.gate_proj(hidden), module.up_proj(hidden)))


class _Head(torch.autograd.Function):
    @staticmethod
    def forward(context: Any, hidden: Tensor, weight: Tensor) -> Tensor:
        context.save_for_backward(hidden, weight)
        return _linear(hidden, weight)

    @staticmethod
    def backward(context: Any, gradient: Tensor) -> tuple[Tensor, Tensor | None]:
        hidden, weight = context.saved_tensors
        return gradient @ weight, gradient.T @ hidden if context.needs_input_grad[1] else None


class _RMSNorm(torch.autograd.Function):
    @staticmethod
    def forward(context: Any, hidden: Tensor, weight: Tensor, epsilon: float) -> Tensor:
        scale = (
            torch.linalg.vector_norm(hidden, dim=-1, keepdim=True).square_().div_(len(weight)).add_(epsilon).rsqrt_()
        )
        context.save_for_backward(hidden, weight, scale)
        return (hidden * scale).mul_(weight)

    @staticmethod
    def backward(context: Any, gradient: Tensor) -> tuple[Tensor, Tensor, None]:
        hidden, weight, scale = context.saved_tensors
        normed = hidden * scale
        product = gradient * normed
        along = (product @ weight)[..., None] / -len(weight)
        return (gradient * weight).addcmul_(normed, along).mul_(scale), product.flatten(0, -2).sum(0), None


class _Gate(torch.autograd.Function):
    @staticmethod
    def forward(context: Any, gate: Tensor, up: Tensor) -> Tensor:
        context.save_for_backward(gate, up)
        return torch.nn.functional.silu(gate).mul_(up)

    @staticmethod
    def backward(context: Any, gradient: Tensor) -> tuple[Tensor, Tensor]:
        gate, up = context.saved_tensors
        return torch.ops.aten.silu_backward(gradient * up, gate), torch.nn.functional.silu(gate).mul_(gradient)
