"""The process in which environments and tools run. It hosts many episodes, each on its own thread if it may."""

import threading
from concurrent.futures import Future, ThreadPoolExecutor, wait
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from multiprocessing.connection import Connection
from typing import Any

from aligner.environments.host import own_random
from aligner.environments.host.loading import Environment, LoadedEnvironment, load_environment
from aligner.environments.host.observations import checked_observation
from aligner.environments.host_messages import EpisodeCall, EpisodeReply, HostDescription, HostSettings
from aligner.workers.user_code import FunctionAddress
from aligner.workers.user_failures import failure_of
from aligner.workers.worker_messages import receive
from aligner.workers.worker_setup import run_worker, send_reply

_BUSY_SECONDS = 1.0


@dataclass
class _HostedEpisode:
    generators: own_random.EpisodeGenerators
    thread: ThreadPoolExecutor | None  # always the same one, as a database connection or a browser may need that
    environment: Environment | None = None
    last_call: Future[None] | None = None


class _Host:
    def __init__(self, pipe: Connection, settings: HostSettings, loaded: LoadedEnvironment) -> None:
        self._pipe = pipe
        self._settings = settings
        self._loaded = loaded
        self._episodes: dict[int, _HostedEpisode] = {}
        self._sending = threading.Lock()

    def start(self, call_id: int, call: EpisodeCall) -> None:
        if call["method"] == "close_all":
            self._close_all(call_id)
            return
        if call["method"] == "reset":
            thread = ThreadPoolExecutor(1) if self._settings["use_threads"] else None
            self._episodes[call["episode"]] = _HostedEpisode(own_random.EpisodeGenerators(call["seed"]), thread)
        episode = self._episodes[call["episode"]]
        if episode.thread:
            episode.last_call = episode.thread.submit(self._answer, call_id, call, episode)
        else:
            self._answer(call_id, call, episode)
        if call["method"] == "close":
            del self._episodes[call["episode"]]
            if episode.thread:
                episode.thread.shutdown(wait=False)

    def _close_all(self, call_id: int) -> None:
        """An episode whose call is under way may be the one that hangs, so it gets only a moment."""
        idle = []
        busy = []
        for episode in self._episodes.values():
            close = partial(self._outcome, EpisodeCall(method="close"), episode)
            if episode.thread is None:
                close()
            elif episode.last_call and episode.last_call.done():
                idle.append(episode.thread.submit(close))
            else:
                busy.append(episode.thread.submit(close))
        wait(busy, _BUSY_SECONDS)
        wait(idle)
        self._reply(call_id, EpisodeReply())

    def _answer(self, call_id: int, call: EpisodeCall, episode: _HostedEpisode) -> None:
        self._reply(call_id, self._outcome(call, episode))

    def _outcome(self, call: EpisodeCall, episode: _HostedEpisode) -> EpisodeReply:
        own_random.current.set(episode.generators)
        try:
            return self._run(call, episode)
        except BaseException as error:  # sys.exit() too
            return EpisodeReply(failure=failure_of(error, _address(self._settings)))

    def _reply(self, call_id: int, reply: EpisodeReply) -> None:
        with self._sending, suppress(OSError):  # the actor is gone
            send_reply(self._pipe, {**reply, "id": call_id})

    def _run(self, call: EpisodeCall, episode: _HostedEpisode) -> EpisodeReply:
        method = call["method"]
        if method == "reset":
            episode.environment = self._loaded.create()
            reply = episode.environment.reset(call["row"], call["seed"])
        elif method == "step" and episode.environment:
            reply = episode.environment.step(call["action"])
        else:
            if episode.environment:
                episode.environment.close()
            return EpisodeReply()
        if reply.get("done") or (method == "reset" and reply["observation"] is None):
            reply["observation"] = None  # the policy never sees an episode's last observation
        else:
            reply["observation"] = checked_observation(reply["observation"], method, self._settings["max_characters"])
        return reply


def _address(settings: HostSettings) -> FunctionAddress:
    return FunctionAddress.parse(settings["environment"]["factory"] or next(iter(settings["tools"]), ""))


def _answer_messages(pipe: Connection) -> None:
    own_random.redirect_global_generators()
    settings: Any = receive(pipe)
    try:
        loaded = load_environment(settings)
    except BaseException as error:
        send_reply(pipe, {**HostDescription(failure=failure_of(error, _address(settings))), "id": settings["id"]})
        threading.Event().wait()  # the actor ends this process, once it has read the reply
    send_reply(pipe, {**loaded.description, "id": settings["id"]})
    host = _Host(pipe, settings, loaded)
    while True:
        call = receive(pipe)
        host.start(call.pop("id"), call)


if __name__ == "__main__":
    run_worker(_answer_messages)
