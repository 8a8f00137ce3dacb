"""Divides a replica's rows into micro-batches. The result depends only on the rows and the limits.

A micro-batch is given as a list of row indices.
"""

from bisect import bisect_left
from collections.abc import Sequence
from itertools import pairwise

import numpy as np

from aligner.backends.interfaces import Row
from aligner.distributed.world import World

Routings = Sequence[np.ndarray | None]  # each row's `routed_experts`. It may be empty if no row has any
_MIN_SHARED_PREFIX = 4  # a shorter one saves less time than its bookkeeping costs


def shared_prefix(a: np.ndarray, b: np.ndarray) -> int:
    """The length of the prefix that `b` can reuse from `a`, or 0 if that is too short to be worth sharing."""
    length = min(len(a), len(b))
    differences = np.flatnonzero(a[:length] != b[:length])
    shared = int(differences[0]) if len(differences) else length
    return shared if shared >= _MIN_SHARED_PREFIX else 0


def prefix_between(rows: Sequence[np.ndarray], routings: Routings, a: int, b: int) -> int:
    """The same for two of `rows`. Equal tokens are not shared from where they are to go through different experts."""
    length = shared_prefix(rows[a], rows[b])
    ours, theirs = (routings[a], routings[b]) if routings else (None, None)
    if ours is None or theirs is None:
        return length if ours is theirs else 0
    differences = np.flatnonzero((ours[:length] != theirs[:length]).any(axis=(1, 2)))
    return shared_prefix(rows[a][: differences[0]], rows[b]) if len(differences) else length


def packed_micro_batches(
    rows: Sequence[np.ndarray],
    max_tokens: int,
    max_rows: int | None,
    shares_prefixes: bool = True,
    routings: Routings = (),
) -> list[list[int]]:
    """Micro-batches for a model that packs rows. Rows are sorted by their tokens, so neighbours can share a prefix.

    The largest decides the peak memory, so they are made as even as their number allows. Of two, the first is filled
    instead, since its forward pass may have been computed already.
    """
    # Big-endian bytes sort in the same order as the token ids.
    order = sorted(range(len(rows)), key=lambda i: rows[i].astype(">u4").tobytes())
    prefixes = {b: prefix_between(rows, routings, a, b) if shares_prefixes else 0 for a, b in pairwise(order)}

    def filled_up_to(limit: int) -> list[list[int]]:
        micro_batches: list[list[int]] = []
        used_tokens = 0
        for i in order:
            used_tokens += len(rows[i]) - prefixes.get(i, 0)
            if not micro_batches or used_tokens > limit or len(micro_batches[-1]) == max_rows:
                micro_batches.append([])
                used_tokens = len(rows[i])
            micro_batches[-1].append(i)
        return micro_batches

    full = filled_up_to(max_tokens)
    if len(full) <= 2:
        return full
    return filled_up_to(bisect_left(range(max_tokens), True, key=lambda limit: len(filled_up_to(limit)) <= len(full)))


def padded_micro_batches(
    rows: Sequence[np.ndarray], max_tokens: int, max_rows: int | None, may_pad: bool = True
) -> list[list[int]]:
    """Micro-batches with the longest rows first. Each holds at most 5% of padding, or 32 tokens if that is more."""
    micro_batches: list[list[int]] = []
    current: list[int] = []
    width = 0
    padding = 0
    for i in sorted(range(len(rows)), key=lambda i: -len(rows[i])):
        # These describe the current micro-batch as it would be with row i in it.
        padding += width - len(rows[i])
        size = width * (len(current) + 1)
        max_padding = max(32, size // 20) if may_pad else 0
        if current and size <= max_tokens and padding <= max_padding and len(current) != max_rows:
            current.append(i)
        else:
            current = [i]
            micro_batches.append(current)
            width = len(rows[i])
            padding = 0
    return micro_batches


def paired_micro_batches(rows: Sequence[Row], max_tokens: int, max_pairs: int | None) -> list[list[int]]:
    """Rows 2i and 2i + 1 are a pair, and stay side by side."""
    widths = [max(len(a.tokens), len(b.tokens)) for a, b in zip(rows[::2], rows[1::2], strict=True)]
    micro_batches: list[list[int]] = []
    current: list[int] = []
    width = 0
    for pair in sorted(range(len(widths)), key=lambda pair: -widths[pair]):
        is_full = len(current) // 2 == max_pairs or (len(current) + 2) * width > max_tokens
        if not current or is_full:
            current = []
            micro_batches.append(current)
            width = widths[pair]
        current.extend([2 * pair, 2 * pair + 1])
    return micro_batches


def as_many_as_other_ranks(own: list[list[int]], world: World) -> list[list[int]]:
    """Collective. FSDP and expert parallelism need as many passes on every rank, so some get empty micro-batches."""
    largest_count = max(world.all_gather_dicts({world.rank: len(own)}).values())
    return own + [[] for _ in range(largest_count - len(own))]


def rows_of(rows: Sequence[Row], members: Sequence[int]) -> list[Row]:
    """An empty micro-batch runs on the first row, as a filler."""
    return [rows[i] for i in members] or [rows[0].as_filler()]
