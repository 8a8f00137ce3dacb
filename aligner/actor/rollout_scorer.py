"""Gives rollouts their rewards and the reference model's log-probs."""

from collections.abc import Sequence
from concurrent.futures import Future
from dataclasses import dataclass

from aligner.actor.group_stream import send_complete_groups
from aligner.actor.reference import ReferenceModel
from aligner.actor.remote_reward import RemoteReward
from aligner.actor.timing import PhaseTimer
from aligner.background import in_background
from aligner.data.prompts import Prompt
from aligner.pause import PauseRequest
from aligner.rollouts.rollout import Rollout
from aligner.storage.pending import Reward, StepRewards


class NoReward:
    """Takes the reward server's place in a run that has none, as in distillation. Its rewards are 0."""

    parallel_requests = 0

    def score(self, rollouts: Sequence[Rollout], prompts: Sequence[Prompt], rewards: StepRewards) -> None:
        rewards.add(rollouts, [Reward(0.0, truncated=False, parts={})] * len(rollouts))


@dataclass(frozen=True)
class Scoring:
    """The rewards of some rollouts, which may still be under way."""

    rewards: StepRewards
    done: Future[None]


@dataclass(frozen=True)
class RolloutScorer:
    reference: ReferenceModel | None
    reward: RemoteReward | NoReward
    pause: PauseRequest
    timer: PhaseTimer
    rollouts_stream: bool = False  # whether they arrive a few at a time

    def start(
        self, rollouts: Sequence[Future[Rollout]], prompts: Sequence[Prompt], group_size: int, rewards: StepRewards
    ) -> Scoring:
        """Complete `rewards` in the background, as the rollouts arrive."""

        def score(members: Sequence[int]) -> None:
            self.reward.score([rollouts[i].result() for i in members], [prompts[i] for i in members], rewards)

        def score_those_missing(members: Sequence[int]) -> None:
            if missing := [i for i in members if not rewards.cover([rollouts[i].result()])]:
                score(missing)

        if self.rollouts_stream and (limit := self.reward.parallel_requests):
            return Scoring(
                rewards, in_background(send_complete_groups, rollouts, group_size, score_those_missing, limit)
            )
        return Scoring(rewards, in_background(score, range(len(rollouts))))

    def with_scores(self, rollouts: Sequence[Rollout], scoring: Scoring) -> list[Rollout]:
        """This process runs the reference model while the reward server works."""
        if self.reference:
            with self.timer("reference"):
                rollouts = self.reference.add_logprobs(rollouts)
        return self.with_rewards(rollouts, scoring)

    def with_rewards(self, rollouts: Sequence[Rollout], scoring: Scoring) -> list[Rollout]:
        """Without the reference's log-probs, which a rollout that may yet be dropped does not need."""
        with self.timer("wait_reward"):
            self.pause.wait_for(scoring.done)
        return [scoring.rewards.applied_to(rollout) for rollout in rollouts]
