"""The metrics that describe a step's batch of rollouts."""

from collections.abc import Sequence
from statistics import fmean

import numpy as np

from aligner.algorithm.advantages import explained_variance
from aligner.rollouts.metrics import Metrics
from aligner.rollouts.rollout import Rollout
from aligner.rollouts.summarize import by_source, summarize_rollouts


def describe_batch(batch: Sequence[Rollout], sources: Sequence[str]) -> Metrics:
    """`sources` are the names that get metrics of their own."""
    metrics = summarize_rollouts("rollout", batch)
    for name, own in by_source(batch, sources).items():
        metrics |= summarize_rollouts(f"rollout/{name}", own)
    metrics |= {f"rollout/{name}/share": fmean(rollout.source == name for rollout in batch) for name in sources}
    values = np.concatenate([rollout.values for rollout in batch])
    if len(values):
        returns = np.concatenate([rollout.returns for rollout in batch])
        sampled = np.concatenate([rollout.sampled for rollout in batch])
        metrics["critic/explained_variance"] = explained_variance(values[sampled], returns[sampled])
    metrics["rollout/tokens"] = sum(len(rollout.tokens) for rollout in batch)
    metrics["rollout/response_tokens"] = sum(rollout.response_length for rollout in batch)
    return metrics
