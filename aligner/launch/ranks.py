"""Starts a role's other ranks, or joins those that torchrun started."""

import os
import signal
import subprocess
import sys
import tempfile
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import TYPE_CHECKING, Any

from aligner.config.layout import launched_ranks, layout_of
from aligner.config.load import write_resolved
from aligner.errors import ProcessDied, UserError
from aligner.launch.events import SUPERVISOR_VARIABLE
from aligner.launch.exits import end_process, scratch_folders
from aligner.launch.start_up import end_start_up

if TYPE_CHECKING:
    from aligner.backends.ranks import Ranks

_RENDEZVOUS_VARIABLE = "ALIGNER_RENDEZVOUS"


def is_follower() -> bool:
    return launched_ranks() is not None and int(os.environ["RANK"]) > 0


def follow(config: Any) -> None:
    ranks = _join(config, int(os.environ["RANK"]), os.environ.get(_RENDEZVOUS_VARIABLE, "env://"))
    for number in (signal.SIGINT, signal.SIGTERM):  # from now on rank 0 may need this rank for a save
        signal.signal(number, signal.SIG_IGN)
    end_start_up()
    ranks.follow()


@contextmanager
def leading(command: str, config: Any) -> Iterator["Ranks"]:
    size = layout_of(config).ranks
    if size == 1 or launched_ranks():
        ranks = _join(config, 0, "env://")
    else:
        os.environ.setdefault("GLOO_SOCKET_IFNAME", "lo")
        scratch = Path(tempfile.mkdtemp(prefix="aligner-ranks-"))
        scratch_folders.append(scratch)
        write_resolved(config, scratch / "config.json")
        for rank in range(1, size):
            _spawn(command, scratch, rank, size)
        ranks = _join(config, 0, f"file://{scratch}/store")
    try:
        yield ranks
    finally:
        ranks.dismiss()


def _spawn(command: str, scratch: Path, rank: int, size: int) -> None:
    place = {"RANK": rank, "LOCAL_RANK": rank, "WORLD_SIZE": size, "LOCAL_WORLD_SIZE": size}
    place |= {SUPERVISOR_VARIABLE: os.getpid()}
    environment = os.environ | {name: str(value) for name, value in place.items()}
    environment[_RENDEZVOUS_VARIABLE] = f"file://{scratch}/store"
    arguments = [sys.executable, "-P", "-m", "aligner", command, "--resolved", str(scratch / "config.json")]
    process = subprocess.Popen(arguments, stdin=subprocess.DEVNULL, env=environment, start_new_session=True)

    def watch() -> None:  # also before the ranks have met
        if (code := process.wait()) == UserError.exit_code:
            end_process(UserError(f"Rank {rank} refused its settings, for the reason above."))
        elif code:
            end_process(ProcessDied(f"Rank {rank} " + (f"was killed by signal {-code}." if code < 0 else "failed.")))

    threading.Thread(target=watch, daemon=True).start()


def _join(config: Any, rank: int, rendezvous: str) -> "Ranks":
    from aligner.backends.device import set_up
    from aligner.backends.ranks import Ranks
    from aligner.backends.world import World

    size = layout_of(config).ranks
    here = int(os.environ.get("LOCAL_WORLD_SIZE", 1)) if launched_ranks() else size
    compute = set_up(config.trainer, int(os.environ.get("LOCAL_RANK", 0)) if launched_ranks() else 0, here)
    return Ranks(World(compute)) if size == 1 else Ranks.join(compute, rank, size, rendezvous, end_process)
