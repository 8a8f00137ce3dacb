"""Measures the policy on the validation prompts."""

import time
from collections.abc import Sequence
from dataclasses import dataclass

from aligner.actor.rollout_generator import RolloutRequest
from aligner.actor.rollout_pipeline import RolloutSources
from aligner.config.actor import ActorConfig
from aligner.data.prompts import Prompt
from aligner.rollouts.metrics import Metrics
from aligner.rollouts.rollout import Rollout
from aligner.rollouts.summarize import summarize_rollouts
from aligner.storage.rollout_store import RolloutStore

_VALIDATION_STREAM = 4  # each use of the seed has its own random stream


@dataclass(frozen=True)
class Validator:
    config: ActorConfig
    prompts: Sequence[Prompt]
    sources: RolloutSources
    store: RolloutStore

    def is_due(self, step: int, last_step: int) -> bool:
        return step % self.config.trainer.ppo.val_check_interval == 0 or step == last_step

    def run(self, step: int) -> Metrics:
        """Validate the weights that `step` ended with, and write the rollouts to that step's validation dump."""
        start = time.perf_counter()
        rollouts = self.store.dumps.read_if_whole(step)
        if rollouts is None:
            rollouts = self._collect(step)
            self.store.write_dump(step, rollouts)
            self.store.pending.remove_generations_before(step)
        metrics = summarize_rollouts("val", rollouts)
        metrics["val/reward_truncated"] = self.store.pending.rewards(step).count_truncated(rollouts)
        metrics["time/validation"] = time.perf_counter() - start
        return metrics

    def _collect(self, step: int) -> list[Rollout]:
        """One scored rollout per prompt. Every validation uses the same random numbers, so only the policy differs."""
        model = self.config.model
        scorer = self.sources.scorer
        request = RolloutRequest(
            prompts=dict(enumerate(self.prompts)),
            group_size=1,
            seed=(model.seed, _VALIDATION_STREAM),
            policy_version=step,
            max_rows=model.ppo.val_rollout_micro_batch_size,
        )
        generation = self.sources.generator.start(request, self.store, step)
        futures = list(generation.rollouts.values())
        scoring = scorer.start(futures, self.prompts, request.group_size, self.store.pending.rewards(step))
        scorer.pause.wait_for(generation.times)
        rollouts = self.sources.recompute([future.result() for future in futures], policy_version=step)
        return scorer.with_scores(rollouts, scoring)
