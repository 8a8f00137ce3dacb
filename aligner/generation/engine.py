"""The decode loop. A finished row leaves at once, and its slot goes to the next prompt."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial

import numpy as np

from aligner.backends.device import using_threads
from aligner.backends.model_files import ModelFiles
from aligner.backends.protocol import Backend, InferenceModel
from aligner.backends.ranks import Ranks
from aligner.config.schema import Rollouts
from aligner.generation.protocol import Completion, Generator, Request
from aligner.generation.sampling import Sampler
from aligner.generation.stopping import StopRule


@dataclass(frozen=True)
class DecodeRules:
    sampler: Sampler
    stop: StopRule
    min_length: int
    max_length: int

    @classmethod
    def of(cls, ppo: Rollouts, policy: ModelFiles, max_length: int) -> "DecodeRules":
        stop = StopRule(policy.tokenizer, policy.end_tokens(), ppo.sampling_params.end_strings)
        sampler = Sampler(ppo.sampling_params, stop.end_tokens, min(policy.tokenizer.size, policy.embeddings))
        return cls(sampler, stop, ppo.length_params.min_length, max_length)


@dataclass(frozen=True)
class BackendEngine:
    """Generates with the inference model that a back end lends."""

    backend: Backend
    rules: DecodeRules
    threads: int
    interrupt: Callable[[], None]  # called before every token; it raises to abandon the generation

    @contextmanager
    def generating(self) -> Iterator[Generator]:
        with using_threads(self.threads), self.backend.inference_model() as model:
            yield DecodeLoop(model, self.rules, self.interrupt)


@dataclass(frozen=True)
class RanksEngine:
    """The same on every rank at once. They enter generation mode together at each call, and cannot be interrupted."""

    ranks: Ranks
    backend: Backend
    rules: DecodeRules
    threads: int

    @contextmanager
    def generating(self) -> Iterator[Generator]:
        yield self

    def generate(self, requests: Sequence[Request], rows_at_once: int | None) -> list[Completion]:
        return self.ranks.call(_generate_here, self.backend, self.rules, self.threads, requests, rows_at_once)


def _generate_here(
    backend: Backend, rules: DecodeRules, threads: int, requests: Sequence[Request], rows_at_once: int | None
) -> list[Completion]:
    with BackendEngine(backend, rules, threads, lambda: None).generating() as generator:
        return generator.generate(requests, rows_at_once)


class _Row:
    def __init__(self, index: int, request: Request) -> None:
        self.index, self.prompt_length = index, len(request.prompt)
        self.tokens: list[int] = request.prompt.tolist()
        self.logprobs: list[float] = []
        self.random = np.random.default_rng(request.key)

    def completion(self, finished: bool) -> Completion:
        response = np.array(self.tokens[self.prompt_length :], np.int64)
        return Completion(response, np.array(self.logprobs, np.float32), finished)


@dataclass(frozen=True)
class DecodeLoop:
    model: InferenceModel
    rules: DecodeRules
    interrupt: Callable[[], None]

    def generate(self, requests: Sequence[Request], rows_at_once: int | None) -> list[Completion]:
        # Longest first, and equal prompts side by side: they share their prefill, and a padded batch wastes little.
        waiting = sorted(range(len(requests)), key=lambda i: (-len(requests[i].prompt), requests[i].prompt.tobytes()))
        done = self.model.collect(
            self._decode(requests, waiting[self.model.replica :: self.model.replicas], rows_at_once)
        )
        return [done[i] for i in range(len(requests))]

    def _decode(
        self, requests: Sequence[Request], waiting: list[int], rows_at_once: int | None
    ) -> dict[int, Completion]:
        if not waiting:
            return {}
        rules = self.rules
        prompts = [requests[i].prompt for i in waiting]
        decoder = self.model.decoder(len(waiting), len(prompts[0]) + rules.max_length, rows_at_once)
        rows: list[_Row] = []
        done: dict[int, Completion] = {}
        while rows or waiting:
            self.interrupt()
            count = decoder.admits(prompts)
            logits = decoder.step([row.tokens[-1] for row in rows], prompts[:count])
            rows += [_Row(i, requests[i]) for i in waiting[:count]]
            del waiting[:count], prompts[:count]
            uniforms = [row.random.random() for row in rows]
            may_end = [len(row.logprobs) >= rules.min_length for row in rows]
            tokens, logprobs = self.model.once(
                partial(rules.sampler, logits, uniforms, may_end, [row.tokens for row in rows])
            )
            for row, token, logprob in zip(rows, tokens, logprobs, strict=True):
                row.tokens.append(token)
                row.logprobs.append(logprob)
                finished = rules.stop.ended(row.tokens, row.prompt_length)
                if finished or len(row.logprobs) == rules.max_length:
                    done[row.index] = row.completion(finished)
            kept = _compacted([row.index not in done for row in rows])
            if len(kept) < len(rows):
                decoder.keep(kept)
                rows = [rows[i] for i in kept]
        return done


def _compacted(alive: Sequence[bool]) -> list[int]:
    """The live rows, with the last ones moved into the gaps so that few rows move."""
    count = sum(alive)
    movers = (i for i in range(count, len(alive)) if alive[i])
    return [i if alive[i] else next(movers) for i in range(count)]
