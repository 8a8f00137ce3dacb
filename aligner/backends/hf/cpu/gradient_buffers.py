"""Keeps each weight's gradient at one address, for a model on one CPU rank.

Gradients that are allocated anew land among the activations, and outlive them. The gaps between them are then too small
for the next micro-batch, and the process grows. A weight with no gradient still has `grad` None.
"""

import torch
from torch import Tensor, nn
from transformers import PreTrainedModel

_BUFFER = "aligner_gradient"  # the attribute in which a weight carries its buffer


def install(model: PreTrainedModel) -> None:
    for weight in model.parameters():
        if weight.requires_grad:
            setattr(weight, _BUFFER, torch.empty_like(weight))
            weight.register_post_accumulate_grad_hook(_move_to_buffer)
    for module in model.modules():
        if type(module) is nn.Embedding:
            module.sparse = True  # or each micro-batch would allocate a gradient as large as the whole table


def kept_gradient(weight: Tensor) -> Tensor | None:
    """The weight's `grad`, for a backward pass to add to in place. None for a weight that has no buffer."""
    if not hasattr(weight, _BUFFER):
        return None
    if weight.grad is None:
        weight.grad = getattr(weight, _BUFFER).zero_()
    return weight.grad


def _move_to_buffer(weight: Tensor) -> None:
    buffer = getattr(weight, _BUFFER)
    if weight.grad is not None and weight.grad is not buffer:
        weight.grad = buffer.zero_().add_(weight.grad) if weight.grad.is_sparse else buffer.copy_(weight.grad)
