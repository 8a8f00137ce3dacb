"""Calls that run beside the actor's own work, and the request to pause that can cut a wait short."""

import signal
import threading
import time
from collections.abc import Callable
from concurrent.futures import Future, wait
from typing import Any, TypeVar

from aligner.errors import Paused
from aligner.signals import on_stop

T = TypeVar("T")


def in_background(call: Callable[..., T], *args: Any) -> Future[T]:
    """On a daemon thread, unlike an executor's, so that a call which was abandoned never holds up the exit."""
    future: Future[T] = Future()

    def run() -> None:
        try:
            future.set_result(call(*args))
        except BaseException as error:
            future.set_exception(error)

    threading.Thread(target=run, daemon=True).start()
    return future


class PauseRequest:
    def __init__(self) -> None:
        self.reason: str | None = None
        self._interrupted_at: float | None = None

    def arm(self) -> None:
        """From now on SIGTERM and Ctrl-C ask for a pause. Before, there is nothing to save and they end the process."""
        on_stop(self._on_signal)

    def make(self, reason: str) -> None:
        self.reason = self.reason or reason

    def check(self) -> None:
        if self.reason:
            raise Paused(self.reason)

    def result(self, future: Future[T]) -> T:
        """Wait for a call that may be abandoned. The call has a deadline of its own."""
        while not wait([future], 0.1).done:
            self.check()
        if future.exception():
            self.check()  # a server that got the same signal has gone
        return future.result()

    def _on_signal(self, number: int, frame: object) -> None:
        if number == signal.SIGINT:
            if self._interrupted_at and time.monotonic() - self._interrupted_at > 0.5:
                raise KeyboardInterrupt  # a second Ctrl-C does not wait for the save
            self._interrupted_at = self._interrupted_at or time.monotonic()
        self.make(signal.Signals(number).name)
