"""The decode loop, with continuous batching: a finished row leaves at once, and its slot goes to the next prompt."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial

import numpy as np
from torch import Tensor

from aligner.backends.decoder import GenerationModel
from aligner.config.actor import RolloutConfig
from aligner.generation.builtin.sampling import Sampler, read_samples
from aligner.generation.engine_api import Completion, GenerationRequest
from aligner.generation.stopping import StopRule
from aligner.models.model_files import ModelFiles
from aligner.rollouts.rollout import FinishReason


@dataclass(frozen=True)
class DecodeRules:
    sampler: Sampler
    stop: StopRule
    min_length: int
    max_length: int

    @classmethod
    def of(cls, ppo: RolloutConfig, policy: ModelFiles, max_length: int) -> "DecodeRules":
        stop = StopRule(policy.tokenizer, policy.end_tokens(), ppo.sampling_params.end_strings)
        vocabulary_size = min(policy.tokenizer.size, policy.vocab_size)
        sampler = Sampler(ppo.sampling_params, stop.end_tokens, vocabulary_size)
        return cls(sampler, stop, min_length=ppo.length_params.min_length, max_length=max_length)


class _DecodingRow:
    """A request whose response is being generated."""

    def __init__(self, index: int, request: GenerationRequest) -> None:
        self.index = index  # among the requests
        self.prompt_length = len(request.prompt)
        self.tokens: list[int] = request.prompt.tolist()  # the prompt, and the response so far
        self.logprobs: list[float] = []  # one for each token of the response
        self.random = np.random.default_rng(request.seed)

    def completion(self, finish_reason: FinishReason) -> Completion:
        response = np.array(self.tokens[self.prompt_length :], np.int64)
        return Completion(response, np.array(self.logprobs, np.float32), finish_reason)


@dataclass(frozen=True)
class DecodeLoop:
    model: GenerationModel
    rules: DecodeRules
    interrupt: Callable[[], None]  # called before every step; it raises to abandon the generation

    def generate(self, requests: Sequence[GenerationRequest], max_rows: int | None) -> list[Completion]:
        completions = self._decode(requests, decoding_order(requests), max_rows)
        return [completions[i] for i in range(len(requests))]

    def _decode(
        self, requests: Sequence[GenerationRequest], waiting: list[int], max_rows: int | None
    ) -> dict[int, Completion]:
        """Generate for the requests whose indices are in `waiting`. The first of them has the longest prompt."""
        if not waiting:
            return {}
        waiting_prompts = [requests[i].prompt for i in waiting]
        longest_row = len(waiting_prompts[0]) + self.rules.max_length
        decoder = self.model.decoder(len(waiting), longest_row, max_rows)
        rows: list[_DecodingRow] = []
        completions: dict[int, Completion] = {}
        while rows or waiting:
            self.interrupt()
            joining = decoder.count_that_fit(waiting_prompts)
            logits = decoder.step([row.tokens[-1] for row in rows], waiting_prompts[:joining])
            rows += [_DecodingRow(i, requests[i]) for i in waiting[:joining]]
            del waiting[:joining]
            del waiting_prompts[:joining]
            self._append_next_tokens(rows, logits)
            completions |= self._completions_of_ended(rows)
            kept = _compacted([row.index not in completions for row in rows])
            if len(kept) < len(rows):
                decoder.keep_rows(kept)
                rows = [rows[i] for i in kept]
        return completions

    def _append_next_tokens(self, rows: Sequence[_DecodingRow], logits: Tensor) -> None:
        uniforms = [row.random.random() for row in rows]
        may_end = [len(row.logprobs) >= self.rules.min_length for row in rows]
        seen = [row.tokens for row in rows]
        sample = partial(self.rules.sampler, logits, uniforms, may_end, seen)
        tokens, logprobs = read_samples(self.model.sample_on_first_rank(sample, len(rows)))
        for row, token, logprob in zip(rows, tokens, logprobs, strict=True):
            row.tokens.append(token)
            row.logprobs.append(logprob)

    def _completions_of_ended(self, rows: Sequence[_DecodingRow]) -> dict[int, Completion]:
        """By request index, for the rows that have just finished or reached the length limit."""
        completions = {}
        for row in rows:
            reason = self.rules.stop.finish_reason(row.tokens, row.prompt_length)
            if reason or len(row.logprobs) == self.rules.max_length:
                completions[row.index] = row.completion(reason or "length")
        return completions


def decoding_order(requests: Sequence[GenerationRequest]) -> list[int]:
    """The longest prompts go first, so that a padded batch wastes little. Equal ones then share their prefill."""
    return sorted(range(len(requests)), key=lambda i: (-len(requests[i].prompt), requests[i].prompt.tobytes()))


def _compacted(running: Sequence[bool]) -> list[int]:
    """The indices of the running rows. The last of them fill the gaps, so that few rows move in the cache."""
    count = sum(running)
    beyond_the_end = (i for i in range(count, len(running)) if running[i])
    return [i if running[i] else next(beyond_the_end) for i in range(count)]
