"""Starts a role's process, and hands it what it needs. `aligner run` starts rank 0 so, and rank 0 the other ranks."""

import json
import os
import shutil
import subprocess
import sys
from dataclasses import asdict, dataclass, field
from functools import cache
from typing import IO

from aligner.config.resolved import to_json
from aligner.config.run import ProgramConfig
from aligner.launch.memory_files import create_memory_file, path_of
from aligner.launch.roles import Role
from aligner.signals import die_with_parent

_HANDOVER_VARIABLE = "ALIGNER_HANDOVER"
# Each aligned allocation leaves slivers in malloc's cache of small blocks, which keep freed tensors from merging. A
# role that trains on a CPU is a tenth smaller without that cache, which can be turned off only when a process starts.
_MALLOC_SETTINGS = {"GLIBC_TUNABLES": "glibc.malloc.tcache_count=0"}


@dataclass(frozen=True)
class Handover:
    """What a process gets from the aligner process that started it. Most are descriptors of memory files."""

    parent_pid: int = field(default_factory=os.getpid)
    events: int | None = None  # under `aligner run`: see events.py
    gate: int | None = None  # under `aligner run`: see gate.py
    peers: dict[str, int] = field(default_factory=dict)  # the configs of the roles that the driver checks
    rendezvous: int | None = None  # for a rank: where the ranks meet
    launched_at: float | None = None  # on the monotonic clock; None for the start of the parent's process

    def descriptors(self) -> list[int]:
        named = [self.events, self.gate, self.rendezvous, *self.peers.values()]
        return [descriptor for descriptor in named if descriptor is not None]


@cache
def received_handover() -> Handover | None:
    """None in a process that was started by hand or by a launcher. This process's own children do not inherit it."""
    text = os.environ.pop(_HANDOVER_VARIABLE, None)
    return Handover(**json.loads(text)) if text else None


def config_file(config: ProgramConfig) -> int:
    """A memory file that `read_resolved` reads."""
    return create_memory_file(to_json(config).encode())


def spawn_role(
    role: Role,
    config: ProgramConfig,
    handover: Handover,
    output: IO[str] | None = None,
    variables: dict[str, str] | None = None,
) -> subprocess.Popen[bytes]:
    """The process is killed when the calling thread ends, even if it froze before its first line of Python."""
    trains_on_cpu = role.trains and (config.trainer.accelerator == "cpu" or not shutil.which("nvidia-smi"))
    defaults = _MALLOC_SETTINGS if trains_on_cpu else {}
    resolved = config_file(config)
    try:
        return subprocess.Popen(
            [sys.executable, "-P", "-m", "aligner", role.command, "--resolved", str(path_of(resolved))],
            stdin=subprocess.DEVNULL,
            stdout=output,
            stderr=output,
            env=defaults | os.environ | (variables or {}) | {_HANDOVER_VARIABLE: json.dumps(asdict(handover))},
            pass_fds=[resolved, *handover.descriptors()],
            preexec_fn=die_with_parent,
            start_new_session=True,  # so that Ctrl-C reaches only the parent
        )
    finally:
        os.close(resolved)
