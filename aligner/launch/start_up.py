"""A process's start: its libraries' settings, the garbage collector, and the clock of its time limit."""

import gc
import os
import sys
import time

import psutil

from aligner.config.schema import ActorConfig, RewardTrainingConfig, seconds_of
from aligner.launch.events import EVENTS_VARIABLE

_USUAL = gc.get_threshold()


def begin_start_up() -> None:
    """While a role imports and loads, the garbage collector would run often and find nothing."""
    gc.set_threshold(100_000, 20, 20)


def end_start_up() -> None:
    gc.freeze()  # or every full collection would walk through all of torch and transformers again
    gc.set_threshold(*_USUAL)


def quiet_libraries() -> None:
    for name in ("TRANSFORMERS_VERBOSITY", "HF_HUB_VERBOSITY"):
        os.environ.setdefault(name, "error")
    if not sys.stderr.isatty():
        os.environ.setdefault("HF_HUB_DISABLE_PROGRESS_BARS", "1")


def deadline_of(config: ActorConfig | RewardTrainingConfig) -> float:
    """Under `aligner run` the launch is the supervisor's, so that a restart of the actor does not reset the clock."""
    age = time.time() - psutil.Process(os.getppid() if EVENTS_VARIABLE in os.environ else None).create_time()
    return time.monotonic() - age + min(map(seconds_of, (config.trainer.max_time, config.exp_manager.max_time_per_run)))
