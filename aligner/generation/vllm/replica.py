"""HTTP calls to one of a generator's vLLM servers."""

import asyncio
import json
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NoReturn

import aiohttp

from aligner.errors import RequestRefused, ServerUnavailable, UserError, first_line
from aligner.generation.vllm.description import MODEL_NAME, STATE_ROUTE, GeneratorDescription
from aligner.signals import AwakeClock

_CONNECT_SECONDS = 10.0
_OTHER_ACTOR_SECONDS = 15.0  # a generator forgets an actor that has been silent for 10 s
_FOLDER_SECONDS = 15.0  # for a new folder to appear on another node
_CACHE_RESET_SECONDS = 30.0


class ReplicaDown(ServerUnavailable):
    """The replica is of no use now. Its requests go to the others, and it is tried again."""


class ReplicaFailed(ReplicaDown):
    """It answered with an error of its own."""


@dataclass(frozen=True)
class ReplicaLimits:
    startup_seconds: float
    outage_seconds: float
    request_seconds: float
    stall_seconds: float


@dataclass(frozen=True)
class ReplicaFacts:
    description: GeneratorDescription
    max_length: int  # of a prompt with its response
    base_replaced: bool  # whether an actor has loaded whole weights over those that it started with


class Replica:
    def __init__(self, url: str, session: aiohttp.ClientSession, limits: ReplicaLimits) -> None:
        self.facts: ReplicaFacts | None = None  # None while it is down
        self.problem = f"No answer from the generator server at {url} yet."
        self.label: str | None = None  # of the weights that it has loaded
        self.model = MODEL_NAME  # or the name of its adapter
        self.is_awake = True
        self._url = url
        self._session = session
        self._limits = limits

    def __str__(self) -> str:
        return f"the generator server at {self._url}"

    async def attach(self) -> ReplicaFacts:
        """Take the replica for this actor, and clear away what an earlier actor or connection left there."""
        self.label = None
        clock = AwakeClock(max_gap=1)
        while "other_actor" in (state := await self.call("/aligner/attach", {}, _CONNECT_SECONDS)):
            if clock.seconds() > _OTHER_ACTOR_SECONDS:
                raise UserError(
                    f"Another run is using {self}: the one in {state['other_actor']}. A generator holds the weights "
                    "of one run. Start another, or wait for that run to end."
                )
            await asyncio.sleep(0.5)
        seconds = self._limits.stall_seconds
        await self.call("/abort_requests", {}, seconds)
        base, *adapters = (await self.call("/v1/models", None, seconds))["data"]
        for adapter in adapters:
            await self.call("/v1/unload_lora_adapter", {"lora_name": adapter["id"]}, seconds)
        self.model = MODEL_NAME
        self.is_awake = not (await self.call("/is_sleeping", None, seconds))["is_sleeping"]
        description = GeneratorDescription.from_json(state["description"])
        return ReplicaFacts(description, base["max_model_len"], state["base_replaced"])

    async def detach(self) -> None:
        await self.call("/aligner/detach", {}, seconds=1)

    async def watch(self) -> NoReturn:
        """Raises ReplicaDown once it is gone or silent. These calls also keep other actors off the replica."""
        stall_seconds = self._limits.stall_seconds
        interval = min(1.0, stall_seconds / 10)
        clock = AwakeClock(max_gap=2 * interval)
        while True:
            asked_at = clock.seconds()
            question = asyncio.ensure_future(self._request(STATE_ROUTE, None))
            try:
                while not (await asyncio.wait([question], timeout=interval))[0]:
                    if clock.seconds() - asked_at >= stall_seconds:
                        raise ReplicaDown(f"No sign of life from {self} for {stall_seconds:g} s.")
                question.result()
            finally:
                question.cancel()
            await asyncio.sleep(interval)

    async def set_awake(self, awake: bool) -> None:
        """Asleep, it keeps its weights in host memory, and holds next to nothing on its GPUs."""
        if awake != self.is_awake:
            await self.call("/wake_up" if awake else "/sleep?level=1", {})
            self.is_awake = awake

    async def check_sees(self, folder: Path) -> None:
        """A reload from a folder that vLLM cannot see would destroy its weights."""
        clock = AwakeClock(max_gap=1)
        while not (await self.call("/aligner/folder", {"path": str(folder)}))["exists"]:
            if clock.seconds() > _FOLDER_SECONDS:
                raise UserError(
                    f"The actor writes its weights to {folder}, which {self} cannot see. Set "
                    "model.ppo.generation.weights_dir to a folder that both have under the same path."
                )
            await asyncio.sleep(0.2)

    async def call_workers(self, method: str, **arguments: object) -> None:
        await self.call("/collective_rpc", {"method": method, "kwargs": arguments})

    async def reset_prefix_cache(self) -> None:
        """vLLM keeps this cache through a reload. It refuses a reset while any request is running."""
        clock = AwakeClock(max_gap=1)
        while not (await self.call("/reset_prefix_cache", {}))["success"]:
            if clock.seconds() > _CACHE_RESET_SECONDS:
                raise ReplicaDown(f"Another client's requests keep {self} from clearing its prefix cache.")
            await asyncio.sleep(0.05)

    async def set_label(self, label: str | None) -> None:
        """vLLM returns the label with every token that it samples from now on."""
        self.label = None
        await self.call("/update_weight_version", {"new_version": label or "loading"})
        self.label = label

    async def call(self, route: str, body: object, seconds: float | None = None) -> Any:
        """A POST, or a GET if `body` is None. Returns the reply's JSON, if it has any."""
        seconds = seconds or self._limits.request_seconds
        try:
            async with asyncio.timeout(seconds):
                return await self._request(route, body)
        except TimeoutError:
            raise ReplicaDown(f"No reply from {self} within {seconds:g} s.") from None

    async def _request(self, route: str, body: object) -> Any:
        method = "GET" if body is None else "POST"
        try:
            async with self._session.request(method, self._url + route, json=body, allow_redirects=False) as reply:
                content = await reply.read()
        except (aiohttp.ClientError, OSError) as error:
            reason = getattr(error, "strerror", None) or first_line(error)
            raise ReplicaDown(f"Cannot reach {self} ({reason}).") from None
        is_json = reply.content_type == "application/json"
        if reply.status == 200 and (is_json or not route.startswith("/aligner/")):
            return json.loads(content) if is_json else None
        raise self._http_error(route, reply.status, " ".join(content.decode(errors="replace").split())[:300])

    def _http_error(self, route: str, status: int, reason: str) -> Exception:
        if status == 401:
            return UserError(f"The token is wrong or missing for {self}. Set ALIGNER_TOKEN to the generator's.")
        if status < 500 and route.startswith("/aligner/"):
            return UserError(
                f"What answers at {self._url} is not a generator of aligner's. Start vLLM with `aligner "
                "serve-generator`, and give model.ppo.generation.urls the addresses that it prints."
            )
        message = f"{route} on {self} gave HTTP {status}: {reason}"
        # A replica that was restarted lacks its adapter, and answers 404.
        return ReplicaFailed(message) if status >= 500 or status == 404 else RequestRefused(message)
