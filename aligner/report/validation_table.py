"""The table of each run's last validation: its figures for each set, with their standard errors."""

from collections.abc import Sequence
from dataclasses import dataclass

from aligner.report.figures import with_error
from aligner.report.run_view import RunView
from aligner.rollouts.metric_names import is_standard_error, pass_k, split_name

_AFTER_THE_REWARD = {
    "accuracy": "Accuracy",
    "loss": "Loss",
    "kl": "KL",
    "length": "Length",
    "finished": "Finished",
    "turns": "Turns",
    "tool_calls": "Tool calls",
    "valid_calls": "Valid calls",
}


@dataclass(frozen=True)
class ValidationLine:
    run: int  # its index
    step: int
    data_set: str  # empty for all sets together
    figures: dict[str, str]  # by quantity


@dataclass(frozen=True)
class ValidationTable:
    columns: dict[str, str]  # each quantity's heading
    lines: list[ValidationLine]  # the runs of one set are next to each other


def validation_table(runs: Sequence[RunView]) -> ValidationTable:
    lines = [line for index, run in enumerate(runs) for line in _lines(index, run)]
    quantities = {quantity for line in lines for quantity in line.figures}
    columns = {"reward": "Reward"}
    ks = sorted(k for quantity in quantities if (k := pass_k(quantity)))
    if max(ks, default=1) > 1 or any(run.is_evaluation for run in runs):
        columns |= {f"pass@{k}": f"pass@{k}" for k in ks}
    for part in sorted(quantity for quantity in quantities if quantity.startswith("reward/")):
        if any(line.figures[part] != line.figures.get("reward") for line in lines if part in line.figures):
            columns[part] = f"Reward: {part.removeprefix('reward/')}"
    columns |= _AFTER_THE_REWARD
    present = {quantity: heading for quantity, heading in columns.items() if quantity in quantities}
    return ValidationTable(present, sorted(lines, key=lambda line: line.data_set))


def _lines(index: int, run: RunView) -> list[ValidationLine]:
    row = next((row for row in reversed(run.rows) if any(name.startswith("val/") for name in row)), {})
    by_set: dict[str, dict[str, str]] = {}
    for name in row:
        split = split_name(name)
        if split and split.phase == "val" and not is_standard_error(name, row):
            by_set.setdefault(split.data_set, {})[split.quantity] = with_error(row, name)
    return [ValidationLine(index, int(row["step"]), data_set, figures) for data_set, figures in by_set.items()]
