"""Turns metrics into the coordinates that the page's template draws in SVG.

A plotting library would have to be installed, or embedded in the page, for what are a few lines and ticks.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import chain
from statistics import fmean
from typing import NamedTuple

from aligner.rollouts.metrics import Metrics

# A chart's size, and the margins around its plot area.
WIDTH = 360
HEIGHT = 190
LEFT = 46
RIGHT = 12
TOP = 8
BOTTOM = 22

_MAX_POINTS = 400
_MAX_TICK_INTERVALS = 5
# Each chart's title, its training metric and its validation metric. The charts of the reward come before these.
_CHARTS = (
    ("Reward after shaping", "rollout/shaped_reward", None),
    ("Share of groups dropped", "rollout/dropped_share", None),
    ("KL per response", "rollout/kl", "val/kl"),
    ("KL loss per token", "actor/kl_loss", None),
    ("KL penalty", "actor/kl_penalty", None),
    ("Response length in tokens", "rollout/length", "val/length"),
    ("Turns per episode", "rollout/turns", "val/turns"),
    ("Tool calls per episode", "rollout/tool_calls", "val/tool_calls"),
    ("Share of valid calls", "rollout/valid_calls", "val/valid_calls"),
    ("Seconds waited for the environment", "time/wait_environment", None),
    ("Entropy per token", "actor/entropy", None),
    ("Clip fraction", "actor/clip_fraction", None),
    ("Sampler's gap per token", "rollout/sampler_gap", "val/sampler_gap"),
    ("Critic's explained variance", "critic/explained_variance", None),
    ("Loss", "train/loss", "val/loss"),
    ("Accuracy", "train/accuracy", "val/accuracy"),
)


@dataclass(frozen=True)
class Series:
    run: int  # its index, which sets the colour
    is_validation: bool
    points: list[tuple[float, float, str]]  # x, y and the tooltip


@dataclass(frozen=True)
class Chart:
    title: str
    series: list[Series]
    x_ticks: list[tuple[float, str]]  # the position and the label
    y_ticks: list[tuple[float, str]]


class _Curve(NamedTuple):
    run: int
    is_validation: bool
    points: list[tuple[float, float]]  # the step and the value


def build_charts(runs: Sequence[list[Metrics]]) -> list[Chart]:
    """A chart is left out if no run has its metrics."""
    charts = []
    for title, train_metric, validation_metric in (*_reward_charts(runs), *_CHARTS):
        curves = []
        for run, rows in enumerate(runs):
            curves.append(_Curve(run, is_validation=False, points=_points(rows, train_metric)))
            if validation_metric:
                curves.append(_Curve(run, is_validation=True, points=_points(rows, validation_metric)))
        curves = [curve for curve in curves if curve.points]
        if curves:
            charts.append(_chart(title, curves))
    return charts


def _reward_charts(runs: Sequence[list[Metrics]]) -> list[tuple[str, str, str]]:
    """The total, and each of its parts. A part that always equals the total would only repeat that chart."""
    parts = set()
    for row in chain.from_iterable(runs):
        for name, value in row.items():
            prefix, _, part = name.partition("/reward/")
            if part and not math.isclose(value, row.get(f"{prefix}/reward", math.nan), rel_tol=1e-5, abs_tol=1e-6):
                parts.add(part)
    part_charts = [(f"Reward: {part}", f"rollout/reward/{part}", f"val/reward/{part}") for part in sorted(parts)]
    return [("Reward", "rollout/reward", "val/reward"), *part_charts]


def _chart(title: str, curves: list[_Curve]) -> Chart:
    last_step = max(1, *(step for curve in curves for step, _ in curve.points))
    values = [value for curve in curves for _, value in curve.points]
    value_ticks = _ticks(min(values), max(values))
    step_ticks = [step for step in _ticks(0, max(4, last_step)) if step <= last_step and step == int(step)]

    def x(step: float) -> float:
        return round(LEFT + (WIDTH - LEFT - RIGHT) * step / last_step, 1)

    def y(value: float) -> float:
        span = value_ticks[-1] - value_ticks[0]
        return round(HEIGHT - BOTTOM - (HEIGHT - TOP - BOTTOM) * (value - value_ticks[0]) / span, 1)

    series = []
    for curve in curves:
        points = [(x(step), y(value), f"step {step:.0f}: {value:.4g}") for step, value in curve.points]
        series.append(Series(curve.run, curve.is_validation, points))
    return Chart(
        title,
        series,
        x_ticks=[(x(step), f"{step:.0f}") for step in step_ticks],
        y_ticks=[(y(value), f"{value:.4g}") for value in value_ticks],
    )


def _points(rows: list[Metrics], metric: str) -> list[tuple[float, float]]:
    """In a long run, consecutive steps are averaged, and the mean is drawn at the last of them."""
    rows = [row for row in rows if metric in row and math.isfinite(row[metric])]
    window_size = max(1, math.ceil(len(rows) / _MAX_POINTS))
    windows = [rows[start : start + window_size] for start in range(0, len(rows), window_size)]
    return [(window[-1]["step"], fmean(row[metric] for row in window)) for window in windows]


def _ticks(low: float, high: float) -> list[float]:
    """Round numbers that span the range."""
    if high - low < 1e-4 * max(1, abs(high)):  # a flat curve still needs an axis
        if -1e-4 < low < 1:
            low = 0
            high = 1
        else:
            low -= abs(low) / 10
            high += abs(high) / 10
    power_of_ten = 10 ** math.floor(math.log10((high - low) / 4))
    spacings = [power_of_ten * factor for factor in (1, 2, 5, 10, 20)]
    spacing = next(spacing for spacing in spacings if (high - low) / spacing <= _MAX_TICK_INTERVALS)
    return [i * spacing for i in range(math.floor(low / spacing), math.ceil(high / spacing) + 1)]
