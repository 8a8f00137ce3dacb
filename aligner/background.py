"""Runs a call on another thread while the caller goes on with its own work."""

import threading
from collections.abc import Callable
from concurrent.futures import Future
from typing import ParamSpec, TypeVar

Arguments = ParamSpec("Arguments")
T = TypeVar("T")


def in_background(call: Callable[Arguments, T], *args: Arguments.args, **kwargs: Arguments.kwargs) -> Future[T]:
    """Uses a daemon thread. ThreadPoolExecutor joins its threads at exit, so an abandoned call would delay that."""
    future: Future[T] = Future()

    def run() -> None:
        try:
            future.set_result(call(*args, **kwargs))
        except BaseException as error:
            future.set_exception(error)

    threading.Thread(target=run, daemon=True).start()
    return future


def completed(result: T) -> Future[T]:
    future: Future[T] = Future()
    future.set_result(result)
    return future
