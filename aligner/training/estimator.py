"""Gives a step's rollouts their advantages."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from aligner.algorithm.advantages import gae, group_relative, leave_one_out, normalize, token_rewards
from aligner.config.schema import Algorithm
from aligner.rollouts.record import Rollout


def with_advantages(
    rollouts: Sequence[Rollout], values: Sequence[np.ndarray], ppo: Algorithm, group_size: int
) -> list[Rollout]:
    """`values` are the critic's, and empty if there is none."""
    penalty = ppo.initial_policy_kl_penalty, ppo.use_absolute_kl
    rewards = [token_rewards(r.reward or 0.0, r.logprobs, r.ref_logprobs, *penalty) for r in rollouts]
    if ppo.needs_critic:
        estimates = [gae(*pair, ppo.discount_factor, ppo.gae_lambda) for pair in zip(rewards, values, strict=True)]
        advantages = [advantage for advantage, _ in estimates]
        known = [(row, returns.astype(np.float32)) for row, (_, returns) in zip(values, estimates, strict=True)]
    else:
        advantages = _within_groups(rollouts, np.array([row.sum() for row in rewards]), ppo, group_size)
        known = [(np.empty(0, np.float32),) * 2] * len(rollouts)
    if ppo.normalize_advantages:
        advantages = normalize(advantages)
    return [
        replace(rollout, values=row, returns=returns, advantages=advantage.astype(np.float32))
        for rollout, (row, returns), advantage in zip(rollouts, known, advantages, strict=True)
    ]


def _within_groups(rollouts: Sequence[Rollout], totals: np.ndarray, ppo: Algorithm, size: int) -> list[np.ndarray]:
    """Every token gets its response's advantage. A response that does not train the actor sets no baseline either."""
    groups = defaultdict(list)
    for i, rollout in enumerate(rollouts):
        if rollout.finished or ppo.train_on_unfinished:
            groups[rollout.id // size].append(i)
    compare, advantages = leave_one_out if ppo.advantage_estimator == "rloo" else group_relative, np.zeros(len(totals))
    for members in groups.values():
        advantages[members] = compare(totals[members])
    return [np.full(r.response_length, advantage) for r, advantage in zip(rollouts, advantages, strict=True)]
