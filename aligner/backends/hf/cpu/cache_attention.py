"""Attention to the KV cache on CPU, for rows that each have one new token.

Matrix products with so few rows run at a fifth of the memory's speed. Both products are weighted sums of short vectors,
which `embedding_bag` computes at that speed. It also takes any addresses, so rows with the same prompt read one copy.
"""

import math

import numpy as np
import torch
from torch import Tensor

_BLOCK = 64  # positions whose scores are one vector


def cache_length(tokens: int) -> int:
    """Whole blocks. With a multiple of four, the vectors of a sum would compete for a few sets of the L1 cache."""
    blocks = math.ceil(tokens / _BLOCK)
    return _BLOCK * (blocks if blocks % 4 else blocks + 1)


def new_cache(slots: int, kv_heads: int, length: int, head_size: int) -> tuple[Tensor, Tensor]:
    """Keys and values, each [slots, kv heads, length or more, D]. In memory, the keys have the positions last."""
    keys = torch.zeros(slots, kv_heads, head_size, cache_length(length)).mT
    return keys, torch.zeros(keys.shape)


class CacheAttention:
    """For one decode step. Every layer has the same shapes, and so the same addresses."""

    def __init__(self, keys: Tensor, heads: int, lengths: np.ndarray, sources: np.ndarray, shared: np.ndarray) -> None:
        """Row i attends to `lengths[i]` positions. It reads the first `shared[i]` of them from slot `sources[i]`."""
        _, kv_heads, capacity, head_size = keys.shape
        self._last_positions = (np.arange(len(lengths)), slice(None), lengths - 1)
        self._width = int(lengths.max())
        self._blocks = math.ceil(self._width / _BLOCK)
        positions = np.arange(self._blocks * _BLOCK)
        visible = positions[: self._width] < lengths[:, None, None]
        self._mask = torch.from_numpy(np.where(visible, np.float32(0), -np.float32("inf")))
        # Past its end, a row reads its last position again, which costs no traffic, and gives it no weight.
        positions = np.minimum(positions, lengths[:, None] - 1)[:, None]
        slots = np.where(
            positions < shared[:, None, None], sources[:, None, None], np.arange(len(lengths))[:, None, None]
        )
        planes = slots * kv_heads + np.arange(kv_heads)[:, None]  # [rows, kv heads, positions], into [slots * kv heads]
        group = heads // kv_heads
        self._values = _Sums((planes * capacity + positions)[:, :, None, : self._width], group)
        block_ends = np.s_[:, :, None, _BLOCK - 1 :: _BLOCK, None]  # a block is shared if its last position is
        components = planes[block_ends] * head_size + np.arange(head_size)  # [rows, kv heads, 1, blocks, D]
        self._keys = _Sums(components * (capacity // _BLOCK) + positions[block_ends] // _BLOCK, group)

    def store(self, cache: Tensor, states: Tensor) -> None:
        """Put [1, kv heads, rows, D] at each row's last position. For such small copies, numpy is twice as fast."""
        cache.numpy()[self._last_positions] = states.numpy()[0].swapaxes(0, 1)

    def __call__(self, query: Tensor, keys: Tensor, values: Tensor, scale: float | None) -> Tensor:
        """From the query [1, heads, rows, D] to [1, rows, heads, D]."""
        _, heads, rows, head_size = query.shape
        query_by_block = query.numpy().swapaxes(0, 2).repeat(self._blocks, axis=2)  # [rows, heads, blocks, D]
        scores = self._keys(keys.mT.view(-1, _BLOCK), torch.from_numpy(query_by_block))
        scores = scores.view(rows, heads, -1).narrow(2, 0, self._width)
        scores = torch.add(self._mask, scores, alpha=head_size**-0.5 if scale is None else scale)
        return self._values(values.view(-1, head_size), scores.softmax(-1)).view(1, rows, heads, head_size)


class _Sums:
    """Weighted sums of a table's rows. The last axis of `indices` lists the rows of one sum."""

    def __init__(self, indices: np.ndarray, group: int) -> None:
        """The third axis is repeated for each of the `group` query heads that share a key head."""
        indices = indices.repeat(group, axis=2)
        self._indices = torch.from_numpy(indices.ravel())
        self._offsets = torch.arange(0, indices.size, indices.shape[-1])

    def __call__(self, table: Tensor, weights: Tensor) -> Tensor:
        return torch.embedding_bag(table, self._indices, self._offsets, per_sample_weights=weights.view(-1))[0]
