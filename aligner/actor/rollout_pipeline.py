"""The generations and the scoring that are under way. It fills the buffer with the rollouts that its plans name."""

from collections.abc import Sequence
from concurrent.futures import Future, wait
from dataclasses import dataclass, field

from aligner.actor.recompute import LogprobRecomputer
from aligner.actor.rollout_generator import RolloutGenerator, RolloutRequest
from aligner.actor.rollout_scorer import RolloutScorer, Scoring
from aligner.background import completed
from aligner.config.actor import ActorModelConfig
from aligner.data.order import PromptOrder
from aligner.data.prompts import Prompt
from aligner.data.training_prompts import PromptData
from aligner.rollouts.buffer import RolloutBuffer
from aligner.rollouts.metrics import Metrics
from aligner.rollouts.rollout import Rollout
from aligner.storage.rollout_store import RolloutStore

# Each use of the seed has its own random stream. The prompt order has 1, inner epochs 2, validation 4, held-out
# prompts 5, and environments 6.
_TRAINING_STREAM = 3


@dataclass(frozen=True)
class RolloutSources:
    """What makes a rollout, in training and in validation."""

    generator: RolloutGenerator
    recompute: LogprobRecomputer
    scorer: RolloutScorer


@dataclass
class _UnderWay:
    rollouts: dict[int, Future[Rollout]] = field(default_factory=dict)  # by id
    times: dict[int, Future[Metrics]] = field(default_factory=dict)  # of each generation, by its first id


class RolloutPipeline:
    """Only the actor's main thread calls it, so the buffer changes at the same points of every run."""

    def __init__(
        self,
        buffer: RolloutBuffer,
        model: ActorModelConfig,
        data: PromptData,
        sources: RolloutSources,
        store: RolloutStore,
    ) -> None:
        self.scorer = sources.scorer
        self._buffer = buffer
        self._model = model
        self._prompts = data.train
        self._order = PromptOrder(len(data.train), model.ppo.num_rollouts_per_prompt, model.seed, data.mixture)
        self._sources = sources
        self._store = store
        self._under_way = _UnderWay()

    def generate(self, step: int, ids: Sequence[int]) -> None:
        """Start on those of `ids` that are neither in the buffer nor under way, with the weights that `step` has."""
        missing = [i for i in ids if i not in self._buffer.rollouts and i not in self._under_way.rollouts]
        if not missing:
            return
        request = RolloutRequest(
            prompts=dict(zip(missing, self._prompts_for(missing), strict=True)),
            group_size=self._model.ppo.num_rollouts_per_prompt,
            seed=(self._model.seed, _TRAINING_STREAM),
            policy_version=step - 1,
            max_rows=self._model.ppo.rollout_micro_batch_size,
        )
        generation = self._sources.generator.start(request, self._store, step)
        self._under_way.rollouts |= generation.rollouts
        self._under_way.times[missing[0]] = generation.times

    def score(self, step: int, ids: Sequence[int]) -> Scoring:
        """Start to get the rewards of `step` for these rollouts, which may still be under way."""
        rollouts = [self._under_way.rollouts.get(i) or completed(self._buffer.rollouts[i]) for i in ids]
        group_size = self._model.ppo.num_rollouts_per_prompt
        return self.scorer.start(rollouts, self._prompts_for(ids), group_size, self._store.pending.rewards(step))

    def collect(self, step: int, ids: Sequence[int]) -> None:
        """Wait until these rollouts are in the buffer, and the policy may run."""
        wait_for = self.scorer.pause.wait_for
        with self.scorer.timer("wait_rollouts"):
            for i in ids:
                if i in self._under_way.rollouts:
                    self._buffer.rollouts[i] = wait_for(self._under_way.rollouts[i])
                    del self._under_way.rollouts[i]
            for i in self._under_way.times.keys() & ids:
                self.scorer.timer.add(wait_for(self._under_way.times.pop(i)))
            self._sources.generator.engine.wait_for_devices()
        rollouts = self._sources.recompute([self._buffer.rollouts[i] for i in ids], policy_version=step - 1)
        self._buffer.rollouts |= {rollout.id: rollout for rollout in rollouts}

    def collect_all(self) -> None:
        """For a checkpoint, so a pause does not end the wait. Those of a step that was abandoned are left out."""
        for i in [i for i in self._under_way.rollouts if i < self._buffer.generated]:
            self._buffer.rollouts[i] = self._under_way.rollouts[i].result()
            del self._under_way.rollouts[i]

    def reset(self) -> None:
        """What is under way reaches the disk first, where it is found again."""
        wait(self._under_way.times.values())
        self._under_way = _UnderWay()
        self._sources.generator.engine.forget_weights()

    def _prompts_for(self, rollout_ids: Sequence[int]) -> list[Prompt]:
        return self._prompts.take([self._order[rollout_id] for rollout_id in rollout_ids])
