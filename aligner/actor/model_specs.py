"""From the actor's config to what the back ends of its two models are told."""

from dataclasses import replace

from aligner.backends.spec import ModelSpec, TrainingSpec
from aligner.config.actor import ActorConfig
from aligner.config.algorithm import POLICY_LOSSES
from aligner.config.layout import layout_of
from aligner.models.model_files import ModelFiles


def reference_spec(config: ActorConfig, files: ModelFiles) -> ModelSpec:
    return ModelSpec(
        files=files,
        layout=layout_of(config),
        micro_batch_tokens=config.model.max_tokens_per_pass,
        micro_batch_rows=config.model.ppo.forward_micro_batch_size,
        temperature=config.model.ppo.sampling_params.temperature,
        rounds_as_in_training=config.model.ppo.reference.restore_from_path is None,
    )


def frozen_policy_spec(config: ActorConfig, files: ModelFiles) -> ModelSpec:
    """For an evaluation, which must sample as the policy did in a run's validation."""
    return replace(reference_spec(config, files), rounds_as_in_training=True)


def policy_spec(config: ActorConfig, files: ModelFiles) -> ModelSpec:
    model = config.model
    training = TrainingSpec(
        optim=model.optim,
        head_lr=model.optim.lr,
        gradient_clip=config.trainer.ppo.gradient_clip_val,
        micro_batch_rows=model.micro_batch_size,
        checkpoint_activations=model.activations_checkpoint_granularity is not None,
        offload_optimizer=model.ppo.offload_adam_states,
        lora=model.peft.lora,
        seed=model.seed,
        freeze_router=model.freeze_moe_router,
        balancing_weight=model.moe_aux_loss_coeff,
    )
    may_use_entropy = model.ppo.entropy_bonus != 0 or model.ppo.policy_loss not in POLICY_LOSSES
    return replace(reference_spec(config, files), entropy_gradient=may_use_entropy, training=training)
