"""`aligner train-reward`, from its checks to its final model. It checks the data before it loads any weights."""

import logging
from dataclasses import replace
from pathlib import Path

from aligner.backends.factory import create_backend
from aligner.backends.spec import ModelSpec, TrainingSpec
from aligner.check.mixture_checks import check_mixture_settings
from aligner.config.layout import layout_of
from aligner.config.required import MODEL_KEY
from aligner.config.reward_training import RewardTrainingConfig
from aligner.context import RoleContext
from aligner.errors import collect_problems, raise_problems
from aligner.models.model_files import ModelFiles, open_model
from aligner.models.parallelism import check_layout
from aligner.reward.training.dataset import RewardData, read_reward_data
from aligner.reward.training.final_model import export_reward_model
from aligner.reward.training.loop import RewardLoop
from aligner.reward.training.trainer import RewardTrainer, last_step_of
from aligner.rollouts.metrics import Metrics
from aligner.storage.run_directory import RunDirectory
from aligner.storage.run_start import read_run_start
from aligner.storage.tracking import tracking

log = logging.getLogger(__name__)


def main(config: RewardTrainingConfig, context: RoleContext) -> None:
    run = RunDirectory(config)
    layout = layout_of(config)
    files, data = _check_inputs(config)
    run.add_inputs(data.digests() | {"backend": layout.backend})
    last_step = last_step_of(config, data)
    if run.is_finished(last_step):
        return
    log.info("%d training and %d validation samples, in %d steps.", len(data.train), len(data.validation), last_step)

    backend = create_backend(reward_training_spec(config, files), context.ranks)
    run.add_inputs({"reference": backend.digest()})
    if run.checkpoint:
        backend.load(run.checkpoint.weights, run.checkpoint.resume)
    trainer = RewardTrainer(backend, config, data)
    context.on_loaded()

    with tracking(config, run.record.run, context.on_step) as on_step:
        context.pause.listen(context.deadline(config))
        run.begin(keep_up_to=run.steps_done)
        RewardLoop(config, trainer, backend, run, context.pause, on_step).train(last_step)
    model_folder = run.folder / "model"
    run.space.retry(export_reward_model, model_folder, backend, files, data, trainer.score_statistics())
    run.finish(last_step)
    _log_accuracy(run.metrics.rows[-1], len(data.validation))
    log.info("Done. The reward model is in %s", model_folder)


def _check_inputs(config: RewardTrainingConfig) -> tuple[ModelFiles, RewardData]:
    # A back end treats the model as a critic: a decoder with a head. Here the head is read only at the last token.
    source = config.pretrained_checkpoint.restore_from_path
    files = open_model(source, MODEL_KEY, "critic", config.model.encoder_seq_length)
    problems: list[str] = []
    with collect_problems(problems):
        check_layout(files, layout_of(config))
        check_mixture_settings(config, files)
    with collect_problems(problems):
        data = read_reward_data(config, files, read_run_start(Path(config.exp_manager.explicit_log_dir)))
    raise_problems(problems)
    return replace(files, new_head_outputs=data.num_attributes), data


def _log_accuracy(metrics: Metrics, pairs: int) -> None:
    if "val/accuracy" in metrics:
        log.info(
            'It ranks %.1f%% of %d validation pairs correctly. "The longer reply wins" gets %.1f%%.',
            100 * metrics["val/accuracy"],
            pairs,
            100 * metrics["val/longer_wins"],
        )


def reward_training_spec(config: RewardTrainingConfig, files: ModelFiles) -> ModelSpec:
    model = config.model
    training = TrainingSpec(
        optim=model.optim,
        head_lr=model.optim.head_lr_for(has_trained_head=files.is_classifier),
        gradient_clip=config.trainer.rm.gradient_clip_val,
        micro_batch_rows=model.micro_batch_size,
        checkpoint_activations=model.activations_checkpoint_granularity is not None,
        offload_optimizer=False,
        pairs=model.reward_model_type == "binary_ranking",
        freeze_router=model.freeze_moe_router,
        balancing_weight=model.moe_aux_loss_coeff,
    )
    return ModelSpec(
        files=files,
        layout=layout_of(config),
        micro_batch_tokens=model.max_tokens_per_pass,
        micro_batch_rows=model.forward_micro_batch_size,
        training=training,
    )
