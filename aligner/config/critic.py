"""The critic's keys. Their defaults and meanings are in examples/conf/gpt_ppo_critic.yaml."""

from dataclasses import dataclass
from typing import ClassVar

from aligner.config.on_resume import Fixed, Tunable
from aligner.config.sections import (
    AdapterConfig,
    BranchingExpManagerConfig,
    HeadOptimConfig,
    PretrainedConfig,
    TrainedModelConfig,
    TrainingHardwareConfig,
)
from aligner.config.server_sections import ScoringModelConfig, ServerConfig
from aligner.config.value_checks import KeyConflict
from aligner.config.value_types import Limit, NonNegative, Purpose, Seconds


@dataclass(frozen=True)
class CriticPPOConfig(ServerConfig):
    """The critic's `trainer.ppo`."""

    combine_rm_and_critic_server: bool
    max_steps: Tunable[Limit | None]  # unlike the actor's, it sets only the span of the learning-rate schedule
    gradient_clip_val: Tunable[NonNegative | None]
    undo_failed_updates: bool | None
    shutdown_seconds: Seconds


@dataclass(frozen=True)
class CriticTrainerConfig(TrainingHardwareConfig):
    """The critic's `trainer`."""

    ppo: CriticPPOConfig


@dataclass(frozen=True)
class CriticModelConfig(ScoringModelConfig, TrainedModelConfig):
    """The critic's `model`."""

    loss_clip_val: Tunable[NonNegative]
    offload_adam_states: bool
    optim: Tunable[HeadOptimConfig]
    peft: Fixed[AdapterConfig]

    def __post_init__(self) -> None:
        if self.regression.merge_attributes is False:
            raise KeyConflict("regression.merge_attributes=false: a critic gives one value per token. Set it to true.")


@dataclass(frozen=True)
class CriticConfig:
    """The config of `aligner serve-critic`, and `critic` in that of `aligner run`."""

    DEFAULTS_FILE: ClassVar[str] = "gpt_ppo_critic"
    ROLE: ClassVar[str] = "critic"
    MODEL_PURPOSE: ClassVar[Purpose] = "critic"

    trainer: CriticTrainerConfig
    pretrained_checkpoint: PretrainedConfig
    exp_manager: BranchingExpManagerConfig
    model: CriticModelConfig
