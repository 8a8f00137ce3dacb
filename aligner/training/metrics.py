"""A run's metrics: metrics.jsonl, and TensorBoard curves that always say the same."""

import json
import time
from collections.abc import Sequence
from pathlib import Path
from statistics import fmean

import numpy as np
from tensorboard.compat.proto.event_pb2 import Event
from tensorboard.compat.proto.summary_pb2 import Summary
from tensorboard.summary.writer.record_writer import RecordWriter

from aligner.files import append, remove, replacing
from aligner.rollouts.metrics_file import Metrics, read_metrics
from aligner.rollouts.record import Rollout


def summarize(prefix: str, rollouts: Sequence[Rollout]) -> Metrics:
    rewards = np.array([rollout.reward for rollout in rollouts], np.float64)
    return {
        f"{prefix}/reward": float(rewards.mean()),
        f"{prefix}/reward_std": float(rewards.std()),
        f"{prefix}/kl": fmean(rollout.kl for rollout in rollouts),
        f"{prefix}/length": fmean(rollout.response_length for rollout in rollouts),
        f"{prefix}/finished": fmean(rollout.finished for rollout in rollouts),
    }


class MetricsLog:
    def __init__(self, folder: Path) -> None:
        self._path, self._curves = folder / "metrics.jsonl", folder / "tensorboard"
        self._events = self._curves
        self.rows = read_metrics(folder)

    def rewind(self, step: int) -> None:
        """Keep the rows up to `step`. Call it before the first `add`."""
        self.rows = [row for row in self.rows if row["step"] <= step]
        with replacing(self._path) as draft:
            draft.write_text("".join(json.dumps(row) + "\n" for row in self.rows))
        remove(self._curves)
        self._events = self._curves / f"events.out.tfevents.{time.time_ns()}"
        self._write_events([Event(wall_time=time.time(), file_version="brain.Event:2"), *map(_event, self.rows)])

    def add(self, row: Metrics) -> None:
        with append(self._path) as file:
            file.write(json.dumps(row).encode() + b"\n")
        self._write_events([_event(row)])
        self.rows.append(row)

    def _write_events(self, events: list[Event]) -> None:
        with append(self._events) as file:
            for event in events:
                RecordWriter(file).write(event.SerializeToString())


def _event(row: Metrics) -> Event:
    values = [Summary.Value(tag=name, simple_value=value) for name, value in row.items() if name != "step"]
    return Event(wall_time=time.time(), step=int(row["step"]), summary=Summary(value=values))
