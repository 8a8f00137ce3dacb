"""Config sections that several roles have."""

from dataclasses import dataclass
from typing import Annotated, Any, Literal

from pydantic import Field

from aligner.config.data_sources import DataSource, SourcesValue, read_sources
from aligner.config.on_resume import Fixed, Tunable
from aligner.config.value_checks import KeyConflict
from aligner.config.value_types import Betas, Count, Duration, Natural, NonNegative, Positive, Seconds, Text


@dataclass(frozen=True)
class HardwareConfig:
    """The keys of `trainer` that every role has."""

    accelerator: Literal["auto", "cpu", "gpu", "cuda"]
    precision: Tunable[Literal["auto", "32", "32-true", "bf16", "bf16-mixed"]]
    num_nodes: Count
    devices: Count
    device_ids: list[Natural] | None
    threads: Count | None
    stall_seconds: Seconds

    def __post_init__(self) -> None:
        if self.device_ids is not None and len(set(self.device_ids)) != self.devices:
            raise KeyConflict(f"device_ids={self.device_ids}: name as many different GPUs as devices={self.devices}.")
        if self.device_ids and self.accelerator == "cpu":
            raise KeyConflict("device_ids names a GPU, and accelerator=cpu. Unset one of them.")


@dataclass(frozen=True)
class TrainingHardwareConfig(HardwareConfig):
    """The keys of `trainer` that every role that trains has."""

    deterministic: bool


@dataclass(frozen=True)
class ExpManagerConfig:
    """The keys of `exp_manager` that every role has."""

    explicit_log_dir: Text


@dataclass(frozen=True)
class ResumableExpManagerConfig(ExpManagerConfig):
    """The keys of `exp_manager` that every role that trains has."""

    resume_if_exists: bool
    accept_changes: bool


@dataclass(frozen=True)
class BranchingExpManagerConfig(ResumableExpManagerConfig):
    """The keys of `exp_manager` that the actor and the critic both have."""

    resume_from_checkpoint: Text | None
    resume_from_step: Count | None

    def __post_init__(self) -> None:
        if self.resume_from_step is not None and self.resume_from_checkpoint is None:
            raise KeyConflict(
                f"resume_from_step={self.resume_from_step} is a step of another run. Name that run's run_dir in "
                "resume_from_checkpoint."
            )


@dataclass(frozen=True)
class PretrainedConfig:
    """`pretrained_checkpoint`."""

    restore_from_path: Text | None


@dataclass(frozen=True)
class ModelConfig:
    """The keys of `model` that every role has."""

    backend: Literal["auto", "hf", "megatron"]
    tensor_model_parallel_size: Count
    pipeline_model_parallel_size: Count
    context_parallel_size: Count
    expert_model_parallel_size: Count
    sequence_parallel: bool
    encoder_seq_length: Count | None
    max_tokens_per_pass: Count | None
    seed: Fixed[Natural]


@dataclass(frozen=True)
class SchedulerConfig:
    """`model.optim.sched`."""

    name: Literal["CosineAnnealing", "WarmupAnnealing", "Constant"]
    warmup_steps: Natural
    constant_steps: Natural
    min_lr: NonNegative | None


@dataclass(frozen=True)
class OptimConfig:
    """`model.optim`."""

    name: Fixed[Literal["adamw", "adam", "fused_adam", "distributed_fused_adam", "mcore_distributed_optim", "sgd"]]
    lr: NonNegative
    weight_decay: NonNegative
    betas: Betas
    eps: Positive
    sched: SchedulerConfig

    def __post_init__(self) -> None:
        if self.sched.min_lr is not None and self.sched.min_lr > self.lr:
            raise KeyConflict(f"sched.min_lr={self.sched.min_lr} is above lr={self.lr}. Lower it.")


@dataclass(frozen=True)
class TrainedModelConfig(ModelConfig):
    """The keys of `model` that every role that trains has."""

    micro_batch_size: Count | None
    global_batch_size: Tunable[Count]
    activations_checkpoint_granularity: Literal["full", "selective"] | None
    freeze_moe_router: Fixed[bool]
    moe_aux_loss_coeff: Tunable[NonNegative]


@dataclass(frozen=True)
class LoraTuningConfig:
    """`model.peft.lora_tuning`."""

    target_modules: Annotated[
        list[Text], Field(min_length=1, description="a list of at least one name, such as [attention_qkv]")
    ]
    adapter_dim: Count
    alpha: Positive | None
    layer_selection: list[Count] | None


@dataclass(frozen=True)
class AdapterConfig:
    """`model.peft`."""

    peft_scheme: Literal["none", "lora"]
    lora_tuning: LoraTuningConfig

    @property
    def lora(self) -> LoraTuningConfig | None:
        return self.lora_tuning if self.peft_scheme == "lora" else None


@dataclass(frozen=True)
class DataPrefixConfig:
    """`model.data.data_prefix`."""

    train: SourcesValue
    validation: SourcesValue

    def __post_init__(self) -> None:
        weighted = [source for source in self.train_sources if source.entry.weight is not None]
        for source in self.train_sources:
            if weighted and source.entry.weight is None:
                raise KeyConflict(f"{source.key} has no weight, and {weighted[0].key} has one. Give all one, or none.")
        for source in self.validation_sources:
            if source.entry.weight is not None:
                raise KeyConflict(f"{source.key}.weight: validation uses each prompt once. Leave it out.")

    @property
    def train_sources(self) -> list[DataSource]:
        return read_sources("train", self.train)

    @property
    def validation_sources(self) -> list[DataSource]:
        return read_sources("validation", self.validation)


@dataclass(frozen=True)
class DataConfig:
    """`model.data`."""

    data_prefix: DataPrefixConfig
    prompt_key: Text | None
    apply_chat_template: bool | None
    chat_template: Text | None
    chat_template_kwargs: dict[str, Any]


@dataclass(frozen=True)
class TrainingExpManagerConfig(ResumableExpManagerConfig):
    """The keys of `exp_manager` that the actor and reward training both have."""

    max_time_per_run: Duration | None
    full_disk_seconds: NonNegative
    create_checkpoint_callback: bool
    create_wandb_logger: bool
    wandb_logger_kwargs: dict[str, Any]


@dataclass(frozen=True)
class HeadOptimConfig(OptimConfig):
    """`model.optim` of a model with a value or reward head."""

    head_lr: NonNegative | None

    def head_lr_for(self, has_trained_head: bool) -> float:
        if self.head_lr is not None:
            return self.head_lr
        # At the body's rate, a head that starts at zero learns next to nothing in a short run.
        return self.lr if has_trained_head else 20 * self.lr
