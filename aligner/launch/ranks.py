"""Starts a role's other ranks, or joins those that a launcher started."""

import os
import signal
import socket
import subprocess
import tempfile
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from datetime import timedelta
from pathlib import Path
from typing import TYPE_CHECKING, Any

from aligner.config.layout import layout_of
from aligner.config.load import write_resolved
from aligner.errors import ProcessDied, UserError
from aligner.launch.events import SUPERVISOR_VARIABLE
from aligner.launch.exits import end_process, scratch_folders
from aligner.launch.placement import Place, await_address, interface_of, launched, node_address, publish
from aligner.launch.process import role_command
from aligner.launch.start_up import end_start_up
from aligner.signals import on_stop

if TYPE_CHECKING:
    from aligner.backends.ranks import Ranks

_RENDEZVOUS_VARIABLE = "ALIGNER_RENDEZVOUS"
_MEETING_SECONDS = 900


def follow(config: Any, place: Place) -> None:
    ranks = _join(config, place, os.environ.get(_RENDEZVOUS_VARIABLE))
    on_stop(signal.SIG_IGN)  # from now on rank 0 may need this rank for a save
    end_start_up()
    ranks.follow()


@contextmanager
def leading(role: str, config: Any) -> Iterator["Ranks"]:
    size, place, rendezvous = layout_of(config).ranks, launched(), None
    if size > 1 and place is None:
        os.environ.setdefault("GLOO_SOCKET_IFNAME", "lo")
        scratch = Path(tempfile.mkdtemp(prefix="aligner-ranks-"))
        scratch_folders.append(scratch)
        write_resolved(config, scratch / "config.json")
        rendezvous = f"file://{scratch}/store"
        for rank in range(1, size):
            _spawn(role_command(role, scratch / "config.json"), rendezvous, rank, size)
    ranks = _join(config, place or Place(0, size, 0, size, None), rendezvous)
    try:
        yield ranks
    finally:
        ranks.dismiss()


def _spawn(command: list[str], rendezvous: str, rank: int, size: int) -> None:
    place = {"RANK": rank, "LOCAL_RANK": rank, "WORLD_SIZE": size, "LOCAL_WORLD_SIZE": size}
    place |= {SUPERVISOR_VARIABLE: os.getpid()}
    environment = os.environ | {name: str(value) for name, value in place.items()} | {_RENDEZVOUS_VARIABLE: rendezvous}
    process = subprocess.Popen(command, stdin=subprocess.DEVNULL, env=environment, start_new_session=True)

    def watch() -> None:  # also before the ranks have met
        if (code := process.wait()) == UserError.exit_code:
            end_process(UserError(f"Rank {rank} refused its settings, for the reason above."))
        elif code:
            end_process(ProcessDied(f"Rank {rank} " + (f"was killed by signal {-code}." if code < 0 else "failed.")))

    threading.Thread(target=watch, daemon=True).start()


def _join(config: Any, place: Place, rendezvous: str | None) -> "Ranks":
    from aligner.backends.device import set_up
    from aligner.backends.ranks import Ranks
    from aligner.backends.world import World

    compute = set_up(config.trainer, place.local_rank, place.local_size)
    if place.size == 1:
        return Ranks(World(compute))
    meeting = rendezvous or ("env://" if place.launch is None else _store(config, place, place.launch))
    return Ranks.join(compute, place.rank, place.size, meeting, end_process)


def _store(config: Any, place: Place, launch: str) -> Any:
    """srun and mpirun give no address to meet at, so rank 0 takes a free port and writes it into the role's folder."""
    from torch.distributed import TCPStore

    host = "127.0.0.1" if place.local_size == place.size else node_address()
    if interface := interface_of(host):  # or gloo would go by the host name, which is often loopback
        os.environ.setdefault("GLOO_SOCKET_IFNAME", interface)
    path, timeout = Path(config.exp_manager.explicit_log_dir, ".ranks.json"), timedelta(seconds=_MEETING_SECONDS)
    if place.rank:
        return TCPStore(*await_address(path, launch, _MEETING_SECONDS, "Rank 0"), place.size, timeout=timeout)
    listener = socket.create_server((host, 0), backlog=4096)  # TCPStore alone would bind every interface
    port = listener.getsockname()[1]
    publish(path, host, port, launch)
    return TCPStore(host, port, place.size, True, timeout, master_listen_fd=listener.detach())
