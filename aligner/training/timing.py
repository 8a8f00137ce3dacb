"""Where a step's wall time goes."""

import time
from collections import defaultdict
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import torch
from torch.profiler import profile, record_function

from aligner.files import replacing
from aligner.rollouts.metrics_file import Metrics


class Stopwatch:
    def __init__(self) -> None:
        self._seconds: defaultdict[str, float] = defaultdict(float)

    @contextmanager
    def __call__(self, phase: str) -> Iterator[None]:
        start = time.perf_counter()
        with record_function(phase):
            yield
        self._seconds[phase] += time.perf_counter() - start

    def take(self) -> Metrics:
        """The phases since the last call."""
        metrics = {f"time/{phase}": seconds for phase, seconds in self._seconds.items()}
        self._seconds.clear()
        return metrics


def with_rates(row: Metrics) -> Metrics:
    rates = {
        "time/tokens_per_second": ("rollout/tokens", "time/step"),
        "time/response_tokens_per_second": ("rollout/response_tokens", "time/step"),
        "time/generated_tokens_per_second": ("buffer/generated_tokens", "time/generate"),
    }
    return row | {name: row[count] / row[seconds] for name, (count, seconds) in rates.items() if row.get(seconds)}


class Tracer:
    """Writes the steps that `trainer.profile` asks for as Chrome traces, which Perfetto opens."""

    def __init__(self, wanted: bool | list[int], folder: Path, steps_done: int) -> None:
        self._wanted, self._folder, self._second = wanted, folder / "profile", steps_done + 2

    @contextmanager
    def __call__(self, step: int, last_step: int) -> Iterator[None]:
        if step not in ([min(self._second, last_step)] if self._wanted is True else self._wanted or []):
            yield
            return
        with profile(experimental_config=torch.profiler._ExperimentalConfig(profile_all_threads=True)) as trace:
            yield
        with replacing(self._folder / f"step_{step:06d}.json") as draft:
            trace.export_chrome_trace(str(draft))
