"""Runs many sequences as one long row with no padding. Each token attends only within its own sequence.

Packing by `position_ids` alone is silently wrong as soon as a mask or a cache is present. So the model gets an
attention function of ours, which knows the boundaries between the sequences.
"""

from collections.abc import Callable

import numpy as np
from torch import Tensor, nn
from transformers import AttentionInterface, PreTrainedModel

from aligner.backends.experts import RoutingHook
from aligner.models.architectures import architecture_of
from aligner.models.length_effects import rope_switches
from aligner.models.model_files import ModelFiles
from aligner.to_device import to_device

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


def packed_forward(
    model: PreTrainedModel,
    tokens: np.ndarray,
    positions: np.ndarray,
    attend: Attend,
    routing: RoutingHook | None = None,
) -> Tensor:
    """The last hidden states, [T, H]."""
    input_ids = to_device(tokens, model.device)[None]
    position_ids = to_device(positions, model.device)[None]
    outputs = model.base_model(
        input_ids=input_ids, position_ids=position_ids, use_cache=False, aligner_attend=attend, aligner_routing=routing
    )
    return outputs.last_hidden_state[0]
