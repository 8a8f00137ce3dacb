"""The actor's keys. Their defaults and meanings are in examples/conf/gpt_ppo_actor.yaml."""

import math
from dataclasses import dataclass
from typing import Annotated, ClassVar, Literal

from pydantic import Field

from aligner.config.algorithm import AlgorithmConfig, PolicyLossConfig
from aligner.config.environment import EnvironmentConfig
from aligner.config.generator import WeightTransferName
from aligner.config.on_resume import Fixed, Tunable
from aligner.config.sections import (
    AdapterConfig,
    BranchingExpManagerConfig,
    DataConfig,
    OptimConfig,
    PretrainedConfig,
    TrainedModelConfig,
    TrainingExpManagerConfig,
    TrainingHardwareConfig,
)
from aligner.config.validation import EarlyStoppingConfig, MonitorConfig, ValidationConfig
from aligner.config.value_checks import KeyConflict
from aligner.config.value_types import (
    Count,
    Duration,
    FailureName,
    Fraction,
    Host,
    ModelName,
    Natural,
    Port,
    Positive,
    Purpose,
    Seconds,
    Temperature,
    Text,
    Url,
)


@dataclass(frozen=True)
class ActorTrainerConfig(TrainingHardwareConfig):
    """The actor's `trainer`."""

    generation_threads: Count | None
    profile: bool | list[Count]
    max_time: Duration | None
    ppo: AlgorithmConfig


@dataclass(frozen=True)
class RemoteRewardConfig:
    """`remote_critic_rm.reward_model`."""

    enabled: Tunable[bool]
    name: ModelName
    ip: Host | None
    port: Port
    overlong: Tunable[Literal["keep_end", "keep_start"]]


@dataclass(frozen=True)
class CriticNamesConfig:
    """`remote_critic_rm.critic.name`: the names of the critic's Triton models."""

    train: ModelName
    infer: ModelName
    save: ModelName


@dataclass(frozen=True)
class RemoteCriticConfig:
    """`remote_critic_rm.critic`."""

    name: CriticNamesConfig
    ip: Host
    port: Port


@dataclass(frozen=True)
class RemoteServersConfig:
    """`remote_critic_rm`: how the actor reaches its servers."""

    combine_rm_and_critic_server: bool | None
    pad_to_length: Count | None
    startup_seconds: Seconds
    outage_seconds: Seconds
    request_seconds: Seconds
    reward_model: RemoteRewardConfig
    critic: RemoteCriticConfig


@dataclass(frozen=True)
class SamplingConfig:
    """`model.ppo.sampling_params`."""

    use_greedy: bool
    temperature: Fixed[Temperature]
    top_k: Natural
    top_p: Fraction
    repetition_penalty: Positive
    add_BOS: bool | None
    end_strings: list[Text]


@dataclass(frozen=True)
class LengthConfig:
    """`model.ppo.length_params`."""

    max_length: Count | None
    min_length: Natural

    def __post_init__(self) -> None:
        if self.max_length is not None and self.min_length > self.max_length:
            raise KeyConflict(f"min_length={self.min_length} is above max_length={self.max_length}. Lower it.")

    def limit(self, context_length: int) -> int:
        """The most tokens that a response may have."""
        return self.max_length or context_length // 2


@dataclass(frozen=True)
class BufferConfig:
    """`model.ppo.buffer`."""

    generate_samples: Fixed[Count]
    steps_ahead: Tunable[Natural]
    max_staleness: Natural | None


@dataclass(frozen=True)
class EngineConfig:
    """`model.ppo.generation`."""

    engine: Tunable[Literal["builtin", "vllm"]]
    urls: list[Url] | Url | None
    weight_transfer: WeightTransferName
    weights_dir: Text | None

    def __post_init__(self) -> None:
        for_vllm = {
            "urls": self.urls,
            "weight_transfer": self.weight_transfer != "files",
            "weights_dir": self.weights_dir,
        }
        for key, is_set in for_vllm.items():
            if is_set and self.engine == "builtin":
                raise KeyConflict(f"{key} is for vLLM, and engine=builtin. Set that to vllm, or unset {key}.")

    @property
    def addresses(self) -> list[str]:
        """Each of `urls` once, as http://HOST:PORT."""
        urls = [self.urls] if isinstance(self.urls, str) else self.urls or []
        with_scheme = (url if "://" in url else f"http://{url}" for url in map(str.lower, urls))
        return list(dict.fromkeys(url.rstrip("/").removesuffix("/v1") for url in with_scheme))


@dataclass(frozen=True)
class RolloutConfig(PolicyLossConfig):
    """`model.ppo`."""

    num_rollout_samples: Fixed[Count]
    num_rollouts_per_prompt: Fixed[Count]
    rollout_micro_batch_size: Count | None
    forward_micro_batch_size: Count | None
    num_val_samples: Count | None
    validation: Tunable[ValidationConfig]
    val_rollout_micro_batch_size: Count | None
    offload_adam_states: bool
    generation_tensor_parallel_size: Count
    recompute_logprobs: Tunable[bool | None]
    replay_routing: Tunable[bool]
    sampling_params: Tunable[SamplingConfig]
    length_params: Tunable[LengthConfig]
    buffer: BufferConfig
    generation: EngineConfig

    def __post_init__(self) -> None:
        super().__post_init__()
        self._check_whole_groups("num_rollout_samples", self.num_rollout_samples)
        self._check_whole_groups("buffer.generate_samples", self.buffer.generate_samples)
        self._check_buffer()
        if self.generation.engine == "vllm":
            self._check_vllm()

    def _check_vllm(self) -> None:
        if self.generation_tensor_parallel_size > 1:
            raise KeyConflict(
                f"generation_tensor_parallel_size={self.generation_tensor_parallel_size} is for the built-in engine. "
                "With vLLM, set the generator's tensor_parallel_size."
            )
        sampling = self.sampling_params
        changes_distribution = {
            f"top_k={sampling.top_k}": sampling.top_k > 0,
            f"top_p={sampling.top_p:g}": 0 < sampling.top_p < 1,
            f"repetition_penalty={sampling.repetition_penalty:g}": sampling.repetition_penalty != 1,
        }
        for setting, is_set in changes_distribution.items():
            if is_set and self.buffer.steps_ahead:
                raise KeyConflict(
                    f"sampling_params.{setting} does not work with vLLM and buffer.steps_ahead="
                    f"{self.buffer.steps_ahead}: the loss would weight each token by a probability other than the one "
                    "with which vLLM drew it. Unset one of the two."
                )

    def _check_whole_groups(self, key: str, size: int) -> None:
        if size % self.num_rollouts_per_prompt:
            raise KeyConflict(
                f"{key}={size} would split a prompt's rollouts. "
                f"Make it a multiple of num_rollouts_per_prompt={self.num_rollouts_per_prompt}."
            )

    def _check_buffer(self) -> None:
        per_step = self.num_rollout_samples
        per_refill = self.buffer.generate_samples
        if per_refill < per_step:
            raise KeyConflict(
                f"buffer.generate_samples={per_refill} is less than a step's num_rollout_samples={per_step}. Raise it."
            )
        # At worst, new rollouts queue behind the largest remainder that multiples of these two sizes can leave.
        self.check_staleness(largest_remainder=per_step - math.gcd(per_step, per_refill), key_prefix="")

    def check_staleness(self, largest_remainder: int, key_prefix: str) -> None:
        """`largest_remainder` is the most rollouts that can be waiting when a step generates."""
        per_step = self.num_rollout_samples
        per_refill = self.buffer.generate_samples
        longest_wait = math.ceil((largest_remainder + per_refill) / per_step) - 1 + self.buffer.steps_ahead
        max_staleness = self.buffer.max_staleness
        if max_staleness is not None and max_staleness < longest_wait:
            ahead = f", steps_ahead={self.buffer.steps_ahead}" if self.buffer.steps_ahead else ""
            raise KeyConflict(
                f"{key_prefix}buffer.max_staleness={max_staleness} would waste rollouts: with generate_samples="
                f"{per_refill}{ahead} and {per_step} a step, some wait {longest_wait} steps. Raise it to "
                f"{longest_wait}, or lower generate_samples{' or steps_ahead' if ahead else ''}."
            )


@dataclass(frozen=True)
class ActorModelConfig(TrainedModelConfig):
    """The actor's `model`."""

    ppo: RolloutConfig
    optim: Tunable[OptimConfig]
    peft: Fixed[AdapterConfig]
    data: DataConfig


@dataclass(frozen=True)
class CheckpointRetentionConfig(MonitorConfig):
    """`exp_manager.checkpoint_callback_params`."""

    save_top_k: Annotated[int, Field(ge=-1, description="a whole number of 0 or more, or -1 for all")]
    train_time_interval: Duration | None


@dataclass(frozen=True)
class ActorExpManagerConfig(TrainingExpManagerConfig, BranchingExpManagerConfig):
    """The actor's `exp_manager`."""

    checkpoint_callback_params: CheckpointRetentionConfig
    early_stopping_callback_params: EarlyStoppingConfig
    keep_dumps: Natural | None
    ignore_failures: list[FailureName]

    @property
    def stopping_monitor(self) -> MonitorConfig:
        return self.early_stopping_callback_params.monitored(self.checkpoint_callback_params)


@dataclass(frozen=True)
class ActorConfig:
    """The config of `aligner train-actor`, and `actor` in that of `aligner run`."""

    DEFAULTS_FILE: ClassVar[str] = "gpt_ppo_actor"
    ROLE: ClassVar[str] = "actor"
    MODEL_PURPOSE: ClassVar[Purpose] = "policy"

    trainer: ActorTrainerConfig
    remote_critic_rm: RemoteServersConfig
    pretrained_checkpoint: PretrainedConfig
    exp_manager: ActorExpManagerConfig
    model: ActorModelConfig
    environment: EnvironmentConfig

    def __post_init__(self) -> None:
        self._check_groups()
        self._check_buffer_with_dropping()
        self._check_kl()
        self._check_reward_is_not_missed()
        self._check_shaping_of_turns()
        self._check_validation()
        ppo = self.trainer.ppo
        if not ppo.uses_values and self.remote_critic_rm.combine_rm_and_critic_server:
            raise KeyConflict(
                f"remote_critic_rm.combine_rm_and_critic_server=true: {ppo.advantage_estimator} has no critic. "
                "Set it to false."
            )

    @property
    def uses_vllm(self) -> bool:
        return self.model.ppo.generation.engine == "vllm" and not self.trainer.ppo.replay_from

    @property
    def validates(self) -> bool:
        ppo = self.trainer.ppo
        return ppo.validate_only or bool(ppo.val_check_interval and not ppo.replay_from)

    @property
    def has_reference(self) -> bool:
        """An evaluation would compare the model with itself, unless another is named."""
        reference = self.model.ppo.reference
        return reference.enabled and not (self.trainer.ppo.validate_only and reference.restore_from_path is None)

    @property
    def has_rewards(self) -> bool:
        return self.remote_critic_rm.reward_model.enabled or self.environment.gives_rewards

    def max_sampled_tokens(self, context_length: int) -> int:
        """The most tokens that the policy may sample in a rollout, in all its turns."""
        per_turn = self.model.ppo.length_params.limit(context_length)
        if not self.environment.is_set:
            return per_turn
        return min(context_length, per_turn * (self.environment.max_turns or context_length))

    def _check_validation(self) -> None:
        ppo = self.trainer.ppo
        names = [source.name for source in self.model.data.data_prefix.validation_sources]
        for name in self.model.ppo.validation.set_names:
            if name not in names:
                raise KeyConflict(
                    f"model.ppo.validation.sets.{name}: there is no such set. Give its data in "
                    f"model.data.data_prefix.validation.{name}."
                )
        other_run = {
            "trainer.ppo.replay_from": ppo.replay_from,
            "exp_manager.resume_from_checkpoint": self.exp_manager.resume_from_checkpoint,
        }
        for key, value in other_run.items():
            if value and ppo.validate_only:
                raise KeyConflict(
                    f"{key} is for training. Set it to null, and name the run or checkpoint to evaluate in "
                    "pretrained_checkpoint.restore_from_path."
                )
        if self.exp_manager.early_stopping_callback_params.is_on and not self.validates:
            raise KeyConflict(
                "exp_manager.early_stopping_callback_params needs validation, which a replay and "
                "trainer.ppo.val_check_interval=0 leave out. Unset one of them."
            )

    def _check_groups(self) -> None:
        ppo = self.trainer.ppo
        if self.model.ppo.num_rollouts_per_prompt == 1 and (ppo.compares_groups or ppo.dynamic_sampling):
            subject = ppo.advantage_estimator if ppo.compares_groups else "trainer.ppo.dynamic_sampling"
            raise KeyConflict(
                f"model.ppo.num_rollouts_per_prompt=1: {subject} compares the rollouts of a prompt. "
                "Set it to 2 or more."
            )

    def _check_buffer_with_dropping(self) -> None:
        """If there is a surplus at all, dynamic sampling can leave any number of whole groups waiting."""
        ppo = self.model.ppo
        drops_groups = self.trainer.ppo.dynamic_sampling and not self.trainer.ppo.replay_from
        if drops_groups and ppo.buffer.generate_samples > ppo.num_rollout_samples:
            ppo.check_staleness(ppo.num_rollout_samples - ppo.num_rollouts_per_prompt, key_prefix="model.ppo.")

    def _check_kl(self) -> None:
        ppo = self.trainer.ppo
        if ppo.initial_policy_kl_penalty and not self.model.ppo.reference.enabled:
            raise KeyConflict(
                f"trainer.ppo.initial_policy_kl_penalty={ppo.initial_policy_kl_penalty} needs the reference model. "
                "Set it to 0, or model.ppo.reference.enabled=true."
            )
        per_step = self.model.ppo.num_rollout_samples
        if ppo.kl_target is not None and ppo.kl_horizon < per_step:
            raise KeyConflict(
                f"trainer.ppo.kl_horizon={ppo.kl_horizon:g} counts rollouts, and is less than one step's {per_step}. "
                "Raise it."
            )

    def _check_shaping_of_turns(self) -> None:
        """The last turn would get the whole change to the total, and earlier turns their rewards as they were."""
        ppo = self.trainer.ppo
        for key in ("reward_clip", "whiten_rewards"):
            if getattr(ppo, key) and self.environment.gives_rewards and not ppo.compares_groups:
                raise KeyConflict(
                    f"trainer.ppo.{key} changes an episode's total, and {ppo.advantage_estimator} gets a reward for "
                    "each turn. Unset it and scale the rewards in the environment, or use grpo or rloo."
                )

    def _check_reward_is_not_missed(self) -> None:
        if self.remote_critic_rm.reward_model.enabled:
            return
        ppo = self.trainer.ppo
        needs_rewards = {
            "trainer.ppo.dynamic_sampling": ppo.dynamic_sampling and not self.has_rewards,
            "model.ppo.positive_lm_coef": self.model.ppo.positive_lm_coef and not self.has_rewards,
            "remote_critic_rm.combine_rm_and_critic_server": self.remote_critic_rm.combine_rm_and_critic_server,
        }
        for key, is_set in needs_rewards.items():
            if is_set:
                raise KeyConflict(f"{key} needs rewards, and remote_critic_rm.reward_model.enabled=false. Unset one.")
        if self.has_rewards:
            return
        if self.model.ppo.reference.restore_from_path is None:
            raise KeyConflict(
                "model.ppo.reference.restore_from_path is not set. With remote_critic_rm.reward_model.enabled=false "
                "there are no rewards, so the policy learns only from a teacher. Give the teacher's model there."
            )
        if not (ppo.initial_policy_kl_penalty or self.model.ppo.kl_loss_coef):
            raise KeyConflict(
                "trainer.ppo.initial_policy_kl_penalty=0: with no rewards, only a KL term can teach the policy. Set it "
                "to 1."
            )
        if ppo.initial_policy_kl_penalty and ppo.use_absolute_kl:
            raise KeyConflict(
                "trainer.ppo.use_absolute_kl=true would also penalise the tokens that the teacher prefers, and with no "
                "rewards the policy learns from nothing else. Set it to false."
            )
