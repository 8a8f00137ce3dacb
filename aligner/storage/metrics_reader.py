"""Reads metrics.jsonl."""

import json
from pathlib import Path

from aligner.errors import UserError
from aligner.rollouts.metrics import Metrics
from aligner.rollouts.summarize import has_rewards


def read_metrics(folder: Path) -> list[Metrics]:
    """The rows so far. A last line with no newline is left out: it is still being written, or a kill cut it off."""
    path = folder / "metrics.jsonl"
    if not path.exists():
        return []
    complete_lines = path.read_bytes().split(b"\n")[:-1]
    rows = []
    for number, line in enumerate(complete_lines, start=1):
        try:
            row = json.loads(line)
            int(row["step"])  # raises unless the row has a step number
        except (ValueError, KeyError, TypeError):
            raise UserError(f"{path} line {number}: not a row of metrics. Delete that line.") from None
        rows.append(row)
    return rows


def validation_scores(rows: list[Metrics], monitor: tuple[str, str] | None = None) -> dict[int, float]:
    """By step, and higher is better. `monitor` is a metric, and max or min.

    The default is val/reward, or in a run with no rewards, minus the KL per token to the teacher.
    """
    if monitor:
        name, mode = monitor
        return {int(row["step"]): row[name] if mode == "max" else -row[name] for row in rows if name in row}
    if has_rewards(rows):
        return {int(row["step"]): row["val/reward"] for row in rows if "val/reward" in row}
    return {int(row["step"]): -row["val/kl"] / row["val/length"] for row in rows if "val/kl" in row}


def best_steps(rows: list[Metrics], monitor: tuple[str, str] | None = None) -> list[int]:
    """The validated steps after step 0, from the best down. In a tie, the earlier step comes first."""
    scores = validation_scores(rows, monitor)
    return sorted((step for step in scores if step > 0), key=lambda step: -scores[step])
