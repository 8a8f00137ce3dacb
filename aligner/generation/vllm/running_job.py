"""Keeps track of a job's episodes while the replicas work on them. A plain response is an episode of one turn."""

import asyncio
import time
from collections import Counter, defaultdict, deque
from collections.abc import Iterable, Sequence
from concurrent.futures import Future
from itertools import groupby

from aligner.background import completed
from aligner.generation.engine_api import Completion, EpisodeJob, GenerationJob, GenerationRequest
from aligner.generation.vllm.transfer import SentWeights


class RunningJob:
    """An episode is known by its index in the job."""

    def __init__(self, job: EpisodeJob, weights: SentWeights) -> None:
        self.job = job
        self.weights = weights
        self.unfinished = len(job.episodes)
        self._waiting = deque(self._groups(range(len(job.episodes))))  # the groups that no replica has
        self._started: set[int] = set()  # and not over
        self.tries: Counter[int] = Counter()
        self.waited_seconds: defaultdict[int, float] = defaultdict(float)  # for each episode's environment
        self.first_request_at: float | None = None
        self.all_arrived = asyncio.Event()
        self._next_requests: dict[int, Future[GenerationRequest | None]] = {}
        self._arrived: list[int] = []

    @property
    def can_send(self) -> bool:
        return bool(self._waiting) and (
            self._waiting[0][0] in self._started or len(self._started) < self.job.max_episodes
        )

    def take_group(self) -> list[int]:
        group = self._waiting.popleft()
        self._started.update(group)
        return group

    async def next_request(self, index: int) -> GenerationRequest | None:
        """If the replica is lost meanwhile, the next one to ask gets the same request. None if the episode is over."""
        if index not in self._next_requests:
            self._next_requests[index] = self.job.episodes[index].next_request(None)
        future = self._next_requests[index]
        if not future.done():
            start = time.perf_counter()
            await asyncio.shield(asyncio.wrap_future(future))
            self.waited_seconds[index] += time.perf_counter() - start
        return future.result()

    def answer(self, index: int, completion: Completion) -> None:
        self._next_requests[index] = self.job.episodes[index].next_request(completion)
        del self.tries[index]

    def finish(self, index: int) -> None:
        self._started.remove(index)
        self._arrived.append(index)
        self.unfinished -= 1
        if not self.unfinished:
            self.all_arrived.set()

    def take_arrived(self) -> list[int]:
        arrived = self._arrived
        self._arrived = []
        return arrived

    def give_back(self, indices: Iterable[int]) -> None:
        """A replica was lost with these episodes under way. They are the next to be sent."""
        self._waiting.extendleft(reversed(self._groups(sorted(indices))))

    def _groups(self, indices: Iterable[int]) -> list[list[int]]:
        if self.job.max_episodes < len(self.job.episodes):  # a whole group might not be allowed to start
            return [[index] for index in indices]
        return [list(group) for _, group in groupby(indices, key=lambda index: self.job.episodes[index].group)]


class _OneTurn:
    completion: Completion

    def __init__(self, request: GenerationRequest) -> None:
        self.group = request.group
        self._request = request

    def next_request(self, last: Completion | None) -> Future[GenerationRequest | None]:
        if last is None:
            return completed(self._request)
        self.completion = last
        return completed(None)


def as_episodes(job: GenerationJob) -> EpisodeJob:
    episodes = [_OneTurn(request) for request in job.requests]

    def deliver(indices: Sequence[int]) -> None:
        job.deliver({i: episodes[i].completion for i in indices})

    return EpisodeJob(episodes, job.policy_version, job.max_rows, len(episodes), deliver, job.sampling)
