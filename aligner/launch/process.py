"""One role as a child process."""

import os
import signal
import subprocess
import sys
import time
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path
from typing import Any

import psutil

from aligner.config.load import write_resolved
from aligner.config.schema import RewardConfig, RoleConfig
from aligner.errors import UserError
from aligner.launch.events import EVENTS_VARIABLE, SUPERVISOR_VARIABLE, EventReader
from aligner.launch.wiring import with_key

_COMMANDS = {"reward": "serve-reward", "critic": "serve-critic", "actor": "train-actor", "rm": "train-reward"}


def role_command(role: str, config_file: Path) -> list[str]:
    return [sys.executable, "-P", "-m", "aligner", _COMMANDS[role], "--resolved", str(config_file)]


class RoleProcess:
    def __init__(self, role: str, config: RoleConfig, scratch: Path) -> None:
        self.role, self.restarts = role, 0
        self.log = Path(config.exp_manager.explicit_log_dir) / "output.log"
        self.last_words: dict[str, Any] = {}  # its exit event
        self._config_file, self._events = scratch / f"{role}.json", EventReader(scratch / f"{role}.events")
        self._process: subprocess.Popen[bytes] | None = None
        self._config = config
        write_resolved(config, self._config_file)

    def start(self) -> None:
        self.last_words = {}
        command = role_command(self.role, self._config_file)
        environment = os.environ | {EVENTS_VARIABLE: str(self._events.path), SUPERVISOR_VARIABLE: str(os.getpid())}
        try:
            self.log.parent.mkdir(parents=True, exist_ok=True)
            output = self.log.open("a")
        except OSError as error:
            raise UserError(f"Cannot write {self.log} ({error.strerror}). Give another folder.") from None
        with output:  # in a session of its own, so that Ctrl-C reaches only the supervisor
            self._process = subprocess.Popen(
                command, stdin=subprocess.DEVNULL, stdout=output, stderr=output, env=environment, start_new_session=True
            )

    def restart(self) -> None:
        self.restarts += 1
        if not isinstance(self._config, RewardConfig):  # the run in its folder is now its own
            self._config = with_key(self._config, "exp_manager.resume_if_exists", True)
            write_resolved(self._config, self._config_file)
        self.start()

    def exit_code(self) -> int | None:
        return self._process.poll() if self._process else None

    def events(self) -> list[dict[str, Any]]:
        events = self._events.read()
        exits = [self.last_words, *(event for event in events if event["kind"] == "exit")]
        # A cause, rather than its echo in another rank.
        self.last_words = min(filter(None, exits), key=lambda event: event["retry"], default={})
        return events

    def signal(self, number: int) -> None:
        if self._process:
            self._process.send_signal(number)

    def family(self) -> list[psutil.Process]:
        if self._process and self._process.poll() is None:
            with suppress(psutil.Error):
                root = psutil.Process(self._process.pid)
                return [root, *root.children(recursive=True)]
        return []


def stop_all(roles: Iterable[RoleProcess], patience: float) -> None:
    """SIGTERM, and SIGKILL after `patience`. Triton's keepers then get a moment to clean up."""
    roles = list(roles)
    everyone = [process for role in roles for process in role.family()]
    for number, seconds in ((signal.SIGTERM, patience), (signal.SIGKILL, 5.0)):
        for role in roles:
            role.signal(number)
        deadline = time.monotonic() + seconds
        while any(map(_is_running, everyone)) and time.monotonic() < deadline:
            time.sleep(0.05)
    for process in filter(_is_running, everyone):
        with suppress(psutil.Error):
            process.kill()
    for role in roles:
        role.exit_code()


def _is_running(process: psutil.Process) -> bool:
    with suppress(psutil.Error):
        return process.is_running() and process.status() != psutil.STATUS_ZOMBIE
    return False
