"""Divides a batch among the replicas, so that each is sent only its own rows."""

from collections.abc import Iterable, Sequence
from dataclasses import replace

import numpy as np
from torch import Tensor

from aligner.backends.interfaces import Loss, Row


class BatchShares:
    """A replica with no rows gets the batch's first as a filler, because it must take part in the collectives."""

    def __init__(self, rows: Sequence[Row], replicas: int, pairs: bool = False) -> None:
        """With `pairs`, rows 2i and 2i + 1 stay side by side."""
        unit = 2 if pairs else 1
        lengths = [max(len(row.tokens) for row in rows[i : i + unit]) for i in range(0, len(rows), unit)]
        self._members = [
            [unit * i + offset for i in share for offset in range(unit)] for share in _balanced(lengths, replicas)
        ]
        rows = [replace(row, batch_share=1 / len(rows)) for row in rows]
        fillers = [row.as_filler() for row in rows[:unit]]
        self.rows = [[rows[i] for i in members] or fillers for members in self._members]

    def losses(self, loss: Loss) -> list[Loss]:
        if len(self._members) == 1:
            return [loss]
        return [loss.for_rows(members) if members else _FillerLoss() for members in self._members]

    def joined(self, outputs: Iterable[dict[int, np.ndarray]]) -> dict[int, np.ndarray]:
        """From each replica's outputs by its own row indices, to all of them by their indices in the batch."""
        by_replica = zip(self._members, outputs, strict=True)
        return {members[i]: output for members, own in by_replica if members for i, output in own.items()}

    def in_order(self, outputs: Iterable[Sequence[np.ndarray]]) -> list[np.ndarray]:
        """The same, where each replica has an output for every one of its rows."""
        joined = self.joined(dict(enumerate(own)) for own in outputs)
        return [joined[i] for i in range(len(joined))]


class _FillerLoss:
    def __call__(self, outputs: Tensor, rows: Sequence[int]) -> Tensor:
        return 0 * outputs.sum()

    def for_rows(self, rows: Sequence[int]) -> "_FillerLoss":
        return self


def _balanced(lengths: Sequence[int], replicas: int) -> list[list[int]]:
    """Indices for each replica. The longest one left goes to the replica that has the fewest tokens."""
    shares: list[list[int]] = [[] for _ in range(replicas)]
    token_counts = [0] * replicas
    for i in sorted(range(len(lengths)), key=lambda i: -lengths[i]):
        replica = token_counts.index(min(token_counts))
        shares[replica].append(i)
        token_counts[replica] += lengths[i]
    return [sorted(share) for share in shares]
