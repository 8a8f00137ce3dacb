"""A rollout as input to the policy or the reference model, and the columns of what they return."""

import numpy as np

from aligner.backends.interfaces import Row
from aligner.errors import UserError
from aligner.models.mixtures import Mixture
from aligner.rollouts.rollout import Rollout


def policy_row(rollout: Rollout, replayed: Mixture | None = None) -> Row:
    """Each response token is predicted from the token before it, so the last token need not go through the model.

    With `replayed`, which describes the policy, the tokens are to go through the experts that sampled them.
    """
    return Row(
        tokens=rollout.tokens[:-1],
        first=rollout.prompt_length - 1,
        targets=rollout.tokens[rollout.prompt_length :],
        routed_experts=_routing_by_layer(rollout, replayed) if replayed else None,
    )


def _routing_by_layer(rollout: Rollout, mixture: Mixture) -> np.ndarray | None:
    experts = rollout.routed_experts
    if experts is None:
        return None
    if experts.shape[1] != len(mixture.layers) * mixture.choices or experts.max() >= mixture.experts:
        raise UserError(
            f"The experts of rollout {rollout.id} are those of another model than the policy. Set "
            "model.ppo.replay_routing=false to train on it."
        )
    return experts.reshape(len(experts), len(mixture.layers), mixture.choices)


def response_logprobs(output: np.ndarray) -> np.ndarray:
    """From one row's output, [n, 2]. The copy lets the rest of its micro-batch be freed."""
    return output[:, 0].copy()


def sampled_logprobs(output: np.ndarray, rollout: Rollout) -> np.ndarray:
    """The same, with 0 for the tokens that the policy did not sample."""
    return np.where(rollout.sampled, output[:, 0], np.float32(0))


def response_entropies(output: np.ndarray) -> np.ndarray:
    return output[:, 1]
