from dataclasses import fields, replace

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from aligner.errors import UserError
from aligner.rollouts.rollout import Rollout
from aligner.storage.dumps import FIELDS, RolloutDumps
from tests.support.processes import ROOT

PLAIN = Rollout(3, "é\x00", "\x1b[2J", np.array([1, 2, 3]), 1, True, 0, np.array([-0.1, -0.7], np.float32))
FULL = replace(
    PLAIN,
    group=1,
    source="é.jsonl",
    row=7,
    finish_reason="max_turns",
    mask=np.array([True, False]),
    turns=2,
    turn_rewards=np.array([0.1, -1], np.float32),
    turn_lengths=np.array([1, 0]),
    messages='[{"role": "user", "content": "é"}]',
    cut_turns=1,
    cut_observations=2,
    tool_calls=3,
    errors=0,
    reward=0.5,
    reward_parts={"b": 0.1, "a/key": 1e-300},
)


def test_a_dump_holds_every_field_and_reads_back_to_the_bit(tmp_path):
    assert set(FIELDS) == {field.name for field in fields(Rollout)}
    written = [FULL, replace(FULL, reward_parts={}), PLAIN]
    RolloutDumps(tmp_path).write(1, written)
    for read, rollout in zip(RolloutDumps(tmp_path).read(1), written, strict=True):
        for field in FIELDS:
            expected = rollout.sampled if field == "mask" else getattr(rollout, field)
            np.testing.assert_array_equal(getattr(read, field), expected, strict=True)


def test_long_routings_get_row_groups_of_their_own(tmp_path):
    """In one row group, a step's gigabyte of experts would take 15 to write or to read."""
    experts = np.random.default_rng(0).integers(128, size=(2, 2, 2**21), dtype=np.uint8)
    written = [replace(FULL, routed_experts=experts[0]), PLAIN, replace(FULL, routed_experts=experts[1])]
    dumps = RolloutDumps(tmp_path)
    dumps.write(1, written)
    assert pq.read_metadata(dumps.path(1)).num_row_groups == 3
    for read, rollout in zip(dumps.read(1), written, strict=True):
        np.testing.assert_array_equal(read.routed_experts, rollout.routed_experts, strict=True)


def test_format_1_gives_null_where_it_does_not_say(tmp_path):
    old = RolloutDumps(ROOT / "tests/fixtures/format_1/run/actor/rollouts")
    new = RolloutDumps(tmp_path)
    new.write(1, old.read(1) + old.read(2))
    before = [row for step in (1, 2) for row in pq.read_table(old.path(step)).to_pylist()]
    assert {row["finished"] for row in before} == {True, False}
    unsaid = (
        "group",
        "source",
        "row",
        "reward_parts",
        "messages",
        "cut_turns",
        "cut_observations",
        "tool_calls",
        "errors",
    )
    for row, migrated in zip(before, pq.read_table(new.path(1)).to_pylist(), strict=True):
        assert migrated == row | dict.fromkeys(unsaid) | {
            "finish_reason": None if row["finished"] else "length",
            "mask": [True] * len(row["logprobs"]),
            "turns": 1,
            "turn_rewards": [],
            "turn_lengths": [],
        }


def test_unknown_columns_are_ignored_and_optional_ones_may_be_null(tmp_path):
    dumps = RolloutDumps(tmp_path)
    dumps.write(1, [FULL])
    optional = ["mask", "turns", "turn_rewards", "values"]
    table = pq.read_table(dumps.path(1)).drop_columns(optional)
    for name in [*optional, "routed_experts"]:
        table = table.append_column(name, pa.nulls(1))
    pq.write_table(table, dumps.path(1))
    (read,) = dumps.read(1)
    assert (read.sampled_length, read.turns, len(read.turn_rewards), len(read.values)) == (2, 1, 0, 0)


def test_a_damaged_or_newer_dump_is_named(tmp_path):
    dumps = RolloutDumps(tmp_path)
    dumps.write(1, [FULL], {"format_version": 3})
    with pytest.raises(UserError, match="format version 3"):
        dumps.read(1)
    dumps.path(1).write_bytes(dumps.path(1).read_bytes()[:-20])
    dumps.write(2, [FULL])
    pq.write_table(pq.read_table(dumps.path(2)).drop_columns("prompt_length"), dumps.path(2))
    for step in (1, 2):
        with pytest.raises(UserError, match=rf"step_00000{step}.parquet is missing, damaged"):
            dumps.read(step)
