"""Token rewards, advantages and normalisation. An array has an entry per response token, or per rollout of a group."""

from collections.abc import Sequence

import numpy as np


def token_rewards(
    reward: float, logprobs: np.ndarray, ref_logprobs: np.ndarray, kl_penalty: float, absolute_kl: bool
) -> np.ndarray:
    """The KL penalty on every token, and the response's reward on the last."""
    kl = logprobs.astype(np.float64) - ref_logprobs
    rewards = -kl_penalty * (np.abs(kl) if absolute_kl else kl)
    rewards[-1] += reward
    return rewards


def gae(rewards: np.ndarray, values: np.ndarray, discount: float, gae_lambda: float) -> tuple[np.ndarray, np.ndarray]:
    """Advantages and returns. Value i is that of the state before token i; the state after the last is worth 0."""
    values = values.astype(np.float64)
    deltas = (rewards + discount * np.append(values[1:], 0.0) - values).tolist()
    for i in reversed(range(len(deltas) - 1)):
        deltas[i] += discount * gae_lambda * deltas[i + 1]
    advantages = np.array(deltas)
    return advantages, advantages + values


def leave_one_out(rewards: np.ndarray) -> np.ndarray:
    """RLOO: each of a group's rewards less the mean of the others. One that is alone has nothing to beat."""
    return (rewards - rewards.mean()) * len(rewards) / max(1, len(rewards) - 1)


def group_relative(rewards: np.ndarray) -> np.ndarray:
    """GRPO: a group's rewards as z-scores. The epsilon keeps noise among equal rewards from becoming signal."""
    return (rewards - rewards.mean()) / (rewards.std(ddof=len(rewards) > 1) + 1e-4)


def normalize(advantages: Sequence[np.ndarray]) -> list[np.ndarray]:
    """Mean 0 and variance 1 over all the tokens of all the responses."""
    flat = np.concatenate(advantages).astype(np.float64)
    mean, deviation = flat.mean(), np.sqrt(flat.var() + 1e-8)
    return [(row.astype(np.float64) - mean) / deviation for row in advantages]


def explained_variance(values: np.ndarray, returns: np.ndarray) -> float:
    """1 when the values predict the returns, 0 when they do no better than a constant."""
    variance = returns.var(dtype=np.float64)
    return float(1 - (returns - values).var(dtype=np.float64) / variance) if variance > 0 else 0.0
