"""Under `aligner run` the actor checks the whole run, while the servers import, and they load no weights before that.

The supervisor could check first, but importing transformers for it would add seconds to every launch.
"""

import os
import time
from pathlib import Path

from aligner.config.load import read_resolved
from aligner.config.schema import CriticConfig, RewardConfig, RoleConfig
from aligner.errors import AlignerError
from aligner.launch.events import EVENTS_VARIABLE

_SECONDS = 86_400  # the supervisor stops the servers if the check fails, so it may take its time


def supervised_peers() -> dict[str, RoleConfig]:
    """The configs of the servers that were started with this actor."""
    kinds: dict[str, type[RoleConfig]] = {"reward": RewardConfig, "critic": CriticConfig}
    paths = {role: scratch / f"{role}.json" for role in kinds} if (scratch := _scratch()) else {}
    return {role: read_resolved(kinds[role], path) for role, path in paths.items() if path.exists()}


def open_gate() -> None:
    if scratch := _scratch():
        (scratch / "checked").touch()


def await_gate() -> None:
    deadline = time.monotonic() + _SECONDS
    while (scratch := _scratch()) and not (scratch / "checked").exists():
        if time.monotonic() > deadline:
            raise AlignerError("The actor never finished checking the run. See its log.")
        time.sleep(0.02)


def _scratch() -> Path | None:
    return Path(events).parent if (events := os.environ.get(EVENTS_VARIABLE)) else None
