"""The policy's whole loss over a global batch, in the form that a back end takes (`Loss` in backends/interfaces.py).

A back end hands over whole responses under every layout: context-parallel ranks combine their outputs before the loss.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property

import numpy as np
import torch
from torch import Tensor

from aligner.algorithm.objectives import to_tensor
from aligner.algorithm.policy_losses import BUILT_IN_LOSSES, LossInputs, PolicyLoss, dual_clip, kl_estimate
from aligner.config.algorithm import PolicyLossConfig
from aligner.errors import UserCodeFailed
from aligner.to_device import to_device


@dataclass(frozen=True, eq=False)
class PolicyTargets:
    """What one response is trained towards. But for `mask`, each array has an entry for each sampled token."""

    mask: np.ndarray  # per response token: whether the policy sampled it
    old_logprobs: np.ndarray
    advantages: np.ndarray
    ref_logprobs: np.ndarray | None = None
    sampler_logprobs: np.ndarray | None = None  # None if the old log-probs are the sampler's own
    reward: float = 0.0
    awaits_old_logprobs: bool = False  # if so, this is the step's first update, and its own forward pass gives them

    def with_old_logprobs(self, logprobs: np.ndarray) -> "PolicyTargets":
        """`logprobs` has an entry for each response token, under the weights that the step starts with."""
        sampler_logprobs = self.old_logprobs if self.sampler_logprobs is None else self.sampler_logprobs
        return replace(
            self, old_logprobs=logprobs[self.mask], sampler_logprobs=sampler_logprobs, awaits_old_logprobs=False
        )


def _sampler_ratios(response: PolicyTargets) -> np.ndarray:
    """Each token's probability under the old policy, over that under the sampler."""
    if response.sampler_logprobs is None:
        return np.ones_like(response.old_logprobs)
    return np.exp(response.old_logprobs - response.sampler_logprobs)


@dataclass(frozen=True)
class BatchTotals:
    """What a global batch's means are divided by."""

    responses: int
    tokens: int
    correct_tokens: int  # of the responses whose reward reaches positive_lm_threshold


@dataclass(frozen=True, eq=False)
class PolicyObjective:
    """Called on a micro-batch, it returns those responses' share of the global batch's loss."""

    responses: Sequence[PolicyTargets]
    config: PolicyLossConfig
    policy_loss: PolicyLoss
    max_length: int  # the most tokens that a response may sample
    step: int
    failures: list[UserCodeFailed] = field(default_factory=list)  # of a user's loss, on this rank
    global_totals: BatchTotals | None = None  # of the whole batch, if `responses` are a part of it

    def __call__(self, outputs: Tensor, rows: Sequence[int]) -> Tensor:
        """If a user's loss fails, the result is NaN. Every rank then abandons the step, and none waits for another."""
        try:
            return self._share_of_loss(outputs, rows)
        except UserCodeFailed as failure:
            self.failures.append(failure)
            return outputs.sum() * math.nan

    def for_rows(self, rows: Sequence[int]) -> "PolicyObjective":
        return replace(self, responses=[self.responses[i] for i in rows], global_totals=self._totals)

    def check_policy_loss(self, outputs: Sequence[np.ndarray]) -> None:
        """Given each response's outputs, raise UserCodeFailed if the loss fails on one, or is not finite there."""
        for row, output in enumerate(outputs):
            leaf = torch.tensor(output, requires_grad=True)
            losses = self.policy_losses_of(leaf, row)
            if not losses.isfinite().all():
                raise self._failure(f"returned {losses[~losses.isfinite()][0].item()} for a token.")
            if losses.requires_grad:
                losses.backward(torch.ones_like(losses))
            if leaf.grad is not None and not leaf.grad.isfinite().all():
                raise self._failure(f"has a gradient of {leaf.grad[~leaf.grad.isfinite()][0].item()} for a token.")

    @torch.enable_grad()
    def policy_losses_of(self, outputs: Tensor, row: int) -> Tensor:
        """What `policy_loss` alone returns for one response."""
        (inputs,) = self._loss_inputs(self._sampled_outputs(outputs, [row]), [row])
        return self._checked_losses(inputs)

    def _share_of_loss(self, outputs: Tensor, rows: Sequence[int]) -> Tensor:
        config = self.config
        outputs = self._sampled_outputs(outputs, rows)
        logprobs, entropy = outputs.unbind(1)
        losses = self._weighted_policy_losses(outputs, rows) - config.entropy_bonus * entropy
        if config.kl_loss_coef:
            ref_logprobs = self._ref_logprobs(rows, outputs.device)
            assert ref_logprobs is not None  # the config requires a reference
            losses = losses + config.kl_loss_coef * kl_estimate(logprobs, ref_logprobs, config.kl_estimator)
        share = self._aggregate(losses, rows)
        if config.positive_lm_coef:
            share = share + config.positive_lm_coef * self._positive_lm_loss(logprobs, rows)
        return share

    def _weighted_policy_losses(self, outputs: Tensor, rows: Sequence[int]) -> Tensor:
        weights = self._importance_weights(outputs, rows)
        lengths = self._lengths(rows)
        losses = []
        for inputs, own_weights in zip(self._loss_inputs(outputs, rows), weights.split(lengths), strict=True):
            if self.config.policy_loss in BUILT_IN_LOSSES:
                # These are linear in the advantages. Weighting those instead rounds as stored runs did.
                losses.append(self._dual_clipped_losses(replace(inputs, advantages=inputs.advantages * own_weights)))
            else:
                losses.append(self._dual_clipped_losses(inputs) * own_weights)
        return torch.cat(losses)

    def _importance_weights(self, outputs: Tensor, rows: Sequence[int]) -> Tensor:
        """Corrects for a sampler that differs from the old policy, by its rounding or by its stale weights."""
        responses = [self.responses[i] for i in rows]
        ratios = to_tensor([_sampler_ratios(response) for response in responses], outputs.device)
        if self.config.importance_correction == "none":
            return torch.ones_like(ratios)
        if any(response.awaits_old_logprobs for response in responses):
            stored = to_tensor([response.old_logprobs for response in responses], outputs.device)
            ratios = ratios * (self._old_logprobs(outputs, rows) - stored).exp()
        cap = self.config.importance_weight_cap
        has_other_sampler = [r.sampler_logprobs is not None or r.awaits_old_logprobs for r in responses]
        is_corrected = self._per_token(has_other_sampler, rows, outputs.device)
        capped = ratios.masked_fill(ratios > cap, 0 if self.config.importance_correction == "mask" else cap)
        return capped.where(is_corrected, ratios)

    def _old_logprobs(self, outputs: Tensor, rows: Sequence[int]) -> Tensor:
        """A response that awaits them takes them from `outputs`, without a read from the device."""
        stored = to_tensor([self.responses[i].old_logprobs for i in rows], outputs.device)
        awaits = [self.responses[i].awaits_old_logprobs for i in rows]
        if not any(awaits):
            return stored
        return outputs[:, 0].detach().where(self._per_token(awaits, rows, outputs.device), stored)

    def _per_token(self, by_row: Sequence[bool], rows: Sequence[int], device: torch.device) -> Tensor:
        return to_device(np.repeat(by_row, self._lengths(rows)), device)

    def _dual_clipped_losses(self, inputs: LossInputs) -> Tensor:
        losses = self._checked_losses(inputs)
        if self.config.dual_clip is None:
            return losses
        return dual_clip(losses, inputs.advantages, self.config.dual_clip)

    def _checked_losses(self, inputs: LossInputs) -> Tensor:
        losses = self.policy_loss(inputs)
        shape = list(inputs.logprobs.shape)
        remedy = f"Return a tensor with a loss for each of the response's tokens, here of shape {shape}."
        if not isinstance(losses, Tensor):
            raise self._failure(f"returned {type(losses).__name__}. {remedy}")
        if list(losses.shape) != shape:
            raise self._failure(f"returned the shape {list(losses.shape)}. {remedy}")
        if losses.device != inputs.logprobs.device:
            raise self._failure(f"returned a tensor on {losses.device}. Keep it on {inputs.logprobs.device}.")
        return losses

    def _aggregate(self, losses: Tensor, rows: Sequence[int]) -> Tensor:
        count = self._totals.responses
        if self.config.loss_aggregation == "constant":
            return losses.sum() / (count * self.max_length)
        if self.config.loss_aggregation == "sequence_mean":
            lengths = self._lengths(rows)
            own_length = to_tensor([np.repeat(lengths, lengths)], losses.device)
            return (losses / own_length).sum() / count
        return losses.sum() / self._totals.tokens

    def _positive_lm_loss(self, logprobs: Tensor, rows: Sequence[int]) -> Tensor:
        """VAPO's term: the mean negative log-likelihood over all tokens of the global batch's correct responses."""
        counts = self._per_token([self._is_correct(self.responses[i]) for i in rows], rows, logprobs.device)
        return -(logprobs * counts).sum() / max(1, self._totals.correct_tokens)

    def _is_correct(self, response: PolicyTargets) -> bool:
        """In float32, since a reward of 0.9 arrives as 0.89999998."""
        return bool(np.float32(response.reward) >= np.float32(self.config.positive_lm_threshold))

    @cached_property
    def _totals(self) -> BatchTotals:
        return self.global_totals or BatchTotals(
            responses=len(self.responses),
            tokens=sum(len(response.advantages) for response in self.responses),
            correct_tokens=sum(len(response.advantages) for response in self.responses if self._is_correct(response)),
        )

    def _sampled_outputs(self, outputs: Tensor, rows: Sequence[int]) -> Tensor:
        mask = np.concatenate([self.responses[i].mask for i in rows])
        return outputs if mask.all() else outputs[to_device(np.flatnonzero(mask), outputs.device)]

    def _loss_inputs(self, outputs: Tensor, rows: Sequence[int]) -> list[LossInputs]:
        """Each kind of array goes to the device in one copy, and is split there."""
        responses = [self.responses[i] for i in rows]
        lengths = self._lengths(rows)
        device = outputs.device
        own_outputs = outputs.split(lengths)
        old_logprobs = self._old_logprobs(outputs, rows).split(lengths)
        advantages = to_tensor([response.advantages for response in responses], device).split(lengths)
        ref_logprobs = self._ref_logprobs(rows, device)
        own_ref_logprobs = [None] * len(rows) if ref_logprobs is None else ref_logprobs.split(lengths)
        return [
            LossInputs(
                logprobs=own_outputs[i][:, 0],
                entropy=own_outputs[i][:, 1],
                old_logprobs=old_logprobs[i],
                ref_logprobs=own_ref_logprobs[i],
                advantages=advantages[i],
                reward=response.reward,
                step=self.step,
                ratio_eps=self.config.ratio_eps,
                ratio_eps_high=self.config.ratio_eps_high,
            )
            for i, response in enumerate(responses)
        ]

    def _ref_logprobs(self, rows: Sequence[int], device: torch.device) -> Tensor | None:
        arrays = [array for i in rows if (array := self.responses[i].ref_logprobs) is not None]
        return to_tensor(arrays, device) if len(arrays) == len(rows) else None

    def _lengths(self, rows: Sequence[int]) -> list[int]:
        return [len(self.responses[i].advantages) for i in rows]

    def _failure(self, problem: str) -> UserCodeFailed:
        return UserCodeFailed(f"model.ppo.policy_loss={self.config.policy_loss} {problem}")
