"""What every worker does before it runs a user's code."""

import faulthandler
import os
import signal
import sys
from collections.abc import Callable, Mapping
from contextlib import suppress
from multiprocessing.connection import Connection

from aligner.signals import die_with_parent, on_stop_signal
from aligner.workers.reaper import STACK_SIGNAL
from aligner.workers.worker_messages import send


def run_worker(answer_messages: Callable[[Connection], None]) -> None:
    parent_pid, descriptor, stack_descriptor = map(int, sys.argv[1:])
    # A signal to the whole job is meant for the server. This process ends when the server kills it, or dies. The
    # signal is caught rather than ignored, because the function's own children must still end on SIGTERM.
    on_stop_signal(lambda *_: None)
    os.register_at_fork(after_in_child=lambda: on_stop_signal(signal.SIG_DFL))
    die_with_parent()
    if os.getppid() != parent_pid:  # it died before the call above
        return
    # faulthandler needs no GIL, so it also shows where a function is stuck in C, as in a regular expression.
    faulthandler.enable(stack_descriptor, all_threads=False)
    faulthandler.register(STACK_SIGNAL, stack_descriptor, all_threads=False)
    # The server learns of this process's death when the pipe closes, so no child may hold it open.
    pipe = Connection(descriptor)
    os.set_inheritable(descriptor, False)
    os.register_at_fork(after_in_child=pipe.close)
    with suppress(EOFError, OSError):  # the server is gone
        answer_messages(pipe)


def send_reply(pipe: Connection, reply: Mapping[str, object]) -> None:
    with suppress(OSError, ValueError):
        sys.stdout.flush()  # this process ends by SIGKILL, which would lose what the function has printed
    send(pipe, reply)
