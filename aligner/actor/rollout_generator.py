"""Turns prompts into rollouts, with a generation engine. What is on disk already is never generated again."""

from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import CancelledError, Future
from dataclasses import dataclass
from functools import partial

import numpy as np

from aligner.background import completed
from aligner.config.actor import SamplingConfig
from aligner.data.prompts import Prompt
from aligner.environments.arena import EpisodeArena
from aligner.environments.episode import EpisodeStart
from aligner.generation.engine_api import Completion, Engine, EpisodeJob, GenerationJob, GenerationRequest
from aligner.models.tokenizer import Tokenizer
from aligner.rollouts.metrics import Metrics
from aligner.rollouts.rollout import Rollout
from aligner.storage.rollout_store import RolloutStore

_Keep = Callable[[Sequence[Rollout]], None]


@dataclass(frozen=True)
class RolloutRequest:
    prompts: Mapping[int, Prompt]  # by the id of the rollout that each is to get
    group_size: int
    seed: tuple[int, int]  # a rollout's randomness depends only on this and its id
    policy_version: int
    max_rows: int | None
    sampling: SamplingConfig | None = None  # in place of the run's
    # Validation sets are numbered one after the other. Their randomness counts from their own start.
    first_id: int = 0
    first_group: int = 0

    def seed_of(self, rollout_id: int) -> tuple[int, ...]:
        return (*self.seed, rollout_id - self.first_id)

    def group_of(self, rollout_id: int) -> int:
        return self.first_group + (rollout_id - self.first_id) // self.group_size


@dataclass(frozen=True)
class Generation:
    """It may still be under way."""

    rollouts: dict[int, Future[Rollout]]  # by id. A rollout is on disk before its future ends
    times: Future[Metrics]  # ends after all of them


@dataclass(frozen=True)
class RolloutGenerator:
    engine: Engine
    tokenizer: Tokenizer
    end_tokens: Sequence[int]
    arena: EpisodeArena | None = None  # None in a run with no environment

    def start(self, request: RolloutRequest, store: RolloutStore, step: int) -> Generation:
        """Returns once the policy's weights may change. The rollouts are stored under `step`, the current one."""
        stored = store.generated(step, list(request.prompts))
        if len(stored) < len(request.prompts) and not self.engine.streams:
            stored = {}  # a batch's shape changes its bits, so a part of it cannot be made alone
        futures = {i: completed(stored[i]) if i in stored else Future() for i in request.prompts}
        missing = [i for i in request.prompts if i not in stored]
        if not missing:
            return Generation(futures, completed({}))

        def keep(rollouts: Sequence[Rollout]) -> None:
            store.pending.add_generation(step, rollouts)
            for rollout in rollouts:
                futures[rollout.id].set_result(rollout)

        times = self._play(request, missing, keep) if self.arena else self._sample(request, missing, keep)
        times.add_done_callback(partial(_pass_on_failure, list(futures.values())))
        return Generation(futures, times)

    def _sample(self, request: RolloutRequest, ids: Sequence[int], keep: _Keep) -> Future[Metrics]:
        def deliver(completions: Mapping[int, Completion]) -> None:
            keep([self._rollout(request, ids[index], completions[index]) for index in sorted(completions)])

        requests = [GenerationRequest(request.prompts[i].tokens, request.seed_of(i), request.group_of(i)) for i in ids]
        return self.engine.submit(
            GenerationJob(requests, request.policy_version, request.max_rows, deliver, request.sampling)
        )

    def _play(self, request: RolloutRequest, ids: Sequence[int], keep: _Keep) -> Future[Metrics]:
        assert self.arena is not None
        starts = [EpisodeStart(i, request.group_of(i), request.prompts[i], request.seed_of(i)) for i in ids]
        episodes = [self.arena.episode(start, request.seed, request.first_group) for start in starts]

        def deliver(indices: Sequence[int]) -> None:
            keep([episodes[index].rollout(request.policy_version) for index in sorted(indices)])

        max_episodes = self.arena.max_episodes or len(episodes)
        return self.engine.play(
            EpisodeJob(episodes, request.policy_version, request.max_rows, max_episodes, deliver, request.sampling)
        )

    def _rollout(self, request: RolloutRequest, rollout_id: int, completion: Completion) -> Rollout:
        prompt = request.prompts[rollout_id]
        return Rollout(
            id=rollout_id,
            prompt=prompt.text,
            response=self.tokenizer.decode_response(
                prompt.tokens.tolist(), completion.tokens.tolist(), self.end_tokens
            ),
            tokens=np.concatenate([prompt.tokens, completion.tokens]),
            prompt_length=len(prompt.tokens),
            finished=completion.finished,
            policy_version=request.policy_version,
            logprobs=completion.logprobs,
            group=request.group_of(rollout_id),
            source=prompt.record.dataset,
            row=prompt.record.index,
            finish_reason=completion.finish_reason,
            routed_experts=completion.routed_experts,
        )


def _pass_on_failure(rollouts: Sequence[Future[Rollout]], job: Future[Metrics]) -> None:
    error = CancelledError() if job.cancelled() else job.exception()
    for rollout in rollouts:
        if not rollout.done():
            rollout.set_exception(error)
