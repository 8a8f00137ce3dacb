"""The decode loop, with continuous batching: a finished row leaves at once, and its slot goes to the next prompt."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import partial

import numpy as np
from torch import Tensor

from aligner.backends.decoder import Decoder, GenerationModel, ResumableDecoder, RoutingDecoder
from aligner.config.actor import RolloutConfig
from aligner.generation.builtin.kept_caches import KeptCaches
from aligner.generation.builtin.sampling import Sampler, read_samples
from aligner.generation.engine_api import Completion, GenerationRequest
from aligner.generation.stopping import StopRule
from aligner.models.architectures import mixture_of
from aligner.models.mixtures import Mixture
from aligner.models.model_files import ModelFiles
from aligner.rollouts.rollout import FinishReason


@dataclass(frozen=True)
class DecodeRules:
    sampler: Sampler
    stop: StopRule
    min_length: int
    max_length: int
    recorded: Mixture | None = None  # the policy's experts, if completions are to say which ones sampled them

    @classmethod
    def of(cls, ppo: RolloutConfig, policy: ModelFiles, max_length: int) -> "DecodeRules":
        stop = StopRule(policy.tokenizer, policy.end_tokens(), ppo.sampling_params.end_strings)
        vocabulary_size = min(policy.tokenizer.size, policy.vocab_size)
        sampler = Sampler(ppo.sampling_params, stop.end_tokens, vocabulary_size)
        recorded = mixture_of(policy.config) if ppo.replay_routing else None
        return cls(sampler, stop, ppo.length_params.min_length, max_length, recorded)


class _DecodingRow:
    """A request whose response is being generated."""

    def __init__(self, index: int, request: GenerationRequest, max_length: int) -> None:
        self.index = index  # among the requests
        self.max_length = request.limit(max_length)
        self.prompt_length = len(request.prompt)
        self.routed_tokens = request.routed_tokens
        self.tokens: list[int] = request.prompt.tolist()  # the prompt, and the response so far
        self.logprobs: list[float] = []  # one for each token of the response
        self.random = np.random.default_rng(request.seed)

    def completion(self, finish_reason: FinishReason, routed_experts: np.ndarray | None) -> Completion:
        response = np.array(self.tokens[self.prompt_length :], np.int64)
        return Completion(response, np.array(self.logprobs, np.float32), finish_reason, routed_experts)


@dataclass(frozen=True)
class DecodeLoop:
    model: GenerationModel
    rules: DecodeRules
    interrupt: Callable[[], None]  # called before every step; it raises to abandon the generation

    def generate(self, requests: Sequence[GenerationRequest], max_rows: int | None) -> list[Completion]:
        completions = self.generate_turns(dict(enumerate(requests)), max_rows, KeptCaches(max_bytes=0))
        return [completions[i] for i in range(len(requests))]

    def generate_turns(
        self, requests: Mapping[int, GenerationRequest], max_rows: int | None, kept: KeptCaches
    ) -> dict[int, Completion]:
        """A request goes on from the cache that `kept` has under its index. A turn leaves its own cache there."""
        kept.drop_unless_continued({i: request.prompt for i, request in requests.items()})
        if not requests:
            return {}
        indices = list(requests)
        ordered = [indices[i] for i in decoding_order(list(requests.values()))]
        resuming = [i for i in ordered if kept.has(i)]
        fresh = [i for i in ordered if not kept.has(i)]
        longest_row = max(len(request.prompt) + request.limit(self.rules.max_length) for request in requests.values())
        decoder = self.model.decoder(len(requests), longest_row, max_rows, self.rules.recorded is not None)
        resumable = decoder if kept.is_in_use and isinstance(decoder, ResumableDecoder) else None
        rows: list[_DecodingRow] = []
        completions: dict[int, Completion] = {}
        while rows or resuming or fresh:
            self.interrupt()
            tokens = [row.tokens[-1] for row in rows]
            if resumable and resuming:
                logits, joined = _resume_some(resumable, tokens, resuming, requests, kept)
            else:
                logits, joined = _start_some(decoder, tokens, fresh, requests)
            rows += [_DecodingRow(i, requests[i], self.rules.max_length) for i in joined]
            self._append_next_tokens(rows, logits)
            completions |= self._completions_of_ended(rows, decoder)
            running = _compacted([row.index not in completions for row in rows])
            if len(running) < len(rows):
                for slot, row in enumerate(rows):
                    if resumable and row.index in completions:  # its last token has not been through the model
                        kept.keep(row.index, resumable, slot, np.array(row.tokens[:-1], np.int64))
                decoder.keep_rows(running)
                rows = [rows[i] for i in running]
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

    def _completions_of_ended(self, rows: Sequence[_DecodingRow], decoder: Decoder) -> dict[int, Completion]:
        """By request index, for the rows that have just finished or reached the length limit."""
        completions = {}
        for slot, row in enumerate(rows):
            reason = self.rules.stop.finish_reason(row.tokens, row.prompt_length)
            if reason or len(row.logprobs) == row.max_length:
                completions[row.index] = row.completion(reason or "length", self._routing(decoder, slot, row))
        return completions

    def _routing(self, decoder: Decoder, slot: int, row: _DecodingRow) -> np.ndarray | None:
        if self.rules.recorded is None:
            return None
        assert isinstance(decoder, RoutingDecoder)
        return self.rules.recorded.compact(decoder.routing_of(slot, row.routed_tokens))


def _start_some(
    decoder: Decoder, tokens: Sequence[int], waiting: list[int], requests: Mapping[int, GenerationRequest]
) -> tuple[Tensor, list[int]]:
    """Take a step, in which the first of `waiting` join. Returns the logits and those requests, which wait no more."""
    prompts = [requests[i].prompt for i in waiting]
    joined = waiting[: decoder.count_that_fit(prompts)]
    del waiting[: len(joined)]
    return decoder.step(tokens, prompts[: len(joined)]), joined


def _resume_some(
    decoder: ResumableDecoder,
    tokens: Sequence[int],
    waiting: list[int],
    requests: Mapping[int, GenerationRequest],
    kept: KeptCaches,
) -> tuple[Tensor, list[int]]:
    """The same, for requests that have a cache."""
    prompts = [requests[i].prompt for i in waiting]
    caches = [kept.peek(i) for i in waiting]
    count = decoder.count_that_can_resume(prompts, caches)
    joined = waiting[:count]
    del waiting[:count]
    kept.drop(joined)
    return decoder.resume(tokens, prompts[:count], caches[:count]) if count else decoder.step(tokens, []), joined


def decoding_order(requests: Sequence[GenerationRequest]) -> list[int]:
    """The longest prompts go first, so that a padded batch wastes little. Equal ones then share their prefill."""
    return sorted(range(len(requests)), key=lambda i: (-len(requests[i].prompt), requests[i].prompt.tobytes()))


def _compacted(running: Sequence[bool]) -> list[int]:
    """The indices of the running rows. The last of them fill the gaps, so that few rows move in the cache."""
    count = sum(running)
    beyond_the_end = (i for i in range(count, len(running)) if running[i])
    return [i if running[i] else next(beyond_the_end) for i in range(count)]
