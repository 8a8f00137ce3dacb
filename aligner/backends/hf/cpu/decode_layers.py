"""Llama's layers, fused for decoding on CPU. There, the number of operations costs as much as their arithmetic."""

from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from typing import TYPE_CHECKING

import torch
from torch import Tensor, nn
from torch.nn.functional import silu
from transformers import PreTrainedModel
from transformers.modeling_outputs import BaseModelOutput

from aligner.backends.hf.cpu.matmul import PrepackedLinear, prepacked_weights, replaced_forwards
from aligner.backends.hf.packing import Attend
from aligner.models.architectures import architecture_of

if TYPE_CHECKING:
    from transformers.models.llama.modeling_llama import LlamaDecoderLayer, LlamaModel


@contextmanager
def prepared_for_decoding(model: PreTrainedModel, dtype: torch.dtype) -> Iterator[None]:
    """Inside the block, the layers that can be fused are fused. The other linear layers get prepacked weights."""
    layers = _fusable_layers(model)
    fused_projections = {projection for layer in layers for projection in _qkv(layer) + _gate_and_up(layer)}
    fuse = partial(_FusedLayer, rope=_PairedRope(), dtype=dtype)
    with (
        replaced_forwards(layers, fuse),
        replaced_forwards([model.base_model] if layers else [], lambda base: partial(_through_layers, base)),
        prepacked_weights(model, dtype, skip=fused_projections),
        # This makes each operation cheaper. Without prepacked weights, it would have autocast cast them for each token.
        torch.inference_mode(),
    ):
        yield


def _through_layers(
    base: "LlamaModel", input_ids: Tensor, position_ids: Tensor, aligner_attend: Attend, **unused: object
) -> BaseModelOutput:
    """The model's forward method, without its work on masks, caches and hooks."""
    hidden = base.embed_tokens(input_ids)
    embeddings = base.rotary_emb(hidden, position_ids)
    for layer in base.layers:
        hidden = layer.forward(
            hidden, attention_mask=None, position_embeddings=embeddings, aligner_attend=aligner_attend
        )
    return BaseModelOutput(last_hidden_state=base.norm(hidden))


def _fusable_layers(model: PreTrainedModel) -> list["LlamaDecoderLayer"]:
    """A layer cannot be fused if one of the projections to be joined has an adapter."""
    if not architecture_of(model.config).fast_decoding or model.config.hidden_act != "silu":
        return []
    return [
        layer
        for layer in model.base_model.layers
        if all(type(projection) is nn.Linear for projection in _qkv(layer) + _gate_and_up(layer))
    ]


def _qkv(layer: "LlamaDecoderLayer") -> list[nn.Linear]:
    return [layer.self_attn.q_proj, layer.self_attn.k_proj, layer.self_attn.v_proj]


def _gate_and_up(layer: "LlamaDecoderLayer") -> list[nn.Linear]:
    return [layer.mlp.gate_proj, layer.mlp.up_proj]


def _fuse(projections: list[nn.Linear], dtype: torch.dtype, order: Tensor | None = None) -> PrepackedLinear:
    """One matrix product for projections that read the same input, with its outputs in this order."""

    def joined(parts: list[Tensor]) -> Tensor:
        return torch.cat(parts) if order is None else torch.cat(parts).index_select(0, order)

    bias = None if projections[0].bias is None else joined([projection.bias for projection in projections])
    return PrepackedLinear(joined([projection.weight for projection in projections]), bias, dtype)


class _Norm:
    """An RMSNorm in four operations, in float32."""

    def __init__(self, weight: Tensor, epsilon: float) -> None:
        width = weight.shape[-1]
        self._weight = weight.float() * width**0.5
        self._smallest_length = torch.tensor((width * epsilon) ** 0.5)

    def __call__(self, hidden: Tensor) -> Tensor:
        length = torch.linalg.vector_norm(hidden, dim=-1, keepdim=True, dtype=torch.float32)
        return (hidden * self._weight).div_(length.hypot_(self._smallest_length))


class _PairedRope:
    """RoPE as one complex product. That needs each pair of components side by side, where the model has two halves.

    Queries and keys are reordered alike, so their products do not change. The cache then holds reordered keys.
    """

    def __init__(self) -> None:
        self._cos: Tensor | None = None
        self._rotations = torch.empty(0)

    @staticmethod
    def paired(heads: Tensor) -> Tensor:
        return heads.unflatten(-1, (2, -1)).mT.flatten(-2)

    def apply_in_place(self, heads: Tensor, position_embeddings: tuple[Tensor, Tensor]) -> None:
        cos, sin = position_embeddings
        if cos is not self._cos:  # all the layers of a step get the same
            self._cos = cos
            self._rotations = torch.complex(cos.float(), sin.float())[:, :, None, : cos.shape[-1] // 2]
        heads.view(torch.complex64).mul_(self._rotations)


class _FusedLayer:
    """Takes the place of a decoder layer's forward method."""

    def __init__(self, layer: "LlamaDecoderLayer", rope: _PairedRope, dtype: torch.dtype) -> None:
        epsilon = layer.input_layernorm.variance_epsilon
        self._attention_norm = _Norm(layer.input_layernorm.weight, epsilon)
        self._attention = _FusedAttention(layer, rope, dtype)
        self._mlp_norm = _Norm(layer.post_attention_layernorm.weight, epsilon)
        self._gate_and_up = _fuse(_gate_and_up(layer), dtype)
        self._down_proj = layer.mlp.down_proj

    def __call__(
        self, hidden: Tensor, position_embeddings: tuple[Tensor, Tensor], aligner_attend: Attend, **unused: object
    ) -> Tensor:
        hidden = hidden + self._attention(self._attention_norm(hidden), position_embeddings, aligner_attend)
        gate, up = self._gate_and_up(self._mlp_norm(hidden)).chunk(2, dim=-1)
        return hidden.add_(self._down_proj(silu(gate, inplace=True) * up))


class _FusedAttention:
    def __init__(self, layer: "LlamaDecoderLayer", rope: _PairedRope, dtype: torch.dtype) -> None:
        attention = layer.self_attn
        self._rope = rope
        self._o_proj = attention.o_proj
        self._dtype = dtype
        self._layer_index = attention.layer_idx
        self._scale = attention.scaling
        self._head_size = attention.head_dim
        self._heads = [len(projection.weight) // self._head_size for projection in _qkv(layer)]
        query_heads, key_heads, _ = self._heads
        self._rotated_heads = query_heads + key_heads
        order = torch.arange(sum(self._heads) * self._head_size).view(-1, self._head_size)
        order[: self._rotated_heads] = rope.paired(order[: self._rotated_heads])
        self._qkv = _fuse(_qkv(layer), dtype, order.flatten())
        self._head_norm = None
        if hasattr(attention, "q_norm"):
            weights = [attention.q_norm.weight] * query_heads + [attention.k_norm.weight] * key_heads
            self._head_norm = _Norm(rope.paired(torch.stack(weights)), attention.q_norm.variance_epsilon)

    def __call__(self, hidden: Tensor, position_embeddings: tuple[Tensor, Tensor], attend: Attend) -> Tensor:
        heads = self._qkv(hidden).float().view(1, hidden.shape[1], -1, self._head_size)  # [1, T, all heads, D]
        rotated = heads[:, :, : self._rotated_heads]
        if self._head_norm:
            rotated.copy_(self._head_norm(rotated))
        self._rope.apply_in_place(rotated, position_embeddings)
        query, key, value = heads.transpose(1, 2).split_with_sizes(self._heads, dim=1)
        return self._o_proj(attend(self._layer_index, query, key, value, self._scale).flatten(2).to(self._dtype))
