"""Checks of one role by itself: that its model can be opened, and suits its settings."""

import logging
from dataclasses import replace

from aligner.algorithm.readout import HeadReadout
from aligner.backends.hf.adapter_merge import check_adapters_fit
from aligner.backends.hf.lora_targets import target_layers
from aligner.backends.hf.model_classes import empty_model
from aligner.check.generator_checks import check_tensor_parallel_size
from aligner.check.mixture_checks import check_mixture_settings
from aligner.config.actor import ActorConfig
from aligner.config.critic import CriticConfig
from aligner.config.generator import GeneratorConfig
from aligner.config.layout import layout_of
from aligner.config.required import MODEL_KEY
from aligner.config.reward import RewardConfig
from aligner.config.run import RoleConfig
from aligner.config.value_types import Purpose
from aligner.errors import UserError, collect_problems
from aligner.models.model_files import ModelFiles, check_weights_exist, open_model
from aligner.models.parallelism import check_layout

log = logging.getLogger(__name__)


def open_role_models(role: str, config: RoleConfig, problems: list[str], prefix: str) -> dict[str, ModelFiles]:
    """The role's models that could be opened, by role. Each problem is added to `problems`, after `prefix`."""
    models: dict[str, ModelFiles] = {}
    if isinstance(config, RewardConfig) and config.rm_model_file is None:
        with collect_problems(problems, prefix):
            config.check_head_settings()
        return models

    with collect_problems(problems, prefix):
        models[role] = _open(config, config.MODEL_PURPOSE, config.model.encoder_seq_length)
    if role not in models:
        return models
    files = models[role]
    with collect_problems(problems, prefix):
        check_weights_exist(files)
    with collect_problems(problems, prefix):
        check_mixture_settings(config, files)
    if isinstance(config, GeneratorConfig):
        with collect_problems(problems, prefix):
            check_tensor_parallel_size(config, files)
        return models
    with collect_problems(problems, prefix):
        check_adapters_fit(files)
    with collect_problems(problems, prefix):
        check_layout(files, layout_of(config))
    if isinstance(config, RewardConfig | CriticConfig):
        with collect_problems(problems, prefix):
            _check_head(config, files)
    if isinstance(config, CriticConfig) and config.trainer.ppo.combine_rm_and_critic_server:
        with collect_problems(problems, prefix):
            models["reward"] = _open(config, "reward", files.context_length)
    if isinstance(config, ActorConfig | CriticConfig):
        with collect_problems(problems, prefix):
            _check_training(role, config, files)
    return models


def _open(config: RoleConfig, purpose: Purpose, max_length: int | None) -> ModelFiles:
    if isinstance(config, RewardConfig):
        files = open_model(config.rm_model_file, "rm_model_file", purpose, max_length)
        return replace(files, pair_input=config.model.pair_input)
    return open_model(config.pretrained_checkpoint.restore_from_path, MODEL_KEY, purpose, max_length)


def _check_head(config: RewardConfig | CriticConfig, files: ModelFiles) -> None:
    readout = HeadReadout.of(config.model, files.num_attributes, files.metadata)  # raises if the settings do not fit
    if readout.width == 1 or not isinstance(config, RewardConfig):
        return
    remedy = "Set model.regression.attribute_weights."
    if config.has_function:
        raise UserError(f"{config.functions[0].key} cannot be added to several attributes. {remedy}")
    if config.rm_model_weight != 1:
        raise UserError(f"rm_model_weight applies to one score, and the model gives {readout.width}. {remedy}")


def _check_training(role: str, config: ActorConfig | CriticConfig, files: ModelFiles) -> None:
    lora = config.model.peft.lora
    if lora:
        target_layers(empty_model(files), lora)  # raises if the model lacks LoRA's targets
    replicas = layout_of(config).data
    if config.model.global_batch_size < replicas:
        log.warning("The %s's model.global_batch_size leaves some of %d replicas idle.", role, replicas)
