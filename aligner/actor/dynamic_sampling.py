"""Dynamic sampling: drops each group whose rewards are all equal, and fills the batch from later prompts."""

import logging
import shlex
from collections.abc import Sequence
from dataclasses import dataclass, field
from statistics import fmean

import numpy as np

from aligner.actor.collector import PromptsRanOut
from aligner.actor.policy_collector import PolicyCollector
from aligner.errors import UserError
from aligner.rollouts.metrics import Metrics
from aligner.rollouts.rollout import Rollout
from aligner.rollouts.summarize import mean_parts
from aligner.storage.run_record import ACCEPT_CHANGES_HINT

log = logging.getLogger(__name__)


@dataclass
class _Selection:
    """The rollouts that a step has scored. They stay in the buffer until the step is finished."""

    kept: list[Rollout] = field(default_factory=list)
    dropped: list[Rollout] = field(default_factory=list)
    rounds: int = 0

    @property
    def scored(self) -> int:
        return len(self.kept) + len(self.dropped)

    def add_round(self, rollouts: Sequence[Rollout], group_size: int) -> None:
        self.rounds += 1
        for start in range(0, len(rollouts), group_size):
            group = rollouts[start : start + group_size]
            rewards = _rewards(group)
            destination = self.dropped if (rewards == rewards[0]).all() else self.kept
            destination.extend(group)

    def metrics(self) -> Metrics:
        scored = self.kept + self.dropped
        return {
            "rollout/dropped_share": len(self.dropped) / self.scored,
            "rollout/reward_before_dropping": fmean(_rewards(scored).tolist()),
            **{f"rollout/reward_before_dropping/{name}": mean for name, mean in mean_parts(scored).items()},
            "rollout/sampling_rounds": self.rounds,
        }


def _rewards(rollouts: Sequence[Rollout]) -> np.ndarray:
    """In the precision of a dump, so that a resume from the dumps drops the same groups."""
    return np.array([rollout.reward for rollout in rollouts], np.float32)


class DynamicSamplingCollector(PolicyCollector):
    """Works in rounds, each of which scores as many unused rollouts as the batch still lacks.

    No round scores more, so every rollout that gets a reward is either trained on or dropped by that step. A resume
    goes through the same rounds, with the generations and rewards that are on disk.
    """

    _selection: _Selection  # of the step that was last requested

    @property
    def _group_size(self) -> int:
        return self._config.model.ppo.num_rollouts_per_prompt

    def request(self, step: int) -> list[Rollout]:
        """The rollouts have their rewards. Raises PromptsRanOut, or a UserError if no group has a signal."""
        super().request(step)
        self._reuse_dumped_rewards(step)
        selection = self._selection = _Selection()
        while rollouts := self._assigned(step)[selection.scored :] or self._make_up(step):
            scored = self._pipeline.scorer.with_rewards(rollouts, self._scoring_of(step, rollouts))
            selection.add_round(scored, self._group_size)
        ends_the_run = not selection.kept and not self._has_unscored() and step > 1
        if ends_the_run:
            self._run.end_early(step - 1)
        self._run.training.write_dropped(step, selection.dropped)
        if ends_the_run:
            raise PromptsRanOut
        if not selection.kept:
            raise self._no_signal_error(step)
        if len(selection.kept) < self._batch_size and self._has_unscored():
            self._warn_of_short_batch(step)
        return selection.kept

    def take(self, step: int) -> list[Rollout]:
        if self._run.training.dumps.read_if_whole(step):  # of other rollouts, as max_epochs has changed
            self._run.take_step_anew(step, self._steps_ahead)
        return super().take(step)

    def finish(self, step: int) -> Metrics:
        if not self._has_unscored():
            self._run.end_early(step)
        return super().finish(step) | self._selection.metrics()

    def _last_to_request(self, step: int) -> int:
        """Even past `max_steps`. Otherwise a resume with another limit would fill finished steps from other prompts."""
        return step + self._steps_ahead

    def _batch(self, step: int) -> list[Rollout]:
        return self._selection.kept

    def _has_unscored(self) -> bool:
        return self._buffer.used + self._selection.scored < self._available

    def _make_up(self, step: int) -> list[Rollout]:
        """The next round's rollouts. Empty once the batch is full, the limit is reached, or no prompt is left."""
        scored = self._selection.scored
        limit = self._config.trainer.ppo.dynamic_sampling_max_batches * self._batch_size
        missing = min(self._batch_size - len(self._selection.kept), limit - scored)
        if missing <= 0:
            return []
        self._pipeline.scorer.pause.check()
        plan = self._buffer.plans[step]
        self._assign(step, missing)
        if len(plan.ids) == scored and max(self._buffer.plans) > step:
            self._take_from_last_step(step, missing)
        self._pipeline.generate(step, plan.all_ids)
        if len(plan.ids) > scored and not self._run.has_stored(step):
            self._scoring[step] = self._pipeline.score(step, plan.ids[scored:])
        self._pipeline.collect(step, plan.all_ids)
        return self._assigned(step)[scored:]

    def _take_from_last_step(self, step: int, count: int) -> None:
        """The only prompts that are left went to steps that were requested ahead. Their rewards come with them."""
        last_step = max(self._buffer.plans)
        ids = self._buffer.move(count, source=last_step, target=step)
        if last_step not in self._scoring:
            return
        self._pipeline.collect(step, ids)
        rollouts = [self._buffer.rollouts[i] for i in ids]
        scoring = self._scoring[last_step]
        self._pipeline.scorer.with_rewards(rollouts, scoring)
        self._run.training.pending.rewards(step).add(rollouts, [scoring.rewards.of(rollout) for rollout in rollouts])

    def _warn_of_short_batch(self, step: int) -> None:
        log.warning(
            "Step %d trains on %d of its %d rollouts: dynamic sampling dropped the other %d that it scored, and "
            "stopped at trainer.ppo.dynamic_sampling_max_batches=%d. Raise that for full batches.",
            step,
            len(self._selection.kept),
            self._batch_size,
            len(self._selection.dropped),
            self._config.trainer.ppo.dynamic_sampling_max_batches,
        )

    def _no_signal_error(self, step: int) -> UserError:
        rewards = _rewards(self._selection.dropped)
        values = f"{rewards[0]:g}" if rewards.min() == rewards.max() else f"{rewards.min():g} to {rewards.max():g}"
        remedies = "Raise model.ppo.num_rollouts_per_prompt in a new run"
        if self._has_unscored():
            limit = self._config.trainer.ppo.dynamic_sampling_max_batches
            remedies = f"Raise trainer.ppo.dynamic_sampling_max_batches={limit}"
        message = (
            f"No group has a signal in step {step}: in each of its {len(rewards) // self._group_size} groups, all "
            f"responses got the same reward ({values}). The task may be too hard or too easy, the reward wrong, or "
            f"decoding greedy. To read them: `aligner rollouts {shlex.quote(str(self._run.folder))} --dropped`. "
            f"{remedies}, fix the reward, or set trainer.ppo.dynamic_sampling=false."
        )
        if step > 1:
            message += f" {ACCEPT_CHANGES_HINT} To end the run where it is, set trainer.ppo.max_steps={step - 1}."
        return UserError(message)
