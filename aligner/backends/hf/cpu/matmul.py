"""Linear layers on CPU, for training and for decoding."""

from collections.abc import Callable, Container, Iterable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any, TypeAlias

import torch
from torch import Tensor, nn
from transformers import PreTrainedModel
from transformers.pytorch_utils import Conv1D

from aligner.backends import cpu_products
from aligner.backends.cpu_products import onednn_linear, product, product_dtype, sum_of_products, weight_gradient

LinearLayer: TypeAlias = nn.Linear | Conv1D  # GPT-2's Conv1D is a linear layer that stores its weight as [in, out]
_MIN_WEIGHTS = 2**16  # a smaller matrix stays in the processor's cache, and gains nothing from another layout
_BATCH_SIZE_HINT = 16  # oneDNN chooses a prepacked weight's layout for inputs with this many rows


def speed_up_layers(model: PreTrainedModel, frozen: bool) -> None:
    for layer in filter(_is_large, _linear_layers(model.base_model)):
        if cpu_products.prefers_onednn():
            layer.forward = partial(_onednn_forward, layer)  # type: ignore[method-assign]
        elif frozen and type(layer) is nn.Linear:  # MKL is a tenth faster on a matrix that is stored [in, out]
            layer.weight.data = layer.weight.data.T.contiguous().T


def project(inputs: Tensor, *layers: nn.Module) -> tuple[Tensor, ...]:
    """Each layer's output for the same inputs. Plain layers share one cast of the inputs, and one gradient for them."""
    if not torch.is_grad_enabled() or any(type(layer) is not nn.Linear or layer.bias is not None for layer in layers):
        return tuple(layer(inputs) for layer in layers)
    weights = [layer.get_parameter("weight") for layer in layers]
    dtype = product_dtype(weights[0])
    return _Projections.apply(inputs.to(dtype), *(weight.to(dtype) for weight in weights))


class PrepackedLinear:
    """A linear layer for decoding. With few rows, most time goes into rearranging the weight, so this does it once."""

    def __init__(self, weight: Tensor, bias: Tensor | None, dtype: torch.dtype) -> None:
        self._weight = torch.ops.mkldnn._reorder_linear_weight(weight.detach().to(dtype).contiguous(), _BATCH_SIZE_HINT)
        self._bias = None if bias is None else bias.to(dtype)
        self._dtype = dtype

    def __call__(self, inputs: Tensor) -> Tensor:
        if inputs.dtype != self._dtype:
            inputs = inputs.to(self._dtype)
        return onednn_linear(inputs, self._weight, self._bias)


@contextmanager
def prepacked_weights(model: nn.Module, dtype: torch.dtype, skip: Container[nn.Module]) -> Iterator[None]:
    """Inside the block, the linear layers that are large or need a cast use prepacked copies of their weights."""
    candidates = [layer for layer in _linear_layers(model) if layer not in skip]
    layers = [layer for layer in candidates if _is_large(layer) or layer.weight.dtype != dtype]
    with replaced_forwards(layers, lambda layer: PrepackedLinear(_weight(layer), layer.bias, dtype)):
        yield


@contextmanager
def replaced_forwards(layers: Iterable[Any], make_forward: Callable[[Any], Callable[..., object]]) -> Iterator[None]:
    """Inside the block, each layer's forward method is `make_forward(layer)`."""
    originals = {layer: layer.forward for layer in layers}
    try:
        for layer in originals:
            layer.forward = make_forward(layer)
        yield
    finally:
        for layer, forward in originals.items():
            layer.forward = forward


def _linear_layers(model: PreTrainedModel) -> list[LinearLayer]:
    return [module for module in model.modules() if type(module) in (nn.Linear, Conv1D)]


def _is_large(layer: LinearLayer) -> bool:
    return layer.weight.numel() >= _MIN_WEIGHTS


def _weight(layer: LinearLayer) -> Tensor:
    """The layer's weight as [out, in]."""
    return layer.weight.T if isinstance(layer, Conv1D) else layer.weight


def _onednn_forward(layer: LinearLayer, inputs: Tensor) -> Tensor:
    return _OneDNNLinear.apply(inputs, _weight(layer), layer.bias)


class _OneDNNLinear(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, inputs: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        needs_grad_weight = ctx.needs_input_grad[1]
        ctx.save_for_backward(inputs if needs_grad_weight else None, weight)
        return onednn_linear(inputs, weight, bias)

    @staticmethod
    def backward(ctx: Any, grad_output: Tensor) -> tuple[Tensor | None, ...]:
        inputs, weight = ctx.saved_tensors
        needs_grad_inputs, needs_grad_weight, needs_grad_bias = ctx.needs_input_grad
        grad_weight = None
        if needs_grad_weight:  # it gets the weight's memory layout, or autograd would copy it
            if weight.is_contiguous():
                grad_weight = weight_gradient(grad_output, inputs)
            else:
                grad_weight = weight_gradient(inputs, grad_output).T
        grad_bias = grad_output.flatten(0, -2).sum(0) if needs_grad_bias else None
        grad_inputs = product(grad_output, weight) if needs_grad_inputs else None
        return grad_inputs, grad_weight, grad_bias


class _Projections(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, inputs: Tensor, *weights: Tensor) -> tuple[Tensor, ...]:
        ctx.save_for_backward(inputs if any(ctx.needs_input_grad[1:]) else None, *weights)
        return tuple(product(inputs, weight.T) for weight in weights)

    @staticmethod
    def backward(ctx: Any, *grad_outputs: Tensor) -> tuple[Tensor | None, ...]:
        inputs, *weights = ctx.saved_tensors
        grad_inputs = sum_of_products([grad.flatten(0, -2) for grad in grad_outputs], weights)
        grad_weights = [
            weight_gradient(grad, inputs) if needed else None
            for grad, needed in zip(grad_outputs, ctx.needs_input_grad[1:], strict=True)
        ]
        return grad_inputs.unflatten(0, grad_outputs[0].shape[:-1]), *grad_weights
