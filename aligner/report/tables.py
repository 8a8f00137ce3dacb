"""The tables with which an evaluation and a sweep end, as rows of text."""

import re
from collections.abc import Sequence
from pathlib import Path

from aligner.report.figures import with_error
from aligner.rollouts.metric_names import STDERR_SUFFIX, validation_sets_in
from aligner.rollouts.metrics import Metrics
from aligner.rollouts.summarize import with_dropped_groups
from aligner.storage.metrics_reader import read_metrics

_SHOWN = (r"reward", r"reward/.+", r"pass@\d+", r"kl", r"length", r"finished", r"turns", r"tool_calls")


def evaluation_table(folder: Path) -> list[list[str]]:
    """A column for each set, and a row for each mean with its standard error."""
    (row,) = read_metrics(folder)
    sets = {name: f"val/{name}/" for name in validation_sets_in(row)}
    if len(sets) != 1:
        sets["all"] = "val/"
    own_names = {name.removeprefix(prefix) for prefix in sets.values() for name in row if name.startswith(prefix)}
    names = [name for pattern in _SHOWN for name in _matching(pattern, own_names)]
    figures = [[name, *(cell(row, prefix + name) for prefix in sets.values())] for name in names]
    return [["mean ± standard error", *sets], *figures]


def last_values(folder: Path) -> Metrics:
    """The last value of every metric. Under dynamic sampling, the reward is that of all groups."""
    values: Metrics = {}
    for row in read_metrics(folder):
        values |= with_dropped_groups(row)
    return values


def headline_metrics(runs: Sequence[Metrics], monitored: str | None) -> list[str]:
    """Those that a table of runs shows, of their `last_values`."""
    names = {name for values in runs for name in values}
    is_evaluation = "rollout/length" not in names
    passes = _matching(r"val/pass@\d+", names)
    wanted = [monitored, "val/reward", *(f"val/{name}/reward" for name in sorted(validation_sets_in(names)))]
    if len(passes) > 1 or is_evaluation:
        wanted += passes[:1] + passes[-1:]
    wanted += ["val/kl", "val/length"] if "val/length" in names else ["rollout/reward", "rollout/kl", "rollout/length"]
    return [name for name in dict.fromkeys(wanted) if name in names and name]


def cell(row: Metrics, name: str) -> str:
    return with_error(row, name) if name in row else ""


def _matching(pattern: str, names: set[str]) -> list[str]:
    """With pass@2 before pass@10."""
    found = [name for name in names if re.fullmatch(pattern, name) and not name.endswith(STDERR_SUFFIX)]
    return sorted(found, key=lambda name: (len(name) if "pass@" in name else 0, name))
