"""One episode's environment, in a worker. After a failure it is brought back from its seed, by the same actions."""

import asyncio
import logging
from contextlib import suppress
from dataclasses import dataclass
from itertools import count

from aligner.config.environment import EnvironmentConfig
from aligner.data.record import Record
from aligner.environments.host_messages import EpisodeCall, EpisodeReply, ToolCall
from aligner.environments.worker_slot import EnvironmentFailed, WorkerSlot
from aligner.storage.run_record import ACCEPT_CHANGES_HINT
from aligner.workers.concurrent_worker import CallLost, ConcurrentWorker

log = logging.getLogger(__name__)
_MAX_RETRY_SECONDS = 60
_MAX_MISHAPS = 10  # in one episode: workers that were killed from outside, and replays that went another way


class Diverged(Exception):
    """The same seed and actions gave other observations this time, so the turns so far are of no use."""


@dataclass
class SessionPool:
    """What all sessions share."""

    config: EnvironmentConfig
    slots: list[WorkerSlot]
    spare: WorkerSlot  # makes one call at a time, so a crash or a hang there has only one suspect
    exceptions: int = 0

    def __post_init__(self) -> None:
        self.numbers = count()


class _TryFailed(Exception):
    """The message is the rest of a sentence about the environment."""


class EnvironmentSession:
    def __init__(self, pool: SessionPool, index: int, record: Record, seed: int) -> None:
        self._pool = pool
        self._slot = pool.slots[index % len(pool.slots)]
        self._record = record
        self._seed = seed
        self._place: tuple[WorkerSlot, ConcurrentWorker, int] | None = None  # with the episode's number there
        self._history: list[tuple[EpisodeCall, EpisodeReply]] = []
        self._failures = 0  # since the episode last got further
        self._most_calls = 0  # the furthest that it has got. If it starts anew, it must pass that
        self._mishaps = 0

    async def reset(self) -> EpisodeReply:
        await self.close()
        self._history = []
        return await self._call(EpisodeCall(method="reset", row=self._record.fields, seed=self._seed))

    async def step(self, action: str | list[ToolCall]) -> EpisodeReply:
        """After Diverged, call `reset`."""
        return await self._call(EpisodeCall(method="step", action=action))

    async def close(self) -> None:
        """The episode's result stands whatever happens here."""
        if self._place is None:
            return
        slot, worker, number = self._place
        self._place = None
        with suppress(CallLost):
            reply = await slot.call(worker, EpisodeCall(method="close", episode=number))
            if failure := reply.get("failure"):
                self._warn(f"{failure['error']} That was in close, so the episode stands.")

    async def _call(self, call: EpisodeCall) -> EpisodeReply:
        while True:
            try:
                if self._place is None:
                    await self._bring_back()
                reply = await self._send(call)
            except _TryFailed:
                await self.close()
                continue
            self._history.append((call, reply))
            if len(self._history) > self._most_calls:
                self._most_calls = len(self._history)
                self._failures = 0
            return reply

    async def _bring_back(self) -> None:
        self._place = (self._slot, await self._slot.worker(), next(self._pool.numbers))
        for call, reply in self._history:
            if await self._send(call) != reply:
                self._count_mishap("failed again and again, and gives other observations each time.", call)
                raise Diverged

    async def _send(self, call: EpisodeCall) -> EpisodeReply:
        assert self._place is not None
        slot, worker, number = self._place
        action = call.get("action")
        try:
            reply = await slot.call(worker, {**call, "episode": number}, len(action) if isinstance(action, list) else 1)
        except CallLost as lost:
            if lost.is_suspect and lost.cause.from_outside:
                self._count_mishap(slot.describe(lost), call)
            elif lost.is_suspect:
                self._count_failure(slot.describe(lost), call)
                if self._failures == self._pool.config.retries:  # the fault may be that of another episode
                    self._slot = self._pool.spare
            raise _TryFailed from None
        if failure := reply.get("failure"):
            if not failure["retry_may_help"]:
                raise self._fatal(failure["error"], call, tries=1)
            self._count_failure(failure["error"], call)
            self._warn(f"{failure['error']} The episode is played again from its seed.")
            await asyncio.sleep(min(_MAX_RETRY_SECONDS, 2 ** (self._failures - 1)))
            raise _TryFailed
        return reply

    def _count_failure(self, problem: str, call: EpisodeCall) -> None:
        self._failures += 1
        if self._failures > self._pool.config.retries:
            raise self._fatal(problem, call, self._failures)

    def _count_mishap(self, problem: str, call: EpisodeCall) -> None:
        self._mishaps += 1
        if self._mishaps >= _MAX_MISHAPS:
            raise self._fatal(problem, call, self._mishaps)

    def _warn(self, problem: str) -> None:
        """The 1st, 2nd, 4th, 8th ... time, so that a long run neither hides it nor drowns in it."""
        self._pool.exceptions += 1
        if self._pool.exceptions.bit_count() == 1:
            log.warning("%s %s", self._pool.config.label, problem)

    def _fatal(self, problem: str, call: EpisodeCall, tries: int) -> EnvironmentFailed:
        doing = f"the action {call['action']!r:.200}" if "action" in call else "the reset"
        row = f"{self._record.place}, " if self._record.fields else ""
        repeated = f", {tries} times" if tries > 1 else ""
        return EnvironmentFailed(
            f"{self._pool.config.label} {problem} That was at {doing} ({row}seed {self._seed}){repeated}. "
            f"Fix it. {ACCEPT_CHANGES_HINT}"
        )
