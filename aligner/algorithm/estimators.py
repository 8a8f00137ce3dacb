"""The advantage estimators. Each takes a step's responses and returns their advantages. A user's has the same form."""

from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from functools import cached_property

import numpy as np

from aligner.algorithm.advantages import discounted_sums, gae, group_relative, leave_one_out, token_rewards
from aligner.config.algorithm import AlgorithmConfig


@dataclass(frozen=True, eq=False)
class ScoredResponse:
    """Each array has an entry for each token that the policy sampled."""

    reward: float  # after shaping
    reward_parts: dict[str, float]  # by name, unweighted
    group: int  # shared by the responses to one prompt
    finished: bool
    logprobs: np.ndarray
    ref_logprobs: np.ndarray | None  # None in a run with no reference model
    kl_penalties: np.ndarray
    values: np.ndarray | None  # None in a run with no critic
    # Unlike those, these two have an entry for each turn of an episode. They are empty without an environment.
    turn_lengths: np.ndarray = field(default_factory=lambda: np.empty(0, np.int64))  # in sampled tokens
    turn_rewards: np.ndarray = field(default_factory=lambda: np.empty(0))  # part of `reward`; tools give none

    @property
    def length(self) -> int:
        return len(self.logprobs)

    @property
    def token_rewards(self) -> np.ndarray:
        """A turn's reward falls on its last token. The server's reward and any shaping fall on the last of all."""
        earlier = self.turn_rewards[:-1].astype(np.float64)
        rewards = token_rewards(self.reward - earlier.sum(), self.kl_penalties)
        rewards[np.cumsum(self.turn_lengths[: len(earlier)], dtype=np.int64) - 1] += earlier
        return rewards


@dataclass(frozen=True, eq=False)
class EstimatorInputs:
    responses: Sequence[ScoredResponse]  # all of the step's
    settings: AlgorithmConfig  # `trainer.ppo`
    step: int

    @cached_property
    def rewards(self) -> np.ndarray:
        return np.array([response.reward for response in self.responses])

    @cached_property
    def groups(self) -> list[list[int]]:
        """The indices of each prompt's responses. Those that do not train the actor are left out."""
        members = defaultdict(list)
        for i, response in enumerate(self.responses):
            if response.finished or self.settings.train_on_unfinished:
                members[response.group].append(i)
        return list(members.values())


Advantages = Sequence[float | np.ndarray] | np.ndarray  # for each response, one number or one per token
Estimator = Callable[[EstimatorInputs], Advantages]


def generalized_advantages(inputs: EstimatorInputs) -> Advantages:
    settings = inputs.settings
    advantages = []
    for response in inputs.responses:
        gae_lambda = settings.gae_lambda
        if settings.length_adaptive_lambda is not None:
            gae_lambda = max(0.0, 1 - 1 / (settings.length_adaptive_lambda * response.length))
        advantages.append(_gae_of(response, settings.discount_factor, gae_lambda)[0])
    return advantages


def rloo(inputs: EstimatorInputs) -> Advantages:
    totals = np.array([response.token_rewards.sum() for response in inputs.responses])
    advantages = np.zeros(len(totals))
    for group in inputs.groups:
        advantages[group] = leave_one_out(totals[group])
    return advantages


def grpo(inputs: EstimatorInputs) -> Advantages:
    penalties = np.array([response.kl_penalties.sum() for response in inputs.responses])
    advantages = np.zeros(len(penalties))
    scale = inputs.settings.scale_group_advantages
    for group in inputs.groups:
        advantages[group] = group_relative(inputs.rewards[group], penalties[group], scale)
    return advantages


def reinforce_plus_plus(inputs: EstimatorInputs) -> Advantages:
    """Each token's discounted return. Its only baseline is the step's mean, which `normalize_advantages` subtracts."""
    return [discounted_sums(response.token_rewards, inputs.settings.discount_factor) for response in inputs.responses]


BUILT_IN_ESTIMATORS: dict[str, Estimator] = {
    "gae": generalized_advantages,
    "rloo": rloo,
    "grpo": grpo,
    "reinforce_plus_plus": reinforce_plus_plus,
}


def critic_returns(response: ScoredResponse, settings: AlgorithmConfig) -> np.ndarray:
    """What the critic learns to predict, whichever estimator gives the actor's advantages."""
    return _gae_of(response, settings.discount_factor, settings.critic_gae_lambda)[1]


def _gae_of(response: ScoredResponse, discount: float, gae_lambda: float) -> tuple[np.ndarray, np.ndarray]:
    assert response.values is not None
    return gae(response.token_rewards, response.values, discount, gae_lambda)
