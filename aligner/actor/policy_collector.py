"""Collects each step's batch from the policy. It decides which weights sample which rollouts, and for which step."""

import math
from collections.abc import Iterator, Sequence
from concurrent.futures import wait
from contextlib import contextmanager

from aligner.actor.collector import Collector, buffer_metrics
from aligner.actor.rollout_pipeline import RolloutPipeline
from aligner.actor.rollout_scorer import Scoring
from aligner.config.actor import ActorConfig
from aligner.rollouts.buffer import RolloutBuffer, StepPlan
from aligner.rollouts.metrics import Metrics
from aligner.rollouts.rollout import Rollout
from aligner.storage.run_directory import RunDirectory


class PolicyCollector(Collector):
    """Step n + steps_ahead is requested at the start of step n, and sampled by the weights of that moment."""

    def __init__(
        self, config: ActorConfig, buffer: RolloutBuffer, available: int, pipeline: RolloutPipeline, run: RunDirectory
    ) -> None:
        """`available` is how many rollouts the prompts give in all."""
        super().__init__(config)
        self._batch_size = config.model.ppo.num_rollout_samples
        self._steps_ahead = config.model.ppo.buffer.steps_ahead
        self._buffer = buffer
        self._available = available
        self._pipeline = pipeline
        self._run = run
        self._scoring: dict[int, Scoring] = {}  # by step

    @contextmanager
    def undo_on_failure(self) -> Iterator[None]:
        """The step's rollouts stay on disk, where a resume finds them, unless it has changed a setting."""
        schedule = self._buffer.schedule()
        try:
            yield
        except BaseException:
            self._buffer.restore(list(self._buffer.rollouts.values()), schedule)
            raise

    def request(self, step: int) -> list[Rollout]:
        # After the first step of a launch, all but the last of these have been requested already.
        for later_step in range(step, self._last_to_request(step) + 1):
            self._assign(later_step, self._batch_size - len(self._buffer.plans.get(later_step, StepPlan()).ids))
            if later_step not in self._buffer.plans:  # the prompts have run out
                break
            plan = self._buffer.plans[later_step]
            self._pipeline.generate(step, plan.all_ids)
            is_in_run = later_step == self._within_max_steps(later_step)
            if is_in_run and later_step not in self._scoring and not self._run.has_stored(later_step):
                self._reuse_dumped_rewards(later_step)  # a step in which the prompts ran out has its dropped groups
                self._scoring[later_step] = self._pipeline.score(later_step, plan.ids)
        self._pipeline.collect(step, self._buffer.plans[step].all_ids)
        return self._assigned(step)

    def take(self, step: int) -> list[Rollout]:
        batch = self._batch(step)
        return self._pipeline.scorer.with_scores(batch, self._scoring_of(step, batch))

    def finish(self, step: int) -> Metrics:
        buffer = self._buffer
        batch = self._batch(step)
        generated = [buffer.rollouts[i] for i in buffer.plans[step].generated]
        buffer.finish(step)
        pending = self._run.training.pending
        # A generation is stored under the step after the weights that sampled it.
        still_needed = [rollout.policy_version + 1 for rollout in buffer.rollouts.values()]
        pending.remove_generations_before(min([step - self._steps_ahead, *still_needed]))
        truncated = pending.rewards(step).count_truncated(batch)
        return buffer_metrics(step, batch, generated, buffer.refills) | {"rollout/reward_truncated": truncated}

    def wait_for_generations(self) -> None:
        self._pipeline.collect_all()

    def reset(self) -> None:
        self._pipeline.reset()
        wait([scoring.done for scoring in self._scoring.values()])
        self._scoring.clear()

    def _steps_left(self, steps_done: int) -> int:
        return math.ceil((self._available - self._buffer.used) / self._batch_size)

    def _last_to_request(self, step: int) -> int:
        return self._within_max_steps(step + self._steps_ahead)

    def _assign(self, step: int, count: int) -> None:
        spare = self._config.model.ppo.buffer.generate_samples - self._batch_size
        self._buffer.assign(step, count, spare, self._available)

    def _assigned(self, step: int) -> list[Rollout]:
        return [self._buffer.rollouts[i] for i in self._buffer.plans[step].ids]

    def _batch(self, step: int) -> list[Rollout]:
        """The rollouts that the step trains on."""
        return self._assigned(step)

    def _reuse_dumped_rewards(self, step: int) -> None:
        self._run.training.pending.rewards(step).add_from_dumps(self._run.training.scored(step))

    def _scoring_of(self, step: int, rollouts: Sequence[Rollout]) -> Scoring:
        """A step that an earlier launch stored is not scored ahead, as it normally has its rewards."""
        if step in self._scoring:
            return self._scoring.pop(step)
        if not self._run.training.pending.rewards(step).cover(rollouts):
            self._run.take_step_anew(step, self._steps_ahead)
        return self._pipeline.score(step, [rollout.id for rollout in rollouts])
