"""Reads from a trainer's folder what the run's start decided about its prompts."""

from datetime import datetime
from pathlib import Path

from aligner.data.run_start import RunStart
from aligner.storage.checkpoints import CheckpointStore
from aligner.storage.metrics_reader import read_metrics
from aligner.storage.run_record import read_run_record


def read_run_start(folder: Path) -> RunStart:
    """A run that has taken no step starts anew."""
    record = read_run_record(folder)
    if record is None:
        return RunStart()
    has_begun = record.parent is not None or has_results(folder)
    return RunStart(record.inputs, _last_launch(folder)) if has_begun else RunStart()


def has_results(folder: Path) -> bool:
    """Whether the folder holds anything to protect: a step that its run took itself, or a finished evaluation."""
    record = read_run_record(folder)
    if record and record.is_evaluation and record.finished_step is not None:
        return True
    first_step = record.parent.step if record and record.parent else 0
    steps = [*CheckpointStore(folder).steps(), *(row["step"] for row in read_metrics(folder))]
    return any(step > first_step for step in steps)


def _last_launch(folder: Path) -> datetime:
    """TensorBoard's file has the time in its name, in nanoseconds. Unlike a file's date, that survives a copy."""
    for path in folder.glob("tensorboard/events.out.tfevents.*"):
        nanoseconds = path.suffix.removeprefix(".")
        if nanoseconds.isdigit() and len(nanoseconds) == 19:
            return datetime.fromtimestamp(int(nanoseconds) / 1e9)
    return datetime.fromtimestamp((folder / "run.json").stat().st_mtime)
