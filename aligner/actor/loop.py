"""The training loop: take a step, record it, and save if a checkpoint is due. If the run must stop, save first."""

import logging
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from aligner.actor.collector import PromptsRanOut
from aligner.actor.policy import LossFailed
from aligner.actor.recorder import StepRecorder
from aligner.actor.remote_critic import CriticCannotCatchUp
from aligner.actor.save_restore import ActorCheckpointer
from aligner.actor.step import PPOStep
from aligner.actor.timing import StepProfiler
from aligner.errors import NonFinite, Paused, first_line
from aligner.files import DiskFull
from aligner.pause import PauseRequest, paused_error

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class TrainingLoop:
    step: PPOStep
    recorder: StepRecorder
    checkpointer: ActorCheckpointer
    profiler: StepProfiler
    pause: PauseRequest
    early_stop: Callable[[], int | None]  # gives the step at which validation has ended the run, if it has

    def run(self, steps_done: int) -> tuple[int, Path]:
        """Returns the last step, and the final policy's folder. A signal or the time limit raises Paused."""
        self.checkpointer.drop_outdated_rollouts()
        while True:
            try:
                last_step = self._train(steps_done)
                return last_step, self.checkpointer.export(last_step)
            except CriticCannotCatchUp as problem:
                steps_done = self.checkpointer.go_back(problem)
            except LossFailed as failure:
                if failure.weights_changed:
                    self._rebuild_and_save(failure.step - 1)
                raise

    def _train(self, steps_done: int) -> int:
        """Returns the last step."""
        try:
            self.recorder.add_missing_validation(steps_done, self._last_step(steps_done))  # as after a pause
            last_step = self._last_step(steps_done)
            self._save_if_due(steps_done, last_step)
            while steps_done < last_step:
                self.pause.check()
                try:
                    with self.profiler.measure(steps_done + 1):
                        metrics = self.step.run(steps_done + 1)
                        steps_done += 1
                except PromptsRanOut:
                    log.info("The last prompts were all dropped, so the run ends here.", extra={"about": "run"})
                    self.recorder.add_missing_validation(steps_done, last_step=steps_done)
                    self._save_if_due(steps_done, last_step=steps_done)
                    break
                self.recorder.record(metrics, self._last_step(steps_done))
                last_step = self._last_step(steps_done)
                self._save_if_due(steps_done, last_step)
                self.pause.request_if_out_of_time()
        except Paused as reason:
            saved = False
            with suppress(Paused):  # the generator stopped before it had made the rollouts that a checkpoint must hold
                saved = self.checkpointer.save(steps_done)
            raise paused_error(str(reason), steps_done, saved) from None
        except (CriticCannotCatchUp, DiskFull, NonFinite):
            raise  # the first two would stop a save too, and weights that have diverged are not worth resuming from
        except Exception:
            self._save_after_failure(steps_done)
            raise
        return steps_done

    def _last_step(self, steps_done: int) -> int:
        """It comes closer whenever dynamic sampling drops rollouts, and with early stopping."""
        last_step = self.step.collector.last_step(steps_done)
        return min(last_step, self.early_stop() or last_step)

    def _save_if_due(self, step: int, last_step: int) -> None:
        # A step's metrics must be on disk before its checkpoint, so this time is reported with the next step.
        with self.profiler.timer("save"):
            self.checkpointer.save_if_due(step, last_step)

    def _rebuild_and_save(self, step: int) -> None:
        """Train up to `step` again, from the dumps. After a user has changed the loss, no resume could do that."""
        steps_done = self.checkpointer.rewind(before_step=step + 1) if step else None
        if steps_done is None:
            return
        if steps_done < step:
            log.warning(
                "The loss failed after step %d had changed the weights. Training again on the dumps of steps %d to %d, "
                "so that those can be saved.",
                step + 1,
                steps_done + 1,
                step,
            )
        self.step.is_updating = False
        for earlier_step in range(steps_done + 1, step + 1):
            self.step.run(earlier_step)
        self._save_after_failure(step)

    def _save_after_failure(self, step: int) -> None:
        """Without this checkpoint nothing is lost either, but the resume has to train on the dumps again."""
        if self.step.is_updating or not self.recorder.has_recorded(step) or not self.step.critic.answers():
            return
        try:
            if self.checkpointer.save(step):
                log.info("Step %d is saved.", step, extra={"about": "run"})
        except Exception as error:  # the first failure is the one to report
            log.warning("Step %d could not be saved: %s", step, first_line(error))
