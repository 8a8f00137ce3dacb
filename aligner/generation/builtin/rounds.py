"""Plays episodes in rounds: each takes a turn, and then each gets its observation. So timing cannot change a batch."""

import time
from collections.abc import Mapping
from dataclasses import dataclass, replace

from aligner.backends.interfaces import RankBackend
from aligner.distributed.device import using_threads
from aligner.errors import AlignerError
from aligner.generation.builtin.decode_loop import DecodeLoop, DecodeRules
from aligner.generation.builtin.kept_caches import KeptCaches
from aligner.generation.engine_api import Completion, EpisodeJob, GenerationRequest
from aligner.pause import PauseRequest

Round = dict[int, GenerationRequest]  # by the episode's index


class Rounds:
    """Rank 0's side: it hands the turns to their episodes, and waits for the next requests."""

    def __init__(self, job: EpisodeJob, pause: PauseRequest) -> None:
        self.pause = pause
        self.waited_seconds = 0.0
        self.failure: AlignerError | None = None  # what ended the rounds early
        self._job = job
        self._started = 0

    def after(self, completions: Mapping[int, Completion]) -> Round:
        """It is empty at the end. An error is kept for later, since raising it here would end every rank."""
        start = time.perf_counter()
        try:
            self.pause.check()
            requests = self._requests_after(completions)
            room = self._job.max_episodes - len(requests)
            starting = range(self._started, min(self._started + room, len(self._job.episodes)))
            self._started += len(starting)
            return requests | self._requests_after(dict.fromkeys(starting))
        except AlignerError as error:
            self.failure = error
            return {}
        finally:
            self.waited_seconds += time.perf_counter() - start

    def _requests_after(self, completions: Mapping[int, Completion | None]) -> Round:
        futures = {i: self._job.episodes[i].next_request(completions[i]) for i in sorted(completions)}
        return {i: request for i, future in futures.items() if (request := self.pause.wait_for(future))}


@dataclass(frozen=True)
class RoundsOnRank:
    """What every rank runs. The weights are gathered once for all rounds, and an episode stays with its replica."""

    rules: DecodeRules
    replicas: list[list[int]]
    max_rows: int | None
    threads: int
    rounds: Rounds | None = None  # only on rank 0

    def __call__(self, backend: RankBackend) -> None:
        world = backend.world
        # If rank 0 alone left the decode loop, the other ranks would wait for it for ever.
        interrupt = self.rounds.pause.check if self.rounds and world.size == 1 else lambda: None
        with using_threads(self.threads), backend.generation_model() as model:
            loop = DecodeLoop(model, self.rules, interrupt)
            kept = KeptCaches(model.cache_bytes)
            by_replica: list[dict[int, Completion]] = []
            while (own := world.scatter(self._next_shares(by_replica), self.replicas)) is not None:
                by_replica = world.gather(loop.generate_turns(own, self.max_rows, kept), self.replicas)

    def _next_shares(self, by_replica: list[dict[int, Completion]]) -> list[Round | None]:
        """Each replica's requests, or None for each at the end."""
        count = len(self.replicas)
        if self.rounds is None:
            return []
        requests = self.rounds.after({i: turn for turns in by_replica for i, turn in turns.items()})
        if not requests:
            return [None] * count
        return [{i: request for i, request in requests.items() if i % count == replica} for replica in range(count)]

    def __getstate__(self) -> dict[str, object]:
        return vars(replace(self, rounds=None))
