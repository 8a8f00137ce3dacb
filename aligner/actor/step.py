"""One step of PPO. On-policy, buffered, ahead-of-time, replayed, recovered and critic-free runs all take it."""

from collections.abc import Sequence
from dataclasses import dataclass

from aligner.actor.batch_metrics import describe_batch
from aligner.actor.collector import Collector
from aligner.actor.estimator import AdvantageEstimator
from aligner.actor.policy import LossFailed, PolicyTrainer
from aligner.actor.remote_critic import Critic
from aligner.actor.step_dumps import StepBatch, StepDumps
from aligner.actor.timing import PhaseTimer
from aligner.errors import NonFinite
from aligner.pause import PauseRequest
from aligner.rollouts.metrics import Metrics
from aligner.rollouts.rollout import Rollout


@dataclass
class PPOStep:
    collector: Collector
    estimator: AdvantageEstimator
    policy: PolicyTrainer
    critic: Critic
    dumps: StepDumps
    pause: PauseRequest
    timer: PhaseTimer
    sources: Sequence[str]  # the names of the training data, which get metrics of their own
    is_updating: bool = False  # if so, the actor's state belongs to no step, and cannot be saved

    def run(self, step: int) -> Metrics:
        """A pause or a failure may abandon the step before its update, and leaves the last step's state."""
        self.is_updating = False
        with self.collector.undo_on_failure():
            rollouts = self.collector.request(step)  # later steps are generated and scored from here on
            batch = self.dumps.find(step, rollouts) or self._prepare_batch(step, rollouts)
            self.is_updating = True
            metrics = self._update(step, batch)
        metrics |= self.estimator.finish(batch.rollouts)
        metrics |= self.collector.finish(step)  # the batch leaves the buffer only now
        self.is_updating = False
        return {"step": step} | describe_batch(batch.rollouts, self.sources) | metrics

    def _prepare_batch(self, step: int, rollouts: Sequence[Rollout]) -> StepBatch:
        values = self.critic.request_values(step, rollouts)  # this and the next run while the batch is scored
        self.policy.precompute_first_forward(step, rollouts)
        scored = self.collector.take(step)  # with rewards and the reference's log-probs
        with self.timer("wait_values"):
            scored = self.estimator.add_advantages(step, scored, self.pause.wait_for(values))
        return self.dumps.write(step, scored)

    def _update(self, step: int, batch: StepBatch) -> Metrics:
        self.policy.check_trainable(step, batch.rollouts)
        critic_update = self.critic.train(step, batch)  # runs on its server while the policy trains
        with self.timer("train"):
            actor_metrics = self._train_policy(step, batch)
        with self.timer("wait_critic_update"):
            return actor_metrics | critic_update.result()

    def _train_policy(self, step: int, batch: StepBatch) -> Metrics:
        try:
            return self.policy.train(step, batch.rollouts, batch.plan)
        except LossFailed as failure:
            self.is_updating = failure.weights_changed
            raise
        except NonFinite as error:
            raise NonFinite(f"{error} Nothing is saved from that step; its batch is {self.dumps.path(step)}.") from None
