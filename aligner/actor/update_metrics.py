"""The metrics that describe the policy's optimizer steps within one PPO step."""

from collections.abc import Sequence
from dataclasses import dataclass
from statistics import fmean

import numpy as np
import torch

from aligner.actor.policy_rows import response_entropies, response_logprobs
from aligner.algorithm.policy_losses import kl_estimate
from aligner.algorithm.policy_objective import PolicyTargets
from aligner.backends.interfaces import RoutingCounts, StepResult
from aligner.config.algorithm import PolicyLossConfig
from aligner.rollouts.metrics import Metrics
from aligner.rollouts.rollout import Rollout


@dataclass(frozen=True)
class PolicyUpdate:
    """One optimizer step, and the rollouts that it trained on."""

    rollouts: Sequence[Rollout]
    targets: Sequence[PolicyTargets]
    result: StepResult

    def sampled_outputs(self) -> list[np.ndarray]:
        return [output[targets.mask] for output, targets in zip(self.result.outputs, self.targets, strict=True)]

    def largest_ratio_error(self, policy_version: int) -> float:
        """Among the rollouts of that version. Before those weights change, anything but rounding error is a bug."""
        errors = [
            float(np.abs(np.expm1(response_logprobs(output) - rollout.logprobs[rollout.sampled])).max())
            for rollout, output in zip(self.rollouts, self.sampled_outputs(), strict=True)
            if rollout.policy_version == policy_version
        ]
        return max(errors, default=0.0)


def describe_updates(step: int, updates: Sequence[PolicyUpdate], config: PolicyLossConfig) -> Metrics:
    metrics = {
        "actor/loss": fmean([update.result.loss for update in updates] or [0.0]),
        "actor/grad_norm": fmean([update.result.grad_norm for update in updates] or [0.0]),
        "actor/ratio_error": updates[0].largest_ratio_error(policy_version=step - 1) if updates else 0.0,
    }
    if not updates:
        return metrics
    outputs = [output for update in updates for output in update.sampled_outputs()]
    targets = [response for update in updates for response in update.targets]
    all_outputs = np.concatenate(outputs)
    metrics["actor/entropy"] = float(response_entropies(all_outputs).copy().mean(dtype=np.float64))
    metrics["actor/clip_fraction"] = _clip_fraction(outputs, targets, config)
    if config.kl_loss_coef:
        logprobs = torch.as_tensor(response_logprobs(all_outputs))
        ref_logprobs = torch.as_tensor(np.concatenate([np.asarray(response.ref_logprobs) for response in targets]))
        kl = kl_estimate(logprobs, ref_logprobs, config.kl_estimator)
        metrics["actor/kl_loss"] = float(kl.numpy().mean(dtype=np.float64))
    routings = [update.result.routing for update in updates if update.result.routing]
    return metrics | _describe_routing(routings) if routings else metrics


def _describe_routing(routings: Sequence[RoutingCounts]) -> Metrics:
    load = np.sum([routing.load for routing in routings], axis=0)  # [layers, experts]
    metrics = {
        "actor/max_expert_load": float((load.max(axis=1) / load.mean(axis=1)).mean()),
        "actor/idle_experts": float((load == 0).mean()),
    }
    if replayed := sum(routing.replayed for routing in routings):
        metrics["actor/routing_mismatch"] = sum(routing.differing for routing in routings) / replayed
    if balancing_loss := fmean(routing.balancing_loss for routing in routings):
        metrics["actor/balancing_loss"] = balancing_loss
    return metrics


def _clip_fraction(outputs: Sequence[np.ndarray], targets: Sequence[PolicyTargets], config: PolicyLossConfig) -> float:
    log_ratios = [response_logprobs(output) - own.old_logprobs for output, own in zip(outputs, targets, strict=True)]
    if config.policy_loss == "gspo":
        log_ratios = [np.full_like(log_ratio, log_ratio.mean()) for log_ratio in log_ratios]
    change = np.expm1(np.concatenate(log_ratios))
    return float(((change < -config.ratio_eps) | (change > config.ratio_eps_high)).mean())
