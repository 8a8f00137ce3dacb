"""`aligner run --role`: starts one role of a run. A job script starts each role this way, on nodes of its own."""

import os
from functools import partial

from aligner.config.dotted_keys import get_key, with_key
from aligner.config.run import ProgramConfig, RoleConfig, RunConfig, log_dir, wanted_roles
from aligner.errors import UserError
from aligner.launch.addresses import LAUNCH_VARIABLE, Address, address_file, wait_for_address
from aligner.launch.entry import run_rank_0, run_role
from aligner.launch.roles import DRIVER, SERVERS, Role, ServerInfo
from aligner.launch.run import reported_if_stopped, write_report
from aligner.launch.wiring import STARTUP_SECONDS_KEY, default_value, prepare_tokens, with_server_addresses


def run_one_role(role: Role, config: RunConfig) -> None:
    launch_id = os.environ.get(LAUNCH_VARIABLE)
    if not launch_id:
        raise UserError(
            f"--role needs {LAUNCH_VARIABLE} in the environment: any text that is the same for all roles, and new at "
            "each launch. See examples/scripts/slurm/ppo.sbatch."
        )
    roles = wanted_roles(config)
    prepare_tokens(roles)
    if role.name not in roles:
        print(f"This run needs no {role.name} server.")
    elif role is DRIVER:
        run_role(role, roles[role.name], on_rank_0=partial(_drive_run, config, roles, launch_id))
    elif role.server:
        run_role(role, _reachable_from_other_nodes(role.name, role.server, roles[role.name]))
    else:
        run_role(role, roles[role.name])


def _reachable_from_other_nodes(name: str, server: ServerInfo, config: RoleConfig) -> RoleConfig:
    """Unless the user chose them, the host becomes this node's address and the port any free one."""
    for key, value in ((f"{server.section}.host", "auto"), (f"{server.section}.port", 0)):
        if get_key(config, key) == default_value(name, key):
            config = with_key(config, key, value)
    return config


def _drive_run(
    run_config: RunConfig, roles: dict[str, RoleConfig], launch_id: str, role: Role, config: ProgramConfig
) -> None:
    """Wait until each server has written its address, then run the driver against them."""
    seconds = get_key(config, STARTUP_SECONDS_KEY)
    addresses = {name: _wait_for_addresses(name, roles[name], launch_id, seconds) for name in SERVERS if name in roles}
    with reported_if_stopped(run_config, log_dir(config)):
        run_rank_0(role, with_server_addresses(config, roles, addresses))
    write_report(run_config, log_dir(config))


def _wait_for_addresses(name: str, config: RoleConfig, launch_id: str, seconds: float) -> list[Address]:
    server = SERVERS[name]
    addresses = []
    for node in range(config.trainer.num_nodes if server.has_replicas else 1):
        first = wait_for_address(address_file(log_dir(config), node), launch_id, seconds, f"The {name} server")
        addresses += first.and_next(server.port_count(config))
    return addresses
