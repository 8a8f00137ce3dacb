"""How a role's process ends."""

import os
import shutil
import sys
import threading
import traceback
from pathlib import Path
from typing import NoReturn

from aligner.errors import AlignerError, Paused, ProcessDied, first_line
from aligner.launch.events import emit
from aligner.launch.terminal import report

scratch_folders: list[Path] = []  # removed at the end
_ending = threading.RLock()


def end_process(error: BaseException | None) -> NoReturn:
    """At once and from any thread: PyTriton's threads would hold a normal exit up for ever."""
    _ending.acquire()  # the first cause is the one that is reported
    if isinstance(error, KeyboardInterrupt):
        error = Paused("Stopped. Run the same command to carry on from the last checkpoint.")
    try:
        if error is not None and not isinstance(error, AlignerError):
            if not isinstance(error, OSError):
                traceback.print_exception(error)
            error = AlignerError(f"{type(error).__name__}: {first_line(error)}")
        if error is not None:
            emit("exit", message=str(error), retry=isinstance(error, ProcessDied))
            report(error)
        for folder in scratch_folders:
            shutil.rmtree(folder, ignore_errors=True)
        sys.stdout.flush()
        sys.stderr.flush()
    finally:
        os._exit(0 if error is None else getattr(error, "exit_code", 1))
