"""`aligner run --role`: one role of a run whose roles a job script starts, each on nodes of its own."""

import os
from functools import partial
from pathlib import Path

from aligner.config.schema import ActorConfig, RoleConfig, RunConfig
from aligner.errors import UserError
from aligner.launch import roles
from aligner.launch.placement import LAUNCH_VARIABLE, await_address
from aligner.launch.run import write_report
from aligner.launch.wiring import SERVERS, default_run, get_key, pointed_at, use_own_token, wanted_roles, with_key


def run_one_role(role: str, config: RunConfig) -> None:
    if not (launch := os.environ.get(LAUNCH_VARIABLE)):
        raise UserError(
            f"--role needs {LAUNCH_VARIABLE} in the environment: any text that is the same for all roles, and new at "
            "each launch. See examples/scripts/slurm/ppo.sbatch."
        )
    wanted = wanted_roles(config)
    use_own_token(wanted)
    if role not in wanted:
        print(f"This run needs no {role} server.")
    elif role == "actor":
        roles.run_role(role, wanted[role], partial(_act, config, wanted, launch))
    else:
        server, defaults = wanted[role], getattr(default_run(), role)
        for name, open_choice in (("host", "auto"), ("port", 0)):
            if get_key(server, key := f"{SERVERS[role].section}.{name}") == get_key(defaults, key):
                server = with_key(server, key, open_choice)
        roles.run_role(role, server)


def _act(run: RunConfig, wanted: dict[str, RoleConfig], launch: str, config: ActorConfig) -> None:
    seconds, addresses = config.remote_critic_rm.startup_seconds, {}
    for role in SERVERS.keys() & wanted.keys():
        path = Path(wanted[role].exp_manager.explicit_log_dir, roles.ADDRESS_FILE)
        addresses[role] = await_address(path, launch, seconds, f"The {role} server")
    roles.actor(pointed_at(config, wanted, addresses))
    write_report(run)
