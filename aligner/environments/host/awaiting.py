"""Lets a worker's threads call functions that may be async. All of those share one event loop."""

import asyncio
import inspect
import threading
from collections.abc import Awaitable, Callable
from functools import cache
from typing import Any

_starting = threading.Lock()


def settled(result: object) -> Any:
    """`result`, once it has been awaited if it needs that."""
    if not inspect.isawaitable(result):
        return result
    with _starting:
        loop = _loop()
    value, error = asyncio.run_coroutine_threadsafe(_outcome(result), loop).result()
    if error:
        raise error
    return value


async def on_the_loop(function: Callable[[], Any]) -> Any:
    """For a constructor that makes a client or a task, which needs a running loop."""
    return function()


async def _outcome(awaitable: Awaitable[object]) -> tuple[object, BaseException | None]:
    try:
        return await awaitable, None
    except BaseException as error:  # sys.exit() would stop the loop for the other episodes too
        return None, error


@cache
def _loop() -> asyncio.AbstractEventLoop:
    loop = asyncio.new_event_loop()
    threading.Thread(target=loop.run_forever, daemon=True).start()
    return loop
