"""Writes a run's metrics to metrics.jsonl, and the same rows as TensorBoard curves.

The events are written with TensorBoard's internal classes. Its public writer and torch's SummaryWriter both write from
a background thread and never fsync, so a crash could leave the curves behind metrics.jsonl, and a full disk would not
be reported as an error of the step that met it.
"""

import json
import logging
import time
from collections.abc import Collection
from pathlib import Path

from tensorboard.compat.proto.event_pb2 import Event
from tensorboard.compat.proto.summary_pb2 import Summary
from tensorboard.summary.writer.record_writer import RecordWriter

from aligner.files import durable_append, remove, write_text
from aligner.rollouts.diagnosis import Diagnosis
from aligner.rollouts.metrics import Metrics
from aligner.storage.full_disk import SpaceWait
from aligner.storage.metrics_reader import read_metrics

log = logging.getLogger(__name__)


class MetricsWriter:
    def __init__(self, folder: Path, space: SpaceWait, ignored_failures: Collection[str] = ()) -> None:
        self._ignored_failures = ignored_failures
        self._space = space
        self._path = folder / "metrics.jsonl"
        self._tensorboard_dir = folder / "tensorboard"
        self._event_file = self._tensorboard_dir  # `rewind` names the file
        self.rows = read_metrics(folder)
        self._diagnosis = Diagnosis(ignored_failures)

    @property
    def last_step(self) -> int:
        """-1 if there is no row."""
        return int(self.rows[-1]["step"]) if self.rows else -1

    def row(self, step: int) -> Metrics | None:
        if step > self.last_step:
            return None
        return next((row for row in reversed(self.rows) if row["step"] == step), None)

    def rewind(self, step: int) -> None:
        """Keep the rows up to `step`, and write the curves again from them. Call it before the first `add`."""
        self.rewrite([row for row in self.rows if row["step"] <= step])

    def replace_last(self, row: Metrics) -> None:
        """A crash leaves the old row or the new one."""
        self.rewrite([*self.rows[:-1], row])

    def rewrite(self, rows: list[Metrics]) -> None:
        self.rows = rows
        self._diagnosis = Diagnosis(self._ignored_failures)
        for row in self.rows:
            self._diagnosis.add(row)
        self._space.retry(write_text, self._path, "".join(json.dumps(row) + "\n" for row in self.rows))
        remove(self._tensorboard_dir)
        self._event_file = self._tensorboard_dir / f"events.out.tfevents.{time.time_ns()}"
        header = Event(wall_time=time.time(), file_version="brain.Event:2")
        self._space.retry(self._append_events, [header, *map(_event, self.rows)])

    def add(self, row: Metrics) -> None:
        """Append a row, and warn of any known failure that it is the first to show."""
        self._space.retry(self._append_row, row)
        self._space.retry(self._append_events, [_event(row)])
        self.rows.append(row)
        for message in self._diagnosis.add(row):
            log.warning("%s", message)

    def _append_row(self, row: Metrics) -> None:
        with durable_append(self._path) as file:
            file.write(json.dumps(row).encode() + b"\n")

    def _append_events(self, events: list[Event]) -> None:
        with durable_append(self._event_file) as file:
            for event in events:
                RecordWriter(file).write(event.SerializeToString())


def _event(row: Metrics) -> Event:
    values = [Summary.Value(tag=name, simple_value=value) for name, value in row.items() if name != "step"]
    return Event(wall_time=time.time(), step=int(row["step"]), summary=Summary(value=values))
