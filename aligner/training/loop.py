"""The PPO loop. On-policy, buffered, replayed and critic-free runs are all this one loop."""

import time
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np

from aligner.algorithm.advantages import explained_variance
from aligner.config.schema import ActorConfig
from aligner.errors import NonFinite, Paused
from aligner.rollouts.buffer import Buffer
from aligner.rollouts.dumps import Dumps
from aligner.rollouts.metrics_file import Metrics
from aligner.rollouts.record import Rollout
from aligner.training.estimator import with_advantages
from aligner.training.metrics import MetricsLog, summarize
from aligner.training.policy import PolicyTrainer
from aligner.training.remote_critic import Critic
from aligner.training.saving import Saver
from aligner.training.sources import Source
from aligner.training.timing import Stopwatch, Tracer, with_rates
from aligner.training.waiting import PauseRequest, in_background


@dataclass
class Loop:
    config: ActorConfig
    source: Source
    buffer: Buffer
    policy: PolicyTrainer
    critic: Critic
    validate: Callable[[int], Metrics] | None
    dumps: Dumps
    about: dict[str, Any]  # goes into every dump
    metrics: MetricsLog
    saver: Saver
    pause: PauseRequest
    deadline: float  # on the monotonic clock
    timed: Stopwatch
    tracer: Tracer
    on_step: Callable[[Metrics, int], None]
    steps_done: int
    last_step: int

    def step(self) -> Metrics:
        """A pause can abandon a step until its dump is written. Nothing but the buffer changes before that."""
        step, ppo = self.steps_done + 1, self.config.model.ppo
        self.source.refill(self.buffer, self.steps_done)
        batch = self.buffer.oldest(ppo.num_rollout_samples)
        values = in_background(self.critic.values, step, batch)
        rehearsal = in_background(self.policy.rehearse, step, batch)
        batch, metrics = self.source.score(batch)
        with self.timed("wait_values"):
            batch = with_advantages(
                batch, self.pause.result(values), self.config.trainer.ppo, ppo.num_rollouts_per_prompt
            )
        self.dumps.write(step, batch, self.about)
        self.policy.check_trainable(step, batch)
        critic_update = in_background(self.critic.train, step, batch)  # runs on the server while the actor trains
        try:
            with self.timed("train"):
                rehearsal.result()
                metrics |= self.policy.train(step, batch)
        except NonFinite as error:
            raise NonFinite(f"{error} Nothing is saved from that step; its batch is {self.dumps.path(step)}.") from None
        with self.timed("wait_critic_update"):
            metrics |= critic_update.result()
        metrics = {"step": step} | self._describe(batch) | metrics
        self.buffer.drop(len(batch))
        self.steps_done = step
        return metrics

    def run(self) -> None:
        """Train to the last step. Raises Paused, after saving, on a signal or at the time limit."""
        try:
            self._complete_last_row()
            while self.steps_done < self.last_step:
                self.pause.check()
                with self.tracer(self.steps_done + 1, self.last_step), self.timed("step"):
                    row = self.step()
                self._record(with_rates(row | self.timed.take()))
                if time.monotonic() >= self.deadline:
                    self.pause.make("the time limit")
        except Paused as reason:
            saved = self.saver.save(self.steps_done, self.buffer, self.metrics.rows)
            state = f"Step {self.steps_done} is saved" if saved else "Nothing new is saved"
            raise Paused(f"Paused by {reason}. {state}. Run the same command to carry on.") from None

    def _record(self, row: Metrics) -> None:
        try:
            if self._needs_validation(row) and self.validate:
                start = time.perf_counter()
                row |= self.validate(self.steps_done)
                row["time/validation"] = time.perf_counter() - start
                self.timed.take()
        finally:  # a pause leaves the row without its validation, which the resume makes up for
            if len(row) > 1:
                self.metrics.add(row)
                self.on_step(row, self.last_step)
        with self.timed("save"):  # the next row reports it, since a checkpoint needs its own row on disk first
            self.saver.after_step(self.steps_done, self.last_step, self.buffer, self.metrics.rows)

    def _complete_last_row(self) -> None:
        rows = self.metrics.rows
        row: Metrics = dict(rows[-1]) if rows and rows[-1]["step"] == self.steps_done else {"step": self.steps_done}
        if self._needs_validation(row):
            self.metrics.rewind(self.steps_done - 1)
            self._record(row)
        else:
            self.saver.after_step(self.steps_done, self.last_step, self.buffer, rows)

    def _needs_validation(self, row: Metrics) -> bool:
        if self.validate is None or "val/reward" in row:
            return False
        return self.steps_done % self.config.trainer.ppo.val_check_interval == 0 or self.steps_done == self.last_step

    def _describe(self, batch: list[Rollout]) -> Metrics:
        values, returns = (np.concatenate([getattr(r, name) for r in batch]) for name in ("values", "returns"))
        gaps = [np.abs(r.logprobs - r.sampler_logprobs) for r in batch if len(r.sampler_logprobs)]
        mismatch = {"rollout/sampler_gap": float(np.concatenate(gaps).mean())} if gaps else {}
        fresh = [rollout for rollout in self.buffer.waiting if rollout.policy_version == self.steps_done]
        return (
            summarize("rollout", batch)
            | mismatch
            | ({"critic/explained_variance": explained_variance(values, returns)} if len(values) else {})
            | {
                "rollout/tokens": sum(len(rollout.tokens) for rollout in batch),
                "rollout/response_tokens": sum(rollout.response_length for rollout in batch),
                "buffer/generated": len(fresh),
                "buffer/generated_tokens": sum(rollout.response_length for rollout in fresh),
                "buffer/staleness": self.steps_done - min(rollout.policy_version for rollout in batch),
                "buffer/skipped_share": 1 - self.buffer.refills / (self.steps_done + 1),
            }
        )
