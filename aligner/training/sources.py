"""Where a step's rollouts come from: the policy, or the dumps of an earlier run."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Protocol

import numpy as np

from aligner.backends.protocol import Backend, Row
from aligner.config.schema import ActorModel
from aligner.data.order import PromptOrder
from aligner.data.prompts import Prompt, Prompts
from aligner.data.tokenizer import Tokenizer
from aligner.generation.protocol import Engine, Request
from aligner.rollouts.buffer import Buffer
from aligner.rollouts.dumps import Dumps
from aligner.rollouts.metrics_file import Metrics
from aligner.rollouts.record import Rollout
from aligner.training.policy import policy_row
from aligner.training.remote_reward import RemoteReward
from aligner.training.timing import Stopwatch
from aligner.training.waiting import PauseRequest, in_background

_TRAINING, _VALIDATION = 3, 4  # streams of randomness; the prompt order and inner epochs have 1 and 2


class Source(Protocol):
    def steps_left(self, buffer: Buffer, steps_done: int) -> int: ...

    def refill(self, buffer: Buffer, steps_done: int) -> None:
        """Add rollouts to the buffer, unless a full batch is waiting or there are no more."""

    def score(self, rollouts: Sequence[Rollout]) -> tuple[list[Rollout], Metrics]:
        """The rollouts with their rewards and reference log-probs."""


@dataclass(frozen=True)
class Collector:
    """Makes rollouts with the policy, and has them scored."""

    engine: Engine
    recompute_with: Backend | None  # the trainer, where its log-probs would not be the generator's
    reference: Callable[[Sequence[Row]], list[np.ndarray]]
    reward: RemoteReward
    tokenizer: Tokenizer
    pause: PauseRequest
    timed: Stopwatch

    def generate(
        self, prompts: dict[int, Prompt], key: tuple[int, int], steps_done: int, rows_at_once: int | None
    ) -> list[Rollout]:
        """One rollout for each id in `prompts`."""
        with self.engine.generating() as generator:
            completions = generator.generate([Request(p.tokens, (*key, i)) for i, p in prompts.items()], rows_at_once)
        rollouts = [
            Rollout(
                id=i,
                prompt=prompt.text,
                response=self.tokenizer.decode_after(prompt.tokens.tolist(), completion.tokens.tolist()),
                tokens=np.concatenate([prompt.tokens, completion.tokens]),
                prompt_length=len(prompt.tokens),
                finished=completion.finished,
                policy_version=steps_done,
                logprobs=completion.logprobs,
            )
            for (i, prompt), completion in zip(prompts.items(), completions, strict=True)
        ]
        if self.recompute_with is None:
            return rollouts
        outputs = zip(rollouts, self.recompute_with.score([policy_row(rollout) for rollout in rollouts]), strict=True)
        return [replace(r, logprobs=out[:, 0].copy(), sampler_logprobs=r.logprobs) for r, out in outputs]

    def score(self, rollouts: Sequence[Rollout], prompts: Sequence[Prompt]) -> tuple[list[Rollout], int]:
        """Also returns how many were cut for the reward model, which works while the reference does."""
        pending = in_background(self.reward.score, rollouts, prompts)
        with self.timed("reference"):
            reference = self.reference([policy_row(rollout) for rollout in rollouts])
        with self.timed("wait_reward"):
            scores = self.pause.result(pending)
        scored = zip(rollouts, scores.rewards, reference, strict=True)
        return [replace(r, reward=reward, ref_logprobs=out[:, 0].copy()) for r, reward, out in scored], scores.truncated

    def validate(self, prompts: Sequence[Prompt], model: ActorModel, steps_done: int) -> tuple[list[Rollout], int]:
        """Every validation uses the same random numbers, so that only the policy differs between them."""
        rows_at_once = model.ppo.val_rollout_micro_batch_size
        rollouts = self.generate(dict(enumerate(prompts)), (model.seed, _VALIDATION), steps_done, rows_at_once)
        return self.score(rollouts, prompts)


class GeneratedSource:
    def __init__(self, collector: Collector, prompts: Prompts, model: ActorModel, total: int) -> None:
        self._collector, self._prompts, self._model, self._total = collector, prompts, model, total
        self._order = PromptOrder(len(prompts), model.ppo.num_rollouts_per_prompt, model.seed)

    def steps_left(self, buffer: Buffer, steps_done: int) -> int:
        return math.ceil((self._total - buffer.trained) / self._model.ppo.num_rollout_samples)

    def refill(self, buffer: Buffer, steps_done: int) -> None:
        ppo = self._model.ppo
        ids = range(buffer.generated, min(buffer.generated + ppo.buffer.generate_samples, self._total))
        if ids and not buffer.holds(ppo.num_rollout_samples):
            prompts, key = dict(zip(ids, self._prompts_of(ids), strict=True)), (self._model.seed, _TRAINING)
            with self._collector.timed("generate"):
                buffer.add(self._collector.generate(prompts, key, steps_done, ppo.rollout_micro_batch_size))

    def score(self, rollouts: Sequence[Rollout]) -> tuple[list[Rollout], Metrics]:
        scored, truncated = self._collector.score(rollouts, self._prompts_of([rollout.id for rollout in rollouts]))
        return scored, {"rollout/reward_truncated": truncated}

    def _prompts_of(self, ids: Sequence[int]) -> list[Prompt]:
        return self._prompts.take([self._order[i] for i in ids])


@dataclass(frozen=True)
class ReplayedSource:
    dumps: Dumps
    steps: int

    def steps_left(self, buffer: Buffer, steps_done: int) -> int:
        return self.steps - steps_done

    def refill(self, buffer: Buffer, steps_done: int) -> None:
        if not buffer.waiting:
            buffer.add(self.dumps.read(steps_done + 1))

    def score(self, rollouts: Sequence[Rollout]) -> tuple[list[Rollout], Metrics]:
        return list(rollouts), {}
