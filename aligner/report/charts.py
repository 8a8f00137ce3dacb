"""Chooses the page's charts, and the metrics that each one draws. scripts/chart.js draws them."""

import math
from collections.abc import Iterator, Sequence
from typing import TypedDict

from aligner.report.run_view import RunView
from aligner.rollouts.metric_names import MetricName, is_standard_error, join_name, pass_k, split_name

# Each chart's title, its training metric and its validation metric. The charts of the reward come before these.
_CHARTS = (
    ("Reward after shaping", "rollout/shaped_reward", ""),
    ("Share of groups dropped", "rollout/dropped_share", ""),
    ("KL per response", "rollout/kl", "val/kl"),
    ("KL loss per token", "actor/kl_loss", ""),
    ("KL penalty", "actor/kl_penalty", ""),
    ("Response length in tokens", "rollout/length", "val/length"),
    ("Share finished", "rollout/finished", "val/finished"),
    ("Turns per episode", "rollout/turns", "val/turns"),
    ("Tool calls per episode", "rollout/tool_calls", "val/tool_calls"),
    ("Share of valid calls", "rollout/valid_calls", "val/valid_calls"),
    ("Seconds waited for the environment", "time/wait_environment", ""),
    ("Entropy per token", "actor/entropy", ""),
    ("Gradient norm", "actor/grad_norm", ""),
    ("Clip fraction", "actor/clip_fraction", ""),
    ("Sampler's gap per token", "rollout/sampler_gap", "val/sampler_gap"),
    ("Share of tokens whose routing would differ", "actor/routing_mismatch", ""),
    ("Busiest expert's load over the mean", "actor/max_expert_load", ""),
    ("Share of experts with no token", "actor/idle_experts", ""),
    ("Balancing loss", "actor/balancing_loss", ""),
    ("Critic's explained variance", "critic/explained_variance", ""),
    ("Loss", "train/loss", "val/loss"),
    ("Accuracy", "train/accuracy", "val/accuracy"),
)
_PER_SET = {
    "kl": "KL per response",
    "length": "Response length in tokens",
    "finished": "Share finished",
    "share": "Share of the step",
}


class ChartLine(TypedDict):
    """Each run that has the metric draws one."""

    kind: str  # "training" or "validation"
    metrics: list[str]  # at each step, the first of these that the run logged


class Chart(TypedDict):
    title: str
    data_set: str
    lines: list[ChartLine]


def choose_charts(runs: Sequence[RunView]) -> list[Chart]:
    """A chart is left out if no run has its metrics."""
    if all(run.is_evaluation for run in runs):
        return []
    logged = {name for run in runs for name in run.metric_names}
    names = [split for name in logged if not is_standard_error(name, logged) and (split := split_name(name))]
    charts = []
    for data_set in sorted({""} | {name.data_set for name in names}):
        own_names = [name for name in names if name.data_set == data_set]
        for title, training, validation in _candidates(runs, data_set, own_names):
            lines = [
                ChartLine(kind="training", metrics=_with_dropped_groups_first(training)),
                ChartLine(kind="validation", metrics=[validation]),
            ]
            lines = [line for line in lines if logged.intersection(line["metrics"])]
            if len(runs) > 1 and len(lines) > 1:  # two lines for each of several runs could not be told apart
                charts += [Chart(title=f"{title} ({line['kind']})", data_set=data_set, lines=[line]) for line in lines]
            elif lines:
                charts.append(Chart(title=title, data_set=data_set, lines=lines))
    return charts


def _candidates(runs: Sequence[RunView], data_set: str, names: list[MetricName]) -> Iterator[tuple[str, str, str]]:
    titles = {"reward": "Reward"}
    parts = {name.quantity for name in names if name.quantity.startswith("reward/")}
    for part in sorted(parts):
        if _differs_from_total(runs, data_set, part):
            titles[part] = f"Reward: {part.removeprefix('reward/')}"
    ks = sorted({k for name in names if (k := pass_k(name.quantity))})
    if max(ks, default=1) > 1 or any(run.is_evaluation for run in runs):
        titles |= {f"pass@{k}": f"pass@{k}" for k in ks}
    if data_set:
        titles |= _PER_SET
    for quantity, title in titles.items():
        full_title = f"{data_set} · {title}" if data_set else title
        yield full_title, join_name("rollout", data_set, quantity), join_name("val", data_set, quantity)
    if not data_set:
        yield from _CHARTS


def _differs_from_total(runs: Sequence[RunView], data_set: str, part: str) -> bool:
    """A part that always equals the total would only repeat that chart."""
    for phase in ("rollout", "val"):
        name = join_name(phase, data_set, part)
        total = join_name(phase, data_set, "reward")
        rows = (row for run in runs for row in run.rows if name in row)
        if any(not math.isclose(row[name], row.get(total, math.nan), rel_tol=1e-5, abs_tol=1e-6) for row in rows):
            return True
    return False


def _with_dropped_groups_first(metric: str) -> list[str]:
    """Under dynamic sampling, the reward of the groups that were kept hides most of the progress."""
    if metric == "rollout/reward" or metric.startswith("rollout/reward/"):
        return [metric.replace("reward", "reward_before_dropping", 1), metric]
    return [metric]
