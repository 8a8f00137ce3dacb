"""Where a step's wall time goes."""

import time
from collections import defaultdict
from collections.abc import Iterator
from contextlib import contextmanager

from aligner.rollouts.metrics_file import Metrics


class Stopwatch:
    def __init__(self) -> None:
        self._seconds: defaultdict[str, float] = defaultdict(float)

    @contextmanager
    def __call__(self, phase: str) -> Iterator[None]:
        start = time.perf_counter()
        yield
        self._seconds[phase] += time.perf_counter() - start

    def take(self) -> Metrics:
        """The phases since the last call."""
        metrics = {f"time/{phase}": seconds for phase, seconds in self._seconds.items()}
        self._seconds.clear()
        return metrics
