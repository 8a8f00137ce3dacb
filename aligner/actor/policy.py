"""The policy's update: one optimizer step for each global batch of a step's rollouts."""

import logging
from collections.abc import Sequence
from concurrent.futures import Future
from dataclasses import dataclass, replace
from functools import partial

import numpy as np

from aligner.actor.policy_rows import policy_row, response_logprobs
from aligner.actor.update_metrics import PolicyUpdate, describe_updates
from aligner.actor.zero_advantages import expects_zero_advantages, only_advantages_train, train_step_without_zeros
from aligner.algorithm.policy_losses import PolicyLoss
from aligner.algorithm.policy_objective import PolicyObjective, PolicyTargets
from aligner.algorithm.schedule import RunPlan, global_batches, lr_factor, warn_if_no_decay
from aligner.backends.collective import CollectiveBackend
from aligner.backends.interfaces import Row, StepResult
from aligner.background import in_background
from aligner.config.actor import ActorConfig
from aligner.errors import NonFinite, UserCodeFailed, UserError
from aligner.rollouts.metrics import Metrics
from aligner.rollouts.rollout import Rollout
from aligner.storage.run_record import ACCEPT_CHANGES_HINT
from aligner.workers.trainer_function import TrainerFunction

log = logging.getLogger(__name__)
_MAX_IDLE_STEPS = 5


@dataclass
class PolicyCounters:
    """Saved in every checkpoint, under these names."""

    optimizer_steps: int = 0
    idle_steps: int = 0  # consecutive steps with no trainable token


class LossFailed(UserError):
    """A user's loss failed in `step`."""

    def __init__(self, step: int, cause: UserCodeFailed, weights_changed: bool) -> None:
        super().__init__(f"In step {step}, {cause} Fix it. {ACCEPT_CHANGES_HINT}")
        self.step = step
        self.weights_changed = weights_changed  # by the step's earlier optimizer steps


class PolicyTrainer:
    def __init__(
        self, backend: CollectiveBackend, config: ActorConfig, plan: RunPlan, loss: PolicyLoss, max_length: int
    ) -> None:
        self.counters = PolicyCounters()
        self._backend = backend
        self._loss = loss
        self._max_length = max_length
        self._model = config.model
        self._ppo = config.trainer.ppo
        self._replayed = backend.mixture if config.model.ppo.replay_routing else None
        self._skips_zeros = only_advantages_train(config)
        self._precomputes = not expects_zero_advantages(config)  # or only the rewards tell which rows will train
        self._first_forward: Future[dict[int, np.ndarray]] | None = None
        warn_if_no_decay(self._model.optim, self._total_optimizer_steps(plan))
        if isinstance(loss, TrainerFunction):  # now, while its file is as the run has recorded it
            backend.on_every_rank(partial(_import_loss, loss))

    def precompute_first_forward(self, step: int, rollouts: Sequence[Rollout]) -> None:
        """Start the update's first forward pass in the background. It needs no advantages, so it overlaps scoring."""
        first_batch = rollouts[: self._model.global_batch_size]
        rows = [policy_row(rollout, self._replayed) for rollout in first_batch if self._is_trainable(rollout)]
        if rows and self._precomputes and step > self._ppo.critic_warmup_steps:
            self._first_forward = in_background(self._backend.precompute_first_forward, rows)

    def wait_for_first_forward(self) -> None:
        if self._first_forward:
            self._first_forward.result()
            self._first_forward = None

    def check_trainable(self, step: int, batch: Sequence[Rollout]) -> None:
        """Warn about a batch with no trainable token, and stop the run after several in a row."""
        if any(self._is_trainable(rollout) for rollout in batch):
            self.counters.idle_steps = 0
            return
        self.counters.idle_steps += 1
        cause = (
            "every response was cut off at model.ppo.length_params.max_length, and those do not train the actor. "
            "Raise it, set model.ppo.sampling_params.end_strings, or set trainer.ppo.train_on_unfinished=true."
        )
        if batch[0].is_episode:
            cause = (
                "every episode was cut off at model.encoder_seq_length, and those do not train the actor. Raise it, "
                "lower environment.max_turns or max_observation_tokens, or set trainer.ppo.train_on_unfinished=true."
            )
        if self.counters.idle_steps >= _MAX_IDLE_STEPS:
            raise UserError(f"No trainable token in {_MAX_IDLE_STEPS} steps in a row: {cause} {ACCEPT_CHANGES_HINT}")
        log.warning("Step %d has no trainable token: %s", step, cause)

    def train(self, step: int, batch: Sequence[Rollout], plan: RunPlan) -> Metrics:
        if step <= self._ppo.critic_warmup_steps:
            return {}
        self.wait_for_first_forward()
        if self._replayed and (count := sum(rollout.routed_experts is None for rollout in batch)):
            log.warning(
                "%d of step %d's rollouts were sampled without replay_routing. The router chooses their experts anew.",
                count,
                step,
            )
        counters_before = replace(self.counters)
        targets = self._targets(step, batch)
        updates: list[PolicyUpdate] = []
        factor = 0.0
        for members in global_batches(len(batch), self._model.global_batch_size, plan.inner_epochs, plan.seed, step):
            factor = lr_factor(self._model.optim, self.counters.optimizer_steps, self._total_optimizer_steps(plan))
            self.counters.optimizer_steps += 1  # the schedule advances even if the global batch has nothing to train on
            trainable = [i for i in members if i in targets]
            if not trainable:
                continue
            rollouts = [batch[i] for i in trainable]
            try:
                result = self._optimizer_step(step, rollouts, [targets[i] for i in trainable], factor)
            except UserCodeFailed as failure:
                self.counters = counters_before
                raise LossFailed(step, failure, weights_changed=bool(updates)) from None
            targets |= _with_old_logprobs(targets, trainable, result.outputs)
            updates.append(PolicyUpdate(rollouts, [targets[i] for i in trainable], result))
        schedule = {"actor/lr": factor * self._model.optim.lr, "actor/optimizer_steps": self.counters.optimizer_steps}
        return describe_updates(step, updates, self._model.ppo) | schedule

    def _total_optimizer_steps(self, plan: RunPlan) -> int:
        return plan.optimizer_steps(self._model.global_batch_size, self._ppo.critic_warmup_steps)

    def _targets(self, step: int, batch: Sequence[Rollout]) -> dict[int, PolicyTargets]:
        """Those of the trainable rollouts, by their index in the batch."""
        has_reference = self._model.ppo.reference.enabled
        targets = {i: _targets_of(r, has_reference) for i, r in enumerate(batch) if self._is_trainable(r)}
        if not self._model.ppo.decoupled:
            return targets
        is_replay = self._ppo.replay_from is not None  # then another run's weights sampled them all
        stale = [i for i in targets if is_replay or batch[i].policy_version != step - 1]
        # The first global batch meets the weights that the step starts with, so it needs no forward pass of its own.
        later = [i for i in stale if i >= self._model.global_batch_size]
        outputs = self._backend.score([policy_row(batch[i], self._replayed) for i in later]) if later else []
        targets |= {i: replace(targets[i], awaits_old_logprobs=True) for i in stale}
        return targets | _with_old_logprobs(targets, later, outputs)

    def _optimizer_step(
        self, step: int, rollouts: Sequence[Rollout], targets: Sequence[PolicyTargets], factor: float
    ) -> StepResult:
        rows = [policy_row(rollout, self._replayed) for rollout in rollouts]
        objective = PolicyObjective(targets, self._model.ppo, self._loss, self._max_length, step)
        try:
            if self._skips_zeros:
                return train_step_without_zeros(self._backend, rows, objective, factor)
            return self._backend.train_step(rows, objective, factor)
        except NonFinite as error:
            subject = "the actor"
            if isinstance(self._loss, TrainerFunction):
                self._raise_if_loss_is_at_fault(objective, rows)
                subject += f", under {self._loss.setting}"
            raise NonFinite(
                f"In step {step} {error} for {subject}. Lower model.optim.lr. {ACCEPT_CHANGES_HINT}"
            ) from None

    def _raise_if_loss_is_at_fault(self, objective: PolicyObjective, rows: Sequence[Row]) -> None:
        """The loss may have failed on another rank, so it is called again here, on every response."""
        if objective.failures:
            raise objective.failures[0]
        outputs = self._backend.score(rows)
        if all(np.isfinite(output).all() for output in outputs):  # otherwise the weights have diverged
            objective.check_policy_loss(outputs)

    def _is_trainable(self, rollout: Rollout) -> bool:
        return rollout.finished or self._ppo.train_on_unfinished


def _import_loss(loss: TrainerFunction, _: object) -> None:
    loss.load()


def _with_old_logprobs(
    targets: dict[int, PolicyTargets], members: Sequence[int], outputs: Sequence[np.ndarray]
) -> dict[int, PolicyTargets]:
    """Those of `members` that awaited their old log-probs, which `outputs` now give."""
    return {
        i: targets[i].with_old_logprobs(response_logprobs(output))
        for i, output in zip(members, outputs, strict=True)
        if targets[i].awaits_old_logprobs
    }


def _targets_of(rollout: Rollout, has_reference: bool) -> PolicyTargets:
    mask = rollout.sampled
    return PolicyTargets(
        mask=mask,
        old_logprobs=rollout.logprobs[mask],
        advantages=rollout.advantages[mask],
        ref_logprobs=rollout.ref_logprobs[mask] if has_reference and len(rollout.ref_logprobs) else None,
        sampler_logprobs=rollout.sampler_logprobs[mask] if len(rollout.sampler_logprobs) else None,
        reward=rollout.reward or 0.0,
    )
