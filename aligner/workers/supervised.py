"""The server's side of one worker: starts it, sends it messages with a deadline, and kills it."""

import os
import re
import signal
import subprocess
import sys
import threading
from collections.abc import Mapping
from concurrent.futures import Future, ThreadPoolExecutor, wait
from contextlib import suppress
from multiprocessing import Pipe

import psutil

from aligner.signals import AwakeClock
from aligner.workers import reaper
from aligner.workers.user_code import Frame
from aligner.workers.worker_messages import WorkerReply, receive, send

_POLL_SECONDS = 0.1
_LAST_WORDS_SECONDS = 2.0  # for a worker to write its stack, or for its exit code to arrive
_FAULTHANDLER_FRAME = re.compile(r'^  File "(.*)", line (\d+) in ', re.MULTILINE)


class WorkerLost(Exception):
    """The worker gave no reply, and is gone. The message is the rest of a sentence about the user's code."""

    def __init__(self, problem: str, stack: list[Frame], from_outside: bool) -> None:
        super().__init__(problem)
        self.stack = stack  # where it was, outermost frame first; empty if that is not known
        self.from_outside = from_outside  # it was killed or frozen, and did not hang or crash by itself


class SupervisedWorker:
    def __init__(self, stall_seconds: float, module: str = "aligner.workers.worker_process") -> None:
        """A worker that stays frozen for `stall_seconds` is killed, even if its deadline is later."""
        self._stall_seconds = stall_seconds
        self._stopping = threading.Lock()
        self._stopped = False
        # Writing to a frozen worker blocks, and so does reading half a reply. So a thread does both.
        self._messenger = ThreadPoolExecutor(1)
        self._pipe, worker_end = Pipe()
        self._stack_pipe, stack_end = Pipe(duplex=False)
        with worker_end, stack_end:
            os.set_blocking(self._stack_pipe.fileno(), False)
            os.set_blocking(stack_end.fileno(), False)
            descriptors = [worker_end.fileno(), stack_end.fileno()]
            self._reaper = subprocess.Popen(
                [sys.executable, "-m", reaper.__name__, str(os.getpid()), *map(str, descriptors)],
                stdin=subprocess.DEVNULL,
                env=os.environ | {reaper.MODULE_VARIABLE: module},
                pass_fds=descriptors,
                start_new_session=True,
            )
        self._root = psutil.Process(self._reaper.pid)
        self._children: list[psutil.Process] = []

    def is_running(self) -> bool:
        return not self._stopped and self._reaper.poll() is None

    def ask(self, message: Mapping[str, object], seconds: float, timeout_problem: str) -> WorkerReply:
        """Send a message and return the reply, all within `seconds`. Otherwise kill the worker and raise WorkerLost."""
        with self._stopping:
            if self._stopped:
                raise WorkerLost("was stopped", [], from_outside=True)
            reply = self._messenger.submit(self._exchange, message)
        try:
            self._wait_for(reply, seconds, timeout_problem)
            if isinstance(reply.exception(), EOFError | OSError):
                raise self._explain_exit()
            return reply.result()
        except BaseException:
            self.stop()
            raise

    def stop(self) -> None:
        """Kill the worker and every process that it started. Any thread may call this, any number of times."""
        with self._stopping:
            if self._stopped:
                return
            self._stopped = True
            reaper.kill_descendants(self._root)
            with suppress(ProcessLookupError):
                os.killpg(self._reaper.pid, signal.SIGKILL)
            self._reaper.wait()
            self._stack_pipe.close()
            self._messenger.submit(self._pipe.close)  # after the exchange that may still be using it
            self._messenger.shutdown(wait=False)

    def _exchange(self, message: Mapping[str, object]) -> WorkerReply:
        send(self._pipe, message)
        return receive(self._pipe)

    def _wait_for(self, reply: Future[WorkerReply], seconds: float, timeout_problem: str) -> None:
        clock = AwakeClock(max_gap=1.0)  # a job that Slurm suspends has not timed out when it wakes
        awake_at = 0.0
        while not wait([reply], _POLL_SECONDS).done:
            now = clock.seconds()
            frozen = self._is_frozen()
            if not frozen:
                awake_at = now
            if now - awake_at > self._stall_seconds:
                raise WorkerLost(f"was frozen for trainer.stall_seconds={self._stall_seconds:g}", [], from_outside=True)
            if now > seconds:
                if frozen:
                    raise WorkerLost(f"{timeout_problem}, as its process was frozen", [], from_outside=True)
                raise WorkerLost(timeout_problem, self._ask_for_stack(), from_outside=False)

    def _is_frozen(self) -> bool:
        """Asks the kernel. A thread that sent heartbeats would fall silent whenever honest code held the GIL."""
        with suppress(psutil.Error):
            # The search reads all of /proc, so it is repeated only until the reaper has started the worker.
            self._children = self._children or sorted(self._root.children(), key=psutil.Process.create_time)[:1]
            return any(process.status() == psutil.STATUS_STOPPED for process in [self._root, *self._children])
        return False

    def _explain_exit(self) -> WorkerLost:
        try:
            code = self._reaper.wait(_LAST_WORDS_SECONDS)
        except subprocess.TimeoutExpired:
            return WorkerLost("ended its process", [], from_outside=True)
        number = -code if code < 0 else code - reaper.SIGNAL_EXIT_BASE
        if number not in list(signal.Signals):
            return WorkerLost(f"ended its process with exit code {code}", [], from_outside=False)
        stack = self._read_stack()  # only a crash leaves one
        return WorkerLost(f"lost its process to {signal.Signals(number).name}", stack, from_outside=not stack)

    def _ask_for_stack(self) -> list[Frame]:
        self._read_stack()  # drops what a crashed child of the worker may have left
        self._reaper.send_signal(reaper.STACK_SIGNAL)
        return self._read_stack(_LAST_WORDS_SECONDS)

    def _read_stack(self, seconds: float = 0) -> list[Frame]:
        """Parse what faulthandler writes. It writes a few bytes at a time, and escapes all that is not ASCII."""
        written = b""
        with suppress(OSError):
            while self._stack_pipe.poll(seconds) and (piece := os.read(self._stack_pipe.fileno(), 2**16)):
                written += piece
                seconds = min(seconds, 3 * _POLL_SECONDS)
        innermost_first = _FAULTHANDLER_FRAME.findall(written.decode("unicode_escape", errors="replace"))
        return [Frame(file, int(line)) for file, line in reversed(innermost_first)]
