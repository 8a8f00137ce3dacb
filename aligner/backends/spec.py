"""What a back end is told about the model that it is to run."""

from dataclasses import dataclass

from aligner.config.layout import Layout
from aligner.config.sections import LoraTuningConfig, OptimConfig
from aligner.models.model_files import ModelFiles


@dataclass(frozen=True)
class TrainingSpec:
    optim: OptimConfig
    head_lr: float  # the learning rate of a value or reward head
    gradient_clip: float | None
    micro_batch_rows: int | None
    checkpoint_activations: bool
    offload_optimizer: bool
    lora: LoraTuningConfig | None = None
    seed: int = 0  # for the initial weights of LoRA's adapters
    pairs: bool = False  # the loss compares rows 2i and 2i + 1, so they stay side by side in one micro-batch
    freeze_router: bool = False  # this and the next are for a mixture of experts
    balancing_weight: float = 0.0


@dataclass(frozen=True)
class ModelSpec:
    files: ModelFiles
    layout: Layout
    micro_batch_tokens: int | None  # None for the device's default
    micro_batch_rows: int | None  # when scoring; training has its own limit
    width_multiple: int = 1  # a padded micro-batch's width is rounded up to a multiple of this
    temperature: float = 1.0  # a policy's logits are divided by this
    entropy_gradient: bool = False  # whether the loss needs the gradient of a policy's entropy
    training: TrainingSpec | None = None  # None for a frozen model
    rounds_as_in_training: bool = False  # a frozen model must give exactly the outputs of a copy that trains
