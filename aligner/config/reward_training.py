"""The keys of `aligner train-reward`. Their defaults and meanings are in examples/conf/training_rm.yaml."""

from dataclasses import dataclass
from typing import ClassVar, Literal

from aligner.config.on_resume import Fixed, Tunable
from aligner.config.sections import (
    DataConfig,
    HeadOptimConfig,
    PretrainedConfig,
    TrainedModelConfig,
    TrainingExpManagerConfig,
    TrainingHardwareConfig,
)
from aligner.config.value_types import Count, Duration, Fraction, Limit, Natural, NonNegative, Text


@dataclass(frozen=True)
class RewardStepsConfig:
    """`trainer.rm`."""

    max_epochs: Count
    max_steps: Limit
    val_check_interval: Natural
    limit_val_batches: Fraction | Count
    save_interval: Natural
    gradient_clip_val: Tunable[NonNegative | None]


@dataclass(frozen=True)
class RewardTrainerConfig(TrainingHardwareConfig):
    """Reward training's `trainer`."""

    max_time: Duration | None
    rm: RewardStepsConfig


@dataclass(frozen=True)
class LabelsConfig:
    """Reward training's `model.regression`."""

    num_attributes: Count | None
    loss_mask_val: float


@dataclass(frozen=True)
class PreferenceDataConfig(DataConfig):
    """Reward training's `model.data`."""

    label_key: Text


@dataclass(frozen=True)
class RewardTrainingModelConfig(TrainedModelConfig):
    """Reward training's `model`."""

    global_batch_size: Fixed[Count]  # here it decides which samples each step trains on
    reward_model_type: Fixed[Literal["binary_ranking", "regression"]]
    forward_micro_batch_size: Count | None
    regression: Fixed[LabelsConfig]
    optim: Tunable[HeadOptimConfig]
    data: PreferenceDataConfig


@dataclass(frozen=True)
class RewardTrainingConfig:
    """The config of `aligner train-reward`."""

    DEFAULTS_FILE: ClassVar[str] = "training_rm"
    ROLE: ClassVar[str] = "rm"

    trainer: RewardTrainerConfig
    pretrained_checkpoint: PretrainedConfig
    exp_manager: TrainingExpManagerConfig
    model: RewardTrainingModelConfig
