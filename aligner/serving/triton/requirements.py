"""What Triton needs of a machine. A server checks this before it loads any weights."""

import os
import shutil
import sys
from importlib import metadata
from pathlib import Path

from aligner.errors import UserError
from aligner.serving.triton.scratch import SHARED_MEMORY_DIR

_SHARED_MEMORY_PER_ENDPOINT = 8 * 2**20  # Triton starts with 4 MiB, and the front end keeps it from growing far
_ENDPOINTS = {"reward": 1, "critic": 3}
_REMEDY = "Delete files there, or enlarge it: `docker run --shm-size=1g`, or `mount -o remount,size=1g /dev/shm`."


def numpy_for_triton() -> Path | None:
    """The folder with the numpy 1 that Triton's own Python process must import, or None if ours will do.

    With numpy 2, that process turns every tensor of a reply into an empty one. The rest of PyTriton works with both.
    """
    version = metadata.version("numpy")
    if version.startswith("1."):
        return None
    folder = Path(sys.prefix, "triton-numpy")
    if not (folder / "numpy").is_dir():
        raise UserError(
            f"Triton needs numpy 1, and this environment has {version}. Give Triton a copy of its own: "
            f"pip install --target {folder} 'numpy<2'"
        )
    return folder


def check_triton_can_serve(*roles: str) -> None:
    """Check that the servers among these roles can start, and fit together in shared memory."""
    servers = [role for role in roles if role in _ENDPOINTS]
    if not servers:
        return
    numpy_for_triton()
    needed = sum(_ENDPOINTS[role] for role in servers) * _SHARED_MEMORY_PER_ENDPOINT
    if not os.access(SHARED_MEMORY_DIR, os.W_OK):
        raise UserError(f"Triton needs {SHARED_MEMORY_DIR}, which is missing or read-only. Mount a tmpfs there.")
    usage = shutil.disk_usage(SHARED_MEMORY_DIR)
    if usage.total and usage.free < needed:  # a tmpfs with no limit reports a size of 0
        raise UserError(
            f"{SHARED_MEMORY_DIR} has {usage.free / 2**20:.1f} MiB free, and Triton needs {needed // 2**20} MiB for "
            f"the {' and the '.join(servers)} server. {_REMEDY}"
        )
