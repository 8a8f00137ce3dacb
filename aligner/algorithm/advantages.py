"""Token rewards, GAE and normalisation. Each array holds one entry per response token, so there is no padding."""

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


def normalize(advantages: Sequence[np.ndarray]) -> list[np.ndarray]:
    """Mean 0 and variance 1 over all the tokens of all the responses."""
    flat = np.concatenate(advantages).astype(np.float64)
    mean, deviation = flat.mean(), np.sqrt(flat.var() + 1e-8)
    return [(row.astype(np.float64) - mean) / deviation for row in advantages]


def explained_variance(values: np.ndarray, returns: np.ndarray) -> float:
    """1 when the values predict the returns, 0 when they do no better than a constant."""
    variance = returns.var(dtype=np.float64)
    return float(1 - (returns - values).var(dtype=np.float64) / variance) if variance > 0 else 0.0
