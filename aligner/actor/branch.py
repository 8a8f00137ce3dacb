"""Fills a branch's folder as if the run had been paused there at its parent's step. The launch then resumes it."""

import shutil
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

import yaml

from aligner.actor.estimator import AdvantageEstimator
from aligner.actor.model_specs import policy_spec
from aligner.actor.policy import PolicyTrainer
from aligner.actor.save_restore import BUFFER_FILE, ActorState
from aligner.algorithm.policy_losses import BUILT_IN_LOSSES, PolicyLoss
from aligner.algorithm.schedule import RunPlan
from aligner.backends.factory import create_backend
from aligner.check.algorithm_checks import AlgorithmFunctions
from aligner.config.actor import ActorConfig
from aligner.config.dotted_keys import get_key, leaf_keys
from aligner.config.layout import layout_of
from aligner.distributed.ranks import Ranks
from aligner.errors import UserError, first_line
from aligner.files import atomic_write
from aligner.models.model_files import ModelFiles
from aligner.rollouts.buffer import RolloutBuffer
from aligner.rollouts.rollout import Rollout
from aligner.storage.branch_point import BRANCH_KEY, BranchPoint
from aligner.storage.branch_rules import check_branch_inputs
from aligner.storage.branch_state import Rebuild, copy_checkpoint, starting_checkpoint, with_settings
from aligner.storage.checkpoints import Checkpoint, CheckpointStore
from aligner.storage.dumps import RolloutDumps, read_if_whole, read_rollouts
from aligner.storage.full_disk import SpaceWait
from aligner.storage.metrics_reader import read_metrics
from aligner.storage.metrics_writer import MetricsWriter
from aligner.storage.rollout_store import TrainingStore
from aligner.storage.run_record import FUNCTION_KEYS, RunRecord, new_run_id, open_run
from aligner.workers.trainer_function import TrainerFunction

_LOSS_KEY = "model.ppo.policy_loss"


def start_branch(point: BranchPoint, config: ActorConfig, files: ModelFiles, available: int, ranks: Ranks) -> None:
    """`available` is how many rollouts the prompts give. The checkpoint comes last, so a kill only repeats this."""
    folder = Path(config.exp_manager.explicit_log_dir)
    space = SpaceWait(config.exp_manager.full_disk_seconds)
    checkpoint = starting_checkpoint(point, point.folder)
    record = open_run(folder, config, started=False)
    has_own_steps = any(row["step"] > point.step for row in read_metrics(folder))  # and has lost its checkpoints
    if not (record and record.parent and has_own_steps):
        _copy_history(point, folder, record.run if record and record.parent else new_run_id(), space)
    if checkpoint and checkpoint.step == point.step:
        space.retry(copy_checkpoint, checkpoint, folder)
    else:
        _rebuild(point, checkpoint, config, files, available, ranks)


def _copy_history(point: BranchPoint, folder: Path, run_id: str, space: SpaceWait) -> None:
    """The metrics, so that curves are whole and early stopping goes on counting, and the first validation."""
    conditions = point.conditions
    record = RunRecord(
        run=run_id,
        settings={name: conditions[name] for name in point.record.settings},
        inputs={name: str(conditions[name]) for name in point.record.inputs},
        parent=point.parent,
        changes=[change for change in point.record.changes if change.step < point.step],
    )
    space.retry(record.write, folder)
    MetricsWriter(folder, space).rewrite([row for row in read_metrics(point.folder) if row["step"] <= point.step])
    first_validation = RolloutDumps(point.folder / "validation").path(0)
    if first_validation.exists():
        with atomic_write(RolloutDumps(folder / "validation").path(0)) as draft:
            shutil.copyfile(first_validation, draft)


def _rebuild(
    point: BranchPoint, start: Checkpoint | None, config: ActorConfig, files: ModelFiles, available: int, ranks: Ranks
) -> None:
    """Train a model of its own on the parent's dumps, under the parent's settings. Only the layout is the branch's."""
    stored = _stored_config(point, config)
    settings = {name: value for name, value in point.conditions.items() if name not in FUNCTION_KEYS}
    parent = with_settings(stored, settings | {"environment.tools": stored.environment.tools})
    loss = _parents_loss(point, parent, config)
    buffer = _buffer_after(point, parent, available)

    spec = replace(policy_spec(parent, files), layout=layout_of(config))
    backend = create_backend(replace(spec, entropy_gradient=spec.entropy_gradient or _is_own(loss)), ranks)
    check_branch_inputs(point.parent, point.conditions, {"reference": backend.digest()})
    max_length = parent.max_sampled_tokens(parent.model.encoder_seq_length or files.default_context_length)
    ppo = parent.model.ppo
    plan = RunPlan(available, ppo.num_rollout_samples, parent.trainer.ppo.num_inner_epochs, parent.model.seed)
    policy = PolicyTrainer(backend, parent, plan, loss, max_length)
    estimator = AdvantageEstimator(parent, AlgorithmFunctions.of(config).estimator, max_length)  # only its KL is used
    state = ActorState(backend, policy, estimator, RolloutBuffer())
    if start:
        state.restore(start)

    rebuild = Rebuild(point, start.step if start else 0, "actor")
    for step, rollouts, step_plan in rebuild.batches():
        policy.check_trainable(step, rollouts)
        rebuild.compare(step, policy.train(step, rollouts, step_plan))
        estimator.finish(rollouts)
    state.buffer = buffer

    def save() -> None:
        store = CheckpointStore(Path(config.exp_manager.explicit_log_dir))
        with store.writing(point.step, state.counters(), backend.checkpoint_bytes(with_optimizer=True)) as checkpoint:
            backend.save_weights(checkpoint.weights)
            state.save_for_resume(checkpoint, point.conditions)

    SpaceWait(config.exp_manager.full_disk_seconds).retry(save)
    backend.close()


def _stored_config(point: BranchPoint, config: ActorConfig) -> ActorConfig:
    """That of the parent's last launch. A key that is newer than the parent has its default."""
    from aligner.config.load import load_config  # Hydra is slow to import

    path = point.folder / "config.yaml"
    try:
        stored = yaml.safe_load(path.read_text(encoding="utf-8"))
    except (OSError, ValueError, yaml.YAMLError) as error:
        raise UserError(f"{BRANCH_KEY}: {path} cannot be read ({first_line(error)}). Restore it.") from None
    values = {}
    for key in leaf_keys(ActorConfig):
        with suppress(KeyError, TypeError):
            value = stored
            for name in key.split("."):
                value = value[name]
            values[key] = value
    return with_settings(load_config(ActorConfig), point.record.settings | values)


def _parents_loss(point: BranchPoint, parent: ActorConfig, config: ActorConfig) -> PolicyLoss:
    """A loss of the user's is known by its code, since its file may have moved."""
    name = str(point.conditions[_LOSS_KEY])
    if name in BUILT_IN_LOSSES:
        return BUILT_IN_LOSSES[name]
    for address in (get_key(config, _LOSS_KEY), get_key(parent, _LOSS_KEY)):
        if address.rpartition("/")[2] == name:
            with suppress(UserError):
                loss = TrainerFunction.of(_LOSS_KEY, address, parent.model.ppo.policy_loss_kwargs)
                if loss.source_digest == point.conditions[f"The code that {_LOSS_KEY} names"]:
                    return loss
    raise UserError(
        f"{BRANCH_KEY}: {point} has no checkpoint, and must be rebuilt with {_LOSS_KEY}={name}, whose code has changed "
        "or is gone. Bring back the original, and give the branch's loss a file of its own."
    )


def _is_own(loss: PolicyLoss) -> bool:
    return isinstance(loss, TrainerFunction)


def _buffer_after(point: BranchPoint, parent: ActorConfig, available: int) -> RolloutBuffer:
    """A waiting rollout that the parent never stored stays out. The branch generates it when a step needs it."""
    buffer = RolloutBuffer()
    if parent.trainer.ppo.replay_from:
        return buffer
    rollouts, metadata = read_rollouts(point.dumps.path(point.step))
    if "schedule" in metadata:
        buffer.restore([], metadata["schedule"])
    else:  # the first release stored none, and its steps followed from the sizes alone
        per_step = parent.model.ppo.num_rollout_samples
        for step in range(1, point.step + 1):
            if step > 1:
                buffer.finish(step - 1)
            buffer.assign(step, per_step, parent.model.ppo.buffer.generate_samples - per_step, available)
        if parent.model.ppo.buffer.steps_ahead or buffer.plans[point.step].ids != [r.id for r in rollouts]:
            raise UserError(f"{BRANCH_KEY}: the dump of {point} does not say which rollouts were waiting.")
    buffer.finish(point.step)
    waiting = {*buffer.surplus, *(i for plan in buffer.plans.values() for i in plan.all_ids)}
    buffer.rollouts = _stored_rollouts(point, waiting)
    return buffer


def _stored_rollouts(point: BranchPoint, ids: set[int]) -> dict[int, Rollout]:
    """Those of `ids` that were generated up to the branch's step, from the parent's later steps and checkpoints."""
    found: dict[int, Rollout] = {}

    def take(rollouts: list[Rollout]) -> None:
        found.update({r.id: r.as_generated() for r in rollouts if r.id in ids and r.policy_version < point.step})

    store = TrainingStore(point.folder, SpaceWait(0))
    for step in sorted({*store.dumps.steps(), *store.dropped.steps()}):
        if step > point.step and len(found) < len(ids):
            take(store.scored(step))
    if len(found) < len(ids):
        take(store.pending.all_generated())
        for path in CheckpointStore(point.folder).folder.glob(f"step_*/resume/{BUFFER_FILE}"):
            take(read_if_whole(path, damaged=[]) or [])
    return found
