"""Formats the numbers in the page's tables."""

import math

from aligner.rollouts.metric_names import STDERR_SUFFIX
from aligner.rollouts.metrics import Metrics


def rounded(value: float) -> str:
    if math.isnan(value):
        return "NaN"
    if 1000 <= abs(value) < 1e9:
        return f"{value:.0f}"
    return f"{round(value, 4) + 0.0:.4g}"  # adding 0.0 turns -0.0 into 0.0


def with_error(row: Metrics, name: str) -> str:
    """Such as "0.52 ± 0.031", if the row has the metric's standard error."""
    error = row.get(name + STDERR_SUFFIX, math.nan)
    if not math.isfinite(error):
        return rounded(row[name])
    return f"{rounded(row[name])} ± {float(f'{error:.2g}'):g}"
