"""An environment on an OpenEnv server. Each episode is one WebSocket, as plain HTTP would keep no state."""

import asyncio
import json
import re
import time
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

import aiohttp

from aligner.environments.host.awaiting import settled
from aligner.environments.host.user_class import checked_reward
from aligner.environments.host_messages import EpisodeReply
from aligner.errors import first_line
from aligner.workers.user_failures import BadFunction, MayPass

_SCHEMA_SECONDS = 30.0
_CAPACITY_SECONDS = 10.0  # a server takes a moment to free the sessions of a worker that has died
_RETRY_SECONDS = 0.2


@dataclass(frozen=True)
class OpenEnvServer:
    url: str
    action_field: str | None  # None if a turn must be the whole action, as JSON
    observation_field: str | None
    reset_arguments: dict[str, Any]
    outage_seconds: float


class _Refused(Exception):
    """The server's reply is an error."""

    def __init__(self, data: dict[str, Any]) -> None:
        super().__init__(data.get("message"))
        self.data = data


def http_url(url: str) -> str:
    with_scheme = url if "://" in url else f"http://{url}"
    return re.sub(r"(/ws)?/?$", "", re.sub("^ws", "http", with_scheme, flags=re.IGNORECASE))


def find_action_field(url: str, wanted: str | None, observation_field: str | None) -> str | None:
    """Checks the two keys against the server's schema. An action's only field, or only required one, takes the text."""
    try:
        schema = settled(_fetch_schema(url))
        fields = [name for name in schema["action"].get("properties", {}) if name != "metadata"]
        required = schema["action"].get("required", fields)
        shown = list(schema["observation"].get("properties", {}))
    except (aiohttp.ClientError, TimeoutError, ValueError, LookupError, TypeError, AttributeError) as error:
        raise BadFunction(
            f"gave no schema at {url}/schema ({first_line(error)}). Start the OpenEnv server, or correct its address."
        ) from None
    for key, name, names in (("action_field", wanted, fields), ("observation_field", observation_field, shown)):
        if name is not None and name not in names:
            raise BadFunction(f"has no field {name}. Set environment.{key} to one of: {', '.join(names)}.")
    return wanted or (required[0] if len(required) == 1 else None)


async def _fetch_schema(url: str) -> Any:
    timeout = aiohttp.ClientTimeout(_SCHEMA_SECONDS)
    async with aiohttp.request("GET", f"{url}/schema", timeout=timeout, raise_for_status=True) as reply:
        return await reply.json()


class OpenEnvEpisode:
    def __init__(self, server: OpenEnvServer) -> None:
        self._server = server
        self._socket: _Socket | None = None

    def reset(self, row: dict[str, Any], seed: int) -> EpisodeReply:
        """The server passes on only those arguments that its environment takes."""
        start = time.monotonic()
        while True:
            try:
                self._socket = settled(_Socket.open(f"{self._server.url}/ws"))
                data = self._exchange("reset", {"seed": seed, "row": row} | self._server.reset_arguments)
                says_something = any(value for name, value in data["observation"].items() if name != "metadata")
                return EpisodeReply(observation=(self._observation(data) or None) if says_something else None)
            except _Refused as refusal:
                if refusal.data.get("code") != "CAPACITY_REACHED":
                    raise MayPass(f"failed to reset: {first_line(refusal)}") from None
                if time.monotonic() - start > min(_CAPACITY_SECONDS, self._server.outage_seconds):
                    limit = refusal.data.get("max_sessions")
                    raise BadFunction(
                        f"has no room for another episode: it allows {limit} at once. Raise its max_concurrent_envs, "
                        f"or set environment.max_episodes={limit}."
                    ) from None
            except MayPass:
                if time.monotonic() - start > self._server.outage_seconds:
                    raise
            self.close()
            time.sleep(_RETRY_SECONDS)

    def step(self, action: Any) -> EpisodeReply:
        field = self._server.action_field
        fields: object = {field: action}
        if field is None:
            with suppress(ValueError, RecursionError):
                fields = json.loads(action[action.index("{") : action.rindex("}") + 1])
            if fields == {None: action}:
                return _invalid_action("write the action as a JSON object")
        try:
            data = self._exchange("step", fields)
        except _Refused as refusal:
            if refusal.data.get("code") != "VALIDATION_ERROR":
                raise MayPass(f"failed to step: {first_line(refusal)}") from None
            errors = refusal.data.get("errors", [])
            return _invalid_action("; ".join(f"{'.'.join(map(str, e['loc']))}: {e['msg']}" for e in errors))
        reward = checked_reward(data.get("reward"))
        return EpisodeReply(observation=self._observation(data), reward=reward, done=bool(data.get("done")))

    def close(self) -> None:
        if self._socket:
            settled(self._socket.close())
        self._socket = None

    def _exchange(self, kind: str, data: object) -> dict[str, Any]:
        assert self._socket is not None
        reply = settled(self._socket.exchange({"type": kind, "data": data}))
        if reply["type"] == "error":
            raise _Refused(reply["data"])
        return reply["data"]

    def _observation(self, data: dict[str, Any]) -> str:
        """Text as it stands, and several fields as JSON."""
        shown: Any = {name: value for name, value in data["observation"].items() if name != "metadata"}
        if self._server.observation_field:
            shown = data["observation"].get(self._server.observation_field)
        elif len(shown) <= 1:
            shown = next(iter(shown.values()), "")
        return shown if isinstance(shown, str) else json.dumps(shown, ensure_ascii=False)


def _invalid_action(problem: str) -> EpisodeReply:
    return EpisodeReply(observation=f"Error: {problem}.", reward=0.0, done=False, errors=1)


class _Socket:
    """It reads all the time. Otherwise it would answer no ping while the policy generates, and be disconnected."""

    def __init__(self, session: aiohttp.ClientSession, socket: aiohttp.ClientWebSocketResponse) -> None:
        self._session = session
        self._socket = socket
        self._replies: asyncio.Queue[str | None] = asyncio.Queue()
        self._reader = asyncio.create_task(self._read())

    @classmethod
    async def open(cls, url: str) -> "_Socket":
        session = aiohttp.ClientSession()
        try:
            return cls(session, await session.ws_connect(url, max_msg_size=0))
        except aiohttp.ClientError as error:
            await session.close()
            raise MayPass(f"cannot be reached ({first_line(error)}).") from None

    async def exchange(self, message: dict[str, object]) -> Any:
        with suppress(aiohttp.ClientError, ConnectionError):  # a server that is full says so, and closes at once
            await self._socket.send_json(message)
        reply = await self._replies.get()
        if reply is None:
            raise MayPass("closed the connection in the middle of an episode.")
        return json.loads(reply)

    async def close(self) -> None:
        """The server closes its side once the session is free for another episode."""
        with suppress(aiohttp.ClientError, ConnectionError, TimeoutError):
            await self._socket.send_json({"type": "close"})
            await asyncio.wait_for(self._reader, _CAPACITY_SECONDS)
        await self._session.close()

    async def _read(self) -> None:
        async for message in self._socket:
            if message.type is aiohttp.WSMsgType.TEXT:
                self._replies.put_nowait(message.data)
        self._replies.put_nowait(None)
