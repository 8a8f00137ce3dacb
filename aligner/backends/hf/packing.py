"""Runs many sequences as one long row with no padding. Each token attends only within its own sequence.

Packing by `position_ids` alone is silently wrong as soon as a mask or a cache is present. So the model gets an
attention function of ours, which knows the boundaries between the sequences.
"""

from collections.abc import Callable, Sequence

import numpy as np
import torch
from torch import Tensor, nn
from transformers import AttentionInterface, PreTrainedModel

from aligner.backends.hf.row_attention import RowAttention
from aligner.backends.micro_batches import shared_prefix
from aligner.models.architectures import architecture_of
from aligner.models.length_effects import rope_switches
from aligner.models.model_files import ModelFiles

# (layer, query [1, heads, T, D], key and value [1, kv heads, T, D], scale) -> [1, T, heads, D]
Attend = Callable[[int, Tensor, Tensor, Tensor, float | None], Tensor]
_ATTENTION_NAME = "aligner_packed"


def packed_attention(files: ModelFiles) -> str | None:
    """The `attn_implementation` to load the model with, or None if the model cannot be packed."""
    needed = "causal" if files.is_decoder else "bidirectional"
    if architecture_of(files.config).packing != needed:
        return None
    window = getattr(files.config, "sliding_window", None)
    if window is not None and window < files.context_length:  # our attention has no sliding window
        return None
    if rope_switches(files.config, files.context_length):  # rows with other RoPE factors could not share a prefix
        return None
    AttentionInterface.register(_ATTENTION_NAME, _attention)
    return _ATTENTION_NAME


def _attention(
    module: nn.Module,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    mask: Tensor | None,
    *,
    aligner_attend: Attend,
    scaling: float | None = None,
    **unused: object,
) -> tuple[Tensor, None]:
    """transformers calls this in each layer, and passes on the `aligner_attend` that the model was called with."""
    # Under autocast, RoPE leaves the query and the key in float32.
    query = query.to(value.dtype)
    key = key.to(value.dtype)
    layer = getattr(module, "layer_idx", 0)
    return aligner_attend(layer, query, key, value, scaling), None


def packed_forward(model: PreTrainedModel, tokens: np.ndarray, positions: np.ndarray, attend: Attend) -> Tensor:
    """The last hidden states, [T, H]."""
    input_ids = torch.as_tensor(tokens, device=model.device)[None]
    position_ids = torch.as_tensor(positions, device=model.device)[None]
    outputs = model.base_model(input_ids=input_ids, position_ids=position_ids, use_cache=False, aligner_attend=attend)
    return outputs.last_hidden_state[0]


class PackedRows:
    """Rows laid end to end. A row that shares a prefix with the previous row leaves it out, and attends to it there."""

    def __init__(self, rows: Sequence[np.ndarray], device: torch.device) -> None:
        self.indices: list[np.ndarray] = []  # for each row, where each of its tokens is in the pack
        prefix_lengths = []
        size = 0
        for i, row in enumerate(rows):
            prefix = shared_prefix(rows[i - 1], row) if i else 0
            indices = np.arange(size, size + len(row) - prefix)
            size += len(indices)
            if prefix:
                indices = np.concatenate([self.indices[-1][:prefix], indices])
            self.indices.append(indices)
            prefix_lengths.append(prefix)
        with_prefixes = list(zip(rows, prefix_lengths, strict=True))
        self.tokens = np.concatenate([row[prefix:] for row, prefix in with_prefixes])
        self.positions = np.concatenate([np.arange(prefix, len(row)) for row, prefix in with_prefixes])
        # A row that lies wholly inside the previous one has no tokens of its own, and so no queries.
        own_lengths = [len(row) - prefix for row, prefix in with_prefixes]
        attending = [indices for indices, length in zip(self.indices, own_lengths, strict=True) if length]
        query_lengths = [length for length in own_lengths if length]
        self._attention = RowAttention(query_lengths, [len(row) for row in attending], causal=True, device=device)
        self._key_indices: Tensor | None = None
        if any(prefix_lengths):
            self._key_indices = torch.as_tensor(np.concatenate(attending), device=device)

    def attend(self, layer: int, query: Tensor, key: Tensor, value: Tensor, scale: float | None) -> Tensor:
        return self._attention(query, self._with_prefixes(key), self._with_prefixes(value), scale)

    def _with_prefixes(self, states: Tensor) -> Tensor:
        """Keys or values [1, heads, T, D], with a copy of each shared prefix in front of its row."""
        if self._key_indices is None:
            return states
        return states.transpose(1, 2).index_select(1, self._key_indices).transpose(1, 2)
