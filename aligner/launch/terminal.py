"""Output that may lose its reader: a closed terminal or pipe must not end a run, nor cut its last save short."""

import os
import sys
from typing import Any, TextIO

from aligner.errors import AlignerError, Paused, printable


class Forgiving:
    """A stream that goes to /dev/null once writing to it fails."""

    def __init__(self, stream: TextIO) -> None:
        self._stream = stream

    def __getattr__(self, name: str) -> Any:
        return getattr(self._stream, name)

    def write(self, text: str) -> int:
        try:
            encoding = self._stream.encoding or "utf-8"
            self._stream.write(text.encode(encoding, "backslashreplace").decode(encoding))
            self._stream.flush()
        except OSError:
            os.dup2(os.open(os.devnull, os.O_WRONLY), self._stream.fileno())
        return len(text)


def report(error: AlignerError) -> None:
    label = "" if isinstance(error, Paused) else "error: "
    Forgiving(sys.stderr).write("".join(f"{label}{line}\n" for line in printable(str(error)).split("\n")))
