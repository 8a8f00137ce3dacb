"""A validation's metrics. The prompt is the unit: each mean is over prompts, and so is its standard error."""

import math
from collections import defaultdict
from collections.abc import Sequence
from statistics import fmean, stdev

import numpy as np

from aligner.config.validation import ValidationConfig
from aligner.rollouts.metric_names import STDERR_SUFFIX
from aligner.rollouts.metrics import Metrics
from aligner.rollouts.rollout import Rollout
from aligner.rollouts.summarize import by_source, episode_counts, summarize_rollouts


def pass_at_k(samples: int, passed: int, k: int) -> float:
    """The chance that k of the samples, drawn without replacement, hold one that passed (Chen et al., 2021)."""
    return 1 - math.comb(samples - passed, k) / math.comb(samples, k)


def summarize_validation(rollouts: Sequence[Rollout], config: ValidationConfig, sources: Sequence[str]) -> Metrics:
    """For all the rollouts together, and for those of each of `sources`."""
    metrics = _summarize("val", rollouts, config)
    for name, own in by_source(rollouts, sources).items():
        metrics |= _summarize(f"val/{name}", own, config)
    return metrics


def _summarize(prefix: str, rollouts: Sequence[Rollout], config: ValidationConfig) -> Metrics:
    groups = defaultdict(list)
    for rollout in rollouts:
        groups[rollout.id if rollout.group is None else rollout.group].append(rollout)
    settings = {source: config.of_set(source) for source in {rollout.source for rollout in rollouts}}
    values = defaultdict(list)  # by metric, one for each prompt that has it
    for group in groups.values():
        for name, value in _prompt_values(group, settings[group[0].source]).items():
            values[name].append(value)

    metrics = summarize_rollouts(prefix, rollouts)
    for name, own in values.items():
        if name.startswith("pass@") and len(own) < len(groups):  # some set has fewer samples than this k
            continue
        if len(groups) < len(rollouts) or f"{prefix}/{name}" not in metrics:
            metrics[f"{prefix}/{name}"] = fmean(own)
        if len(own) > 1 and all(map(math.isfinite, own)):
            metrics[f"{prefix}/{name}{STDERR_SUFFIX}"] = stdev(own) / math.sqrt(len(own))
    return metrics


def _prompt_values(group: Sequence[Rollout], config: ValidationConfig) -> Metrics:
    values = defaultdict(list)
    for rollout in group:
        for name, value in _rollout_values(rollout).items():
            values[name].append(value)
    # In a dump's precision, in which a reward of 0.7 is below the float 0.7.
    passed = sum(bool(np.float32(rollout.reward or 0) >= np.float32(config.pass_threshold)) for rollout in group)
    passes = {f"pass@{k}": pass_at_k(len(group), passed, k) for k in config.ks if k <= len(group)}
    return {name: fmean(own) for name, own in values.items()} | passes


def _rollout_values(rollout: Rollout) -> Metrics:
    values: Metrics = {"reward": rollout.reward or 0.0, "length": rollout.sampled_length, "finished": rollout.finished}
    if rollout.kl is not None:
        values["kl"] = rollout.kl
    if rollout.is_episode:
        values |= episode_counts(rollout)
    return values | {f"reward/{name}": value for name, value in (rollout.reward_parts or {}).items()}
