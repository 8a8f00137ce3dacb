"""Joint checkpoints: one step of actor and critic together, and which of them are kept."""

import time
from dataclasses import asdict
from pathlib import Path

from aligner.checkpoint.store import WHOLE_CHECKPOINTS, Checkpoint, CheckpointStore
from aligner.config.schema import ActorConfig, seconds_of
from aligner.files import replacing
from aligner.rollouts.buffer import Buffer
from aligner.rollouts.dumps import Dumps, read_rollouts, write_rollouts
from aligner.rollouts.metrics_file import Metrics, best_steps
from aligner.training.policy import PolicyCounters, PolicyTrainer
from aligner.training.remote_critic import Critic
from aligner.training.waiting import in_background

_BUFFER_FILE = "buffer.parquet"


def restore(checkpoint: Checkpoint) -> tuple[Buffer, PolicyCounters]:
    waiting, _ = read_rollouts(checkpoint.resume / _BUFFER_FILE)
    return Buffer(waiting, **checkpoint.state["buffer"]), PolicyCounters(**checkpoint.state["policy"])


class Saver:
    def __init__(self, config: ActorConfig, policy: PolicyTrainer, critic: Critic, dumps: list[Dumps]) -> None:
        self._manager, self._interval = config.exp_manager, config.trainer.ppo.save_interval
        self._folder = Path(self._manager.explicit_log_dir)
        self._policy, self._critic, self._dumps = policy, critic, dumps
        self._store = CheckpointStore(self._folder)
        self._saved_at = time.monotonic()

    def after_step(self, step: int, last_step: int, buffer: Buffer, rows: list[Metrics]) -> None:
        by_steps = self._interval > 0 and (step % self._interval == 0 or step == last_step)
        period = seconds_of(self._manager.checkpoint_callback_params.train_time_interval)
        if by_steps or time.monotonic() - self._saved_at >= period:
            self.save(step, buffer, rows)
        elif self._interval > 0 and step in self._best(rows, also=step):
            self.save(step, None, rows)

    def save(self, step: int, buffer: Buffer | None, rows: list[Metrics]) -> bool:
        """With no `buffer`, only the weights. Returns whether the step is now on disk."""
        if not self._manager.create_checkpoint_callback or step == 0:
            return False
        if step not in self._store.resumable_steps():
            self._write(step, buffer)
        whole, best = self._store.resumable_steps()[-WHOLE_CHECKPOINTS:], self._best(rows, also=step)
        self._store.prune(whole, best)
        self._critic.order("prune", step, whole, best)
        if self._manager.keep_dumps is not None and len(whole) == WHOLE_CHECKPOINTS:
            for dumps in self._dumps:  # a critic is brought forward from a checkpoint by the dumps after it
                dumps.keep(min(whole[0], step - self._manager.keep_dumps) + 1, step)
        return True

    def export(self, step: int) -> Path:
        critic_done = in_background(self._critic.order, "export", step)
        with replacing(self._folder / "model") as draft:
            self._policy.backend.export(draft)
        critic_done.result()
        return self._folder / "model"

    def _write(self, step: int, buffer: Buffer | None) -> None:
        backend, state = self._policy.backend, {}
        if buffer is not None:
            counters = {"generated": buffer.generated, "refills": buffer.refills}
            state = {"buffer": counters, "policy": asdict(self._policy.counters)}
        with self._store.writing(step, state, backend.checkpoint_bytes(bool(state))) as checkpoint:
            critic_done = in_background(self._critic.order, "save" if state else "save_weights", step)
            backend.save_weights(checkpoint.weights)
            if buffer is not None:
                backend.save_optimizer(checkpoint.resume)
                write_rollouts(checkpoint.resume / _BUFFER_FILE, buffer.waiting, {})
            critic_done.result()  # the actor's half appears only now, and with it the checkpoint
        if state:
            self._saved_at = time.monotonic()

    def _best(self, rows: list[Metrics], also: int) -> list[int]:
        top_k, available = self._manager.checkpoint_callback_params.save_top_k, {*self._store.steps(), also}
        ranked = [step for step in best_steps(rows) if step in available]
        return ranked if top_k < 0 else ranked[:top_k]
