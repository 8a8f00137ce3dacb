"""Rollouts in Parquet files, one file per step. docs/outputs.md describes the format."""

import json
import logging
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from aligner.errors import UserError, first_line
from aligner.files import atomic_write
from aligner.rollouts.rollout import Rollout
from aligner.storage.step_files import StepFiles

log = logging.getLogger(__name__)
FORMAT_VERSION = 2
_PER_TOKEN = ("logprobs", "ref_logprobs", "values", "returns", "advantages", "sampler_logprobs")
_SCHEMA = pa.schema(
    [
        ("id", pa.int64()),
        ("prompt", pa.string()),
        ("response", pa.string()),
        ("tokens", pa.list_(pa.int64())),
        ("prompt_length", pa.int64()),
        ("finished", pa.bool_()),
        ("policy_version", pa.int64()),
        ("reward", pa.float32()),
        *((name, pa.list_(pa.float32())) for name in _PER_TOKEN),
        # Format 2 added these.
        ("group", pa.int64()),
        ("source", pa.string()),
        ("row", pa.int64()),
        ("finish_reason", pa.string()),
        ("mask", pa.list_(pa.bool_())),
        ("turns", pa.int64()),
        ("turn_rewards", pa.list_(pa.float32())),
        ("reward_parts", pa.map_(pa.string(), pa.float64())),  # unrounded, so that a resume sees the same numbers
        # These are optional. They describe episodes.
        ("turn_lengths", pa.list_(pa.int64())),
        ("messages", pa.string()),
        *((name, pa.int64()) for name in ("cut_turns", "cut_observations", "tool_calls", "errors")),
    ]
)
_ROUTING = "routed_experts"  # the column is there only with replay_routing
FIELDS: list[str] = [*_SCHEMA.names, _ROUTING]
# Parquet takes about 15 bytes of memory for each number in the row group that it is writing or reading.
_CHOICES_PER_ROW_GROUP = 2**22


class DamagedDump(UserError):
    """A dump is missing, or cannot be read."""


def write_rollouts(path: Path, rollouts: Sequence[Rollout], metadata: dict[str, Any]) -> None:
    """`metadata` is stored as JSON in the file's schema."""
    choices = [rollout.routed_experts.size for rollout in rollouts if rollout.routed_experts is not None]
    row_group_size = max(1, _CHOICES_PER_ROW_GROUP // max(choices)) if any(choices) else None
    with atomic_write(path) as draft, draft.open("wb") as file:
        pq.write_table(as_table(rollouts, metadata), file, row_group_size, write_page_checksum=True)


def as_table(rollouts: Sequence[Rollout], metadata: dict[str, Any]) -> pa.Table:
    schema = _SCHEMA.with_metadata({"aligner": json.dumps({"format_version": FORMAT_VERSION} | metadata)})
    columns = {name: [getattr(rollout, name) for rollout in rollouts] for name in _SCHEMA.names}
    columns["mask"] = [rollout.sampled for rollout in rollouts]
    table = pa.table(columns, schema=schema)
    routings = [None if rollout.routed_experts is None else rollout.routed_experts.ravel() for rollout in rollouts]
    if dtypes := {routing.dtype for routing in routings if routing is not None}:
        table = table.append_column(_ROUTING, pa.array(routings, pa.large_list(pa.from_numpy_dtype(max(dtypes)))))
    return table


def read_rollouts(path: Path) -> tuple[list[Rollout], dict[str, Any]]:
    """The rollouts, and the metadata that was written with them. Columns that this release lacks are ignored."""
    with _opened(path) as (file, metadata):
        groups = (file.read_row_group(index, use_threads=False) for index in range(file.num_row_groups))
        return [rollout for group in groups for rollout in _rollouts_in(group)], metadata


def read_metadata(path: Path) -> dict[str, Any]:
    with _opened(path) as (_, metadata):
        return metadata


@contextmanager
def _opened(path: Path) -> Iterator[tuple[pq.ParquetFile, dict[str, Any]]]:
    try:
        with path.open("rb") as raw:
            file = pq.ParquetFile(raw, page_checksum_verification=True)
            metadata = json.loads((file.schema_arrow.metadata or {}).get(b"aligner", b"{}"))
            if metadata.get("format_version", 1) > FORMAT_VERSION:
                raise UserError(f"{path} has format version {metadata['format_version']}. Upgrade aligner to read it.")
            yield file, metadata
    except (OSError, pa.ArrowException, AttributeError, KeyError, TypeError, ValueError) as error:
        raise DamagedDump(f"{path} is missing, damaged or not a rollout dump ({first_line(error)}).") from None


def _rollouts_in(table: pa.Table) -> list[Rollout]:
    rows = table.select([name for name in _SCHEMA.names if name in table.schema.names]).to_pylist()
    if _ROUTING in table.schema.names:  # it has hundreds of numbers for each token, too many for Python's lists
        for row, routing in zip(rows, table[_ROUTING], strict=True):
            if routing.is_valid:
                row[_ROUTING] = routing.values.to_numpy().reshape(len(row["tokens"]) - 1, -1).copy()
    return [_rollout_of(row) for row in rows]


def _rollout_of(row: dict[str, Any]) -> Rollout:
    """This also migrates format 1, in which the policy sampled every token, in one turn. The rest stays None."""
    row["tokens"] = np.array(row["tokens"], np.int64)
    for name in (*_PER_TOKEN, "turn_rewards"):
        row[name] = np.array(row.get(name) or (), np.float32)
    row["turn_lengths"] = np.array(row.get("turn_lengths") or (), np.int64)
    if row.get("mask") is not None:
        row["mask"] = np.array(row["mask"], bool)
    if row.get("turns") is None:
        row["turns"] = 1
    if row.get("finish_reason") is None and not row["finished"]:
        row["finish_reason"] = "length"
    if row.get("reward_parts") is not None:
        row["reward_parts"] = dict(row["reward_parts"])
    return Rollout(**row)


def read_if_whole(path: Path, damaged: list[Path]) -> list[Rollout] | None:
    """None if the file is missing or damaged. A damaged one is added to `damaged` and named in a warning, once."""
    try:
        rollouts, _ = read_rollouts(path)
    except DamagedDump as problem:
        if path.exists() and path not in damaged:
            damaged.append(path)
            log.warning("%s It is not used.", problem)
        return None
    return rollouts


class RolloutDumps(StepFiles):
    """A folder of dumps, one per step."""

    def __init__(self, folder: Path) -> None:
        super().__init__(folder, ".parquet")
        self.damaged: list[Path] = []  # the dumps that `read_if_whole` has found to be damaged

    def write(self, step: int, rollouts: Sequence[Rollout], metadata: dict[str, Any] | None = None) -> None:
        write_rollouts(self.path(step), rollouts, metadata or {})

    def read(self, step: int) -> list[Rollout]:
        rollouts, _ = read_rollouts(self.path(step))
        return rollouts

    def read_if_whole(self, step: int) -> list[Rollout] | None:
        return read_if_whole(self.path(step), self.damaged)

    def first_and_last(self) -> dict[int, list[Rollout]]:
        """The first and the last dump that is whole, by step."""
        steps = self.steps()
        found = {}
        for order in (steps, steps[::-1]):
            for step in order:
                if rollouts := self.read_if_whole(step):
                    found[step] = rollouts
                    break
        return found
