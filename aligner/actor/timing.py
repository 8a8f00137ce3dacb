"""Measures where a step's wall time goes."""

import logging
import time
from collections import defaultdict
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from pathlib import Path

import torch
from torch.profiler import profile, record_function

from aligner.errors import AlignerError
from aligner.files import atomic_write
from aligner.rollouts.metrics import Metrics

log = logging.getLogger(__name__)
# Each rate, with the metrics that it divides: a count of tokens, and a time.
_RATES = {
    "time/tokens_per_second": ("rollout/tokens", "time/step"),
    "time/response_tokens_per_second": ("rollout/response_tokens", "time/step"),
    "time/generated_tokens_per_second": ("buffer/generated_tokens", "time/generate"),
}


class PhaseTimer:
    """`with timer("train"):` adds the block's seconds to the metric time/train, and labels the block in a trace."""

    def __init__(self) -> None:
        self._seconds: defaultdict[str, float] = defaultdict(float)

    @contextmanager
    def __call__(self, phase: str) -> Iterator[None]:
        start = time.perf_counter()
        with record_function(phase):
            yield
        self._seconds[phase] += time.perf_counter() - start

    def add(self, times: Metrics) -> None:
        """Add the time/ metrics of work that was done in the background."""
        for name, seconds in times.items():
            self._seconds[name.removeprefix("time/")] += seconds

    def take(self) -> Metrics:
        """The time spent in each phase since the last call."""
        metrics = {f"time/{phase}": seconds for phase, seconds in self._seconds.items()}
        self._seconds.clear()
        return metrics


def token_rates(row: Metrics) -> Metrics:
    return {name: row[tokens] / row[seconds] for name, (tokens, seconds) in _RATES.items() if row.get(seconds)}


class StepProfiler:
    """Times every step, and writes those that `trainer.profile` asks for as Chrome traces, which Perfetto opens."""

    def __init__(
        self, timer: PhaseTimer, traced: bool | list[int], run_folder: Path, steps_done: int, last_step: int
    ) -> None:
        self.timer = timer
        self._folder = run_folder / "profile"
        if traced is True:  # the second step of this launch, because the first one warms up
            traced = [min(steps_done + 2, last_step)]
        self._traced_steps = traced or []

    @contextmanager
    def measure(self, step: int) -> Iterator[None]:
        trace = self._trace(step) if step in self._traced_steps else nullcontext()
        with trace, self.timer("step"):
            yield

    @contextmanager
    def _trace(self, step: int) -> Iterator[None]:
        # torch has no public option that records other threads, on which the first forward pass runs.
        all_threads = torch.profiler._ExperimentalConfig(profile_all_threads=True)
        with profile(experimental_config=all_threads) as trace:
            yield
        try:
            with atomic_write(self._folder / f"step_{step:06d}.json") as draft:
                trace.export_chrome_trace(str(draft))
        except AlignerError as error:  # a trace is not worth a run
            log.warning("Step %d has no trace. %s", step, error)
