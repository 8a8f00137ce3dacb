"""The actor's keys for advantages and losses. Their defaults and meanings are in examples/conf/gpt_ppo_actor.yaml."""

from dataclasses import dataclass
from typing import Annotated, Any, Literal

from pydantic import Field

from aligner.config.on_resume import Fixed, Tunable
from aligner.config.value_checks import KeyConflict
from aligner.config.value_types import Count, Fraction, Limit, Natural, NonNegative, Positive, Text, name_or_function

ESTIMATORS = ("gae", "rloo", "grpo", "reinforce_plus_plus")
POLICY_LOSSES = ("ppo", "gspo", "cispo")
EstimatorName = Annotated[str, *name_or_function(ESTIMATORS)]
PolicyLossName = Annotated[str, *name_or_function(POLICY_LOSSES)]
KLEstimatorName = Literal["k1", "k2", "k3"]
Aggregation = Literal["token_mean", "sequence_mean", "constant"]
ImportanceCorrection = Literal["truncate", "mask", "none"]


@dataclass(frozen=True)
class AlgorithmConfig:
    """The actor's `trainer.ppo`."""

    advantage_estimator: Fixed[EstimatorName]
    advantage_estimator_kwargs: Tunable[dict[str, Any]]
    estimator_uses_critic: Fixed[bool]
    max_epochs: Count
    max_steps: Limit  # a resume may raise it, to extend the run
    critic_warmup_steps: Tunable[Natural]
    num_inner_epochs: Tunable[Count]
    val_check_interval: Natural
    save_interval: Natural
    gradient_clip_val: Tunable[NonNegative | None]
    initial_policy_kl_penalty: Tunable[NonNegative]
    use_absolute_kl: Tunable[bool]
    kl_target: Tunable[Positive | None]
    kl_horizon: Tunable[Positive]
    discount_factor: Tunable[Fraction]
    gae_lambda: Tunable[Fraction]
    critic_gae_lambda: Tunable[Fraction]
    length_adaptive_lambda: Tunable[Positive | None]
    scale_group_advantages: Tunable[bool]
    normalize_advantages: Tunable[bool]
    train_on_unfinished: Tunable[bool]
    overlong_buffer: Tunable[NonNegative | None]
    overlong_penalty: Tunable[NonNegative | None]
    unfinished_penalty: Tunable[NonNegative | None]
    reward_clip: Tunable[Positive | None]
    whiten_rewards: Tunable[bool]
    dynamic_sampling: Tunable[bool]
    dynamic_sampling_max_batches: Tunable[Count]
    replay_from: Text | None
    validate_only: Fixed[bool]

    def __post_init__(self) -> None:
        self._check_estimator_keys()
        self._check_shaping_keys()
        if self.kl_target is not None and self.initial_policy_kl_penalty == 0:
            raise KeyConflict(
                f"kl_target={self.kl_target} scales initial_policy_kl_penalty, which is 0. "
                "Raise the penalty, or unset the target."
            )

    @property
    def needs_critic(self) -> bool:
        return self.uses_values and not self.validate_only

    @property
    def uses_values(self) -> bool:
        return self.advantage_estimator == "gae" or self.estimator_uses_critic

    @property
    def compares_groups(self) -> bool:
        return self.advantage_estimator in ("rloo", "grpo")

    @property
    def shapes_rewards(self) -> bool:
        return bool(self.overlong_buffer or self.unfinished_penalty or self.reward_clip or self.whiten_rewards)

    def overlong_tokens(self, max_length: int) -> float:
        """The length of the overlong buffer, which may be given as a share of `max_length`."""
        buffer = self.overlong_buffer or 0.0
        return buffer * max_length if buffer < 1 else buffer

    def _check_estimator_keys(self) -> None:
        """Refuse the keys that this estimator would ignore."""
        name = self.advantage_estimator
        if name in ESTIMATORS and self.advantage_estimator_kwargs:
            raise KeyConflict(f"advantage_estimator_kwargs is for your own estimator, and {name} takes none. Unset it.")
        if name in ESTIMATORS and name != "gae" and self.estimator_uses_critic:
            raise KeyConflict(f"estimator_uses_critic is for your own estimator, and {name} has no critic. Unset it.")
        if self.critic_warmup_steps and not self.uses_values:
            raise KeyConflict(f"critic_warmup_steps: {name} has no critic to warm up. Set it to 0.")
        if self.critic_gae_lambda != self.gae_lambda and not self.uses_values:
            raise KeyConflict(f"critic_gae_lambda={self.critic_gae_lambda}: {name} has no critic. Leave it out.")
        if self.length_adaptive_lambda is not None and name != "gae":
            raise KeyConflict(f"length_adaptive_lambda sets the lambda of gae, which {name} does not use. Unset it.")
        if not self.scale_group_advantages and name != "grpo":
            raise KeyConflict(f"scale_group_advantages=false changes only grpo, and not {name}. Leave it out.")

    def _check_shaping_keys(self) -> None:
        buffer = self.overlong_buffer
        if buffer and buffer > 1 and not buffer.is_integer():
            raise KeyConflict(
                f"overlong_buffer={buffer}: give a whole number of tokens, or a share of max_length below 1."
            )
        if self.overlong_penalty and not buffer:
            raise KeyConflict(
                f"overlong_penalty={self.overlong_penalty} applies over the last overlong_buffer tokens, and that is "
                "not set. Set it, or unset the penalty."
            )
        if self.unfinished_penalty and self.compares_groups and not self.train_on_unfinished:
            raise KeyConflict(
                f"unfinished_penalty={self.unfinished_penalty} would change nothing, as {self.advantage_estimator} "
                "leaves truncated responses out. Set train_on_unfinished=true, or unset the penalty."
            )


@dataclass(frozen=True)
class ReferenceConfig:
    """`model.ppo.reference`."""

    enabled: Tunable[bool]
    restore_from_path: Text | None

    def __post_init__(self) -> None:
        if self.restore_from_path is not None and not self.enabled:
            raise KeyConflict(
                f"restore_from_path={self.restore_from_path} would not be loaded, as enabled=false. Change one of them."
            )


@dataclass(frozen=True)
class PolicyLossConfig:
    """The keys of `model.ppo` that define the policy's loss."""

    policy_loss: Tunable[PolicyLossName]
    policy_loss_kwargs: Tunable[dict[str, Any]]
    ratio_eps: Tunable[Positive]
    ratio_eps_high: Tunable[Positive]
    dual_clip: Tunable[Annotated[float, Field(gt=1, description="a number above 1")] | None]
    kl_loss_coef: Tunable[NonNegative]
    kl_estimator: Tunable[KLEstimatorName]
    loss_aggregation: Tunable[Aggregation]
    entropy_bonus: Tunable[float]
    positive_lm_coef: Tunable[NonNegative]
    positive_lm_threshold: Tunable[float]
    importance_correction: Tunable[ImportanceCorrection]
    importance_weight_cap: Tunable[Positive]
    decoupled: Tunable[bool]
    reference: ReferenceConfig

    def __post_init__(self) -> None:
        name = self.policy_loss
        if name in POLICY_LOSSES and self.policy_loss_kwargs:
            raise KeyConflict(f"policy_loss_kwargs is for your own loss, and {name} takes none. Unset it.")
        if name == "cispo" and self.dual_clip is not None:
            raise KeyConflict(
                f"dual_clip={self.dual_clip} limits a ratio that policy_loss=cispo has already clipped. Unset it."
            )
        if self.importance_correction == "mask" and self.importance_weight_cap <= 1:
            raise KeyConflict(
                f"importance_weight_cap={self.importance_weight_cap:g} would mask tokens on which the sampler and the "
                "trainer agree, as their weight is about 1. Set it above 1."
            )
        if self.kl_loss_coef and not self.reference.enabled:
            raise KeyConflict(
                f"kl_loss_coef={self.kl_loss_coef} needs the reference model. Set it to 0, or reference.enabled=true."
            )
