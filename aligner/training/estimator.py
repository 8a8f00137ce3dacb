"""Gives a step's rollouts their advantages."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from aligner.algorithm.advantages import gae, normalize, token_rewards
from aligner.config.schema import Algorithm
from aligner.rollouts.record import Rollout


def with_advantages(rollouts: Sequence[Rollout], values: Sequence[np.ndarray], ppo: Algorithm) -> list[Rollout]:
    estimates = []
    for rollout, row in zip(rollouts, values, strict=True):
        assert rollout.reward is not None
        penalty = ppo.initial_policy_kl_penalty, ppo.use_absolute_kl
        rewards = token_rewards(rollout.reward, rollout.logprobs, rollout.ref_logprobs, *penalty)
        estimates.append(gae(rewards, row, ppo.discount_factor, ppo.gae_lambda))
    advantages = [advantage for advantage, _ in estimates]
    if ppo.normalize_advantages:
        advantages = normalize(advantages)
    return [
        replace(rollout, values=row, returns=returns.astype(np.float32), advantages=advantage.astype(np.float32))
        for rollout, row, (_, returns), advantage in zip(rollouts, values, estimates, advantages, strict=True)
    ]
