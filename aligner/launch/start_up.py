"""A process's start: the garbage collector, its libraries' verbosity, and the time of the launch."""

import gc
import os
import sys
import time

import psutil

from aligner.launch.spawn import received_handover

_DEFAULT_GC_THRESHOLDS = gc.get_threshold()


def begin_start_up() -> None:
    """While a role imports and loads, the garbage collector would run often and find nothing. Make it run rarely."""
    gc.set_threshold(100_000, 20, 20)


def end_start_up() -> None:
    gc.freeze()  # otherwise every full collection would walk through all of torch and transformers again
    gc.set_threshold(*_DEFAULT_GC_THRESHOLDS)


def quiet_libraries() -> None:
    for name in ("TRANSFORMERS_VERBOSITY", "HF_HUB_VERBOSITY", "DATASETS_VERBOSITY"):
        os.environ.setdefault(name, "error")
    if not sys.stderr.isatty():
        os.environ.setdefault("HF_HUB_DISABLE_PROGRESS_BARS", "1")
        os.environ.setdefault("HF_DATASETS_DISABLE_PROGRESS_BARS", "1")


def launch_time() -> float:
    """When the user's command started, on the monotonic clock.

    Under `aligner run` that is the supervisor's start, so that restarting a role does not reset its time limit.
    """
    handover = received_handover()
    if handover and handover.launched_at is not None:
        return handover.launched_at
    pid = handover.parent_pid if handover else os.getpid()
    age = time.time() - psutil.Process(pid).create_time()
    return time.monotonic() - age
