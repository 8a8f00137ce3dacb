"""Loads the environment that the config names, in whichever of the three forms it has."""

import inspect
from collections.abc import Callable
from dataclasses import dataclass
from functools import cache, partial
from types import ModuleType
from typing import Any, Protocol

from aligner.digests import digest
from aligner.environments.host.user_class import UserEnvironment, check_factory
from aligner.environments.host_messages import EpisodeReply, HostDescription, HostSettings
from aligner.workers.source_digest import source_digest
from aligner.workers.user_code import FunctionAddress
from aligner.workers.user_failures import BadFunction, import_user_module


class Environment(Protocol):
    """One episode's. The replies' observations are checked later."""

    def reset(self, row: dict[str, Any], seed: int) -> EpisodeReply: ...

    def step(self, action: Any) -> EpisodeReply: ...

    def close(self) -> None: ...


@dataclass(frozen=True)
class LoadedEnvironment:
    create: Callable[[], Environment]
    description: HostDescription


def load_environment(settings: HostSettings) -> LoadedEnvironment:
    config = settings["environment"]
    if settings["tools"]:
        return _load_tools(settings)
    if config["url"]:
        return _load_openenv(settings)
    address = FunctionAddress.parse(config["factory"])
    factory = _import(address)
    check_factory(factory, config["kwargs"])
    description = HostDescription(source=source_digest(address))
    return LoadedEnvironment(partial(UserEnvironment, factory, config["kwargs"]), description)


def _load_tools(settings: HostSettings) -> LoadedEnvironment:
    from aligner.environments.host.toolbox import Toolbox, as_function, describe_tool  # other workers need no pydantic

    addresses = [FunctionAddress.parse(tool) for tool in settings["tools"]]
    tools = {}
    for address in addresses:
        if address.name in tools:
            raise BadFunction(f"has two tools named {address.name}. Rename one.")
        tool = _import(address)
        if not inspect.isroutine(tool):
            raise BadFunction(f"names {address.name}, which is no function. For a class, use environment.factory.")
        tools[address.name] = as_function(tool)
    description = HostDescription(source=digest([source_digest(address) for address in addresses]))
    if settings["description"] is None:
        description["tools"] = [describe_tool(name, tool) for name, tool in tools.items()]
    toolbox = Toolbox(tools)
    return LoadedEnvironment(lambda: toolbox, description)


def _load_openenv(settings: HostSettings) -> LoadedEnvironment:
    from aligner.environments.host import openenv  # other workers need no aiohttp

    config = settings["environment"]
    url = openenv.http_url(config["url"])
    description = settings["description"] or HostDescription(
        source="", action_field=openenv.find_action_field(url, config["action_field"], config["observation_field"])
    )
    outage_seconds = 0.9 * config["timeout_seconds"]  # so that the failure names the outage, and not the deadline
    server = openenv.OpenEnvServer(
        url, description["action_field"], config["observation_field"], config["kwargs"], outage_seconds
    )
    return LoadedEnvironment(partial(openenv.OpenEnvEpisode, server), description)


def _import(address: FunctionAddress) -> Callable[..., object]:
    found = getattr(_module(str(address.file or address.location)), address.name, None)
    if not callable(found):
        raise BadFunction(f"cannot be loaded: {address.location} has no class or function {address.name}.")
    return found


@cache
def _module(location: str) -> ModuleType:
    """Tools from one file share its globals."""
    return import_user_module(FunctionAddress(location, "_"))
