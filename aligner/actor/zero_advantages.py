"""Saves the backward pass of responses whose advantages are all 0, such as a group whose rewards are all equal."""

from collections.abc import Sequence
from dataclasses import replace

from aligner.algorithm.policy_losses import BUILT_IN_LOSSES
from aligner.algorithm.policy_objective import PolicyObjective
from aligner.backends.collective import CollectiveBackend
from aligner.backends.interfaces import Row, StepResult
from aligner.config.actor import ActorConfig


def only_advantages_train(config: ActorConfig) -> bool:
    """Whether a response with no advantage has no loss, and no gradient. A user's loss may be anything."""
    ppo = config.model.ppo
    other_terms = (ppo.kl_loss_coef, ppo.entropy_bonus, ppo.positive_lm_coef, config.model.moe_aux_loss_coeff)
    return ppo.policy_loss in BUILT_IN_LOSSES and not any(other_terms)


def expects_zero_advantages(config: ActorConfig) -> bool:
    """A KL penalty sets a group's responses apart, and dynamic sampling drops the groups that have equal rewards."""
    ppo = config.trainer.ppo
    keeps_ties = ppo.compares_groups and not (ppo.initial_policy_kl_penalty or ppo.dynamic_sampling)
    return keeps_ties and only_advantages_train(config)


def train_step_without_zeros(
    backend: CollectiveBackend, rows: Sequence[Row], objective: PolicyObjective, lr_factor: float
) -> StepResult:
    """As `backend.train_step`. Skipped rows count in the loss's means, and run forward for the metrics."""
    # If every advantage is 0, one row still trains, since Adam's momentum and weight decay move the weights.
    trained = [i for i, response in enumerate(objective.responses) if response.advantages.any()] or [0]
    skipped = sorted(set(range(len(rows))) - set(trained))
    if not skipped:
        return backend.train_step(rows, objective, lr_factor)
    outputs = dict(zip(skipped, backend.score([rows[i] for i in skipped]), strict=True))
    result = backend.train_step([rows[i] for i in trained], objective.for_rows(trained), lr_factor)
    outputs |= zip(trained, result.outputs, strict=True)
    return replace(result, outputs=[outputs[i] for i in range(len(rows))])
