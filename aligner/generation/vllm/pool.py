"""Shares each job among the replicas, and moves the requests of one that is lost to the others.

All of this runs on one event loop. Jobs run one at a time and in order, so one version samples all of an episode.
"""

import asyncio
import logging
import math
import time
from collections.abc import Callable, Coroutine, Sequence
from contextlib import suppress
from typing import Any, NoReturn

from aligner.errors import ProcessDied, ServerError, ServerUnavailable, UserError
from aligner.generation.engine_api import EpisodeJob
from aligner.generation.vllm.replica import Replica, ReplicaDown, ReplicaFacts, ReplicaFailed, ReplicaLimits
from aligner.generation.vllm.running_job import RunningJob
from aligner.generation.vllm.sampling import VllmSampler
from aligner.generation.vllm.transfer import SentWeights
from aligner.rollouts.metrics import Metrics
from aligner.signals import AwakeClock

log = logging.getLogger(__name__)
_ROWS_PER_REPLICA = 256  # by default. The rest wait here, for whichever replica first has room
_POLL_SECONDS = 0.1  # the completions that arrive within this time are written to one file
_NOTICE_SECONDS = 20.0
_MAX_TRIES = 10  # of one request
_MAX_FAILED_LOADS = 2  # in a row on one replica


class ReplicaPool:
    def __init__(
        self,
        replicas: Sequence[Replica],
        sampler: VllmSampler,
        limits: ReplicaLimits,
        check_replica: Callable[[Replica, ReplicaFacts], None],
        interrupt: Callable[[], None],
    ) -> None:
        """`check_replica` raises if one does not suit the run. `interrupt` raises to end the wait in an outage."""
        self.replicas = replicas
        self._sampler = sampler
        self._limits = limits
        self._check_replica = check_replica
        self._interrupt = interrupt
        self._turn = asyncio.Lock()
        self._running: RunningJob | None = None
        self._idle_since: float | None = None
        self._changed = asyncio.Event()
        self._failure: BaseException | None = None
        self._failed_loads = dict.fromkeys(replicas, 0)
        self._tasks: list[asyncio.Task[None]] = []

    @property
    def up(self) -> list[Replica]:
        return [replica for replica in self.replicas if replica.facts]

    async def start(self) -> None:
        """Wait for every replica. If only some come in time, the others can still join later."""
        self._tasks = [asyncio.create_task(self._keep_serving(replica)) for replica in self.replicas]
        remedy = (
            "Start it with `aligner serve-generator`, correct model.ppo.generation.urls, or raise "
            "remote_critic_rm.startup_seconds."
        )
        try:
            await self._wait_until(lambda: len(self.up) == len(self.replicas), self._limits.startup_seconds, remedy)
        except ServerUnavailable as error:
            if not self.up:
                raise UserError(str(error)) from None
            log.warning("%s The run starts with %d of its %d replicas.", error, len(self.up), len(self.replicas))
        await self._wait_until_asleep()

    async def stop(self) -> None:
        for task in self._tasks:
            task.cancel()
        up = self.up
        await asyncio.gather(*self._tasks, return_exceptions=True)
        await asyncio.gather(*(replica.detach() for replica in up), return_exceptions=True)

    async def run(self, job: EpisodeJob, weights: SentWeights) -> Metrics:
        """Releases `weights` at the end. After a failure, every later job fails too."""
        try:
            async with self._turn:
                return await self._run(RunningJob(job, weights))
        except Exception as error:
            self._failure = self._failure or error
            raise
        finally:
            weights.release()

    async def wait_for_a_replica(self) -> None:
        remedy = "If its generator has ended, start that again. remote_critic_rm.outage_seconds sets this wait."
        await self._wait_until(lambda: bool(self.up), self._limits.outage_seconds, remedy)

    async def while_up(self, replica: Replica, work: Coroutine[Any, Any, None]) -> None:
        """Do `work`, but raise ReplicaDown as soon as the replica is gone or silent."""
        try:
            async with asyncio.TaskGroup() as tasks:
                watch = tasks.create_task(replica.watch())
                await work
                watch.cancel()
        except ExceptionGroup as errors:
            raise _worst(errors) from None

    async def _run(self, running: RunningJob) -> Metrics:
        ready_at = self._idle_since or time.perf_counter()
        self._running = running
        self._notify()
        try:
            await self._deliver_all(running)
        finally:
            self._running = None
            self._idle_since = time.perf_counter()
            self._notify()
        await self._wait_until_asleep()
        assert running.first_request_at is not None
        waits = {"time/wait_environment": max(running.waited_seconds.values())} if running.waited_seconds else {}
        return waits | {
            "time/generate": self._idle_since - running.first_request_at,
            "time/generator_wait_weights": running.first_request_at - ready_at,
            "time/weight_transfer": running.weights.send_seconds + running.weights.load_seconds,
        }

    async def _deliver_all(self, running: RunningJob) -> None:
        while True:
            with suppress(TimeoutError):
                await asyncio.wait_for(running.all_arrived.wait(), _POLL_SECONDS)
            is_complete = not running.unfinished
            if arrived := running.take_arrived():
                await asyncio.to_thread(running.job.deliver, arrived)
            elif not is_complete:
                self._check_weights_exist(running.weights)
                await self.wait_for_a_replica()
            if is_complete:
                return
            if self._failure and not arrived:
                raise self._failure

    def _check_weights_exist(self, weights: SentWeights) -> None:
        if not weights.can_load_again and not any(map(weights.reach, self.up)):
            raise ProcessDied(
                f"{self.replicas[0].problem} No replica has the weights that went over NCCL, so the actor must resume."
            )

    async def _wait_until(self, condition: Callable[[], bool], seconds: float, remedy: str) -> None:
        """The condition depends on the replicas that are down, and the messages say what is wrong with the first."""
        clock = AwakeClock(max_gap=1)
        next_notice = 5.0
        while not self._failure and not condition():
            self._interrupt()
            problem = next((replica.problem for replica in self.replicas if not replica.facts), "")
            if clock.seconds() >= seconds:
                raise ServerUnavailable(f"{problem} Gave up after {seconds:g} s. {remedy}")
            if problem and clock.seconds() >= next_notice:
                left = seconds - clock.seconds()
                log.info("%s Trying for another %.0f s. %s", problem, left, remedy, extra={"about": "generator"})
                next_notice += _NOTICE_SECONDS
            await asyncio.sleep(_POLL_SECONDS)
        if self._failure:
            raise self._failure

    async def _wait_until_asleep(self) -> None:
        """A replica that does not fall asleep is soon down, so this needs no deadline of its own."""
        while not self._failure and any(map(_should_sleep, self.replicas)):
            await self._changed.wait()

    async def _keep_serving(self, replica: Replica) -> None:
        while True:
            try:
                facts = await replica.attach()
                self._check_replica(replica, facts)
                replica.facts = facts
                await self.while_up(replica, self._serve(replica))
            except ReplicaDown as problem:
                if replica.facts:
                    others = len(self.up) - 1
                    log.warning("%s Its requests %s.", problem, "go to the others" if others else "wait for it")
                replica.problem = str(problem)
            except Exception as error:
                self._failure = self._failure or error
                return
            finally:
                replica.facts = None
                self._notify()
            await asyncio.sleep(5 * _POLL_SECONDS)

    async def _serve(self, replica: Replica) -> NoReturn:
        under_way: set[int] = set()
        last_job = None
        try:
            async with asyncio.TaskGroup() as requests:
                while True:
                    running = self._running
                    has_work = running is not None and running.unfinished and running.weights.reach(replica)
                    if running and has_work and not (replica.is_awake and replica.label == running.weights.label):
                        await self._load(replica, running.weights)
                    elif running and has_work and running.can_send and len(under_way) < self._share(running):
                        last_job = running
                        for index in running.take_group():
                            under_way.add(index)
                            requests.create_task(self._sample(replica, running, index, under_way))
                    elif running is None and _should_sleep(replica):
                        await replica.set_awake(False)
                        self._notify()
                    else:
                        await self._changed.wait()
        finally:
            if last_job:
                last_job.give_back(under_way)

    def _share(self, running: RunningJob) -> int:
        """How many requests a replica may have under way. One that loads sooner does not take the others' part."""
        at_once = min(running.unfinished, running.job.max_episodes)
        even_share = math.ceil(at_once / sum(map(running.weights.reach, self.up)))
        return min(even_share, running.job.max_rows or _ROWS_PER_REPLICA)

    async def _sample(self, replica: Replica, running: RunningJob, index: int, under_way: set[int]) -> None:
        """An episode stays with its replica, whose prefix cache holds its earlier turns."""
        running.first_request_at = running.first_request_at or time.perf_counter()
        sampler = self._sampler.drawing_with(running.job.sampling)
        try:
            while request := await running.next_request(index):
                running.answer(index, await sampler.sample(replica, request))
        except ReplicaDown as problem:
            running.tries[index] += 1
            if running.tries[index] >= _MAX_TRIES:
                raise ServerError(f"{problem} That request has failed {_MAX_TRIES} times.") from None
            raise
        under_way.remove(index)
        running.finish(index)
        self._notify()

    async def _load(self, replica: Replica, weights: SentWeights) -> None:
        """The label comes last, so a reply that bears it proves that all of this was done."""
        start = time.perf_counter()
        weights.hold()  # the other replicas may finish the job meanwhile
        try:
            await replica.set_awake(True)
            if replica.label == weights.label:
                return
            await replica.set_label(None)
            await weights.load(replica)
            await replica.call_workers("aligner_set_temperature", value=self._sampler.ppo.sampling_params.temperature)
            await replica.reset_prefix_cache()
            await replica.set_label(weights.label)
        except ReplicaFailed as problem:
            self._failed_loads[replica] += 1
            if self._failed_loads[replica] >= _MAX_FAILED_LOADS:
                raise ServerError(f"The policy's weights failed to load again. {problem}") from None
            raise
        finally:
            weights.release()
        self._failed_loads[replica] = 0
        weights.load_seconds = max(weights.load_seconds, time.perf_counter() - start)

    def _notify(self) -> None:
        self._changed.set()
        self._changed = asyncio.Event()


def _should_sleep(replica: Replica) -> bool:
    return replica.facts is not None and replica.facts.description.shares_gpus and replica.is_awake


def _worst(errors: ExceptionGroup[Exception]) -> Exception:
    """Of errors that came together, one that ends the run comes before one that only takes a replica out."""
    flat = [_worst(error) if isinstance(error, ExceptionGroup) else error for error in errors.exceptions]
    return min(flat, key=lambda error: isinstance(error, ReplicaDown))
