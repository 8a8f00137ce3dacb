"""The type of every config key. Each key's default and meaning stand in examples/conf."""

import math
import re
from dataclasses import dataclass
from typing import Annotated, Any, Literal

from aligner.config.typed import Conflict, Rule

Count = Annotated[int, Rule(lambda n: n >= 1, "a whole number of 1 or more")]
Natural = Annotated[int, Rule(lambda n: 0 <= n < 2**63, "a whole number of 0 or more")]
Limit = Annotated[int, Rule(lambda n: n >= 1 or n == -1, "a whole number of 1 or more, or -1 for no limit")]
Port = Annotated[int, Rule(lambda n: 0 < n < 65536, "a port from 1 to 65535")]
PortOrAny = Annotated[int, Rule(lambda n: 0 <= n < 65536, "a port up to 65535, or 0 for any free one")]
Positive = Annotated[float, Rule(lambda x: x > 0, "a number above 0")]
NonNegative = Annotated[float, Rule(lambda x: x >= 0, "a number of 0 or more")]
Fraction = Annotated[float, Rule(lambda x: 0 <= x <= 1, "a number from 0 to 1")]
Seconds = Annotated[float, Rule(lambda x: 0 < x <= 2e6, "a number of seconds above 0, up to 2000000")]
Text = Annotated[str, Rule(bool, "text that is not empty")]
Host = Annotated[str, Rule(lambda s: bool(s) and not set(s) & set(" /\n"), "a host name or address, with no http://")]
ModelName = Annotated[
    str, Rule(lambda s: s.isascii() and s.replace("_", "").replace("-", "").isalnum(), "letters, digits, _ and -")
]
Betas = Annotated[list[float], Rule(lambda b: len(b) == 2 and all(0 <= x < 1 for x in b), "two numbers in [0, 1)")]
Temperature = Annotated[float, Rule(lambda x: x > 0, "a number above 0. For greedy decoding set use_greedy=true")]
Duration = Annotated[str, Rule(re.compile(r"\d+(:\d+){3}").fullmatch, "a time as DD:HH:MM:SS, in quotes in a file")]


def seconds_of(duration: str | None) -> float:
    if duration is None:
        return math.inf
    return sum(int(part) * unit for part, unit in zip(duration.split(":"), (86400, 3600, 60, 1), strict=True))


@dataclass(frozen=True)
class Machine:
    accelerator: Literal["auto", "cpu", "gpu", "cuda"]
    precision: Literal["auto", "32", "32-true", "bf16", "bf16-mixed"]
    num_nodes: Count
    devices: Count
    device_ids: list[Natural] | None
    threads: Count | None

    def __post_init__(self) -> None:
        if self.device_ids is not None and len(set(self.device_ids)) != self.devices:
            raise Conflict(f"device_ids={self.device_ids}: name as many different GPUs as devices={self.devices}.")
        if self.device_ids and self.accelerator == "cpu":
            raise Conflict("device_ids names a GPU, and accelerator=cpu. Unset one of them.")


@dataclass(frozen=True)
class ExpManager:
    explicit_log_dir: Text


@dataclass(frozen=True)
class Resumable(ExpManager):
    resume_if_exists: bool
    accept_changes: bool


@dataclass(frozen=True)
class Pretrained:
    restore_from_path: Text | None


@dataclass(frozen=True)
class Model:
    backend: Literal["auto", "hf", "megatron"]
    tensor_model_parallel_size: Count
    pipeline_model_parallel_size: Count
    context_parallel_size: Count
    sequence_parallel: bool
    encoder_seq_length: Count | None
    max_tokens_per_pass: Count | None
    seed: Natural


@dataclass(frozen=True)
class Schedule:
    name: Literal["CosineAnnealing", "WarmupAnnealing", "Constant"]
    warmup_steps: Natural
    constant_steps: Natural
    min_lr: NonNegative | None


@dataclass(frozen=True)
class Optimizer:
    name: Literal["adamw", "adam", "fused_adam", "distributed_fused_adam", "mcore_distributed_optim", "sgd"]
    lr: NonNegative
    weight_decay: NonNegative
    betas: Betas
    eps: Positive
    sched: Schedule

    def __post_init__(self) -> None:
        if self.sched.min_lr is not None and self.sched.min_lr > self.lr:
            raise Conflict(f"sched.min_lr={self.sched.min_lr} is above lr={self.lr}. Lower it.")


@dataclass(frozen=True)
class TrainedModel(Model):
    micro_batch_size: Count | None
    global_batch_size: Count
    activations_checkpoint_granularity: Literal["full", "selective"] | None


@dataclass(frozen=True)
class Lora:
    target_modules: Annotated[list[Text], Rule(bool, "a list of at least one name, such as [attention_qkv]")]
    adapter_dim: Count
    alpha: Positive | None
    layer_selection: list[Count] | None


@dataclass(frozen=True)
class Peft:
    peft_scheme: Literal["none", "lora"]
    lora_tuning: Lora

    @property
    def lora(self) -> Lora | None:
        return self.lora_tuning if self.peft_scheme == "lora" else None


@dataclass(frozen=True)
class DataFiles:
    train: list[Text] | Text | None
    validation: list[Text] | Text | None


@dataclass(frozen=True)
class Data:
    data_prefix: DataFiles
    prompt_key: Text | None
    apply_chat_template: bool | None


@dataclass(frozen=True)
class TrainingManager(Resumable):
    max_time_per_run: Duration | None
    create_checkpoint_callback: bool
    create_wandb_logger: bool
    wandb_logger_kwargs: dict[str, Any]


# The servers


@dataclass(frozen=True)
class Serving:
    host: Host
    port: PortOrAny
    inference_micro_batch_size: Count | list[Count] | None
    max_queue_delay_microseconds: Natural
    strip_sequence_length_to_multiple: Count | None
    max_request_rows: Count
    max_request_tokens: Count
    log_interval_seconds: Seconds


@dataclass(frozen=True)
class Standardization:
    enable: bool
    mean: float | None
    std: Positive | None

    def __post_init__(self) -> None:
        if self.enable and (self.mean is None) != (self.std is None):
            raise Conflict("enable=true needs mean and std beside it. Set both, or neither for those of the model.")


@dataclass(frozen=True)
class Regression:
    num_attributes: Count | None
    merge_attributes: bool | None
    attribute_weights: list[float] | None


@dataclass(frozen=True)
class ScoringModel(Model):
    forward_micro_batch_size: Count | None
    reward_standardization: Standardization
    regression: Regression


@dataclass(frozen=True)
class RewardServing(Serving):
    model_name: ModelName


@dataclass(frozen=True)
class RewardConfig:
    trainer: Machine
    inference: RewardServing
    rm_model_file: Text | None
    reward_function: Text | None
    reward_function_kwargs: dict[str, Any]
    reward_function_weight: float
    reward_function_timeout_seconds: Seconds
    exp_manager: ExpManager
    model: ScoringModel


@dataclass(frozen=True)
class CriticServing(Serving):
    combine_rm_and_critic_server: bool
    max_steps: Limit | None
    gradient_clip_val: NonNegative | None
    undo_failed_updates: bool
    shutdown_seconds: Seconds


@dataclass(frozen=True)
class CriticTrainer(Machine):
    ppo: CriticServing


@dataclass(frozen=True)
class HeadOptimizer(Optimizer):
    head_lr: NonNegative | None


@dataclass(frozen=True)
class CriticModel(ScoringModel, TrainedModel):
    loss_clip_val: NonNegative
    offload_adam_states: bool
    optim: HeadOptimizer
    peft: Peft

    def __post_init__(self) -> None:
        if self.regression.merge_attributes is False:
            raise Conflict("regression.merge_attributes=false: a critic gives one value per token. Set it to true.")


@dataclass(frozen=True)
class CriticConfig:
    trainer: CriticTrainer
    pretrained_checkpoint: Pretrained
    exp_manager: Resumable
    model: CriticModel


# The actor


@dataclass(frozen=True)
class Algorithm:
    advantage_estimator: Literal["gae", "rloo", "grpo"]
    max_epochs: Count
    max_steps: Limit
    critic_warmup_steps: Natural
    num_inner_epochs: Count
    val_check_interval: Natural
    save_interval: Natural
    gradient_clip_val: NonNegative | None
    initial_policy_kl_penalty: NonNegative
    use_absolute_kl: bool
    discount_factor: Fraction
    gae_lambda: Fraction
    normalize_advantages: bool
    train_on_unfinished: bool
    replay_from: Text | None

    def __post_init__(self) -> None:
        if self.critic_warmup_steps and not self.needs_critic:
            raise Conflict(f"critic_warmup_steps: {self.advantage_estimator} has no critic to warm up. Set it to 0.")

    @property
    def needs_critic(self) -> bool:
        return self.advantage_estimator == "gae"


@dataclass(frozen=True)
class ActorTrainer(Machine):
    generation_threads: Count | None
    deterministic: bool
    profile: bool | list[Count]
    max_time: Duration | None
    ppo: Algorithm


@dataclass(frozen=True)
class RemoteReward:
    name: ModelName
    ip: Host | None
    port: Port
    overlong: Literal["keep_end", "keep_start"]


@dataclass(frozen=True)
class CriticNames:
    train: ModelName
    infer: ModelName
    save: ModelName


@dataclass(frozen=True)
class RemoteCritic:
    name: CriticNames
    ip: Host
    port: Port


@dataclass(frozen=True)
class Remotes:
    combine_rm_and_critic_server: bool | None
    pad_to_length: Count | None
    startup_seconds: Seconds
    outage_seconds: Seconds
    request_seconds: Seconds
    reward_model: RemoteReward
    critic: RemoteCritic


@dataclass(frozen=True)
class Sampling:
    use_greedy: bool
    temperature: Temperature
    top_k: Natural
    top_p: Fraction
    repetition_penalty: Positive
    add_BOS: bool | None
    end_strings: list[Text]


@dataclass(frozen=True)
class Lengths:
    max_length: Count | None
    min_length: Natural

    def __post_init__(self) -> None:
        if self.max_length is not None and self.min_length > self.max_length:
            raise Conflict(f"min_length={self.min_length} is above max_length={self.max_length}. Lower it.")


@dataclass(frozen=True)
class Buffer:
    generate_samples: Count
    max_staleness: Natural | None


@dataclass(frozen=True)
class Rollouts:
    num_rollout_samples: Count
    num_rollouts_per_prompt: Count
    rollout_micro_batch_size: Count | None
    forward_micro_batch_size: Count | None
    num_val_samples: Count
    val_rollout_micro_batch_size: Count | None
    offload_adam_states: bool
    generation_tensor_parallel_size: Count
    recompute_logprobs: bool | None
    importance_weight_cap: Positive
    entropy_bonus: float
    ratio_eps: Positive
    sampling_params: Sampling
    length_params: Lengths
    buffer: Buffer

    def __post_init__(self) -> None:
        batch, bulk = self.num_rollout_samples, self.buffer.generate_samples
        for key, size in (("num_rollout_samples", batch), ("buffer.generate_samples", bulk)):
            if size % self.num_rollouts_per_prompt:
                raise Conflict(
                    f"{key}={size} would split a prompt's rollouts. "
                    f"Make it a multiple of num_rollouts_per_prompt={self.num_rollouts_per_prompt}."
                )
        if bulk < batch:
            raise Conflict(
                f"buffer.generate_samples={bulk} is less than a step's num_rollout_samples={batch}. Raise it."
            )
        # At worst, new rollouts queue behind the largest remainder that multiples of these two sizes can leave.
        needed = math.ceil((batch - math.gcd(batch, bulk) + bulk) / batch) - 1
        if self.buffer.max_staleness is not None and self.buffer.max_staleness < needed:
            raise Conflict(
                f"buffer.max_staleness={self.buffer.max_staleness} would waste rollouts: with generate_samples={bulk} "
                f"and {batch} a step, some wait {needed} steps. Raise it to {needed}, or lower generate_samples."
            )


@dataclass(frozen=True)
class ActorModel(TrainedModel):
    ppo: Rollouts
    optim: Optimizer
    peft: Peft
    data: Data


@dataclass(frozen=True)
class Retention:
    save_top_k: Annotated[int, Rule(lambda n: n >= -1, "a whole number of 0 or more, or -1 for all")]
    train_time_interval: Duration | None


@dataclass(frozen=True)
class ActorExpManager(TrainingManager):
    checkpoint_callback_params: Retention
    keep_dumps: Natural | None


@dataclass(frozen=True)
class ActorConfig:
    trainer: ActorTrainer
    remote_critic_rm: Remotes
    pretrained_checkpoint: Pretrained
    exp_manager: ActorExpManager
    model: ActorModel

    def __post_init__(self) -> None:
        ppo = self.trainer.ppo
        if not ppo.needs_critic and self.model.ppo.num_rollouts_per_prompt < 2:
            raise Conflict(
                f"model.ppo.num_rollouts_per_prompt=1: {ppo.advantage_estimator} compares the rollouts of a prompt. "
                "Set it to 2 or more."
            )
        if not ppo.needs_critic and self.remote_critic_rm.combine_rm_and_critic_server:
            raise Conflict(
                f"remote_critic_rm.combine_rm_and_critic_server=true: {ppo.advantage_estimator} has no critic. "
                "Set it to false."
            )


@dataclass(frozen=True)
class RunConfig:
    run_dir: Text
    max_restarts: Natural
    reward: RewardConfig
    critic: CriticConfig
    actor: ActorConfig


RoleConfig = RewardConfig | CriticConfig | ActorConfig


# Reward-model training


@dataclass(frozen=True)
class RewardSteps:
    max_epochs: Count
    max_steps: Limit
    val_check_interval: Natural
    limit_val_batches: Fraction | Count
    save_interval: Natural
    gradient_clip_val: NonNegative | None


@dataclass(frozen=True)
class RewardTrainer(Machine):
    max_time: Duration | None
    rm: RewardSteps


@dataclass(frozen=True)
class Labels:
    num_attributes: Count | None
    loss_mask_val: float


@dataclass(frozen=True)
class PreferenceData(Data):
    label_key: Text


@dataclass(frozen=True)
class RewardTrainingModel(TrainedModel):
    reward_model_type: Literal["binary_ranking", "regression"]
    forward_micro_batch_size: Count | None
    regression: Labels
    optim: HeadOptimizer
    data: PreferenceData


@dataclass(frozen=True)
class RewardTrainingConfig:
    trainer: RewardTrainer
    pretrained_checkpoint: Pretrained
    exp_manager: TrainingManager
    model: RewardTrainingModel
