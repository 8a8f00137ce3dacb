"""From the critic's config to what its back end is told."""

from dataclasses import replace

from aligner.backends.spec import ModelSpec, TrainingSpec
from aligner.config.critic import CriticConfig
from aligner.models.model_files import ModelFiles
from aligner.serving.model_loading import scoring_spec


def critic_spec(config: CriticConfig, files: ModelFiles) -> ModelSpec:
    model = config.model
    training = TrainingSpec(
        optim=model.optim,
        head_lr=model.optim.head_lr_for(has_trained_head=files.is_classifier),
        gradient_clip=config.trainer.ppo.gradient_clip_val,
        micro_batch_rows=model.micro_batch_size,
        checkpoint_activations=model.activations_checkpoint_granularity is not None,
        offload_optimizer=model.offload_adam_states,
        lora=model.peft.lora,
        seed=model.seed,
        freeze_router=model.freeze_moe_router,
        balancing_weight=model.moe_aux_loss_coeff,
    )
    return replace(scoring_spec(config, config.trainer.ppo, files), training=training)
