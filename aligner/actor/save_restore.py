"""Saves checkpoints of the actor and the critic together, and decides which of them are kept."""

import logging
import time
from collections.abc import Iterator
from concurrent.futures import Future, wait
from contextlib import contextmanager
from dataclasses import asdict, dataclass, field
from pathlib import Path

from aligner.actor.collector import Collector
from aligner.actor.estimator import AdvantageEstimator
from aligner.actor.policy import PolicyCounters, PolicyTrainer
from aligner.actor.remote_critic import Critic, CriticCannotCatchUp
from aligner.backends.interfaces import WeightsBackend
from aligner.config.actor import ActorConfig
from aligner.config.value_types import seconds_of
from aligner.files import DiskFull, atomic_write
from aligner.rollouts.buffer import RolloutBuffer
from aligner.storage.branch_rules import RESAMPLING_KEYS
from aligner.storage.checkpoints import RESUMABLE_CHECKPOINTS_KEPT, Checkpoint, CheckpointStore
from aligner.storage.dumps import read_rollouts, write_rollouts
from aligner.storage.full_disk import check_space
from aligner.storage.metrics_reader import best_steps
from aligner.storage.run_directory import RunDirectory

log = logging.getLogger(__name__)
BUFFER_FILE = "buffer.parquet"


@dataclass
class ActorState:
    """The parts of the actor that a checkpoint holds."""

    backend: WeightsBackend
    policy: PolicyTrainer
    estimator: AdvantageEstimator
    buffer: RolloutBuffer
    conditions: dict[str, object] = field(default_factory=dict)  # under which the restored buffer was generated ahead

    def restore(self, checkpoint: Checkpoint | None) -> None:
        """With no checkpoint, go back to the run's start."""
        self.policy.wait_for_first_forward()
        if checkpoint is None:
            self.backend.load(weights=None, optimizer=None)
            self.buffer.restore([], RolloutBuffer().schedule())
            self.policy.counters = PolicyCounters()
            self.estimator.kl_scale = 1.0
            return
        self.backend.load(checkpoint.weights, checkpoint.resume)
        waiting, metadata = read_rollouts(checkpoint.resume / BUFFER_FILE)
        self.buffer.restore(waiting, metadata.get("schedule", checkpoint.state["buffer"]))
        self.conditions = metadata.get("conditions", {})
        self.policy.counters = PolicyCounters(**checkpoint.state["policy"])
        self.estimator.kl_scale = checkpoint.state.get("kl_scale", 1.0)

    def counters(self) -> dict[str, object]:
        """For a checkpoint's manifest."""
        buffer = {"generated": self.buffer.generated, "refills": self.buffer.refills}
        return {"buffer": buffer, "policy": asdict(self.policy.counters), "kl_scale": self.estimator.kl_scale}

    def save_for_resume(self, checkpoint: Checkpoint, conditions: dict[str, object]) -> None:
        """The weights that sample the next steps are in no checkpoint, so their rollouts must be."""
        self.backend.save_optimizer(checkpoint.resume)
        ahead = {"schedule": self.buffer.schedule(), "conditions": conditions}
        rollouts = [self.buffer.rollouts[i] for i in sorted(self.buffer.rollouts)]
        has_all = not self.buffer.plans and len(rollouts) == len(self.buffer.surplus)
        write_rollouts(checkpoint.resume / BUFFER_FILE, rollouts, {} if has_all else ahead)


class ActorCheckpointer:
    def __init__(
        self, config: ActorConfig, run: RunDirectory, state: ActorState, collector: Collector, critic: Critic
    ) -> None:
        self._config = config
        self._run = run
        self._state = state
        self._backend = state.backend
        self._buffer = state.buffer
        self._collector = collector
        self._critic = critic
        self._store = CheckpointStore(run.folder)
        self._saved_at = time.monotonic()

    def drop_outdated_rollouts(self) -> None:
        """If a setting has changed since the checkpoint, the rollouts that it holds for later steps are made again."""
        if self._run.record.differs_from(self._state.conditions):
            self._buffer.drop_generated_ahead()
        if any(name in RESAMPLING_KEYS for name in self._run.changed_at_start()):
            self._buffer.rollouts.clear()

    def save_if_due(self, step: int, last_step: int) -> None:
        """Save a checkpoint at the configured intervals. In between, save the weights of a step that validated best."""
        interval = self._config.trainer.ppo.save_interval
        period = seconds_of(self._config.exp_manager.checkpoint_callback_params.train_time_interval)
        due_by_steps = interval > 0 and (step % interval == 0 or step == last_step)
        due_by_time = time.monotonic() - self._saved_at >= period
        if due_by_steps or due_by_time:
            self.save(step)
        elif interval > 0 and step in self._best_steps(step):
            self.save(step, resumable=False)

    def save(self, step: int, resumable: bool = True) -> bool:
        """Returns whether the step is now on disk. A checkpoint that is not `resumable` holds only the weights."""
        if not self._config.exp_manager.create_checkpoint_callback or step == 0:
            return False
        if step not in self._store.resumable_steps():
            self._run.space.retry(self._write, step, resumable)
        self._run.space.retry(self._prune, step)
        return True

    def export(self, step: int) -> Path:
        """Write the final models of the actor and the critic. Returns the policy's folder."""
        folder = self._run.folder / "model"
        self._run.space.retry(self._export, step, folder)
        return folder

    def go_back(self, problem: CriticCannotCatchUp) -> int:
        """Restore a state from which the run will write the dump that the critic lacks. Returns that state's step."""
        if not self._restore_before(problem.step):
            raise problem
        log.warning("%s The run goes back to step %d.", problem.cause, self._run.steps_done)
        return self._run.steps_done

    def rewind(self, before_step: int) -> int | None:
        """Restore the newest state before that step, and return its step. None if that would lead to no checkpoint."""
        if not self._config.exp_manager.create_checkpoint_callback or not self._restore_before(before_step):
            return None
        return self._run.steps_done

    def _restore_before(self, step: int) -> bool:
        if not self._run.go_back(step):
            return False
        self._collector.reset()
        self._state.restore(self._run.checkpoint)
        self.drop_outdated_rollouts()
        return True

    def _export(self, step: int, folder: Path) -> None:
        check_space(self._run.folder, self._backend.checkpoint_bytes(with_optimizer=False), "the final policy")
        with _beside(self._critic.export(step)), atomic_write(folder) as draft:
            self._backend.export(draft)

    def _write(self, step: int, resumable: bool) -> None:
        state = self._state.counters() if resumable else {}
        size = self._backend.checkpoint_bytes(resumable)
        # The actor's checkpoint appears last, so the critic always has the same step.
        with self._store.writing(step, state, size) as checkpoint, _beside(self._critic.save(step, resumable)):
            self._backend.save_weights(checkpoint.weights)
            if resumable:
                self._collector.wait_for_generations()
                self._state.save_for_resume(checkpoint, self._run.record.conditions)
        if resumable:
            self._saved_at = time.monotonic()

    def _prune(self, step: int) -> None:
        resumable_steps = self._store.resumable_steps()[-RESUMABLE_CHECKPOINTS_KEPT:]
        best = self._best_steps(step)
        self._store.prune(resumable_steps, best)
        self._critic.prune(step, resumable_steps, best)
        keep_dumps = self._config.exp_manager.keep_dumps
        if len(resumable_steps) < RESUMABLE_CHECKPOINTS_KEPT:
            return
        # The dumps and rewards after the oldest checkpoint always stay, as a resume from it trains on them.
        for store in (self._run.training, self._run.validation):
            store.pending.remove_rewards_before(resumable_steps[0] + 1)
            if keep_dumps is not None:
                store.remove_dumps_before(min(resumable_steps[0], step - keep_dumps) + 1)

    def _best_steps(self, current_step: int) -> list[int]:
        """The `save_top_k` steps with the best validation, among the saved steps and the current one."""
        available = {*self._store.steps(), current_step}
        ranked = [step for step in best_steps(self._run.metrics.rows, self._run.record.monitor) if step in available]
        top_k = self._config.exp_manager.checkpoint_callback_params.save_top_k
        return ranked if top_k < 0 else ranked[:top_k]


@contextmanager
def _beside(critic_write: Future[None]) -> Iterator[None]:
    """The block runs while the critic writes, and ends once both have succeeded."""
    try:
        yield
    except (OSError, DiskFull):
        wait([critic_write])  # if the write is tried again, this one must be over
        raise
    critic_write.result()
