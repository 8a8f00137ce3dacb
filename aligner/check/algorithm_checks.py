"""Finds the loss and the estimator that a config names, and checks the algorithm's keys against the policy."""

from dataclasses import dataclass, replace

import numpy as np
import torch

from aligner.algorithm.estimators import BUILT_IN_ESTIMATORS, Estimator
from aligner.algorithm.policy_losses import BUILT_IN_LOSSES, PolicyLoss
from aligner.algorithm.policy_objective import PolicyObjective, PolicyTargets
from aligner.config.actor import ActorConfig
from aligner.errors import UserCodeFailed, UserError
from aligner.models.model_files import ModelFiles
from aligner.workers.trainer_function import TrainerFunction

_LOSS_KEY = "model.ppo.policy_loss"
_ESTIMATOR_KEY = "trainer.ppo.advantage_estimator"
_TRIAL_TOKENS = 7


@dataclass(frozen=True)
class AlgorithmFunctions:
    policy_loss: PolicyLoss
    estimator: Estimator

    @classmethod
    def of(cls, config: ActorConfig) -> "AlgorithmFunctions":
        loss = config.model.ppo
        ppo = config.trainer.ppo
        return cls(
            policy_loss=BUILT_IN_LOSSES.get(loss.policy_loss)
            or TrainerFunction.of(_LOSS_KEY, loss.policy_loss, loss.policy_loss_kwargs),
            estimator=BUILT_IN_ESTIMATORS.get(ppo.advantage_estimator)
            or TrainerFunction.of(_ESTIMATOR_KEY, ppo.advantage_estimator, ppo.advantage_estimator_kwargs),
        )

    def source_digests(self) -> dict[str, str]:
        """Of those that are the user's own, by key."""
        functions: dict[str, object] = {_LOSS_KEY: self.policy_loss, _ESTIMATOR_KEY: self.estimator}
        return {key: own.source_digest for key, own in functions.items() if isinstance(own, TrainerFunction)}


def check_own_functions(config: ActorConfig) -> None:
    """An estimator is only imported, as it may count on the run's own groups and rewards. A loss is tried too."""
    functions = AlgorithmFunctions.of(config)
    if isinstance(functions.policy_loss, TrainerFunction):
        _try_loss(config, functions.policy_loss)


def _try_loss(config: ActorConfig, loss: TrainerFunction) -> None:
    logprobs = np.linspace(-3, -0.5, _TRIAL_TOKENS, dtype=np.float32)
    response = PolicyTargets(np.ones(_TRIAL_TOKENS, bool), logprobs, advantages=logprobs + 2, reward=1.0)
    if config.model.ppo.reference.enabled:
        response = replace(response, ref_logprobs=logprobs - 0.1)
    objective = PolicyObjective([response], config.model.ppo, loss, max_length=_TRIAL_TOKENS, step=1)
    outputs = torch.tensor(np.stack([logprobs + 0.05, np.ones_like(logprobs)], axis=1), requires_grad=True)
    try:
        losses = objective.policy_losses_of(outputs, row=0)
    except UserCodeFailed as failure:
        raise UserError(f"On a made-up response of {_TRIAL_TOKENS} tokens, {failure}") from None
    if not losses.requires_grad:
        raise UserError(f"{loss.setting} returned a tensor with no gradient. Compute it from inputs.logprobs.")


def check_overlong_buffer(config: ActorConfig, policy: ModelFiles) -> None:
    ppo = config.trainer.ppo
    max_length = config.max_sampled_tokens(policy.context_length)
    if ppo.overlong_tokens(max_length) > max_length:
        raise UserError(
            f"trainer.ppo.overlong_buffer={ppo.overlong_buffer:g} is more than a response's {max_length} tokens. "
            "Lower it, or raise model.ppo.length_params.max_length."
        )
