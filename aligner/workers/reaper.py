"""The parent of a worker. It ends every process that the worker started, as soon as the worker or the server ends.

The worker cannot do that itself, because it may be killed or frozen. This process runs none of the user's code.
"""

import ctypes
import os
import signal
import subprocess
import sys
import time
from collections.abc import Callable
from contextlib import suppress

import psutil

from aligner.signals import on_stop_signal

STACK_SIGNAL = signal.SIGRTMIN  # passed on to the worker, which then writes out its stack
MODULE_VARIABLE = "ALIGNER_WORKER_MODULE"  # not an argument, so that a search by name finds the worker alone
SIGNAL_EXIT_BASE = 128  # as in a shell, this process exits with 128 + N if signal N killed the worker
_KILL_SECONDS = 10.0  # a process that waits for a disk or a driver may not die at once
_PR_SET_PDEATHSIG = 1
_PR_SET_CHILD_SUBREAPER = 36


def main(server_pid: int, module: str, descriptors: list[int]) -> int:
    """Start `module` as a worker that inherits `descriptors`, and return its exit code."""

    def start() -> subprocess.Popen[bytes]:
        command = [sys.executable, "-m", module, str(os.getpid()), *map(str, descriptors)]
        worker = subprocess.Popen(command, pass_fds=descriptors)
        for descriptor in descriptors:
            os.close(descriptor)
        return worker

    return run_and_reap(server_pid, start)


def run_and_reap(server_pid: int, start: Callable[[], subprocess.Popen[bytes]]) -> int:
    """Returns the exit code of the child that `start` starts, once all its descendants are gone."""
    on_stop_signal(lambda *_: None)  # a signal to the whole job is meant for the server
    prctl = ctypes.CDLL(None).prctl
    prctl(_PR_SET_CHILD_SUBREAPER, 1)  # the worker's orphans become our children, even those that left its session
    prctl(_PR_SET_PDEATHSIG, signal.SIGCONT)  # the one signal that wakes this process even if it is frozen
    worker = start()

    awaited = {signal.SIGCHLD, signal.SIGCONT, STACK_SIGNAL}
    signal.pthread_sigmask(signal.SIG_BLOCK, awaited)
    while (code := _reap_children(worker.pid)) is None and os.getppid() == server_pid:
        if signal.sigwait(awaited) == STACK_SIGNAL:
            os.kill(worker.pid, STACK_SIGNAL)
    kill_descendants(psutil.Process())
    _reap_children(worker.pid)
    if code is None:
        return 1
    return code if code >= 0 else SIGNAL_EXIT_BASE - code


def kill_descendants(root: psutil.Process) -> None:
    """Looks again until none is left, since one may start another meanwhile."""
    deadline = time.monotonic() + _KILL_SECONDS
    while time.monotonic() < deadline and (descendants := _living_descendants(root)):
        for process in descendants:
            with suppress(psutil.Error):
                process.kill()
        time.sleep(0.01)


def _living_descendants(root: psutil.Process) -> list[psutil.Process]:
    living = []
    with suppress(psutil.Error):
        for process in root.children(recursive=True):
            with suppress(psutil.Error):
                if process.status() != psutil.STATUS_ZOMBIE:
                    living.append(process)
    return living


def _reap_children(worker_pid: int) -> int | None:
    """Collect every child that has ended. Returns the worker's exit code if it is among them."""
    code = None
    with suppress(ChildProcessError):
        while (ended := os.waitpid(-1, os.WNOHANG))[0]:
            pid, status = ended
            if pid == worker_pid:
                code = os.waitstatus_to_exitcode(status)
    return code


if __name__ == "__main__":
    sys.exit(main(int(sys.argv[1]), os.environ.pop(MODULE_VARIABLE), [int(argument) for argument in sys.argv[2:]]))
