"""The rank loop. Rank 0 runs a role's logic alone, and every rank makes the calls that it broadcasts.

So all ranks take the same branch by construction, and nothing above the back ends knows how many there are.
"""

import threading
import time
from collections.abc import Callable
from dataclasses import dataclass
from datetime import timedelta
from functools import partial
from typing import Any, NoReturn

import torch
import torch.distributed as dist

from aligner.backends.device import Compute
from aligner.backends.world import COLLECTIVE_TIMEOUT, World, broadcast
from aligner.errors import AlignerError, NonFinite, ProcessDied

Fail = Callable[[BaseException], NoReturn]
_IDLE_TIMEOUT = timedelta(days=3650)  # a standing server may have no request for months
_GRACE_SECONDS = 2.0  # for rank 0 to report a failure that every rank shares


@dataclass(frozen=True)
class _Handle:
    index: int


class Shared:
    """An object that exists on every rank. Calling a method calls it on all, and gives rank 0's result."""

    def __init__(self, ranks: "Ranks", handle: _Handle) -> None:
        self._ranks, self._handle = ranks, handle

    def __getattr__(self, name: str) -> Callable[..., Any]:
        return partial(self._ranks.call, _call_method, self, name)


def _call_method(target: Any, name: str, *args: Any) -> Any:
    return getattr(target, name)(*args)


class Ranks:
    def __init__(self, world: World, commands: Any = None, fail: Fail | None = None) -> None:
        self.world, self._commands, self._fail = world, commands, fail
        self._objects: list[Any] = []
        self._lock = threading.Lock()
        self._leaving = False

    @classmethod
    def join(cls, compute: Compute, rank: int, size: int, rendezvous: Any, fail: Fail) -> "Ranks":
        """At a URL or a store. `fail` ends the process: it is called, on any thread, once the ranks cannot go on."""
        meeting = {"init_method" if isinstance(rendezvous, str) else "store": rendezvous}
        dist.init_process_group(compute.collectives, timeout=COLLECTIVE_TIMEOUT, world_size=size, rank=rank, **meeting)
        timeouts = COLLECTIVE_TIMEOUT, _IDLE_TIMEOUT, _IDLE_TIMEOUT
        control, commands, lifeline = (dist.new_group(backend="gloo", timeout=timeout) for timeout in timeouts)
        ranks = cls(World(compute, rank, size, control), commands, fail)
        threading.Thread(target=ranks._watch, args=[lifeline], daemon=True).start()
        return ranks

    def create(self, factory: Callable[..., Any], *args: Any) -> Any:
        """`factory(*args, world)` on every rank."""
        if self.world.size == 1:
            return factory(*args, self.world)
        self._command("create", factory, args)
        return Shared(self, _Handle(len(self._objects) - 1))

    def call(self, function: Callable[..., Any], *args: Any) -> Any:
        return function(*args) if self.world.size == 1 else self._command("call", function, args)

    def follow(self) -> None:
        """What every rank but 0 does, until it is dismissed. It sleeps on a socket between commands."""
        while command := self._exchange(None):
            try:
                self._execute(*command)
            except NonFinite:
                continue

    def dismiss(self) -> None:
        """Let the other ranks end well. If they are in the middle of a command, they end with this process."""
        if self.world.size > 1 and self._lock.acquire(timeout=_GRACE_SECONDS):
            farewell = threading.Thread(target=self._exchange, args=[None], daemon=True)
            self._leaving = True
            farewell.start()
            farewell.join(_GRACE_SECONDS)

    def _exchange(self, command: Any) -> Any:
        """Rank 0's command. None dismisses the ranks, who then wait until each knows that the others may go."""
        try:
            command = broadcast(command, self._commands, 0)
            if command is None:
                self._leaving = True
                self.world.barrier()
        except BaseException as error:
            if not self._leaving:
                self._give_up(ProcessDied("Another rank is gone.") if isinstance(error, RuntimeError) else error)
        return command

    def _command(self, kind: str, function: Callable[..., Any], args: tuple[Any, ...]) -> Any:
        args = tuple(arg._handle if isinstance(arg, Shared) else arg for arg in args)
        with self._lock:
            self._exchange((kind, function, args))
            return self._execute(kind, function, args)

    def _execute(self, kind: str, function: Callable[..., Any], args: tuple[Any, ...]) -> Any:
        args = tuple(self._objects[arg.index] if isinstance(arg, _Handle) else arg for arg in args)
        try:
            if self.world.compute.device.type == "cuda":  # each of a server's threads has a current device
                torch.cuda.set_device(self.world.compute.device)
            return function(*args) if kind == "call" else self._objects.append(function(*args, self.world))
        except BaseException as error:  # a second Ctrl-C too
            if isinstance(error, NonFinite) and error.on_every_rank:
                raise
            self._give_up(error)

    def _watch(self, lifeline: Any) -> None:
        """Each rank waits for a message that its neighbour never sends. The wait fails when that neighbour dies."""
        neighbour = (self.world.rank + 1) % self.world.size
        try:
            dist.recv(torch.zeros(1), neighbour, lifeline)
        except RuntimeError:
            if not self._leaving:
                assert self._fail is not None
                self._fail(ProcessDied(f"Rank {neighbour} is gone."))

    def _give_up(self, error: BaseException) -> NoReturn:
        """The other ranks may be waiting in a collective that this one will never join."""
        assert self._fail is not None
        if self.world.rank or not isinstance(error, AlignerError | OSError | KeyboardInterrupt):
            time.sleep(_GRACE_SECONDS)  # if the cause is a dead rank, the watch says so first
        self._fail(error)
