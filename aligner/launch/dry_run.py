"""`aligner check`: places the roles as a launch would, and has check/ examine them. Nothing is started."""

import os

import torch

from aligner.check.command import check
from aligner.config.layout import with_fewest_ranks
from aligner.config.run import RunConfig, wanted_roles
from aligner.config.sweep import Sweep
from aligner.distributed.device import all_cores
from aligner.errors import collect_problems, printable, raise_problems
from aligner.launch.addresses import LAUNCH_VARIABLE
from aligner.launch.sharing import share_machine
from aligner.launch.sweep import check_sweep


def dry_run(config: RunConfig, cluster: bool) -> None:
    """On a `cluster` each role will have nodes of its own, so this machine's devices do not matter."""
    roles = wanted_roles(config)
    if cluster and LAUNCH_VARIABLE not in os.environ:  # on a login node, no job script has set the number of ranks
        roles = {name: with_fewest_ranks(role_config) for name, role_config in roles.items()}
    cluster = cluster or any(role_config.trainer.num_nodes > 1 for role_config in roles.values())
    placed = roles if cluster else share_machine(roles, all_cores(), torch.cuda.device_count())
    check(config, roles, placed, cluster)


def dry_run_sweep(sweep: Sweep, cluster: bool) -> None:
    check_sweep(sweep)
    problems: list[str] = []
    for member in sweep.runs:
        print(printable(f"\n{member.name}"), flush=True)
        with collect_problems(problems, f"{member.name}: "):
            dry_run(member.config, cluster)
    raise_problems(problems)
