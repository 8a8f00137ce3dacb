"""Starts a role's other ranks, or joins those that a launcher has started.

torch is imported inside the functions, so that rank 0 has started the other processes before it spends seconds on that.
"""

import os
import signal
import socket
import subprocess
import threading
import time
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext, suppress
from datetime import timedelta
from typing import TYPE_CHECKING

from aligner.config.layout import layout_of
from aligner.config.run import ProgramConfig, log_dir, runs_a_model
from aligner.errors import ProcessDied, UserError
from aligner.launch.addresses import HOST_VARIABLE, interface_of, node_address, publish_address, wait_for_address
from aligner.launch.exits import end_process
from aligner.launch.liveness import StallDetector, check_interval, describe_stall
from aligner.launch.memory_files import create_memory_file, path_of
from aligner.launch.placement import RankPlacement, placement_from_launcher
from aligner.launch.rank_ring import watching_previous_rank
from aligner.launch.role_folder import space_wait
from aligner.launch.roles import Role
from aligner.launch.spawn import Handover, received_handover, spawn_role
from aligner.launch.stall_monitor import own_monitor
from aligner.launch.start_up import end_start_up
from aligner.signals import on_stop_signal

if TYPE_CHECKING:
    from torch.distributed import TCPStore

    from aligner.distributed.ranks import Ranks

_RENDEZVOUS_SECONDS = 900


@contextmanager
def start_ranks(role: Role, config: ProgramConfig) -> Iterator["Ranks | None"]:
    """For rank 0. The other ranks follow its commands until the block ends. One process with no model gets None."""
    if not role.has_ranks or (layout_of(config).ranks == 1 and not runs_a_model(config)):
        yield None
        return
    size = layout_of(config).ranks
    placement = placement_from_launcher()
    store_file = None
    if placement is None:
        placement = RankPlacement(rank=0, size=size, local_rank=0, local_size=size, launch_id=None)
        if size > 1:
            store_file = _spawn_other_ranks(role, config, size)
    ranks = _join(config, placement, store_file)
    try:
        with _watching_ranks(ranks, config):
            yield ranks
    finally:
        ranks.stop_followers()


def follow_rank_0(config: ProgramConfig, placement: RankPlacement) -> None:
    """For every other rank. Returns when rank 0 is done."""
    handover = received_handover()
    ranks = _join(config, placement, handover.rendezvous if handover else None)
    on_stop_signal(signal.SIG_IGN)  # from now on, rank 0 may need this rank in order to save
    end_start_up()
    with _watching_ranks(ranks, config):
        ranks.follow()


def _watching_ranks(ranks: "Ranks", config: ProgramConfig) -> AbstractContextManager[None]:
    """Collective. Ranks that rank 0 started need nothing here, since rank 0 watches them."""
    placement = placement_from_launcher()
    if placement is None or placement.size == 1 or received_handover():
        return nullcontext()
    host = "127.0.0.1"
    with suppress(UserError):  # torchrun's ranks can meet without the node's address
        host = _rank_host(placement)
    return watching_previous_rank(ranks.world, host, own_monitor(config.trainer.stall_seconds))


def _rank_host(placement: RankPlacement) -> str:
    return "127.0.0.1" if placement.local_size == placement.size else node_address()


def _spawn_other_ranks(role: Role, config: ProgramConfig, size: int) -> int:
    """Start them on this machine, with the variables that torchrun would set. Returns the file in which they meet."""
    os.environ.setdefault("GLOO_SOCKET_IFNAME", "lo")
    store_file = create_memory_file()
    from_supervisor = received_handover()
    handover = Handover(events=from_supervisor.events if from_supervisor else None, rendezvous=store_file)
    pids = {}
    for rank in range(1, size):
        variables = {"RANK": str(rank), "LOCAL_RANK": str(rank), "WORLD_SIZE": str(size), "LOCAL_WORLD_SIZE": str(size)}
        process = spawn_role(role, config, handover, variables=variables)
        pids[rank] = process.pid
        threading.Thread(target=_end_if_rank_fails, args=(process, rank), daemon=True).start()
    threading.Thread(target=_end_if_rank_freezes, args=(pids, config.trainer.stall_seconds), daemon=True).start()
    return store_file


def _end_if_rank_fails(process: subprocess.Popen[bytes], rank: int) -> None:
    """This also covers the time before the ranks have met, when they cannot yet notice each other's death."""
    code = process.wait()
    if code == UserError.exit_code:
        end_process(UserError(f"Rank {rank} refused its settings, for the reason above."))
    if code < 0:
        end_process(ProcessDied(f"Rank {rank} was killed by signal {-code}."))
    if code > 0:
        end_process(ProcessDied(f"Rank {rank} failed."))


def _end_if_rank_freezes(pids: dict[int, int], stall_seconds: float) -> None:
    """`pids` is by rank. The frozen rank is killed when this process ends, as they all are."""
    detectors = {rank: StallDetector(pid, stall_seconds) for rank, pid in pids.items()}
    while True:
        for rank, detector in detectors.items():
            if detector.is_frozen():
                end_process(ProcessDied(f"Rank {rank} {describe_stall(stall_seconds)}."))
        time.sleep(check_interval(stall_seconds))


def _join(config: ProgramConfig, placement: RankPlacement, store_file: int | None) -> "Ranks":
    """`store_file` is the memory file in which the ranks meet. It is None if a launcher started them."""
    from aligner.distributed.device import set_up_device
    from aligner.distributed.ranks import Ranks
    from aligner.distributed.world import World

    compute = set_up_device(config.trainer, placement.local_rank, placement.local_size)
    if placement.size == 1:
        return Ranks(World(compute))
    if HOST_VARIABLE in os.environ and (interface := interface_of(_rank_host(placement))) and interface != "lo":
        os.environ.setdefault("GLOO_SOCKET_IFNAME", interface)
        os.environ.setdefault("NCCL_SOCKET_IFNAME", f"={interface}")  # without the =, it is a prefix of names
    rendezvous: str | TCPStore
    if store_file is not None:
        rendezvous = f"file://{path_of(store_file)}"
    elif placement.launch_id is None:
        rendezvous = "env://"
    else:
        rendezvous = _tcp_store(config, placement, placement.launch_id)
    return Ranks.join(compute, placement.rank, placement.size, rendezvous, end_process)


def _tcp_store(config: ProgramConfig, placement: RankPlacement, launch_id: str) -> "TCPStore":
    """srun and mpirun give no address to meet at, so rank 0 takes a free port and writes it to the role's folder."""
    from torch.distributed import TCPStore

    host = _rank_host(placement)
    if interface := interface_of(host):  # otherwise gloo goes by the host name, which often resolves to loopback
        os.environ.setdefault("GLOO_SOCKET_IFNAME", interface)
    address_file = log_dir(config) / ".ranks.json"
    timeout = timedelta(seconds=_RENDEZVOUS_SECONDS)
    if placement.rank > 0:
        address = wait_for_address(address_file, launch_id, _RENDEZVOUS_SECONDS, "Rank 0")
        return TCPStore(address.host, address.port, placement.size, timeout=timeout)
    listener = socket.create_server((host, 0), backlog=4096)  # TCPStore's own socket would bind every interface
    port = listener.getsockname()[1]
    space_wait(config).retry(publish_address, address_file, host, port, launch_id)
    return TCPStore(host, port, placement.size, is_master=True, timeout=timeout, master_listen_fd=listener.detach())
