"""The collector supplies each step's batch."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from contextlib import AbstractContextManager, nullcontext

from aligner.config.actor import ActorConfig
from aligner.rollouts.metrics import Metrics
from aligner.rollouts.rollout import Rollout
from aligner.storage.replay import ReplayData


class PromptsRanOut(Exception):
    """Dynamic sampling dropped all the prompts that were left, so the step before this one was the run's last."""


class Collector(ABC):
    """A step calls `request`, `take` and `finish`, in that order. Steps are numbered from 1."""

    def __init__(self, config: ActorConfig) -> None:
        self._config = config

    def last_step(self, steps_done: int) -> int:
        """The step at which the data or `max_steps` ends the run, if no further rollout is dropped."""
        return self._within_max_steps(steps_done + self._steps_left(steps_done))

    def undo_on_failure(self) -> AbstractContextManager[None]:
        """If the block raises, a checkpoint holds nothing of the step that it abandoned."""
        return nullcontext()

    @abstractmethod
    def request(self, step: int) -> list[Rollout]:
        """Request `step`, and the `steps_ahead` steps after it. Returns its rollouts, which may not be scored yet."""

    @abstractmethod
    def take(self, step: int) -> list[Rollout]:
        """The step's rollouts, with their rewards and the reference's log-probs."""

    @abstractmethod
    def finish(self, step: int) -> Metrics:
        """Let go of the step's rollouts, now that they have been trained on."""

    @abstractmethod
    def wait_for_generations(self) -> None:
        """Returns when the buffer holds all the rollouts that were requested for later steps."""

    @abstractmethod
    def reset(self) -> None:
        """Call this before the actor goes back to an earlier step."""

    @abstractmethod
    def _steps_left(self, steps_done: int) -> int: ...

    def _within_max_steps(self, step: int) -> int:
        max_steps = self._config.trainer.ppo.max_steps
        return min(step, max_steps) if max_steps > 0 else step


def buffer_metrics(step: int, batch: Sequence[Rollout], generated: Sequence[Rollout], refills: int) -> Metrics:
    return {
        "buffer/generated": len(generated),
        "buffer/generated_tokens": sum(rollout.sampled_length for rollout in generated),
        "buffer/staleness": step - 1 - min(rollout.policy_version for rollout in batch),
        "buffer/skipped_share": 1 - refills / step,
    }


class ReplayCollector(Collector):
    """Reads each step's rollouts from the dumps of an earlier run, where they are already scored."""

    def __init__(self, config: ActorConfig, replay: ReplayData) -> None:
        super().__init__(config)
        self._replay = replay
        self._batch: list[Rollout] = []

    def request(self, step: int) -> list[Rollout]:
        self._batch = self._replay.read(step, self._config)
        return self._batch

    def take(self, step: int) -> list[Rollout]:
        return self._batch

    def finish(self, step: int) -> Metrics:
        return buffer_metrics(step, self._batch, generated=[], refills=0)

    def wait_for_generations(self) -> None:
        pass

    def reset(self) -> None:
        pass

    def _steps_left(self, steps_done: int) -> int:
        return self._replay.steps - steps_done
