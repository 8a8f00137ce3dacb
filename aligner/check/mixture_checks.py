"""Checks that the settings for a mixture of experts are given only with a model that they apply to."""

from aligner.backends.hf.packing import packed_attention
from aligner.config.actor import ActorConfig
from aligner.config.generator import GeneratorConfig
from aligner.config.run import ProgramConfig
from aligner.config.sections import TrainedModelConfig
from aligner.errors import UserError
from aligner.models.architectures import ARCHITECTURES, mixture_of
from aligner.models.model_files import ModelFiles


def check_mixture_settings(config: ProgramConfig, files: ModelFiles) -> None:
    settings = _settings_in_use(config)
    if not settings:
        return
    if mixture_of(files.config) is None:
        known = ", ".join(name for name, architecture in ARCHITECTURES.items() if architecture.mixture)
        raise UserError(
            f"{settings[0]} is for a mixture of experts of one of these kinds: {known}. {files.origin} is a "
            f"{files.config.model_type}, with no such experts. Unset it."
        )
    if not isinstance(config, GeneratorConfig) and packed_attention(files) is None:
        raise UserError(
            f"{settings[0]} needs a model that can be packed, and {files.origin} has a sliding window or LongRoPE. "
            "Lower model.encoder_seq_length to where that has no effect."
        )


def _settings_in_use(config: ProgramConfig) -> list[str]:
    if isinstance(config, GeneratorConfig):
        return ["return_routing"] if config.return_routing else []
    model = config.model
    # The actor's layout is its teacher's too, and that may be the one with experts.
    has_teacher = isinstance(config, ActorConfig) and config.model.ppo.reference.restore_from_path is not None
    is_set = {"model.expert_model_parallel_size": model.expert_model_parallel_size > 1 and not has_teacher}
    if isinstance(config, ActorConfig):
        is_set["model.ppo.replay_routing"] = config.model.ppo.replay_routing
    if isinstance(model, TrainedModelConfig):
        is_set["model.freeze_moe_router"] = model.freeze_moe_router
        is_set["model.moe_aux_loss_coeff"] = model.moe_aux_loss_coeff > 0
    return [key for key in is_set if is_set[key]]
