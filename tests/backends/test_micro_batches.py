import numpy as np
from hypothesis import given
from hypothesis import strategies as st

from aligner.backends.micro_batches import packed_micro_batches, padded_micro_batches
from aligner.backends.packed_rows import PackedRows


@given(st.lists(st.lists(st.integers(0, 1), min_size=1, max_size=80), min_size=1, max_size=30), st.integers(80, 400))
def test_micro_batches_hold_every_row_once_within_their_budget(lists, budget):
    rows = [np.array(row) for row in lists]
    packed = packed_micro_batches(rows, budget, max_rows=5)
    padded = padded_micro_batches(rows, budget, max_rows=5)
    for micro_batches in (packed, padded):
        assert sorted(i for members in micro_batches for i in members) == list(range(len(rows)))
        assert max(map(len, micro_batches)) <= 5
    for members in packed:
        assert len(PackedRows([rows[i] for i in members]).tokens) <= budget
    for members in padded:
        lengths = [len(rows[i]) for i in members]
        assert max(lengths) * len(lengths) <= min(budget, sum(lengths) + 32)


def test_micro_batches_are_even_unless_there_are_only_two():
    rows = [np.full(10, i) for i in range(12)]
    assert [len(members) for members in packed_micro_batches(rows, 55, None)] == [4, 4, 4]
    assert [len(members) for members in packed_micro_batches(rows, 105, None)] == [10, 2]
