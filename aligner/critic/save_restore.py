"""Writes the critic's folder (run.json, checkpoints and the exported model), and restores a checkpoint from it."""

import logging
from collections.abc import Collection
from dataclasses import replace

from aligner.backends.interfaces import WeightsBackend
from aligner.config.critic import CriticConfig
from aligner.config.run import log_dir
from aligner.critic.progress import CriticProgress
from aligner.files import atomic_write, remove_leftovers
from aligner.storage.checkpoints import RESUMABLE_CHECKPOINTS_KEPT, Checkpoint, CheckpointStore
from aligner.storage.full_disk import check_space
from aligner.storage.run_record import Parent, RunRecord, settings_of

log = logging.getLogger(__name__)


class CriticCheckpointer:
    def __init__(
        self, backend: WeightsBackend, config: CriticConfig, progress: CriticProgress, run_inputs: dict[str, str]
    ) -> None:
        """`run_inputs` identifies what this critic started from. It is stored in run.json, and compared on resume."""
        self._backend = backend
        self.settings = settings_of(config)
        self._progress = progress
        self._run_inputs = run_inputs
        self._parent: Parent | None = None
        self._folder = log_dir(config)
        self._store = CheckpointStore(self._folder)

    def start_run(self, run: str) -> None:
        RunRecord(run, self.settings, self._run_inputs, parent=self._parent).write(self._folder)

    def reopen_run(self, record: RunRecord) -> None:
        """Refuse a run that started from another model. Otherwise store the current settings, and tidy the folder."""
        self._parent = record.parent
        names = {part: f"the critic's {part}" for part in self._run_inputs}
        record.check_inputs(self._folder, self._run_inputs, names, accept_changes=False)
        if record.settings != self.settings:  # a restart writes nothing, because the disk may be full
            replace(record, settings=self.settings).write(self._folder)
        remove_leftovers(self._folder)

    def save(self, resumable: bool) -> None:
        """A checkpoint that is not resumable holds only the weights."""
        state = {"optimizer_steps": self._progress.optimizer_steps} if resumable else {}
        size = self._backend.checkpoint_bytes(with_optimizer=resumable)
        with self._store.writing(self._progress.steps, state, size) as checkpoint:
            self._backend.save_weights(checkpoint.weights)
            if resumable:
                self._backend.save_optimizer(checkpoint.resume)

    def prune(self, resumable_steps: Collection[int], weights_only_steps: Collection[int]) -> None:
        self._store.prune(resumable_steps, weights_only_steps)

    def prune_to_newest(self) -> None:
        self.prune(self._store.steps()[-RESUMABLE_CHECKPOINTS_KEPT:], weights_only_steps=())

    def export(self) -> None:
        with atomic_write(self._folder / "model") as draft:
            check_space(self._folder, self._backend.checkpoint_bytes(with_optimizer=False), "the final critic")
            self._backend.export(draft)

    def restore_newest(self) -> None:
        steps = self._store.steps()
        if steps:
            self.restore(steps[-1])

    def discard_partial_update(self) -> None:
        """Go back to a checkpoint after an update that failed half way. The actor then sends the later steps again."""
        self._progress.needs_restore = True
        self.restore(self._progress.steps)

    def restore(self, step: int) -> None:
        """Go to the newest state that is not after `step`: the one in memory, a checkpoint, or the initial weights.

        Checkpoints after `step` are deleted.
        """
        progress = self._progress
        if progress.steps == step and not progress.needs_restore:
            self._store.rewind(step, ())
            return
        checkpoint, damaged_steps = self._store.newest(up_to=step)
        self._store.rewind(step, damaged_steps)
        checkpoint_step = checkpoint.step if checkpoint else 0
        memory_is_closest = checkpoint_step <= progress.steps <= step
        if progress.needs_restore or not memory_is_closest:
            self.load(checkpoint)

    def load(self, checkpoint: Checkpoint | None) -> None:
        """With no checkpoint, load the initial weights and start a new optimizer."""
        progress = self._progress
        progress.needs_restore = True  # it stays set if the load fails
        if checkpoint:
            self._backend.load(checkpoint.weights, checkpoint.resume)
        else:
            self._backend.load(weights=None, optimizer=None)
        progress.steps = checkpoint.step if checkpoint else 0
        progress.last_update = None
        progress.needs_restore = False
        progress.optimizer_steps = checkpoint.state["optimizer_steps"] if checkpoint else 0
        log.info("Restored step %d.", progress.steps)
