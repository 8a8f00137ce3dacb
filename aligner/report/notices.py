"""What the top of the page says of a run: how it ended, where it came from, and what looks wrong in it."""

import math
from collections.abc import Iterator
from dataclasses import dataclass

from aligner.errors import counted
from aligner.report.run_view import RunView
from aligner.report.setting_differences import setting_text
from aligner.rollouts.diagnosis import Diagnosis
from aligner.rollouts.metric_names import is_standard_error

_MAX_NAMED_METRICS = 6
_WITHOUT_MESSAGE = {
    "paused": "The same command resumes it.",
    "stopped": "Its process is gone, and left no reason. The same command resumes it.",
    "running": "This page does not update itself: run `aligner report` again.",
    "unfinished": "It may still be running, or may have been stopped.",
}


@dataclass(frozen=True)
class Notice:
    heading: str
    text: str
    is_warning: bool = False


def run_notices(run: RunView) -> list[Notice]:
    """Call it after the dumps were read, since it names those that turned out to be damaged."""
    damaged = run.dumps.damaged + run.validation_dumps.damaged
    return [
        *_state(run),
        *_history(run),
        *_failures(run),
        *(Notice("", f"{path} is damaged, so its rollouts are not shown.", is_warning=True) for path in damaged),
    ]


def _state(run: RunView) -> Iterator[Notice]:
    status = run.status
    if status.state != "finished" or status.message:
        text = status.message or _WITHOUT_MESSAGE.get(status.state, "")
        yield Notice(f"{run.progress}.", text, is_warning=status.state in ("paused", "failed", "stopped"))


def _history(run: RunView) -> Iterator[Notice]:
    if run.record is None:
        return
    if parent := run.record.parent:
        text = f"The metrics up to that step are those of {parent.folder}, which also holds their rollouts."
        yield Notice(f"Branched at step {parent.step}.", text)
    for change in run.record.changes:
        after = run.record.conditions_in(change.step + 1)
        described = [
            f"{key} from {setting_text(key, before)} to {setting_text(key, after.get(key))}"
            for key, before in change.before.items()
        ]
        yield Notice(f"Changed after step {change.step}:", "; ".join(described) + ".")


def _failures(run: RunView) -> Iterator[Notice]:
    ignored = run.record.ignored_failures if run.record else []
    diagnosis = Diagnosis(ignored)
    for row in run.logged_rows:
        diagnosis.add(row)
    warnings = list(_non_finite(run))
    for finding in diagnosis.findings.values():
        end = f" to {finding.last_step}" if finding.last_step < run.last_step else ""
        warnings.append(Notice(f"From step {finding.first_step}{end}.", finding.message, is_warning=True))
    yield from warnings
    steps = diagnosis.steps_checked
    if not steps:
        return
    if steps < diagnosis.steps_needed:
        text = f"Some checks for known failures need {diagnosis.steps_needed} steps, and it has {steps}."
        yield Notice("Too short to judge.", text)
    elif not warnings and run.status.state != "failed":
        which = "the failures that were checked" if ignored else "the known failures"
        yield Notice("", f"Its {counted(steps, 'step')} show none of {which}.")
    if ignored:
        yield Notice("", f"exp_manager.ignore_failures turned off these checks: {', '.join(ignored)}.")


def _non_finite(run: RunView) -> Iterator[Notice]:
    steps = []
    names: dict[str, None] = {}
    for row in run.logged_rows:
        found = [name for name, value in row.items() if not math.isfinite(value) and not is_standard_error(name, row)]
        if found:
            steps.append(int(row["step"]))
            names |= dict.fromkeys(found)
    if steps:
        listed = ", ".join(list(names)[:_MAX_NAMED_METRICS])
        if len(names) > _MAX_NAMED_METRICS:
            listed += f" and {len(names) - _MAX_NAMED_METRICS} more"
        text = f"Metrics are NaN or infinite at {counted(len(steps), 'step')}: {listed}. The checks cannot judge those."
        yield Notice(f"From step {steps[0]}.", text, is_warning=True)
