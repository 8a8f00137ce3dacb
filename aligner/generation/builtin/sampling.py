"""Picks each row's next token."""

from collections.abc import Sequence
from copy import copy

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import pad

from aligner.config.actor import SamplingConfig
from aligner.errors import NonFinite
from aligner.to_device import to_device

_FIXED_POINT_ONE = 2.0**52  # so every sum of probabilities is exact in float64
_BELOW_ONE = 1 - 2.0**-52
_BLOCK = 256


class Sampler:
    def __init__(self, params: SamplingConfig, end_tokens: Sequence[int], vocabulary_size: int) -> None:
        self._params = params
        self._policy_temperature = params.temperature  # that of the log-probs
        self._vocabulary_size = vocabulary_size
        self._end_tokens = [token for token in end_tokens if token < vocabulary_size]

    def drawing_with(self, params: SamplingConfig) -> "Sampler":
        """Its log-probs stay those of the policy that trains, so that a validation's KL keeps its meaning."""
        sampler = copy(self)
        sampler._params = params
        return sampler

    def __call__(
        self, logits: Tensor, uniforms: Sequence[float], may_end: Sequence[bool], seen: Sequence[Sequence[int]]
    ) -> Tensor:
        """Each row's token, and its log-prob under softmax(logits / temperature): [2, rows] in float64, on the device.

        Each row brings its own random number in `uniforms`, so its token does not depend on the rest of the batch.
        `seen` holds each row's tokens so far, with its prompt. Nothing here waits for the device.
        """
        params = self._params
        if self._policy_temperature != 1:
            logits = logits / self._policy_temperature
        # Many LM heads have spare rows that belong to no token. No other model could read those ids.
        scores = logits[:, : self._vocabulary_size].clone()
        if params.temperature != self._policy_temperature:
            scores *= self._policy_temperature / params.temperature
        self._penalize_repetition(scores, seen)
        self._forbid_early_end(scores, may_end)
        tokens = scores.argmax(-1) if params.use_greedy else _draw(self._top_k_top_p(scores), uniforms)
        # If a row has a NaN, an infinity or no finite logit, all its log-probs are NaN.
        logprobs = logits.log_softmax(-1).gather(1, tokens[:, None])[:, 0]
        return torch.stack([tokens.double(), logprobs.double()])

    def _penalize_repetition(self, scores: Tensor, seen: Sequence[Sequence[int]]) -> None:
        penalty = self._params.repetition_penalty
        if penalty == 1:
            return
        by_row = [np.unique(tokens) + row * scores.shape[1] for row, tokens in enumerate(seen)]
        seen_indices = to_device(np.concatenate(by_row), scores.device)
        seen_scores = scores.view(-1)[seen_indices]
        scores.view(-1)[seen_indices] = torch.where(seen_scores > 0, seen_scores / penalty, seen_scores * penalty)

    def _forbid_early_end(self, scores: Tensor, may_end: Sequence[bool]) -> None:
        if self._end_tokens and not all(may_end):
            too_short = torch.tensor([i for i, allowed in enumerate(may_end) if not allowed], device=scores.device)
            scores[too_short[:, None], self._end_tokens] = -torch.inf

    def _top_k_top_p(self, scores: Tensor) -> Tensor:
        """The probabilities after top-k and top-p, which need not sum to 1. This overwrites `scores`."""
        top_k = self._params.top_k
        top_p = self._params.top_p
        if 0 < top_k < scores.shape[1]:
            lowest_kept = scores.topk(top_k).values[:, -1:]
            scores.masked_fill_(scores < lowest_kept, -torch.inf)
        probabilities = scores.softmax(-1)
        if 0 < top_p < 1:
            ranked = probabilities.sort(descending=True).values
            last_kept = (_cumsum(ranked, ranked.dtype) < top_p).sum(-1, keepdim=True).clamp(max=ranked.shape[1] - 1)
            probabilities.masked_fill_(probabilities < ranked.gather(1, last_kept), 0)
        return probabilities


def read_samples(samples: Tensor) -> tuple[list[int], list[float]]:
    """The tokens and log-probs that a `Sampler` gave. This is a decode step's only read from the device."""
    tokens, logprobs = samples.cpu().numpy()
    if np.isnan(logprobs).any():
        raise NonFinite("The policy's logits are not finite. Lower model.optim.lr, or check its weights.")
    return tokens.astype(np.int64).tolist(), logprobs.tolist()


def _draw(probabilities: Tensor, uniforms: Sequence[float]) -> Tensor:
    """Inverse transform sampling. torch.multinomial cannot take a separate source of randomness for each row.

    It finds a block of the vocabulary first, and then the token in it, because running sums are slow. Those are in
    float64, or the long tail's tiny probabilities would vanish in them.
    """
    rows, vocabulary = probabilities.shape
    if vocabulary % _BLOCK:
        probabilities = pad(probabilities, (0, -vocabulary % _BLOCK))
    blocks = probabilities.view(rows, -1, _BLOCK)
    block, share = _search(blocks.sum(-1), to_device(uniforms, blocks.device, torch.float64)[:, None])
    place, _ = _search(blocks.take_along_dim(block[:, :, None], dim=1)[:, 0], share)
    return (block * _BLOCK + place)[:, 0].clamp(max=vocabulary - 1)  # `read_samples` reports the NaNs that lead there


def _search(weights: Tensor, shares: Tensor) -> tuple[Tensor, Tensor]:
    """The entry in which each row's running sum passes that share of its total, and how far into the entry that is."""
    weights = weights.double()
    cumulative = pad(_cumsum(weights / weights.sum(-1, keepdim=True), torch.float64), (1, 0))
    thresholds = shares.clamp(max=_BELOW_ONE) * cumulative[:, -1:]
    ends = torch.searchsorted(cumulative, thresholds, right=True).clamp(1, weights.shape[1])
    start, end = cumulative.gather(1, ends - 1), cumulative.gather(1, ends)
    return ends - 1, (thresholds - start) / (end - start)


def _cumsum(probabilities: Tensor, dtype: torch.dtype) -> Tensor:
    if probabilities.device.type == "cpu":
        return probabilities.cumsum(-1, dtype=dtype)
    return fixed_point_cumsum(probabilities).to(dtype)


def fixed_point_cumsum(probabilities: Tensor) -> Tensor:
    """In float64. CUDA's running sum is deterministic only for integers."""
    return (probabilities * _FIXED_POINT_ONE).long().cumsum(-1).double() / _FIXED_POINT_ONE
