"""The rank loop. Rank 0 runs a program alone, and the other ranks follow the commands that it broadcasts.

So every rank takes the same branches, and no code above the back ends needs to know how many ranks there are.
"""

import gc
import threading
import time
from collections.abc import Callable
from dataclasses import dataclass
from datetime import timedelta
from typing import Generic, NoReturn, TypeVar, cast

import torch
import torch.distributed as dist

from aligner.distributed.device import ComputeDevice, working_on
from aligner.distributed.world import COLLECTIVE_TIMEOUT, World, broadcast
from aligner.errors import AlignerError, NonFinite, ProcessDied, first_line
from aligner.files import is_out_of_space

T = TypeVar("T")
Result = TypeVar("Result")
EndProcess = Callable[[BaseException], NoReturn]
_IDLE_TIMEOUT = timedelta(days=3650)  # a standing server may get no request for months
_GRACE_SECONDS = 2.0  # time for rank 0 to report a failure that every rank shares


@dataclass(frozen=True)
class RankHandle(Generic[T]):
    """Names an object of which every rank has its own instance."""

    index: int


@dataclass(frozen=True)
class _Command:
    """Call `function` with the object that `target` names. With none, call it with the World and keep the result."""

    function: Callable[..., object] | None  # None lets go of the object
    target: int | None


class Ranks:
    def __init__(
        self, world: World, command_group: dist.ProcessGroup | None = None, end_process: EndProcess | None = None
    ) -> None:
        self.world = world
        self._command_group = command_group
        self._end_process = end_process
        self._objects: list[object] = []
        self._lock = threading.Lock()  # one command at a time, whichever thread it comes from
        self._stopping = False

    @classmethod
    def join(
        cls, compute: ComputeDevice, rank: int, size: int, rendezvous: str | dist.Store, end_process: EndProcess
    ) -> "Ranks":
        """Meet the other ranks at a URL or a store. `end_process` is called, on any thread, once they cannot go on."""
        dist.init_process_group(
            compute.dist_backend,
            init_method=rendezvous if isinstance(rendezvous, str) else None,
            store=None if isinstance(rendezvous, str) else rendezvous,
            timeout=COLLECTIVE_TIMEOUT,
            world_size=size,
            rank=rank,
        )
        control_group = dist.new_group(backend="gloo", timeout=COLLECTIVE_TIMEOUT)
        command_group = dist.new_group(backend="gloo", timeout=_IDLE_TIMEOUT)
        liveness_group = dist.new_group(backend="gloo", timeout=_IDLE_TIMEOUT)
        ranks = cls(World(compute, rank, size, control_group), command_group, end_process)
        threading.Thread(target=ranks._watch_neighbour, args=[liveness_group], daemon=True).start()
        return ranks

    def create_on_every_rank(self, factory: Callable[[World], T]) -> RankHandle[T]:
        self._run_on_every_rank(_Command(factory, target=None))
        return RankHandle(len(self._objects) - 1)

    def call_on_every_rank(self, function: Callable[[T], Result], handle: RankHandle[T]) -> Result:
        """Each rank calls `function` with its own instance of the object. Returns rank 0's result."""
        return cast(Result, self._run_on_every_rank(_Command(function, handle.index)))

    def drop_on_every_rank(self, handle: RankHandle[T]) -> None:
        """Free the object's memory."""
        self._run_on_every_rank(_Command(None, handle.index))

    def local_object(self, handle: RankHandle[T]) -> T:
        return cast(T, self._objects[handle.index])

    def follow(self) -> None:
        """What every rank but 0 does, until rank 0 stops it. Between commands it sleeps on a socket."""
        while command := self._broadcast(None):
            try:
                self._execute_or_end(command)
            except NonFinite:
                continue  # rank 0 has the same error, and decides what happens next

    def stop_followers(self) -> None:
        """Let the other ranks exit normally. If they are in the middle of a command, they end with this process."""
        if self.world.size > 1 and self._lock.acquire(timeout=_GRACE_SECONDS):
            self._stopping = True
            last_broadcast = threading.Thread(target=self._broadcast, args=[None], daemon=True)
            last_broadcast.start()
            last_broadcast.join(_GRACE_SECONDS)

    def _run_on_every_rank(self, command: _Command) -> object:
        if self.world.size == 1:
            return self._execute(command)
        with self._lock:
            self._broadcast(command)
            return self._execute_or_end(command)

    def _broadcast(self, command: _Command | None) -> _Command | None:
        """Send or receive rank 0's command. None stops the ranks, once all of them have received it."""
        try:
            command = broadcast(command, self._command_group, 0)
            if command is None:
                self._stopping = True
                self.world.barrier()
        except BaseException as error:
            if not self._stopping:
                self._end(ProcessDied("Another rank is gone.") if isinstance(error, RuntimeError) else error)
        return command

    def _execute(self, command: _Command) -> object:
        with working_on(self.world.compute.device):
            if command.function is None:
                self._objects[cast(int, command.target)] = None
                gc.collect()  # a model's hooks refer to it in circles
                torch.cuda.empty_cache()
                return None
            if command.target is not None:
                return command.function(self._objects[command.target])
            self._objects.append(command.function(self.world))
            return None

    def _execute_or_end(self, command: _Command) -> object:
        """An error on one rank ends them all, because the others may be waiting for it in a collective."""
        try:
            return self._execute(command)
        except BaseException as error:  # a second Ctrl-C too
            if isinstance(error, NonFinite) and error.on_every_rank:
                raise
            # The ranks cannot repeat a save together, but a restarted role waits for space.
            if isinstance(error, OSError) and is_out_of_space(error):
                self._end(ProcessDied(f"A save failed on rank {self.world.rank}: {first_line(error)}."))
            self._end(error)

    def _watch_neighbour(self, liveness_group: dist.ProcessGroup) -> None:
        """Wait for a message that the next rank never sends. The wait fails as soon as that rank dies."""
        neighbour = (self.world.rank + 1) % self.world.size
        try:
            dist.recv(torch.zeros(1), neighbour, liveness_group)
        except RuntimeError:
            if not self._stopping:
                assert self._end_process is not None
                self._end_process(ProcessDied(f"Rank {neighbour} is gone."))

    def _end(self, error: BaseException) -> NoReturn:
        assert self._end_process is not None
        if self.world.rank or not isinstance(error, AlignerError | OSError | KeyboardInterrupt):
            time.sleep(_GRACE_SECONDS)  # if the cause is a dead rank, `_watch_neighbour` reports that first
        self._end_process(error)
