"""Shares one machine's cores and GPUs among the roles of `aligner run`."""

import shutil
import subprocess
import sys
from dataclasses import replace

from aligner.config.dotted_keys import with_key
from aligner.config.run import RoleConfig, with_shared_gpus_noted, works_alone
from aligner.launch.roles import RUN_ROLES


def share_machine(roles: dict[str, RoleConfig], cores: int, gpus: int) -> dict[str, RoleConfig]:
    """Fill in each role's threads and GPUs, unless the user has set them. The driver comes first in the result.

    A role that works while the others wait gets every core, and any other gets half. Each role takes the next
    GPUs that no role names or has been given. Once those run out, roles share the last ones.
    """
    placed = {}
    named = {gpu for config in roles.values() for gpu in config.trainer.device_ids or ()}
    unnamed = [gpu for gpu in range(gpus) if gpu not in named]
    next_gpu = 0
    for name in reversed(RUN_ROLES):
        if name not in roles:
            continue
        hardware = roles[name].trainer
        device_ids = hardware.device_ids
        if device_ids is None and hardware.devices <= gpus and hardware.accelerator != "cpu":
            first_gpu = max(0, min(next_gpu, len(unnamed) - hardware.devices))
            next_gpu = first_gpu + hardware.devices
            candidates = unnamed[first_gpu:] + [gpu for gpu in reversed(range(gpus)) if gpu in named]
            device_ids = sorted(candidates[: hardware.devices])
        fair_share = cores if works_alone(name, roles) else max(1, cores // 2)
        hardware = replace(hardware, threads=hardware.threads or fair_share, device_ids=device_ids)
        placed[name] = with_key(roles[name], "trainer", hardware)
    return with_shared_gpus_noted(placed)


def count_gpus() -> int:
    """The supervisor does not import torch, so it asks another process, and only if NVIDIA's tools are there."""
    if not shutil.which("nvidia-smi"):
        return 0
    command = [sys.executable, "-c", "import torch; print(torch.cuda.device_count())"]
    try:
        output = subprocess.run(command, capture_output=True, text=True, timeout=300, check=True).stdout
        return int(output.split()[-1])
    except (subprocess.SubprocessError, ValueError, IndexError):
        return 0
