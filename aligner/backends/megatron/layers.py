"""The layers that replace megatron-core's own, or add to them.

Shapes: T tokens of a pack, h attention heads, D channels per head.
"""

import torch
from megatron.core import tensor_parallel
from megatron.core.dist_checkpointing.mapping import ShardedStateDict
from megatron.core.packed_seq_params import PackedSeqParams
from megatron.core.process_groups_config import ProcessGroupCollection
from megatron.core.transformer import TransformerConfig
from megatron.core.transformer.utils import make_sharded_tensors_for_checkpoint
from torch import Tensor, nn

from aligner.backends.experts import RoutingHook
from aligner.backends.packed_rows import PackAttention


class PackParams(PackedSeqParams):
    """megatron-core passes this to each layer's attention. With no `qkv_format`, it treats the pack as one row."""

    def __init__(self, attention: PackAttention, routing: RoutingHook | None) -> None:
        super().__init__()
        self.attention = attention
        self.routing = routing


class PackedCoreAttention(nn.Module):
    """Causal attention within each row of a pack. Under context parallelism, each rank gathers all keys and values.

    It replaces Transformer Engine's attention too, which has no deterministic kernel for training before Hopper.
    """

    def __init__(self, config: TransformerConfig, pg_collection: ProcessGroupCollection, **_: object) -> None:
        super().__init__()
        self._context_group = pg_collection.cp

    def forward(
        self, query: Tensor, key: Tensor, value: Tensor, *_: object, packed_seq_params: PackParams, **__: object
    ) -> Tensor:
        """Collective. From three tensors [T, 1, h, D] to [T, 1, h * D]."""
        if self._context_group.size() > 1:
            # The backward pass of this gather is a reduce-scatter, which is what the gradients need.
            gathered = tensor_parallel.gather_from_sequence_parallel_region(
                torch.cat([key, value], -1), group=self._context_group
            )
            key, value = gathered.chunk(2, -1)
        query, key, value = (states.permute(1, 2, 0, 3) for states in (query, key, value))
        return packed_seq_params.attention(0, query, key, value, None).transpose(0, 1).flatten(2)


class SequenceParallelRMSNorm(nn.RMSNorm):
    """megatron-core's wrapper of torch's norm refuses sequence parallelism.

    All that the norm needs for it is the tag that makes megatron-core sum the weight's gradient over the ranks.
    """

    def __init__(self, config: TransformerConfig, hidden_size: int, eps: float) -> None:
        super().__init__(hidden_size, eps, dtype=config.params_dtype)
        self.weight.sequence_parallel = config.sequence_parallel  # type: ignore[attr-defined]


class ReplicatedHead(nn.Linear):
    """A reward or value head. Every tensor-parallel rank has all of it."""

    def __init__(self, hidden_size: int, attributes: int, dtype: torch.dtype, groups: ProcessGroupCollection) -> None:
        super().__init__(hidden_size, attributes, bias=False, dtype=dtype)
        self._groups = groups

    def sharded_state_dict(self, prefix: str = "", *_: object, **__: object) -> ShardedStateDict:
        state = make_sharded_tensors_for_checkpoint(
            {"weight": self.weight}, prefix, tp_group=self._groups.tp, dp_cp_group=self._groups.dp_cp
        )
        # If it shared the LM head's key, either head could be loaded from a checkpoint of the other.
        state[f"{prefix}weight"].key = "score.weight"
        return state
