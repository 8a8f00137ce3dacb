"""Measures the policy on the validation prompts."""

import time
from collections.abc import Iterator
from dataclasses import dataclass

from aligner.actor.rollout_generator import RolloutRequest
from aligner.actor.rollout_pipeline import RolloutSources
from aligner.check.validation_checks import check_monitored_parts, validated_sources
from aligner.config.actor import ActorConfig
from aligner.data.validation_sets import ValidationSets
from aligner.rollouts.metrics import Metrics
from aligner.rollouts.rollout import Rollout
from aligner.rollouts.validation_metrics import summarize_validation
from aligner.storage.rollout_store import RolloutStore

_VALIDATION_STREAM = 4  # each use of the seed has its own random stream


@dataclass(frozen=True)
class Validator:
    config: ActorConfig
    sets: ValidationSets
    sources: RolloutSources
    store: RolloutStore

    def is_due(self, step: int, last_step: int) -> bool:
        return step == last_step or step % self.config.trainer.ppo.val_check_interval == 0

    def run(self, step: int) -> Metrics:
        """Validate the weights that `step` ended with, and write the rollouts to that step's validation dump."""
        start = time.perf_counter()
        rollouts = self.store.dumps.read_if_whole(step)
        if rollouts is None:
            rollouts = self._collect(step)
            self.store.write_dump(step, rollouts)
            self.store.pending.remove_generations_before(step)
        metrics = summarize_validation(rollouts, self.config.model.ppo.validation, validated_sources(self.config))
        if step == 0:
            check_monitored_parts(self.config, metrics)
        metrics["val/reward_truncated"] = self.store.pending.rewards(step).count_truncated(rollouts)
        metrics["time/validation"] = time.perf_counter() - start
        return metrics

    def _collect(self, step: int) -> list[Rollout]:
        """Each set is generated and scored apart, so that its results do not depend on the others."""
        scorer = self.sources.scorer
        started = []
        for request in self._requests(step):
            generation = self.sources.generator.start(request, self.store, step)
            futures = list(generation.rollouts.values())
            prompts = list(request.prompts.values())
            scoring = scorer.start(futures, prompts, request.group_size, self.store.pending.rewards(step))
            started.append((generation, scoring))
        for generation, _ in started:  # a generator may hold the policy's devices until the last is done
            scorer.pause.wait_for(generation.times)
        rollouts = []
        for generation, scoring in started:
            generated = [future.result() for future in generation.rollouts.values()]
            rollouts += scorer.with_scores(self.sources.recompute(generated, policy_version=step), scoring)
        return rollouts

    def _requests(self, step: int) -> Iterator[RolloutRequest]:
        """Every validation uses the same random numbers, so only the policy differs."""
        model = self.config.model
        first_id = 0
        first_group = 0
        for name, prompts in self.sets.items():
            settings = model.ppo.validation.of_set(name)
            repeated = [prompt for prompt in prompts for _ in range(settings.samples_per_prompt)]
            yield RolloutRequest(
                prompts=dict(enumerate(repeated, start=first_id)),
                group_size=settings.samples_per_prompt,
                seed=(model.seed, _VALIDATION_STREAM),
                policy_version=step,
                max_rows=model.ppo.val_rollout_micro_batch_size,
                sampling=settings.sampling_params.applied_to(model.ppo.sampling_params),
                first_id=first_id,
                first_group=first_group,
            )
            first_id += len(repeated)
            first_group += len(prompts)
