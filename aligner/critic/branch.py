"""Gives a branch's critic the checkpoint of its parent's step. It reads the dumps itself, and needs no actor."""

from dataclasses import replace

from aligner.algorithm.readout import HeadReadout
from aligner.backends.factory import create_backend
from aligner.check.branch_checks import check_critic_branch
from aligner.config.critic import CriticConfig
from aligner.config.run import log_dir
from aligner.critic.progress import CriticProgress
from aligner.critic.save_restore import CriticCheckpointer
from aligner.critic.spec import critic_spec
from aligner.critic.trainer import CriticTrainer
from aligner.critic.value_targets import read_value_batch
from aligner.distributed.ranks import Ranks
from aligner.errors import UserError
from aligner.models.model_files import ModelFiles
from aligner.serving.critic_commands import training_inputs
from aligner.serving.served_model import ServedModel
from aligner.storage.branch_point import BRANCH_KEY, BranchPoint
from aligner.storage.branch_state import Rebuild, copy_checkpoint, starting_checkpoint, with_settings
from aligner.storage.checkpoints import Checkpoint
from aligner.storage.run_record import NO_RUN_YET, RunRecord, read_run_record, settings_of


def start_critic_branch(point: BranchPoint, config: CriticConfig, files: ModelFiles, ranks: Ranks) -> None:
    """The checkpoint comes last, so a kill only repeats this."""
    parent_record = read_run_record(point.critic_folder())
    assert parent_record is not None
    in_step = {
        name.removeprefix("critic."): value for name, value in point.conditions.items() if name.startswith("critic.")
    }
    settings = parent_record.settings | in_step
    check_critic_branch(point, config, settings)
    checkpoint = starting_checkpoint(point, point.critic_folder())
    if read_run_record(log_dir(config)) is None:
        RunRecord(NO_RUN_YET, settings_of(config), parent_record.inputs, parent=point.parent).write(log_dir(config))
    if checkpoint and checkpoint.step == point.step:
        copy_checkpoint(checkpoint, log_dir(config))
    else:
        _rebuild(point, checkpoint, with_settings(config, settings), files, parent_record, ranks)


def _rebuild(
    point: BranchPoint,
    start: Checkpoint | None,
    config: CriticConfig,
    files: ModelFiles,
    parent: RunRecord,
    ranks: Ranks,
) -> None:
    """`config` has the parent's settings, and the branch's layout and folder."""
    backend = create_backend(critic_spec(config, files), ranks)
    if backend.digest() != parent.inputs["weights"]:
        raise UserError(f"{BRANCH_KEY}: the critic of {point.folder} started from another model. Give the same.")
    progress = CriticProgress()
    checkpointer = CriticCheckpointer(backend, config, progress, parent.inputs)
    if start:
        checkpointer.load(start)
    model = ServedModel(files, backend, HeadReadout.of(config.model, files.num_attributes, files.metadata))
    never_undoes = replace(config.trainer, ppo=replace(config.trainer.ppo, undo_failed_updates=False))
    trainer = CriticTrainer(backend, replace(config, trainer=never_undoes), progress, model, lambda: None)

    rebuild = Rebuild(point, progress.steps, "critic")
    for step, rollouts, plan in rebuild.batches():
        batch = read_value_batch(training_inputs(rollouts), files.vocab_size, files.context_length)
        result = trainer.train(batch, plan)
        rebuild.compare(step, {"critic/lr": result.lr, "critic/grad_norm": result.grad_norm})
    checkpointer.save(resumable=True)
    backend.close()
