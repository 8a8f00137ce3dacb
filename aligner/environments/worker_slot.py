"""One of the environment's workers, as the actor sees it. When its process is lost, the next episode starts another."""

import asyncio
import logging
from collections.abc import Mapping
from contextlib import nullcontext
from dataclasses import asdict
from typing import Any

from aligner.config.actor import ActorConfig
from aligner.environments.host_messages import EpisodeCall, HostDescription, HostSettings
from aligner.errors import UserError
from aligner.workers.concurrent_worker import CallLost, ConcurrentWorker
from aligner.workers.function_worker import IMPORT_SECONDS
from aligner.workers.user_code import FunctionAddress, place_in_user_code

log = logging.getLogger(__name__)
_MODULE = "aligner.environments.host.environment_process"
_MAX_CHARACTERS_PER_TOKEN = 64
_MAX_STARTS = 3  # in a row, of a worker that is killed while it loads


class EnvironmentFailed(UserError):
    """The environment cannot be loaded, or an episode cannot be played. No weight has changed."""


class WorkerSlot:
    """Only one event loop may use it, but any thread may close it."""

    def __init__(
        self, config: ActorConfig, context_length: int, use_threads: bool, description: HostDescription | None
    ) -> None:
        """`description` is that of the run's first worker. Every later one must have loaded the same code."""
        self.description = description
        self._config = config.environment
        self._stall_seconds = config.trainer.stall_seconds
        self._use_threads = use_threads
        self._max_characters = context_length * _MAX_CHARACTERS_PER_TOKEN
        self._worker: ConcurrentWorker | None = None
        self._starting = asyncio.Lock()
        self._failure: EnvironmentFailed | None = None
        # Without threads, calls wait here, where their time does not count and another's crash is not theirs.
        self._turn = nullcontext() if use_threads else asyncio.Lock()

    async def worker(self) -> ConcurrentWorker:
        async with self._starting:
            if self._failure:
                raise self._failure
            if self._worker is None or self._worker.loss:
                try:
                    await self._start()
                except EnvironmentFailed as failure:
                    self._failure = failure
                    raise
            assert self._worker is not None
            return self._worker

    async def call(self, worker: ConcurrentWorker, message: Mapping[str, object], calls: int = 1) -> Any:
        """`calls` is how many of the user's functions the message calls. Raises CallLost."""
        seconds = self._config.timeout_seconds
        async with self._turn:
            problem = f"did not return within environment.timeout_seconds={seconds:g}"
            return await asyncio.wrap_future(worker.call(message, calls * seconds, problem))

    def describe(self, lost: CallLost) -> str:
        """The rest of a sentence about the environment."""
        address = FunctionAddress.parse(self._config.factory or next(iter(self._config.tool_list), ""))
        return f"{lost}{place_in_user_code(lost.cause.stack, address)}."

    def close(self) -> None:
        self._failure = EnvironmentFailed("The environment's workers were stopped.")
        if self._worker:
            self._worker.close()

    async def _start(self) -> None:
        label = self._config.label
        if self._worker:
            log.warning("A worker of %s %s. Its episodes are played again from their seeds.", label, self._worker.loss)
            await asyncio.to_thread(self._worker.wait_until_stopped)  # it may be freeing what the next one needs
        reply = await self._load()
        if failure := reply.get("failure"):
            raise EnvironmentFailed(f"{label} {failure['error']}")
        assert self._worker is not None
        self._worker.last_message = EpisodeCall(method="close_all")
        self.description = self.description or reply
        if reply["source"] != self.description["source"]:
            raise EnvironmentFailed(
                f"The code of {label} was edited while the run went on. Bring back the original, or run again with "
                "exp_manager.accept_changes=true."
            )

    async def _load(self) -> HostDescription:
        settings = HostSettings(
            environment=asdict(self._config),
            tools=self._config.tool_list,
            use_threads=self._use_threads,
            max_characters=self._max_characters,
            description=self.description,
        )
        late = f"did not return from its import within {IMPORT_SECONDS:g} s"
        for _ in range(_MAX_STARTS):
            try:
                self._worker = ConcurrentWorker(self._stall_seconds, _MODULE)
                return await asyncio.wrap_future(self._worker.call(settings, IMPORT_SECONDS, late))
            except OSError as error:  # the machine is short of memory, processes or descriptors
                problem = f"got no process: {error.strerror}."
            except CallLost as lost:
                problem = self.describe(lost)
                if self._failure or not lost.cause.from_outside:
                    break
        raise EnvironmentFailed(f"{self._config.label} {problem}")


def describe_environment(config: ActorConfig, context_length: int) -> HostDescription:
    """Loads the environment in a worker of its own, and so checks it."""
    slot = WorkerSlot(config, context_length, use_threads=False, description=None)
    try:
        asyncio.run(slot.worker())
    finally:
        slot.close()
    assert slot.description is not None
    return slot.description
