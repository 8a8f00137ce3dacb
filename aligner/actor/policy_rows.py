"""A rollout as input to the policy or the reference model, and the columns of what they return."""

import numpy as np

from aligner.backends.interfaces import Row
from aligner.rollouts.rollout import Rollout


def policy_row(rollout: Rollout) -> Row:
    """Each response token is predicted from the token before it, so the last token need not go through the model."""
    return Row(
        tokens=rollout.tokens[:-1],
        first=rollout.prompt_length - 1,
        targets=rollout.tokens[rollout.prompt_length :],
    )


def response_logprobs(output: np.ndarray) -> np.ndarray:
    """From one row's output, [n, 2]. The copy lets the rest of its micro-batch be freed."""
    return output[:, 0].copy()


def sampled_logprobs(output: np.ndarray, rollout: Rollout) -> np.ndarray:
    """The same, with 0 for the tokens that the policy did not sample."""
    return np.where(rollout.sampled, output[:, 0], np.float32(0))


def response_entropies(output: np.ndarray) -> np.ndarray:
    return output[:, 1]
