"""The vLLM engine. The actor's thread sends the weights, and an event loop on another thread talks to the replicas."""

import asyncio
import resource
import threading
import time
import uuid
from collections.abc import Coroutine
from concurrent.futures import Future
from dataclasses import dataclass
from pathlib import Path
from typing import Any, TypeVar
from urllib.parse import quote

import aiohttp
import torch

from aligner.backends.collective import CollectiveBackend
from aligner.background import completed
from aligner.generation.engine_api import EpisodeJob, GenerationJob, Timer
from aligner.generation.vllm.fit import GeneratorFit
from aligner.generation.vllm.nccl_transfer import NcclTransfer
from aligner.generation.vllm.pool import ReplicaPool
from aligner.generation.vllm.replica import Replica, ReplicaLimits
from aligner.generation.vllm.running_job import as_episodes
from aligner.generation.vllm.sampling import VllmSampler
from aligner.generation.vllm.transfer import FileTransfer, SentWeights, WeightTransfer, fresh_folder
from aligner.pause import PauseRequest
from aligner.rollouts.metrics import Metrics
from aligner.storage.full_disk import SpaceWait

T = TypeVar("T")
_ACTOR_HEADER = "aligner-actor"  # tells a generator which run a request is from


@dataclass(frozen=True)
class ActorSide:
    """What the engine uses of the actor."""

    policy: CollectiveBackend
    device: torch.device
    run_folder: Path
    weights_folder: Path  # the engine deletes it, and all that it holds
    token: str | None
    pause: PauseRequest
    timer: Timer


class VllmEngine:
    streams = True

    def __init__(self, actor: ActorSide, sampler: VllmSampler, fit: GeneratorFit) -> None:
        """Waits for the generators, and checks them."""
        self._actor = actor
        self._weights: tuple[int, SentWeights] | None = None  # the version that was last sent
        self._last_job: Future[Metrics] = completed({})
        self._transfer: WeightTransfer | None = None
        _allow_many_connections()
        self._loop = asyncio.new_event_loop()
        threading.Thread(target=self._loop.run_forever, name="generator client", daemon=True).start()
        self._session, self._pool = self._start(_create_pool(actor, sampler, fit)).result()
        try:
            self._wait(self._pool.start())
            self._transfer = self._create_transfer(fit)
        except BaseException:
            self.close()
            raise

    def submit(self, job: GenerationJob) -> Future[Metrics]:
        return self.play(as_episodes(job))

    def play(self, job: EpisodeJob) -> Future[Metrics]:
        if self._shares_gpus:
            self.wait_for_devices()
        weights = self._hand_over(job.policy_version)
        if self._shares_gpus:
            self._actor.policy.release_device_memory()
        weights.hold()
        self._last_job = self._start(self._pool.run(job, weights))
        return self._last_job

    def wait_for_devices(self) -> None:
        if self._shares_gpus:
            self._wait_until_idle()

    def forget_weights(self) -> None:
        if self._weights:
            self._weights[1].release()
        self._weights = None

    def close(self) -> None:
        self._start(self._shut_down()).result()
        self._loop.call_soon_threadsafe(self._loop.stop)
        if self._transfer:
            self._transfer.close()

    def _hand_over(self, version: int) -> SentWeights:
        assert self._transfer is not None
        if self._weights and self._weights[0] == version:
            return self._weights[1]
        self.forget_weights()
        if self._transfer.needs_idle_replicas:
            with self._actor.timer("wait_rollouts"):
                self._wait_until_idle()
        start = time.perf_counter()
        with self._actor.timer("send_weights"):
            weights = self._transfer.send(label=f"version-{version}-{uuid.uuid4().hex[:8]}")
        weights.send_seconds = time.perf_counter() - start
        self._weights = (version, weights)
        return weights

    def _create_transfer(self, fit: GeneratorFit) -> WeightTransfer:
        actor = self._actor
        replicas = {replica: facts for replica in self._pool.replicas if (facts := replica.facts)}
        self._shares_gpus = any(facts.description.shares_gpus for facts in replicas.values())
        fit.choose_what_to_send(replicas)
        dtype = torch.float32 if fit.dtype == "float32" else torch.bfloat16
        if fit.config.model.ppo.generation.weight_transfer == "nccl" and not fit.sends_adapter:
            return NcclTransfer(actor.policy, self._pool, lambda work: self._start(work).result(), dtype, actor.device)
        space = SpaceWait(fit.config.exp_manager.full_disk_seconds)
        folder = space.retry(fresh_folder, actor.weights_folder)
        for replica in replicas:
            self._wait(replica.check_sees(folder))
        return FileTransfer(actor.policy, folder, None if fit.sends_adapter else dtype, space)

    def _wait_until_idle(self) -> None:
        self._actor.pause.wait_for(self._last_job)

    async def _shut_down(self) -> None:
        await self._pool.stop()
        jobs = asyncio.all_tasks() - {asyncio.current_task()}
        for job in jobs:
            job.cancel()
        await asyncio.gather(*jobs, return_exceptions=True)
        await self._session.close()
        await self._loop.shutdown_default_executor()

    def _start(self, work: Coroutine[Any, Any, T]) -> Future[T]:
        return asyncio.run_coroutine_threadsafe(work, self._loop)

    def _wait(self, work: Coroutine[Any, Any, T]) -> T:
        return self._actor.pause.wait_for(self._start(work))


async def _create_pool(
    actor: ActorSide, sampler: VllmSampler, fit: GeneratorFit
) -> tuple[aiohttp.ClientSession, ReplicaPool]:
    remotes = fit.config.remote_critic_rm
    stall_seconds = fit.config.trainer.stall_seconds
    limits = ReplicaLimits(remotes.startup_seconds, remotes.outage_seconds, remotes.request_seconds, stall_seconds)
    headers = {_ACTOR_HEADER: quote(bytes(actor.run_folder.resolve()))}
    if actor.token:
        headers["Authorization"] = f"Bearer {actor.token}"
    # A server may close a kept connection just as it is used again, which would look like its death.
    connector = aiohttp.TCPConnector(limit=0, force_close=True)
    session = aiohttp.ClientSession(connector=connector, headers=headers, timeout=aiohttp.ClientTimeout())
    replicas = [Replica(url, session, limits) for url in fit.config.model.ppo.generation.addresses]
    return session, ReplicaPool(replicas, sampler, limits, fit.check, actor.pause.check)


def _allow_many_connections() -> None:
    """Each request under way has a connection, and the usual soft limit is 1024 open files."""
    _, hard_limit = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (hard_limit, hard_limit))
