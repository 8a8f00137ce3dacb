"""Where a launcher has put this process, and how processes on other nodes find it: through a shared folder."""

import json
import os
import re
import socket
import time
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import psutil

from aligner.config.typed import Conflict
from aligner.errors import UserError
from aligner.files import write_json

HOST_VARIABLE = "ALIGNER_HOST"
LAUNCH_VARIABLE = "ALIGNER_LAUNCH"
_FIRST_SPECIAL_STEP = 0xFFFFFFF0  # Slurm's batch and interactive steps, which are one shell whatever they say


@dataclass(frozen=True)
class Place:
    rank: int
    size: int
    local_rank: int
    local_size: int
    launch: str | None  # the same for all ranks of one start; None if the launcher gives them an address to meet at


def launched() -> Place | None:
    """This process's place among the ranks that torchrun, Open MPI's mpirun or srun started."""
    env = os.environ
    if "RANK" in env and "WORLD_SIZE" in env:
        local = int(env.get("LOCAL_RANK", 0)), int(env.get("LOCAL_WORLD_SIZE", 1))
        return Place(int(env["RANK"]), int(env["WORLD_SIZE"]), *local, None)
    if "OMPI_COMM_WORLD_SIZE" in env:
        rank, size, *here = (int(env[f"OMPI_COMM_WORLD_{n}"]) for n in ("RANK", "SIZE", "LOCAL_RANK", "LOCAL_SIZE"))
        launch = env.get("PMIX_NAMESPACE", "") + env.get("OMPI_MCA_orte_precondition_transports", "")[:8]
        return Place(rank, size, here[0], here[1], launch) if size > 1 else None
    if int(env.get("SLURM_STEP_NUM_TASKS", 1)) > 1 and 0 <= int(env.get("SLURM_STEP_ID", -1)) < _FIRST_SPECIAL_STEP:
        runs = re.findall(r"(\d+)(?:\(x(\d+)\))?", env["SLURM_STEP_TASKS_PER_NODE"])  # as 8(x3),4
        per_node = [int(tasks) for tasks, nodes in runs for _ in range(int(nodes or 1))]
        launch = ".".join(env.get(f"SLURM_{name}", "0") for name in ("JOB_ID", "RESTART_COUNT", "STEP_ID"))
        local = int(env["SLURM_LOCALID"]), per_node[int(env["SLURM_NODEID"])]
        return Place(int(env["SLURM_PROCID"]), int(env["SLURM_STEP_NUM_TASKS"]), *local, launch)
    return None


def as_launched(config: Any) -> Any:
    """`config` with the counts of ranks and cores that the launcher gave."""
    machine, place = config.trainer, launched()
    asked = machine.num_nodes * machine.devices
    if place is None and machine.num_nodes > 1:
        raise UserError(
            f"trainer.num_nodes={machine.num_nodes} needs a launcher. Start the role with srun or torchrun."
        )
    if place and asked not in (1, place.size):
        raise UserError(
            f"trainer.num_nodes and trainer.devices make {asked} ranks, but {place.size} were started. Match them."
        )
    changes = {}
    if place and asked == 1:
        devices = 1 if place.size % place.local_size else place.local_size
        changes = {"num_nodes": place.size // devices, "devices": devices}
    if machine.threads is None and "SLURM_STEP_NUM_TASKS" in os.environ and "RANK" not in os.environ:
        cores = int(os.environ.get("SLURM_CPUS_PER_TASK", 0)) * (place.local_size if place else 1)
        changes |= {"threads": cores} if cores else {}
    try:
        return replace(config, trainer=replace(machine, **changes))
    except Conflict as conflict:
        raise UserError(f"trainer.{conflict}") from None


def node_address() -> str:
    """The address at which the job's other nodes reach this one."""
    if host := os.environ.get(HOST_VARIABLE):  # an address, or the name of an interface
        return next((a.address for a in psutil.net_if_addrs().get(host, ()) if a.family == socket.AF_INET), host)
    with suppress(KeyError, OSError), socket.socket(socket.AF_INET, socket.SOCK_DGRAM) as probe:
        probe.connect((os.environ["SLURM_LAUNCH_NODE_IPADDR"], 9))  # this picks a route, and sends nothing
        return probe.getsockname()[0]
    try:
        return socket.gethostbyname(socket.gethostname())
    except OSError:
        raise UserError(f"This node's name has no address. Set {HOST_VARIABLE} to one.") from None


def interface_of(address: str) -> str | None:
    return next((name for name, found in psutil.net_if_addrs().items() if address in [a.address for a in found]), None)


def publish(path: Path, host: str, port: int, launch: str | None) -> None:
    write_json(path, {"host": host, "port": port, "launch": launch, "node": socket.gethostname()})


def await_address(path: Path, launch: str, seconds: float, whose: str) -> tuple[str, int]:
    """What `publish` wrote in this launch. An earlier launch's file is passed over."""
    deadline = time.monotonic() + seconds
    while time.monotonic() < deadline:
        with suppress(OSError, ValueError, KeyError, TypeError):
            os.listdir(path.parent)  # or NFS would remember for a minute that the file is not there
            if (address := json.loads(path.read_text()))["launch"] == launch:
                if address["host"].startswith("127.") and address["node"] != socket.gethostname():
                    raise UserError(
                        f"{whose} is on {address['node']} at {address['host']}, which no other node can reach. Set "
                        f"{HOST_VARIABLE} to the nodes' network interface, such as eth0."
                    )
                return address["host"], address["port"]
        time.sleep(0.1)
    raise UserError(
        f"{whose} wrote no {path} within {seconds:g} s. Check its output, and that nodes share that folder."
    )
