"""Finds what a trainer's folder already holds, and decides whether this launch may resume from it."""

import logging
from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path

from aligner.config.actor import ActorConfig
from aligner.config.resolved import to_yaml
from aligner.config.reward_training import RewardTrainingConfig
from aligner.config.run import RoleConfig
from aligner.errors import UserError
from aligner.files import remove, remove_leftovers, write_text
from aligner.models.tokenizer import Tokenizer
from aligner.storage.branch_point import BRANCH_KEY
from aligner.storage.branch_rules import changes_validation, check_branch_inputs, check_branch_settings
from aligner.storage.checkpoints import RESUMABLE_CHECKPOINTS_KEPT, CheckpointStore
from aligner.storage.full_disk import SpaceWait
from aligner.storage.metrics_writer import MetricsWriter
from aligner.storage.rollout_store import PENDING_FOLDER, RolloutStore, TrainingStore
from aligner.storage.run_record import INPUT_NAMES, Parent, RunRecord, new_run_id, open_run, settings_of
from aligner.storage.run_start import has_results

log = logging.getLogger(__name__)


class RunDirectory:
    """Nothing on disk changes until `begin`, so a launch that is refused loses nothing."""

    def __init__(self, config: ActorConfig | RewardTrainingConfig) -> None:
        self._config = config
        self.folder = Path(config.exp_manager.explicit_log_dir)
        self._store = CheckpointStore(self.folder)
        self.space = SpaceWait(config.exp_manager.full_disk_seconds)
        self.training = TrainingStore(self.folder, self.space)
        self.validation = RolloutStore(self.folder, "validation", self.space, is_validation=True)
        self._ignored_failures = config.exp_manager.ignore_failures if isinstance(config, ActorConfig) else []
        self.metrics = MetricsWriter(self.folder, self.space, self._ignored_failures)
        self._last_stored_step = 0  # of those that earlier launches took
        self._critic_settings: dict[str, object] = {}
        self._derived_settings: dict[str, object] = {}
        # A launch that failed before its first step leaves nothing to protect.
        self._started = has_results(self.folder)
        self._stored_record = open_run(self.folder, config, self._started)
        self.record = self._first_record()
        self.checkpoint, self._damaged = self._store.newest()
        if self.checkpoint is None and self.record.parent:
            raise UserError(
                f"{self._store.folder} has no intact checkpoint, and this run is a branch. Move away any that is "
                f"damaged, and give {BRANCH_KEY}={self.record.parent.folder} to rebuild the first."
            )
        if self.checkpoint is None and len(self._damaged) > 1:
            raise UserError(f"Every checkpoint in {self._store.folder} is damaged. Restore one, or move them away.")
        self.steps_done = self.checkpoint.step if self.checkpoint else 0
        if parent := self._parent_of_new_branch:
            check_branch_settings(parent, self.record.conditions_in(parent.step), config)

    @property
    def _parent_of_new_branch(self) -> Parent | None:
        """Until a branch has taken a step, each launch may change what a branch may."""
        return None if self._started else self.record.parent

    def _first_record(self) -> RunRecord:
        record = self._stored_record
        if record is None:
            return RunRecord(run=new_run_id(), settings={}, inputs={})
        return record if self._started or record.parent else replace(record, inputs={})

    def add_inputs(self, inputs: dict[str, str]) -> None:
        """Record the digests of models and data. Refuses any that differs from what the run started with."""
        if parent := self._parent_of_new_branch:
            check_branch_inputs(parent, self.record.conditions_in(parent.step), inputs)
        else:
            self.record.check_inputs(self.folder, inputs, INPUT_NAMES, self._config.exp_manager.accept_changes)
        self.record = replace(self.record, inputs=self.record.inputs | inputs)

    def is_finished(self, last_step: int, available_rollouts: int | None = None) -> bool:
        """Whether there is nothing left to do. Refuses a `last_step` that would overwrite finished steps."""
        finished = self.record.finished_step
        exhausted = self.record.exhausted_rollouts
        if finished is not None and exhausted and available_rollouts and available_rollouts <= exhausted:
            last_step = min(last_step, finished)  # dynamic sampling may have dropped what later steps would take
        if finished is not None and last_step <= finished and (self.folder / "model").is_dir():
            log.warning("%s holds a finished run, so nothing was done. Extend it, or give a new folder.", self.folder)
            return True
        if finished is not None and self.steps_done < finished and not self._damaged:
            raise UserError(
                f"{self.folder} holds a run that ended at step {finished} with no checkpoint there, so it cannot be "
                "extended. Give a new folder."
            )
        if last_step < self.steps_done:
            raise UserError(
                f"{self.folder} holds a run at step {self.steps_done}, and max_steps and max_epochs end it "
                f"at {last_step}. Raise them, or take an earlier model with `aligner export`."
            )
        return False

    def add_critic_settings(self, settings: dict[str, object]) -> None:
        """The critic checks its own settings. They are recorded here because the dumps' values depend on them."""
        self._critic_settings = {f"critic.{key}": value for key, value in settings.items()}

    def add_derived_settings(self, settings: Mapping[str, object]) -> None:
        """Record what a key's value does not show, such as the code in a file. Each name is the subject of a sentence.

        Like a `Tunable` key, each may change only with `accept_changes`.
        """
        self._derived_settings |= settings
        stored = self.record.settings if self._started else {}
        for name, value in settings.items():
            if stored.get(name, value) == value:
                continue
            change = f"{name} changed after the run in {self.folder} started."
            if not self._config.exp_manager.accept_changes:
                raise UserError(f"{change} Bring back the original, or set exp_manager.accept_changes=true.")
            log.warning("%s The change applies from the checkpoint on.", change)

    def begin(self, keep_up_to: int, servers: Mapping[str, RoleConfig] | None = None) -> None:
        """Make the folder ready for the step after the checkpoint. `servers` are the configs of the run's own.

        The rollouts and metrics of later steps are kept up to `keep_up_to`, and the actor trains on them again. If a
        setting or an input has changed, they are dropped.
        """
        if self._started and not self.record.is_evaluation:
            log.info("Resuming the run in %s after step %d.", self.folder, self.steps_done, extra={"about": "run"})
        settings = settings_of(self._config) | self._critic_settings | self._derived_settings
        self.record = replace(self.record, settings=settings, finished_step=None, exhausted_rollouts=None)
        if isinstance(self._config, ActorConfig):
            monitor = self._config.exp_manager.checkpoint_callback_params.ranking
            self.record = replace(self.record, monitor=monitor, ignored_failures=list(self._ignored_failures))
        has_steps = (self._started and not self.record.is_evaluation) or self.record.parent is not None
        if self._stored_record and has_steps:
            self.record = self.record.with_change(self.steps_done, self._stored_record)
        if parent := self._parent_of_new_branch:
            self._begin_branch(parent)
        self.training.pending.upgrade()
        self.validation.pending.upgrade()
        if self._has_changed():
            keep_up_to = self.steps_done if has_steps else -1  # -1 drops the validation before training too
            self.validation.pending.remove_after(-1)
        self._store.rewind(self.steps_done, self._damaged)
        self._keep_steps(keep_up_to)
        remove_leftovers(self.folder)
        # The record comes after that. Otherwise a crash could leave it beside rollouts that do not belong to it.
        self.space.retry(self.record.write, self.folder)
        self.space.retry(write_text, self.folder / "config.yaml", to_yaml(self._config))
        if servers:
            self.space.retry(write_text, self.folder / "servers.yaml", to_yaml(servers))
        self._last_stored_step = max([self.metrics.last_step, *self.training.dumps.steps()])
        if self._last_stored_step > self.steps_done:
            log.info(
                "Training again on the stored rollouts of the steps up to %d.",
                self._last_stored_step,
                extra={"about": "run"},
            )

    def changed_at_start(self) -> list[str]:
        """The names of the settings and inputs that the steps up to the checkpoint had otherwise."""
        return [name for change in self.record.changes if change.step == self.steps_done for name in change.before]

    def has_stored(self, step: int) -> bool:
        """Whether an earlier launch took `step`."""
        return step <= self._last_stored_step

    def take_step_anew(self, step: int, steps_ahead: int) -> None:
        """`step` is about to get new rewards. What an earlier launch stored of the steps after it no longer applies."""
        if not self.has_stored(step):
            return
        log.warning("Step %d is not whole on disk, so it and the steps after it are taken anew.", step)
        self.metrics.rewind(step - 1)
        self.validation.remove_after(step - 1)
        self.training.remove_after(step, steps_ahead)
        self._last_stored_step = step - 1

    def end_early(self, step: int) -> None:
        """Dynamic sampling has used up the prompts in `step`. A launch with more epochs may have stored later steps."""
        if step < self._last_stored_step:
            log.warning("The prompts now run out in step %d, so the stored steps after it are deleted.", step)
            self._keep_steps(step)
            self._last_stored_step = step

    def go_back(self, before_step: int) -> bool:
        """Make an earlier checkpoint, or the run's start, the one to go on from. False if neither can be reached."""
        checkpoint, damaged = self._store.newest(up_to=before_step - 1)
        may_lack_dumps = self.record.parent or len(self._store.resumable_steps()) >= RESUMABLE_CHECKPOINTS_KEPT
        if checkpoint is None and may_lack_dumps:
            return False  # what the first steps were trained on may have been pruned, or is another run's
        self.checkpoint = checkpoint
        self.steps_done = checkpoint.step if checkpoint else 0
        self._store.rewind(self.steps_done, damaged)
        self._last_stored_step = max([self.metrics.last_step, *self.training.dumps.steps()])
        return True

    def save_tokenizer(self, tokenizer: Tokenizer) -> None:
        """Save tokenizer.json, so that the report can show tokens without the model or transformers."""
        fast_tokenizer = getattr(tokenizer.hf, "backend_tokenizer", None)
        if fast_tokenizer:
            self.space.retry(write_text, self.folder / "tokenizer.json", fast_tokenizer.to_str())

    def finish(self, step: int, exhausted_rollouts: int | None = None) -> None:
        remove(self.folder / PENDING_FOLDER)
        record = replace(self.record, finished_step=step, exhausted_rollouts=exhausted_rollouts)
        self.space.retry(record.write, self.folder)

    def _begin_branch(self, parent: Parent) -> None:
        changed = self.changed_at_start()
        before = self.record.conditions_in(parent.step)
        differences = [
            f"{name} from {before[name]} to {self.record.settings[name]}" if name in self.record.settings else name
            for name in changed
        ]
        what_differs = f"It changes {', '.join(differences)}" if changed else "Its settings are the same"
        log.info("Branching from step %d of %s. %s.", parent.step, parent.folder, what_differs, extra={"about": "run"})
        if changes_validation(changed):
            rows = [{k: v for k, v in row.items() if not k.startswith("val/")} for row in self.metrics.rows]
            self.metrics.rewrite([row for row in rows if row["step"] > 0])
            self.validation.remove_after(-1)

    def _has_changed(self) -> bool:
        """Whether this launch could make other rollouts or rewards than the last one did."""
        if self._stored_record is None:
            return True
        before = self._stored_record.conditions
        return (
            self.record.differs_from(before)
            if self._started or self.record.parent
            else before != self.record.conditions
        )

    def _keep_steps(self, last: int) -> None:
        self.metrics.rewind(last)
        self.validation.remove_after(last)
        self.training.remove_after(last)
