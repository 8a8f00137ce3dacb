"""The built-in generation engine: it runs the decode loop on every rank of the policy."""

from collections.abc import Callable, Sequence
from concurrent.futures import Future
from dataclasses import dataclass, replace
from functools import partial

from aligner.backends.collective import CollectiveBackend
from aligner.backends.interfaces import GenerationBackend
from aligner.background import completed
from aligner.config.actor import SamplingConfig
from aligner.distributed.device import using_threads
from aligner.generation.builtin.decode_loop import DecodeLoop, DecodeRules, decoding_order
from aligner.generation.builtin.rounds import Rounds, RoundsOnRank
from aligner.generation.engine_api import Completion, EpisodeJob, GenerationJob, GenerationRequest, Timer
from aligner.pause import PauseRequest
from aligner.rollouts.metrics import Metrics


@dataclass(frozen=True)
class BuiltinEngine:
    backend: CollectiveBackend
    rules: DecodeRules
    threads: int  # per rank
    pause: PauseRequest  # it abandons the generation
    timer: Timer
    streams = False

    def submit(self, job: GenerationJob) -> Future[Metrics]:
        """The policy's own weights and devices generate, so the job is done when this returns."""
        with self.timer("wait_rollouts"), self.timer("generate"):
            job.deliver(dict(enumerate(self._sampling_with(job.sampling).generate(job.requests, job.max_rows))))
        return completed({})

    def play(self, job: EpisodeJob) -> Future[Metrics]:
        rounds = Rounds(job, self.pause)
        replicas = self.backend.layout.generation_replicas
        rules = self._sampling_with(job.sampling).rules
        with self.timer("wait_rollouts"), self.timer("generate"):
            self.backend.on_every_rank(RoundsOnRank(rules, replicas, job.max_rows, self.threads, rounds))
            if rounds.failure:
                raise rounds.failure
            job.deliver(range(len(job.episodes)))
        return completed({"time/wait_environment": rounds.waited_seconds})

    def wait_for_devices(self) -> None:
        pass

    def forget_weights(self) -> None:
        pass

    def close(self) -> None:
        pass

    def generate(self, requests: Sequence[GenerationRequest], max_rows: int | None) -> list[Completion]:
        """One completion per request, in order."""
        # If rank 0 alone left the loop, the other ranks would wait for it for ever.
        interrupt = self.pause.check if self.backend.num_ranks == 1 else _never_interrupt
        return generate_on_replicas(self.backend, self.rules, requests, max_rows, self.threads, interrupt)

    def _sampling_with(self, sampling: SamplingConfig | None) -> "BuiltinEngine":
        if sampling is None:
            return self
        return replace(self, rules=replace(self.rules, sampler=self.rules.sampler.drawing_with(sampling)))


def _never_interrupt() -> None:
    pass


def generate_on_replicas(
    backend: CollectiveBackend,
    rules: DecodeRules,
    requests: Sequence[GenerationRequest],
    max_rows: int | None,
    threads: int,
    interrupt: Callable[[], None] = _never_interrupt,
) -> list[Completion]:
    replicas = backend.layout.generation_replicas
    order = decoding_order(requests)
    shares = [order[i :: len(replicas)] for i in range(len(replicas))]
    generate = partial(generate_on_this_rank, rules=rules, max_rows=max_rows, threads=threads, interrupt=interrupt)
    calls = [partial(generate, requests=[requests[i] for i in share]) for share in shares]
    completions: dict[int, Completion] = {}
    for share, own in zip(shares, backend.on_replicas(calls, replicas), strict=True):
        completions |= zip(share, own, strict=True)
    return [completions[i] for i in range(len(requests))]


def generate_on_this_rank(
    backend: GenerationBackend,
    rules: DecodeRules,
    requests: Sequence[GenerationRequest],
    max_rows: int | None,
    threads: int,
    interrupt: Callable[[], None] = _never_interrupt,
) -> list[Completion]:
    """Collective. `requests` are those of this rank's replica."""
    with using_threads(threads), backend.generation_model() as model:
        return DecodeLoop(model, rules, interrupt).generate(requests, max_rows)
