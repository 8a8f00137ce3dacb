"""Reads from the environment where torchrun, Open MPI's mpirun or Slurm's srun has placed this process."""

import os
import re
from dataclasses import dataclass, replace

from aligner.config.dotted_keys import with_key
from aligner.config.run import ProgramConfig
from aligner.config.value_checks import KeyConflict
from aligner.errors import UserError

_FIRST_SPECIAL_STEP = 0xFFFFFFF0  # Slurm's batch and interactive steps are one shell, whatever task count they state


@dataclass(frozen=True)
class RankPlacement:
    rank: int
    size: int
    local_rank: int  # on this node
    local_size: int
    launch_id: str | None  # the same for all ranks of one launch; None if the launcher gives an address to meet at


def placement_from_launcher() -> RankPlacement | None:
    """None if no launcher started this process as one of several ranks."""
    if _has_torchruns_ranks():
        return _from_torchrun()
    if "OMPI_COMM_WORLD_SIZE" in os.environ:
        return _from_mpirun()
    return _from_srun()


def with_launcher_sizes(config: ProgramConfig) -> ProgramConfig:
    """`config` with the numbers of nodes, ranks and cores that the launcher gave, where the user has set none."""
    hardware = config.trainer
    placement = placement_from_launcher()
    configured_ranks = hardware.num_nodes * hardware.devices
    if placement is None and hardware.num_nodes > 1:
        raise UserError(
            f"trainer.num_nodes={hardware.num_nodes} needs a launcher. Start the role with srun or torchrun."
        )
    if placement and configured_ranks not in (1, placement.size):
        raise UserError(
            f"trainer.num_nodes and trainer.devices make {configured_ranks} ranks, but {placement.size} were started. "
            "Make them match."
        )
    num_nodes = hardware.num_nodes
    devices = hardware.devices
    if placement and configured_ranks == 1:
        nodes_are_alike = placement.size % placement.local_size == 0
        devices = placement.local_size if nodes_are_alike else 1
        num_nodes = placement.size // devices
    threads = hardware.threads or _cores_from_srun(placement)
    try:
        return with_key(config, "trainer", replace(hardware, num_nodes=num_nodes, devices=devices, threads=threads))
    except KeyConflict as conflict:
        raise UserError(f"trainer.{conflict}") from None


def with_launcher_nodes(config: ProgramConfig) -> ProgramConfig:
    """The same for a role that is one process on each node."""
    hardware = config.trainer
    placement = placement_from_launcher()
    if placement and placement.local_size > 1:
        raise UserError(
            f"{placement.local_size} tasks were started on this node. Start one on each node, as with "
            "--ntasks-per-node=1, and give it the node's GPUs as trainer.devices."
        )
    started = placement.size if placement else 1
    if hardware.num_nodes not in (1, started):
        raise UserError(
            f"trainer.num_nodes={hardware.num_nodes}, and the role was started on {started}. Start it with srun, with "
            "one task on each node."
        )
    threads = hardware.threads or _cores_from_srun(placement)
    return with_key(config, "trainer", replace(hardware, num_nodes=started, threads=threads))


def node_index() -> int:
    """For a role that is one process on each node."""
    placement = placement_from_launcher()
    return placement.rank if placement else 0


def _has_torchruns_ranks() -> bool:
    """enroot's PyTorch hook copies Slurm's numbers into these variables. It leaves out the size of a node."""
    env = os.environ
    if "RANK" not in env or "WORLD_SIZE" not in env:
        return False
    are_slurms = (env["RANK"], env["WORLD_SIZE"]) == (env.get("SLURM_PROCID"), env.get("SLURM_NTASKS"))
    return "LOCAL_WORLD_SIZE" in env or "SLURM_STEP_NUM_TASKS" not in env or not are_slurms


def _from_torchrun() -> RankPlacement:
    return RankPlacement(
        rank=int(os.environ["RANK"]),
        size=int(os.environ["WORLD_SIZE"]),
        local_rank=int(os.environ.get("LOCAL_RANK", 0)),
        local_size=int(os.environ.get("LOCAL_WORLD_SIZE", 1)),
        launch_id=None,
    )


def _from_mpirun() -> RankPlacement | None:
    env = os.environ
    placement = RankPlacement(
        rank=int(env["OMPI_COMM_WORLD_RANK"]),
        size=int(env["OMPI_COMM_WORLD_SIZE"]),
        local_rank=int(env["OMPI_COMM_WORLD_LOCAL_RANK"]),
        local_size=int(env["OMPI_COMM_WORLD_LOCAL_SIZE"]),
        launch_id=env.get("PMIX_NAMESPACE", "") + env.get("OMPI_MCA_orte_precondition_transports", "")[:8],
    )
    return placement if placement.size > 1 else None


def _from_srun() -> RankPlacement | None:
    env = os.environ
    size = int(env.get("SLURM_STEP_NUM_TASKS", 1))
    if size <= 1 or not 0 <= int(env.get("SLURM_STEP_ID", -1)) < _FIRST_SPECIAL_STEP:
        return None
    tasks_per_node = []
    for tasks, nodes in re.findall(r"(\d+)(?:\(x(\d+)\))?", env["SLURM_STEP_TASKS_PER_NODE"]):  # such as 8(x3),4
        tasks_per_node += [int(tasks)] * int(nodes or 1)
    return RankPlacement(
        rank=int(env["SLURM_PROCID"]),
        size=size,
        local_rank=int(env["SLURM_LOCALID"]),
        local_size=tasks_per_node[int(env["SLURM_NODEID"])],
        launch_id=".".join(env.get(f"SLURM_{name}", "0") for name in ("JOB_ID", "RESTART_COUNT", "STEP_ID")),
    )


def _cores_from_srun(placement: RankPlacement | None) -> int | None:
    """The cores of all the role's ranks on this node, if srun started this process directly."""
    if "SLURM_STEP_NUM_TASKS" not in os.environ or _has_torchruns_ranks():
        return None
    local_ranks = placement.local_size if placement else 1
    return int(os.environ.get("SLURM_CPUS_PER_TASK", 0)) * local_ranks or None
