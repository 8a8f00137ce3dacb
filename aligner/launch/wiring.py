"""Connects the roles of a run: gives each server an address, and tells the driver where to find them."""

import logging
import os
from dataclasses import replace
from typing import TypeVar

from aligner.config.dotted_keys import get_key, with_key
from aligner.config.load import default_of
from aligner.config.run import ProgramConfig, RoleConfig, RunConfig
from aligner.launch.addresses import Address
from aligner.launch.roles import DRIVER, SERVERS, ServerInfo
from aligner.launch.sharing import count_gpus, share_machine
from aligner.serving.access import TOKEN_VARIABLE, access_token
from aligner.serving.ports import free_port, http_url, local_address

log = logging.getLogger(__name__)
Config = TypeVar("Config", bound=ProgramConfig)
STARTUP_SECONDS_KEY = "remote_critic_rm.startup_seconds"  # how long the driver waits for its servers
_OWN_SERVERS_STARTUP_SECONDS = 86_400.0  # if one of the run's own servers fails, the launch ends anyway


def wire(roles: dict[str, RoleConfig]) -> dict[str, RoleConfig]:
    """The configs of roles that all run on this machine, with their ports, threads and GPUs filled in."""
    wired = dict(roles)
    addresses: dict[str, list[Address]] = {}
    for name, server in SERVERS.items():
        if name not in roles:
            continue
        settings = get_key(roles[name], server.section)
        host = "127.0.0.1" if settings.host == "auto" else settings.host
        port = settings.port
        count = server.port_count(roles[name])
        if port in (0, default_value(name, f"{server.section}.port")):
            port = free_port(host, {address.port for taken in addresses.values() for address in taken}, count)
        addresses[name] = Address(local_address(host), port).and_next(count)
        wired[name] = with_key(roles[name], server.section, replace(settings, host=host, port=port))
    wired[DRIVER.name] = with_server_addresses(roles[DRIVER.name], roles, addresses)
    return share_machine(wired, len(os.sched_getaffinity(0)), count_gpus())


def with_server_addresses(driver: Config, roles: dict[str, RoleConfig], addresses: dict[str, list[Address]]) -> Config:
    """The driver's config, pointed at the servers that this run starts."""
    uses_standing_server = any(
        name not in roles and _names_standing_server(driver, server) for name, server in SERVERS.items()
    )
    is_default_wait = get_key(driver, STARTUP_SECONDS_KEY) == default_value(DRIVER.name, STARTUP_SECONDS_KEY)
    if is_default_wait and not uses_standing_server:
        driver = with_key(driver, STARTUP_SECONDS_KEY, _OWN_SERVERS_STARTUP_SECONDS)
    for name, replicas in addresses.items():
        server = SERVERS[name]
        if server.has_replicas:
            driver = with_key(driver, f"{server.client_section}.urls", [http_url(*replica) for replica in replicas])
            continue
        (address,) = replicas
        _warn_if_replaced(driver, name, address)
        driver = with_key(driver, f"{server.client_section}.ip", address.host)
        driver = with_key(driver, f"{server.client_section}.port", address.port)
        if server.name_key:
            driver = with_key(driver, f"{server.client_section}.name", get_key(roles[name], server.name_key))
    return driver


def prepare_tokens(roles: dict[str, RoleConfig]) -> None:
    """Refuse a malformed token. Where the run starts its own server, drop the token meant for a standing one."""
    access_token(TOKEN_VARIABLE)
    for name, server in SERVERS.items():
        if server.standing_token_variable:
            access_token(server.standing_token_variable)
            if name in roles:
                os.environ.pop(server.standing_token_variable, None)


def default_value(role_name: str, key: str) -> object:
    """What a role's key is under `aligner run` when the user does not set it."""
    return default_of(RunConfig, f"{role_name}.{key}")


def _names_standing_server(driver: ProgramConfig, server: ServerInfo) -> bool:
    section = get_key(driver, server.client_section)
    return bool(section.urls if server.has_replicas else server.standing_token_variable and section.ip)


def _warn_if_replaced(driver: ProgramConfig, name: str, address: Address) -> None:
    server = SERVERS[name]
    new_values = {f"{server.client_section}.ip": address.host, f"{server.client_section}.port": address.port}
    if any(get_key(driver, key) not in (default_value(DRIVER.name, key), new) for key, new in new_values.items()):
        log.warning(
            "%s.%s.ip and .port are replaced by the address of this run's own server. "
            "Choose that with %s.%s.host and .port.",
            DRIVER.name,
            server.client_section,
            name,
            server.section,
        )
