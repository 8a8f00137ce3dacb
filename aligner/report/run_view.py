"""One run, as the page's template reads it."""

from dataclasses import dataclass
from pathlib import Path

from aligner.report.browser import browser_steps, prompt_excerpt
from aligner.report.rollout_text import score_of
from aligner.report.waiting import Wait, describe_waits
from aligner.rollouts.diagnosis import Diagnosis, Finding
from aligner.rollouts.rollout import Rollout
from aligner.rollouts.summarize import with_dropped_groups
from aligner.storage.dumps import RolloutDumps
from aligner.storage.metrics_reader import read_metrics
from aligner.storage.run_record import read_run_record

_MAX_PAIRS = 8
# The label of each time/ metric. page.css colours the phases by their order here.
_PHASES = {
    "generate": "Generate",
    "reference": "Reference",
    "wait_reward": "Wait for rewards",
    "wait_values": "Wait for values",
    "train": "Train",
    "wait_critic_update": "Wait for the critic's update",
    "validation": "Validate",
    "save": "Save",
    "send_weights": "Send weights",
    "recompute": "Recompute log-probs",
}
_PHASES_BETWEEN_STEPS = ("validation", "save")  # time/step does not include them


@dataclass(frozen=True)
class BeforeAndAfter:
    steps: tuple[int, int]  # of the first and the last validation
    pairs: list[tuple[str, Rollout, Rollout]]  # a prompt, and its rollout at each of those steps


class RunView:
    def __init__(self, name: str, folder: Path) -> None:
        self.name = name
        self.folder = folder
        self._logged_rows = read_metrics(folder)
        self.rows = [with_dropped_groups(row) for row in self._logged_rows]
        self._dumps = RolloutDumps(folder / "rollouts")
        self._validation_dumps = RolloutDumps(folder / "validation")
        self._validations = self._validation_dumps.first_and_last()
        self.browser_steps = browser_steps(folder, self._dumps)

    @property
    def last_step(self) -> int:
        return int(self.rows[-1]["step"]) if self.rows else 0

    @property
    def finished(self) -> bool:
        record = read_run_record(self.folder)
        return record is not None and record.finished_step is not None

    def findings(self) -> list[Finding]:
        diagnosis = Diagnosis()
        for row in self._logged_rows:
            diagnosis.add(row)
        return list(diagnosis.findings.values())

    def change(self, metric: str) -> str:
        """The metric's first and last values, as "0.1 → 0.9". It is empty if the run lacks the metric."""
        values = [row[metric] for row in self.rows if metric in row]
        if not values:
            return ""
        first = _format_value(values[0])
        last = _format_value(values[-1])
        return first if first == last else f"{first} → {last}"

    def seconds_by_phase(self) -> dict[str, float]:
        """The last entry is the time that steps spent outside every phase."""
        phases = _PHASES
        if self._total_seconds("weight_transfer"):  # vLLM generates in the background, so only the wait is a phase
            phases = {"wait_rollouts": "Wait for rollouts"} | _PHASES
            del phases["generate"]
        seconds = {label: self._total_seconds(phase) for phase, label in phases.items()}
        in_phases = sum(self._total_seconds(phase) for phase in phases if phase not in _PHASES_BETWEEN_STEPS)
        label = "Other" if self._total_seconds("train") else "Steps"  # reward-model training times only whole steps
        seconds[label] = max(0.0, self._total_seconds("step") - in_phases)
        return seconds

    def waits(self) -> list[Wait]:
        record = read_run_record(self.folder)
        return describe_waits(self.rows, record.settings if record else {})

    def before_and_after(self) -> BeforeAndAfter | None:
        ends = self._validations
        if len(ends) < 2:
            return None
        first = ends[min(ends)][:_MAX_PAIRS]
        last = ends[max(ends)]
        pairs = [(prompt_excerpt(before.prompt), before, after) for before, after in zip(first, last, strict=False)]
        return BeforeAndAfter((min(ends), max(ends)), pairs)

    @staticmethod
    def score(rollout: Rollout) -> str:
        return score_of(rollout)

    def damaged_dumps(self) -> list[Path]:
        """Those that the page would have shown."""
        return self._dumps.damaged + self._validation_dumps.damaged

    def _total_seconds(self, phase: str) -> float:
        return sum(row.get(f"time/{phase}", 0) for row in self.rows)


def _format_value(value: float) -> str:
    return f"{round(value, 3) + 0.0:.4g}"  # adding 0.0 turns -0.0 into 0.0
