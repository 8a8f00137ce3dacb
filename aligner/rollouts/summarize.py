"""The metrics that sum up a set of rollouts, in training or in validation."""

from collections import defaultdict
from collections.abc import Sequence
from statistics import fmean

import numpy as np

from aligner.rollouts.metrics import Metrics
from aligner.rollouts.rollout import Rollout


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
    metrics = {
        "turns": fmean(episode.turns for episode in episodes),
        "context_tokens": fmean(episode.response_length - episode.sampled_length for episode in episodes),
        "reached_max_turns": fmean(episode.finish_reason == "max_turns" for episode in episodes),
        "cut_turns": fmean(episode.cut_turns or 0 for episode in episodes),
        "cut_observations": fmean(episode.cut_observations or 0 for episode in episodes),
        "errors": fmean(episode.errors or 0 for episode in episodes),
    }
    if episodes[0].tool_calls is not None:
        metrics["tool_calls"] = fmean(episode.tool_calls or 0 for episode in episodes)
        if metrics["tool_calls"]:
            metrics["valid_calls"] = 1 - metrics["errors"] / metrics["tool_calls"]
    return metrics


def sampler_gap(rollouts: Sequence[Rollout]) -> float | None:
    """The mean distance between the trainer's log-probs and the sampler's. None if no rollout has both."""
    recomputed = [rollout for rollout in rollouts if len(rollout.sampler_logprobs)]
    gaps = [np.abs(rollout.logprobs - rollout.sampler_logprobs)[rollout.sampled] for rollout in recomputed]
    return float(np.concatenate(gaps).mean()) if gaps else None


def without_rewards(row: Metrics) -> Metrics:
    """For a run with no rewards. Their constant 0 would be charted, diagnosed, and used to rank checkpoints."""
    return {name: value for name, value in row.items() if not name.startswith(("rollout/reward", "val/reward"))}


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
