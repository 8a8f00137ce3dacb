"""Holds what a run's episodes share: the workers, and the event loop on which the actor talks to them."""

import asyncio
import threading

import numpy as np

from aligner.config.actor import ActorConfig
from aligner.data.prompts import PromptEncoder
from aligner.environments.episode import Episode, EpisodeRules, EpisodeStart
from aligner.environments.host_messages import HostDescription
from aligner.environments.session import EnvironmentSession, SessionPool
from aligner.environments.tool_calls import ToolCallParser
from aligner.environments.transcript import TurnFormat
from aligner.environments.worker_slot import WorkerSlot
from aligner.generation.stopping import StopRule
from aligner.models.model_files import ModelFiles

_ENVIRONMENT_STREAM = 6  # each use of the seed has its own random stream


def turn_format_of(config: ActorConfig, policy: ModelFiles) -> TurnFormat:
    end_strings = config.model.ppo.sampling_params.end_strings
    stop = StopRule(policy.tokenizer, policy.end_tokens(), end_strings)
    return TurnFormat(policy.tokenizer, policy.end_tokens(), stop.end_tokens, end_strings)


class EpisodeArena:
    def __init__(
        self, config: ActorConfig, policy: ModelFiles, prompts: PromptEncoder, description: HostDescription
    ) -> None:
        """No worker starts before it is needed, or `start_workers` is called. The caller must close it."""
        environment = config.environment
        self.max_episodes = environment.max_episodes
        slots = [
            WorkerSlot(config, policy.context_length, environment.use_threads, description)
            for _ in range(environment.workers)
        ]
        spare = WorkerSlot(config, policy.context_length, use_threads=False, description=description)
        self._pool = SessionPool(environment, slots, spare)
        self._loop = asyncio.new_event_loop()
        parser = ToolCallParser(policy.tokenizer, description["tools"]) if environment.tools else None
        self._rules = EpisodeRules(environment, prompts, turn_format_of(config, policy), parser, self._loop)
        self._thread = threading.Thread(target=self._loop.run_forever, name="episodes", daemon=True)
        self._thread.start()

    def start_workers(self) -> None:
        """In the background. If one fails, the first episode that needs it says so."""
        for slot in self._pool.slots:
            asyncio.run_coroutine_threadsafe(slot.worker(), self._loop)

    def episode(self, start: EpisodeStart, run_seed: tuple[int, int], first_group: int = 0) -> Episode:
        """The episodes of a group get the same seed, so that they face the same task."""
        seed, stream = run_seed
        task = start.group - first_group
        environment_seed = int(np.random.default_rng([seed, _ENVIRONMENT_STREAM, stream, task]).integers(2**31))
        session = EnvironmentSession(self._pool, start.id, start.prompt.record, environment_seed)
        return Episode(self._rules, start, session)

    def close(self) -> None:
        if self._loop.is_closed():
            return
        asyncio.run_coroutine_threadsafe(self._shut_down(), self._loop).result()
        self._loop.call_soon_threadsafe(self._loop.stop)
        self._thread.join()
        self._loop.close()

    async def _shut_down(self) -> None:
        tasks = asyncio.all_tasks() - {asyncio.current_task()}
        for task in tasks:
            task.cancel()
        await asyncio.gather(*tasks, return_exceptions=True)
        for slot in [*self._pool.slots, self._pool.spare]:
            slot.close()
