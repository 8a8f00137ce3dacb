"""From a role's config to what its back ends are told."""

from dataclasses import replace

from aligner.backends.model_files import ModelFiles
from aligner.backends.protocol import ModelSpec, Training
from aligner.config.layout import layout_of
from aligner.config.schema import ActorConfig, CriticConfig, HeadOptimizer, RewardConfig, RewardTrainingConfig

_ZERO_HEAD_LR_RATIO = 20  # at the body's rate a zero head learns next to nothing in a short run


def reference_spec(config: ActorConfig, files: ModelFiles) -> ModelSpec:
    model, ppo = config.model, config.model.ppo
    sizes = model.max_tokens_per_pass, ppo.forward_micro_batch_size
    return ModelSpec(files, layout_of(config), *sizes, temperature=ppo.sampling_params.temperature)


def policy_spec(config: ActorConfig, files: ModelFiles) -> ModelSpec:
    ppo = config.model.ppo
    training = _training(config, config.model.optim.lr, ppo.offload_adam_states)
    return replace(reference_spec(config, files), entropy_gradient=ppo.entropy_bonus != 0, training=training)


def reward_spec(config: RewardConfig | CriticConfig, files: ModelFiles) -> ModelSpec:
    serving = config.inference if isinstance(config, RewardConfig) else config.trainer.ppo
    sizes = config.model.max_tokens_per_pass, config.model.forward_micro_batch_size
    return ModelSpec(files, layout_of(config), *sizes, serving.strip_sequence_length_to_multiple or 1)


def critic_spec(config: CriticConfig, files: ModelFiles) -> ModelSpec:
    training = _training(config, _head_lr(config.model.optim, files), config.model.offload_adam_states)
    return replace(reward_spec(config, files), training=training)


def reward_training_spec(config: RewardTrainingConfig, files: ModelFiles) -> ModelSpec:
    model = config.model
    training = Training(
        model.optim,
        _head_lr(model.optim, files),
        config.trainer.rm.gradient_clip_val,
        model.micro_batch_size,
        checkpoint_activations=model.activations_checkpoint_granularity is not None,
        offload_optimizer=False,
        pairs=model.reward_model_type == "binary_ranking",
    )
    sizes = model.max_tokens_per_pass, model.forward_micro_batch_size
    return ModelSpec(files, layout_of(config), *sizes, training=training)


def _head_lr(optim: HeadOptimizer, files: ModelFiles) -> float:
    return optim.lr * (1 if files.is_classifier else _ZERO_HEAD_LR_RATIO) if optim.head_lr is None else optim.head_lr


def _training(config: ActorConfig | CriticConfig, head_lr: float, offload: bool) -> Training:
    model, clip = config.model, config.trainer.ppo.gradient_clip_val
    recompute = model.activations_checkpoint_granularity is not None
    return Training(model.optim, head_lr, clip, model.micro_batch_size, recompute, offload, model.peft.lora, model.seed)
