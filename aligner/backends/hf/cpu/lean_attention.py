"""Llama's attention block for a pack on CPU, with fewer passes over the queries and keys than transformers makes."""

from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor

from aligner.backends.hf.cpu.matmul import project
from aligner.backends.hf.packing import Attend

if TYPE_CHECKING:
    from transformers.models.llama.modeling_llama import LlamaAttention


def attention_forward(
    attention: "LlamaAttention",
    hidden_states: Tensor,
    position_embeddings: tuple[Tensor, Tensor],
    aligner_attend: Attend,
    **unused: object,
) -> tuple[Tensor, None]:
    projected = project(hidden_states, attention.q_proj, attention.k_proj, attention.v_proj)
    query, key, value = (states.unflatten(-1, (-1, attention.head_dim)) for states in projected)  # [1, T, heads, D]
    if hasattr(attention, "q_norm"):
        query, key = attention.q_norm(query), attention.k_norm(key)
    cos, sin = (embedding[:, :, None].float() for embedding in position_embeddings)
    query, key = (_Rope.apply(heads.float(), cos, sin).to(value.dtype) for heads in (query, key))
    query, key, value = (states.transpose(1, 2) for states in (query, key, value))
    return attention.o_proj(aligner_attend(attention.layer_idx, query, key, value, attention.scaling).flatten(2)), None


class _Rope(torch.autograd.Function):
    """The gradient of a rotation is the rotation in the other direction."""

    @staticmethod
    def forward(ctx: Any, heads: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
        ctx.save_for_backward(cos, sin)
        return _rotated(heads, cos, sin, direction=1)

    @staticmethod
    def backward(ctx: Any, grad_output: Tensor) -> tuple[Tensor, None, None]:
        cos, sin = ctx.saved_tensors
        return _rotated(grad_output, cos, sin, direction=-1), None, None


def _rotated(heads: Tensor, cos: Tensor, sin: Tensor, direction: int) -> Tensor:
    """A head's two halves turn into each other. `cos` and `sin` hold the same angles for both."""
    half = heads.shape[-1] // 2
    rotated = heads * cos
    rotated[..., :half].addcmul_(heads[..., half:], sin[..., :half], value=-direction)
    rotated[..., half:].addcmul_(heads[..., :half], sin[..., :half], value=direction)
    return rotated
