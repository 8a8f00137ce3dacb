"""status.json: how the last launch of a run ended, and how far it was meant to go. No resume depends on it."""

import json
import socket
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import asdict, dataclass, replace
from pathlib import Path
from typing import Literal

import psutil

from aligner.errors import AlignerError, Paused, first_line
from aligner.files import write_json
from aligner.storage.run_record import read_run_record

_FILE = "status.json"
# `stopped` is a run that was killed, and so could not say why. `unfinished` is one of which nothing more is known: it
# has no status.json, or it runs or ran on another machine.
RunState = Literal["running", "finished", "paused", "failed", "stopped", "unfinished"]


@dataclass(frozen=True)
class RunStatus:
    state: RunState
    last_step: int | None = None  # at which the run is meant to end
    message: str = ""  # why it paused, failed or ended early


def read_status(folder: Path) -> RunStatus:
    stored, process = _read(folder)
    record = read_run_record(folder)
    if record and record.finished_step is not None:
        return RunStatus("finished", record.finished_step, stored.message if stored.state == "finished" else "")
    if stored.state not in ("running", "finished"):
        return stored
    if process[0] != socket.gethostname():
        return RunStatus("unfinished", stored.last_step)
    return RunStatus("running" if process == _process_identity(process[1]) else "stopped", stored.last_step)


def status_bytes(folder: Path) -> bytes:
    """They differ after every launch that has begun to train or to evaluate."""
    try:
        return (folder / _FILE).read_bytes()
    except OSError:
        return b""


def write_status(folder: Path, status: RunStatus) -> None:
    with suppress(AlignerError):  # the disk may be full
        write_json(folder / _FILE, asdict(status) | {"process": _process_identity(psutil.Process().pid)})


@contextmanager
def status_kept(folder: Path, last_step: int) -> Iterator[None]:
    """Mark the run as running, and as paused or failed if the block raises."""
    write_status(folder, RunStatus("running", last_step))
    try:
        yield
    except (Exception, KeyboardInterrupt) as error:
        note_end(folder, error)
        raise


def note_end(folder: Path, error: BaseException) -> None:
    """Does nothing unless a launch has marked the run as running. So the first cause stays."""
    stored, _ = _read(folder)
    if stored.state == "running":
        state: RunState = "paused" if isinstance(error, Paused | KeyboardInterrupt) else "failed"
        message = str(error) if isinstance(error, AlignerError) else first_line(error)
        write_status(folder, replace(stored, state=state, message=message))


def _read(folder: Path) -> tuple[RunStatus, tuple[str, int, float]]:
    try:
        data = json.loads((folder / _FILE).read_text())
        host, pid, started = data["process"]
        return RunStatus(data["state"], data["last_step"], data["message"]), (host, pid, started)
    except (OSError, ValueError, KeyError, TypeError):
        return RunStatus("unfinished"), ("", 0, 0.0)


def _process_identity(pid: int) -> tuple[str, int, float]:
    """With the seconds from the machine's boot to its start, since a process id is used again."""
    started = -1.0
    with suppress(psutil.Error):
        process = psutil.Process(pid)
        if process.status() != psutil.STATUS_ZOMBIE:
            started = round(process.create_time() - psutil.boot_time(), 2)
    return socket.gethostname(), pid, started
