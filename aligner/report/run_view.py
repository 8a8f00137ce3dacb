"""One run's metrics, record and state, as the parts of the page read them."""

from pathlib import Path

from aligner.report.figures import with_error
from aligner.rollouts.summarize import with_dropped_groups
from aligner.storage.dumps import RolloutDumps
from aligner.storage.metrics_reader import read_metrics
from aligner.storage.run_record import read_run_record
from aligner.storage.run_status import read_status

_STATES = {
    "running": "Running at",
    "paused": "Paused at",
    "failed": "Failed after",
    "stopped": "Killed after",
    "unfinished": "Unfinished at",
}


class RunView:
    def __init__(self, name: str, folder: Path) -> None:
        self.name = name
        self.folder = folder
        self.logged_rows = [
            {metric: value for metric, value in row.items() if isinstance(value, int | float)}
            for row in read_metrics(folder)
        ]
        self.rows = [with_dropped_groups(row) for row in self.logged_rows]
        self.metric_names = sorted(set().union(*self.logged_rows) - {"step"})
        self.record = read_run_record(folder)
        self.settings = self.record.settings if self.record else {}
        self.status = read_status(folder)
        self.dumps = RolloutDumps(folder / "rollouts")
        self.validation_dumps = RolloutDumps(folder / "validation")
        self.validations = self.validation_dumps.first_and_last()

    @property
    def last_step(self) -> int:
        return int(self.rows[-1]["step"]) if self.rows else 0

    @property
    def is_evaluation(self) -> bool:
        return self.record is not None and self.record.is_evaluation

    @property
    def progress(self) -> str:
        """Such as "Paused at step 12 of 100"."""
        state = self.status.state
        if self.is_evaluation:
            return "Evaluation" if state == "finished" else f"Evaluation, {state}"
        if state == "finished":
            return f"Finished at step {self.last_step}"
        planned = f" of {self.status.last_step}" if self.status.last_step else ""
        return f"{_STATES.get(state, _STATES['unfinished'])} step {self.last_step}{planned}"

    def change(self, metric: str) -> str:
        """The metric's first and last values, as "0.1 → 0.9". It is empty if the run lacks the metric."""
        rows = [row for row in self.rows if metric in row]
        if not rows:
            return ""
        first = with_error(rows[0], metric)
        last = with_error(rows[-1], metric)
        return first if first == last else f"{first} → {last}"
