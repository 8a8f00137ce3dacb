"""Keeps track of a job's requests while the replicas work on it."""

import asyncio
from collections import Counter, deque
from collections.abc import Iterable
from itertools import groupby

from aligner.generation.engine_api import Completion, GenerationJob
from aligner.generation.vllm.transfer import SentWeights


class RunningJob:
    """A request is known by its index in the job."""

    def __init__(self, job: GenerationJob, weights: SentWeights) -> None:
        self.job = job
        self.weights = weights
        self.unfinished = len(job.requests)
        self.waiting = deque(self._groups(range(len(job.requests))))  # the groups that no replica has
        self.tries: Counter[int] = Counter()
        self.first_request_at: float | None = None
        self.all_arrived = asyncio.Event()
        self._arrived: dict[int, Completion] = {}

    def add(self, index: int, completion: Completion) -> None:
        self._arrived[index] = completion
        self.unfinished -= 1
        if not self.unfinished:
            self.all_arrived.set()

    def take_arrived(self) -> dict[int, Completion]:
        arrived = self._arrived
        self._arrived = {}
        return arrived

    def give_back(self, indices: Iterable[int]) -> None:
        """A replica was lost with these requests under way. They are the next to be sent."""
        self.waiting.extendleft(reversed(self._groups(sorted(indices))))

    def _groups(self, indices: Iterable[int]) -> list[list[int]]:
        return [list(group) for _, group in groupby(indices, key=lambda index: self.job.requests[index].group)]
