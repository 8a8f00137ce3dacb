"""The signals that ask a role to stop, and the tie of a child to its parent."""

import ctypes
import signal
from typing import Any

# srun passes SIGUSR1 on, but kills its tasks at once on SIGTERM.
STOP_SIGNALS = (signal.SIGINT, signal.SIGTERM, signal.SIGUSR1)
_PR_SET_PDEATHSIG = 1


def on_stop(handler: Any) -> None:
    for number in STOP_SIGNALS:
        signal.signal(number, handler)


def die_with_parent() -> None:
    ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, signal.SIGKILL)
