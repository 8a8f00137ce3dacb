"""Lays rows end to end with no padding between them, and attends within each of them."""

from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from aligner.backends.micro_batches import Routings, prefix_between
from aligner.backends.row_attention import RowAttention
from aligner.to_device import to_device


class PackedRows:
    """A row that shares a prefix with the previous row leaves it out, and attends to it there."""

    def __init__(self, rows: Sequence[np.ndarray], multiple: int = 1, routings: Routings = ()) -> None:
        """If need be, a last row of zeros makes the pack's length a multiple of `multiple`."""
        prefixes = [prefix_between(rows, routings, i - 1, i) if i else 0 for i in range(len(rows))]
        if padding := (sum(prefixes) - sum(map(len, rows))) % multiple:
            rows = [*rows, np.zeros(padding, rows[0].dtype)]
            prefixes.append(0)
        self.indices: list[np.ndarray] = []  # for each row, where each of its tokens is in the pack
        self.own_spans: list[range] = []  # for each row, where its tokens after the prefix are
        size = 0
        for row, prefix in zip(rows, prefixes, strict=True):
            span = range(size, size + len(row) - prefix)
            shared = self.indices[-1][:prefix] if prefix else np.arange(0)
            self.indices.append(np.concatenate([shared, np.arange(span.start, span.stop)]))
            self.own_spans.append(span)
            size = span.stop
        with_prefixes = list(zip(rows, prefixes, strict=True))
        self.tokens = np.concatenate([row[prefix:] for row, prefix in with_prefixes])
        self.positions = np.concatenate([np.arange(prefix, len(row)) for row, prefix in with_prefixes])

    def indices_from(self, firsts: Sequence[int]) -> np.ndarray:
        """Where each row's tokens are, from its position in `firsts` on."""
        return np.concatenate([self.indices[i][first:] for i, first in enumerate(firsts)])


class PackAttention:
    """Causal attention over a pack. Under context parallelism, a rank has only some queries, and gathers all keys."""

    def __init__(
        self,
        pack: PackedRows,
        device: torch.device,
        query_spans: Sequence[range] | None = None,
        key_places: np.ndarray | None = None,
    ) -> None:
        """`key_places` says where each of the pack's tokens is among the keys, if those are in another order."""
        query_lengths = []
        keys_by_row = []
        for span in query_spans or [range(len(pack.tokens))]:
            for indices, own in zip(pack.indices, pack.own_spans, strict=True):
                # A row that lies wholly inside the previous one has no tokens of its own, and so no queries.
                if queries := range(max(span.start, own.start), min(span.stop, own.stop)):
                    query_lengths.append(len(queries))
                    keys_by_row.append(indices[: len(indices) - (own.stop - queries.stop)])
        self._attention = RowAttention(query_lengths, [len(keys) for keys in keys_by_row], causal=True, device=device)
        keys = np.concatenate(keys_by_row)
        if key_places is not None:
            keys = key_places[keys]
        is_in_place = np.array_equal(keys, np.arange(len(pack.tokens)))
        self._key_indices = None if is_in_place else to_device(keys, device)

    def __call__(self, layer: int, query: Tensor, key: Tensor, value: Tensor, scale: float | None) -> Tensor:
        """From the query [1, heads, T, D], and the key and value [1, kv heads, S, D], to [1, T, heads, D]."""
        return self._attention(query, self._by_row(key), self._by_row(value), scale)

    def _by_row(self, states: Tensor) -> Tensor:
        """Each row's keys or values in one piece, with a copy of any prefix that it shares."""
        if self._key_indices is None:
            return states
        return states.transpose(1, 2).index_select(1, self._key_indices).transpose(1, 2)
