"""The LM head and its log-softmax on CPU, a block of the vocabulary at a time, so that logits stay in the cache."""

import math
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor

from aligner.backends.cpu_products import product, product_dtype, weight_gradient, without_autocast
from aligner.backends.hf.cpu.gradient_buffers import kept_gradient

_VOCABULARY_BLOCK = 1920
_KEPT_LOGITS = 2**26  # the backward pass recomputes any others
_LOG2_E = math.log2(math.e)  # torch's exp goes through MKL, and on AMD's processors exp2 is four times as fast


def logprob_and_entropy(hidden: Tensor, weight: Tensor, targets: Tensor, temperature: float, entropy: bool) -> Tensor:
    """From hidden states [N, H] to [N, 2], through an LM head with no bias. The entropy has no gradient."""
    hidden = hidden.to(product_dtype(weight))
    return _LogprobAndEntropy.apply(hidden, weight, targets, temperature, entropy, torch.is_grad_enabled())


class _LogprobAndEntropy(torch.autograd.Function):
    @staticmethod
    @without_autocast
    def forward(
        ctx: Any, hidden: Tensor, weight: Tensor, targets: Tensor, temperature: float, entropy: bool, keep: bool
    ) -> Tensor:
        target_scores = hidden.new_empty(len(hidden), dtype=torch.float32)
        ctx.kept_logits = []
        statistics = []
        for block, rows, columns in _blocks(len(weight), targets):
            logits = product(hidden, weight[block].to(hidden.dtype).T)
            if keep and block.stop * len(hidden) <= _KEPT_LOGITS:
                ctx.kept_logits.append(logits)
            scores = logits.float() if temperature == 1 else logits.float() / temperature
            target_scores[rows] = scores[rows, columns]
            statistics.append(_softmax_statistics(scores, entropy))
        largest, sums, weighted_sums = (torch.stack(by_block) for by_block in zip(*statistics, strict=True))
        overall_largest = largest.amax(0)
        offsets = largest - overall_largest  # [blocks, N]
        log_total = (offsets.exp() * sums).sum(0).log()
        logprobs = target_scores - overall_largest - log_total
        entropies = torch.zeros_like(logprobs)
        if entropy:
            offsets -= log_total  # from a block's shifted scores to log-probs
            entropies = -(offsets.exp() * (weighted_sums + offsets * sums)).sum(0)
        ctx.save_for_backward(hidden, weight, targets, logprobs, overall_largest + log_total)
        ctx.temperature = temperature
        return torch.stack([logprobs, entropies], dim=1)

    @staticmethod
    @without_autocast
    def backward(ctx: Any, grad_output: Tensor) -> tuple[Tensor | None, ...]:
        hidden, weight, targets, logprobs, log_normalizers = ctx.saved_tensors
        row_scales = -grad_output[:, :1] / ctx.temperature  # applied to [N, H] tensors, which are smaller than logits
        scaled_hidden = (hidden * row_scales).to(hidden.dtype)
        grad_hidden = torch.zeros_like(hidden, dtype=torch.float32)
        kept = kept_gradient(weight)
        grad_weight = torch.zeros_like(weight) if ctx.needs_input_grad[1] and kept is None else kept
        for block, rows, columns in _blocks(len(weight), targets):
            block_weight = weight[block].to(hidden.dtype)
            logits = ctx.kept_logits.pop(0) if ctx.kept_logits else product(hidden, block_weight.T)
            scores = logits.float() if ctx.temperature == 1 else logits.float().div_(ctx.temperature)
            # The probabilities, less 1 at each target, are the gradient of the negative log-prob.
            grad_scores = scores.sub_(log_normalizers[:, None]).mul_(_LOG2_E).exp2_()
            grad_scores[rows, columns] = logprobs[rows].expm1()
            grad_scores = grad_scores.to(hidden.dtype)
            grad_hidden += product(grad_scores, block_weight)
            if grad_weight is not None:
                grad_weight[block].add_(weight_gradient(grad_scores, scaled_hidden))
        return grad_hidden.mul_(row_scales), grad_weight if kept is None else None, None, None, None, None


def _blocks(vocabulary: int, targets: Tensor) -> Iterator[tuple[slice, Tensor, Tensor]]:
    """Each block, the rows whose targets are in it, and those targets' places in the block."""
    for start in range(0, vocabulary, _VOCABULARY_BLOCK):
        block = slice(start, min(vocabulary, start + _VOCABULARY_BLOCK))
        rows = ((targets >= block.start) & (targets < block.stop)).nonzero()[:, 0]
        yield block, rows, targets[rows] - start


def _softmax_statistics(scores: Tensor, entropy: bool) -> tuple[Tensor, Tensor, Tensor]:
    """Each row's largest score. With x as the scores less that, also the sums of exp(x) and, if asked, of x exp(x)."""
    largest = scores.amax(-1)
    exponents = (scores - largest[:, None]).mul_(_LOG2_E)
    exponentials = exponents.exp2()
    sums = exponentials.sum(-1)
    return largest, sums, exponentials.mul_(exponents).sum(-1) / _LOG2_E if entropy else torch.zeros_like(sums)
