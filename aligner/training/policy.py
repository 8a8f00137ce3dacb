"""The actor's update."""

import logging
from collections.abc import Sequence
from dataclasses import dataclass
from statistics import fmean

import numpy as np

from aligner.algorithm.schedule import Plan, global_batches, lr_factor, warn_if_cramped
from aligner.backends.protocol import Backend, Row
from aligner.checkpoint.run_record import TO_RESUME_CHANGED
from aligner.config.schema import ActorConfig
from aligner.errors import NonFinite, UserError
from aligner.rollouts.metrics_file import Metrics
from aligner.rollouts.record import Rollout
from aligner.training.objectives import PolicyLoss

log = logging.getLogger(__name__)
_MOST_IDLE_STEPS = 5


def policy_row(rollout: Rollout) -> Row:
    """The last token is a target only, so it costs no pass."""
    return Row(rollout.tokens[:-1], rollout.prompt_length - 1, rollout.tokens[rollout.prompt_length :])


@dataclass
class PolicyCounters:
    optimizer_steps: int = 0
    idle_steps: int = 0  # in a row, with no trainable token


class PolicyTrainer:
    def __init__(self, backend: Backend, config: ActorConfig, plan: Plan) -> None:
        self.backend, self.counters = backend, PolicyCounters()
        self._model, self._ppo, self._plan = config.model, config.trainer.ppo, plan
        self._total = plan.optimizer_steps(self._model.global_batch_size, self._ppo.critic_warmup_steps)
        warn_if_cramped(self._model.optim, self._total)

    def check_trainable(self, step: int, rollouts: Sequence[Rollout]) -> None:
        self.counters.idle_steps = 0 if any(map(self._trainable, rollouts)) else self.counters.idle_steps + 1
        cause = (
            "every response was cut off at model.ppo.length_params.max_length, and those do not train the actor. "
            "Raise it, set model.ppo.sampling_params.end_strings, or set trainer.ppo.train_on_unfinished=true."
        )
        if self.counters.idle_steps >= _MOST_IDLE_STEPS:
            raise UserError(f"No trainable token in {_MOST_IDLE_STEPS} steps in a row: {cause} {TO_RESUME_CHANGED}")
        if self.counters.idle_steps:
            log.warning("Step %d has no trainable token: %s", step, cause)

    def rehearse(self, step: int, rollouts: Sequence[Rollout]) -> None:
        """The update's first pass needs no advantages, so it can run while the rollouts are being scored."""
        rows = [policy_row(r) for r in rollouts[: self._model.global_batch_size] if self._trainable(r)]
        if rows and step > self._ppo.critic_warmup_steps:
            self.backend.rehearse(rows)

    def train(self, step: int, rollouts: Sequence[Rollout]) -> Metrics:
        if step <= self._ppo.critic_warmup_steps:
            return {}
        model, plan = self._model, self._plan
        losses: list[float] = []
        norms, ratios, entropies = [], [], []
        ratio_error = factor = 0.0
        for members in global_batches(len(rollouts), model.global_batch_size, plan.inner_epochs, plan.seed, step):
            factor = lr_factor(model.optim, self.counters.optimizer_steps, self._total)
            self.counters.optimizer_steps += 1
            batch = [rollouts[i] for i in members if self._trainable(rollouts[i])]
            if not batch:
                continue
            old = [rollout.logprobs for rollout in batch]
            loss = PolicyLoss(
                old, [self._weighted_advantages(r) for r in batch], model.ppo.ratio_eps, model.ppo.entropy_bonus
            )
            try:
                result = self.backend.train_step([policy_row(rollout) for rollout in batch], loss, factor)
            except NonFinite as error:
                raise NonFinite(
                    f"In step {step} {error} for the actor. Lower model.optim.lr. {TO_RESUME_CHANGED}"
                ) from None
            errors = [np.abs(np.expm1(new[:, 0] - before)) for new, before in zip(result.outputs, old, strict=True)]
            if not losses:
                fresh = (error for error, r in zip(errors, batch, strict=True) if r.policy_version == step - 1)
                ratio_error = max((float(error.max()) for error in fresh), default=0.0)
            losses.append(result.loss)
            norms.append(result.grad_norm)
            ratios += errors
            entropies += [outputs[:, 1] for outputs in result.outputs]
        metrics = {
            "actor/loss": fmean(losses or [0.0]),
            "actor/grad_norm": fmean(norms or [0.0]),
            "actor/ratio_error": ratio_error,
            "actor/lr": factor * model.optim.lr,
            "actor/optimizer_steps": self.counters.optimizer_steps,
        }
        if losses:
            metrics["actor/entropy"] = float(np.concatenate(entropies).mean(dtype=np.float64))
            metrics["actor/clip_fraction"] = float((np.concatenate(ratios) > model.ppo.ratio_eps).mean())
        return metrics

    def _trainable(self, rollout: Rollout) -> bool:
        return rollout.finished or self._ppo.train_on_unfinished

    def _weighted_advantages(self, rollout: Rollout) -> np.ndarray:
        """Corrects for a generator that sampled from not quite the trainer's policy. The loss is linear in these."""
        if not len(rollout.sampler_logprobs):
            return rollout.advantages
        weights = np.exp(rollout.logprobs - rollout.sampler_logprobs)
        return rollout.advantages * np.minimum(weights, self._model.ppo.importance_weight_cap)
