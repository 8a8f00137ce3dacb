"""A worker with many calls under way, each with its own deadline. Its replies carry the `id` of their calls."""

import os
import threading
import time
from collections.abc import Collection, Mapping
from concurrent.futures import Future, wait
from contextlib import suppress
from dataclasses import dataclass
from itertools import count
from multiprocessing.connection import Connection
from typing import Any

from aligner.signals import AwakeClock
from aligner.workers.supervised import SupervisedWorker, WorkerLost
from aligner.workers.worker_messages import receive, send

_POLL_SECONDS = 0.1
_LAST_MESSAGE_SECONDS = 5.0


class CallLost(Exception):
    def __init__(self, cause: WorkerLost, is_suspect: bool) -> None:
        super().__init__(str(cause))
        self.cause = cause
        self.is_suspect = is_suspect  # false if the call came after the loss, or another call's deadline caused it


@dataclass(frozen=True)
class _OpenCall:
    reply: Future[Any]
    deadline: float  # on the worker's clock
    timeout_problem: str


class ConcurrentWorker(SupervisedWorker):
    def __init__(self, stall_seconds: float, module: str) -> None:
        super().__init__(stall_seconds, module)
        self.loss: WorkerLost | None = None
        self.last_message: Mapping[str, object] | None = None  # lets it tidy up before it is stopped
        self._calls: dict[int, _OpenCall] = {}
        self._ids = count()
        self._lock = threading.Lock()
        self._is_stopped = threading.Event()
        self._now = 0.0  # in seconds. It stands still while this process is suspended
        replies = Connection(os.dup(self._pipe.fileno()))  # `stop` closes the other while this may be read
        threading.Thread(target=self._read_replies, args=[replies], daemon=True).start()
        threading.Thread(target=self._watch, daemon=True).start()

    def call(self, message: Mapping[str, object], seconds: float, timeout_problem: str) -> Future[Any]:
        """The future gives the reply, or raises CallLost. A call that passes its deadline ends the worker."""
        reply: Future[Any] = Future()
        reply.set_running_or_notify_cancel()
        with self._lock:
            if self.loss:
                reply.set_exception(CallLost(self.loss, is_suspect=False))
                return reply
            call_id = next(self._ids)
            self._calls[call_id] = _OpenCall(reply, self._now + _POLL_SECONDS + seconds, timeout_problem)
            self._messenger.submit(send, self._pipe, {**message, "id": call_id})
        return reply

    def close(self) -> None:
        self._lose(WorkerLost("was stopped", [], from_outside=True), may_answer=True)
        self.wait_until_stopped()

    def wait_until_stopped(self) -> None:
        """After a loss, which another thread may still be handling."""
        self._is_stopped.wait()

    def _read_replies(self, pipe: Connection) -> None:
        with pipe, suppress(EOFError, OSError):
            while True:
                reply = receive(pipe)
                with self._lock:
                    call = self._calls.pop(reply.pop("id"), None)
                if call:
                    call.reply.set_result(reply)
        if not self.loss:
            self._lose(self._explain_exit())

    def _watch(self) -> None:
        clock = AwakeClock(max_gap=1.0)
        awake_at = 0.0
        while not self.loss:
            self._now = now = clock.seconds()
            frozen = self._is_frozen()
            if not frozen:
                awake_at = now
            with self._lock:
                late = {call_id: call for call_id, call in self._calls.items() if now > call.deadline}
            if now - awake_at > self._stall_seconds:
                self._lose(WorkerLost(f"was frozen for trainer.stall_seconds={self._stall_seconds:g}", [], True))
            elif late:
                problem = next(iter(late.values())).timeout_problem
                if frozen:
                    self._lose(WorkerLost(f"{problem}, as its process was frozen", [], from_outside=True))
                else:
                    self._lose(WorkerLost(problem, self._ask_for_stack(), from_outside=False), late, may_answer=True)
            time.sleep(_POLL_SECONDS)

    def _lose(self, cause: WorkerLost, suspects: Collection[int] | None = None, may_answer: bool = False) -> None:
        """Without `suspects`, every call under way is one."""
        with self._lock:
            if self.loss:
                return
            self.loss = cause
            calls = self._calls
            self._calls = {}
        if may_answer and self.last_message:
            self._send_last(self.last_message)
        self.stop()
        self._is_stopped.set()
        for call_id, call in calls.items():
            call.reply.set_exception(CallLost(cause, suspects is None or call_id in suspects))

    def _send_last(self, message: Mapping[str, object]) -> None:
        reply: Future[Any] = Future()
        with self._lock:
            call_id = next(self._ids)
            self._calls[call_id] = _OpenCall(reply, deadline=0.0, timeout_problem="")
            self._messenger.submit(send, self._pipe, {**message, "id": call_id})
        wait([reply], _LAST_MESSAGE_SECONDS)
