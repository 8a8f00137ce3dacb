"""Gives a step's rollouts their advantages: it shapes the rewards, calls the estimator, and adapts the KL penalty."""

import logging
from collections.abc import Sequence
from dataclasses import replace
from statistics import fmean

import numpy as np

from aligner.algorithm.advantages import kl_penalties, normalize
from aligner.algorithm.estimators import Advantages, Estimator, EstimatorInputs, ScoredResponse, critic_returns
from aligner.algorithm.shaping import kl_penalty_factor, shape_rewards
from aligner.config.actor import ActorConfig, SamplingConfig
from aligner.errors import UserCodeFailed
from aligner.rollouts.metrics import Metrics
from aligner.rollouts.rollout import Rollout

log = logging.getLogger(__name__)
_LARGEST_ADVANTAGE = float(np.finfo(np.float32).max)


class AdvantageEstimator:
    def __init__(self, config: ActorConfig, estimator: Estimator, max_length: int) -> None:
        self.kl_scale = 1.0  # the adaptive KL penalty over the initial one. Checkpoints hold it
        self._estimator = estimator
        self._max_length = max_length
        self._ppo = config.trainer.ppo
        self._group_size = config.model.ppo.num_rollouts_per_prompt
        self._has_reference = config.model.ppo.reference.enabled  # a replay's dumps may have its log-probs anyway
        if self._ppo.compares_groups and not self._ppo.replay_from:
            _warn_if_greedy(config.model.ppo.sampling_params)

    def add_advantages(self, step: int, batch: Sequence[Rollout], values: Sequence[np.ndarray]) -> list[Rollout]:
        """`values` holds the critic's values for each rollout. It is empty if there is no critic."""
        rewards = self._shaped_rewards(batch).tolist()
        responses = [
            self._scored_response(rollout, rewards[i], values[i] if values else None) for i, rollout in enumerate(batch)
        ]
        empty = [np.empty(0, np.float32)] * len(batch)
        returns = empty
        if values:  # before the estimator runs, as a user's may change its inputs
            returns = [
                _per_token(critic_returns(response, self._ppo), batch[i]) for i, response in enumerate(responses)
            ]
        advantages = self._checked(self._estimator(EstimatorInputs(responses, self._ppo, step)), step, batch)
        if self._ppo.normalize_advantages:
            advantages = normalize(advantages)
        return [
            replace(
                rollout, values=(values or empty)[i], returns=returns[i], advantages=_per_token(advantages[i], rollout)
            )
            for i, rollout in enumerate(batch)
        ]

    def finish(self, batch: Sequence[Rollout]) -> Metrics:
        """Adapt the KL penalty to a batch that has been trained on. A batch from a dump comes here too."""
        ppo = self._ppo
        metrics = {}
        if ppo.shapes_rewards:
            metrics["rollout/shaped_reward"] = float(self._shaped_rewards(batch).mean())
        if ppo.kl_target is not None:
            metrics["actor/kl_penalty"] = self._kl_penalty
            kl = fmean(rollout.kl or 0.0 for rollout in batch)
            self.kl_scale *= kl_penalty_factor(kl, ppo.kl_target, len(batch), ppo.kl_horizon)
        return metrics

    @property
    def _kl_penalty(self) -> float:
        scale = 1.0 if self._ppo.kl_target is None else self.kl_scale
        return self._ppo.initial_policy_kl_penalty * scale

    def _shaped_rewards(self, batch: Sequence[Rollout]) -> np.ndarray:
        rewards = np.array([rollout.reward or 0.0 for rollout in batch], np.float64)
        lengths = np.array([rollout.sampled_length for rollout in batch])
        finished = np.array([rollout.finished for rollout in batch], bool)
        return shape_rewards(rewards, lengths, finished, self._ppo, self._max_length)

    def _scored_response(self, rollout: Rollout, reward: float, values: np.ndarray | None) -> ScoredResponse:
        sampled = rollout.sampled
        logprobs = rollout.logprobs[sampled]
        ref_logprobs = None
        penalties = np.zeros(len(logprobs))
        if self._has_reference and len(rollout.ref_logprobs):
            ref_logprobs = rollout.ref_logprobs[sampled]
            penalties = kl_penalties(logprobs, ref_logprobs, self._kl_penalty, self._ppo.use_absolute_kl)
        return ScoredResponse(
            reward=reward,
            reward_parts=dict(rollout.reward_parts or {}),
            group=rollout.id // self._group_size if rollout.group is None else rollout.group,
            finished=rollout.finished,
            logprobs=logprobs,
            ref_logprobs=ref_logprobs,
            kl_penalties=penalties,
            values=None if values is None else values[sampled],
            turn_lengths=rollout.turn_lengths.copy(),
            turn_rewards=rollout.turn_rewards.copy(),
        )

    def _checked(self, result: Advantages, step: int, batch: Sequence[Rollout]) -> list[np.ndarray]:
        """An estimator's result, as an array for each response with an entry for each sampled token."""
        subject = f"In step {step}, trainer.ppo.advantage_estimator={self._ppo.advantage_estimator} returned"
        remedy = f"Return an entry for each of the {len(batch)} responses: a number, or an array with one per token."
        if not isinstance(result, list | tuple) and not getattr(result, "ndim", 0):
            raise UserCodeFailed(f"{subject} {type(result).__name__}. {remedy}")
        if len(result) != len(batch):
            raise UserCodeFailed(f"{subject} {len(result)} entries. {remedy}")
        advantages = []
        for entry, rollout in zip(result, batch, strict=True):
            try:
                array = np.asarray(entry).astype(np.float64, casting="same_kind")
            except (TypeError, ValueError, RuntimeError):
                raise UserCodeFailed(f"{subject} {type(entry).__name__} for rollout {rollout.id}. {remedy}") from None
            length = rollout.sampled_length
            if array.shape not in ((), (length,)):
                raise UserCodeFailed(
                    f"{subject} the shape {list(array.shape)} for rollout {rollout.id}, of {length} tokens. {remedy}"
                )
            unusable = array[~(np.abs(array) <= _LARGEST_ADVANTAGE)]
            if unusable.size:
                raise UserCodeFailed(f"{subject} {unusable[0]} for rollout {rollout.id}. Return finite numbers.")
            advantages.append(np.broadcast_to(array, length))
        return advantages


def _per_token(sampled_values: np.ndarray, rollout: Rollout) -> np.ndarray:
    """With an entry for every response token, which is 0 where the policy did not sample it."""
    spread = np.zeros(rollout.response_length, np.float32)
    spread[rollout.sampled] = sampled_values
    return spread


def _warn_if_greedy(sampling: SamplingConfig) -> None:
    greedy_settings = {
        "use_greedy=true": sampling.use_greedy,
        "top_k=1": sampling.top_k == 1,
    }
    for setting, is_set in greedy_settings.items():
        if is_set:
            log.warning(
                "model.ppo.sampling_params.%s gives every response of a group the same text, so every advantage is 0 "
                "and the policy cannot learn. Turn it off.",
                setting,
            )
