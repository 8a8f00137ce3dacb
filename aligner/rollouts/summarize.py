"""The metrics that sum up a set of rollouts, in training or in validation."""

import re
from collections import defaultdict
from collections.abc import Sequence
from statistics import fmean

import numpy as np

from aligner.rollouts.metrics import Metrics
from aligner.rollouts.rollout import Rollout

_REWARD_METRIC = re.compile(r"(rollout|val)/([^/]+/)?(reward|pass@)")


def summarize_rollouts(prefix: str, rollouts: Sequence[Rollout]) -> Metrics:
    rewards = np.array([rollout.reward for rollout in rollouts], np.float64)
    lengths = np.array([rollout.sampled_length for rollout in rollouts], np.float64)
    # The least-squares slope of reward against length.
    slope = ((lengths - lengths.mean()) * rewards).mean() / lengths.var() if lengths.var() else 0.0
    metrics = {
        "reward_per_token": float(slope),
        "reward": float(rewards.mean()),
        "reward_std": float(rewards.std()),
    }
    if kls := [kl for rollout in rollouts if (kl := rollout.kl) is not None]:
        metrics["kl"] = fmean(kls)
    metrics["length"] = float(lengths.mean())
    metrics["finished"] = fmean(rollout.finished for rollout in rollouts)
    if (gap := sampler_gap(rollouts)) is not None:
        metrics["sampler_gap"] = gap
    if all(rollout.is_episode for rollout in rollouts):
        metrics |= _summarize_episodes(rollouts)
    metrics |= {f"reward/{name}": mean for name, mean in mean_parts(rollouts).items()}
    return {f"{prefix}/{name}": value for name, value in metrics.items()}


def _summarize_episodes(episodes: Sequence[Rollout]) -> Metrics:
    """Counts are means over the episodes."""
    counts = [episode_counts(episode) for episode in episodes]
    metrics = {name: fmean(own[name] for own in counts) for name in counts[0]}
    if metrics.get("tool_calls"):
        metrics["valid_calls"] = 1 - metrics["errors"] / metrics["tool_calls"]
    return metrics


def episode_counts(episode: Rollout) -> Metrics:
    counts: Metrics = {
        "turns": episode.turns,
        "context_tokens": episode.response_length - episode.sampled_length,
        "reached_max_turns": episode.finish_reason == "max_turns",
        "cut_turns": episode.cut_turns or 0,
        "cut_observations": episode.cut_observations or 0,
        "errors": episode.errors or 0,
    }
    if episode.tool_calls is not None:
        counts["tool_calls"] = episode.tool_calls
    return counts


def by_source(rollouts: Sequence[Rollout], names: Sequence[str]) -> dict[str, list[Rollout]]:
    """The rollouts of each of these sources that has any."""
    groups = {name: [rollout for rollout in rollouts if rollout.source == name] for name in names}
    return {name: group for name, group in groups.items() if group}


def sampler_gap(rollouts: Sequence[Rollout]) -> float | None:
    """The mean distance between the trainer's log-probs and the sampler's. None if no rollout has both."""
    recomputed = [rollout for rollout in rollouts if len(rollout.sampler_logprobs)]
    gaps = [np.abs(rollout.logprobs - rollout.sampler_logprobs)[rollout.sampled] for rollout in recomputed]
    return float(np.concatenate(gaps).mean()) if gaps else None


def without_rewards(row: Metrics) -> Metrics:
    """For a run with no rewards. Their constant 0 would be charted, diagnosed, and used to rank checkpoints."""
    return {name: value for name, value in row.items() if not _REWARD_METRIC.match(name)}


def has_rewards(rows: Sequence[Metrics]) -> bool:
    return any("rollout/reward" in row or "val/reward" in row for row in rows)


def with_dropped_groups(row: Metrics) -> Metrics:
    """With the rewards of all the groups that were scored. Those of the groups that were kept hide most progress."""
    prefix = "rollout/reward_before_dropping"
    return row | {"rollout/reward" + name.removeprefix(prefix): row[name] for name in row if name.startswith(prefix)}


def mean_parts(rollouts: Sequence[Rollout]) -> dict[str, float]:
    """Each part's mean over the rollouts that have it."""
    values = defaultdict(list)
    for rollout in rollouts:
        for name, value in (rollout.reward_parts or {}).items():
            values[name].append(value)
    return {name: fmean(values[name]) for name in sorted(values)}
