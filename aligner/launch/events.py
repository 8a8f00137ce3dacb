"""How a role tells `aligner run` what the user should see: one JSON object per line, in a file of its own."""

import json
import logging
import os
from pathlib import Path
from typing import Any

# In a supervised role's environment.
EVENTS_VARIABLE = "ALIGNER_EVENTS_FILE"
SUPERVISOR_VARIABLE = "ALIGNER_SUPERVISOR_PID"


def emit(kind: str, **fields: Any) -> None:
    if path := os.environ.get(EVENTS_VARIABLE):
        try:
            with open(path, "a") as file:
                file.write(json.dumps({"kind": kind} | fields) + "\n")
        except OSError:
            pass  # the log has it too


class WarningForwarder(logging.Handler):
    """Also forwards notices: log lines that say, in `extra`, whom they are about."""

    def emit(self, record: logging.LogRecord) -> None:
        if record.levelno == logging.WARNING:
            emit("warning", message=record.getMessage())
        elif about := getattr(record, "about", None):
            emit("notice", message=record.getMessage(), about=about)


class EventReader:
    def __init__(self, path: Path) -> None:
        self.path, self._offset = path, 0
        path.touch()

    def read(self) -> list[dict[str, Any]]:
        """The events since the last call."""
        with self.path.open("rb") as file:
            file.seek(self._offset)
            whole, newline, _ = file.read().rpartition(b"\n")
        self._offset += len(whole) + len(newline)
        return [json.loads(line) for line in whole.splitlines()]
