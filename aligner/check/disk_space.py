"""Checks that a run's checkpoints and final models will fit on disk."""

import logging
import shutil
from collections import Counter
from collections.abc import Mapping
from pathlib import Path

from rich.filesize import decimal

from aligner.check.estimate import disk_bytes
from aligner.check.workload import Workload
from aligner.config.actor import ActorConfig
from aligner.config.critic import CriticConfig
from aligner.config.run import RoleConfig
from aligner.errors import UserError
from aligner.models.model_files import ModelFiles

log = logging.getLogger(__name__)


def check_disk_space(
    actor: ActorConfig, roles: Mapping[str, RoleConfig], files: Mapping[str, ModelFiles], workload: Workload
) -> None:
    """The dumps are left out: their estimate is only an upper bound, which is no reason to refuse a run."""
    if actor.trainer.ppo.validate_only:
        return
    # The roles may write to the same file system or to different ones, so both are keyed by its device number.
    needed: Counter[int] = Counter()
    folders: dict[int, Path] = {}
    for role in ("actor", "critic"):
        config = roles.get(role)
        if role not in files or not isinstance(config, ActorConfig | CriticConfig):
            continue
        log_dir = Path(config.exp_manager.explicit_log_dir).absolute()
        already_saved = sum(path.stat().st_size for path in log_dir.glob("checkpoints/**/*") if path.is_file())
        existing_folder = next(path for path in (log_dir, *log_dir.parents) if path.is_dir())
        file_system = existing_folder.stat().st_dev
        folders[file_system] = existing_folder
        needed[file_system] += max(0, disk_bytes(config, files[role], actor, workload) - already_saved)

    for file_system, folder in folders.items():
        free = shutil.disk_usage(folder).free
        if needed[file_system] <= free:
            continue
        problem = (
            f"The run's checkpoints and models need {decimal(needed[file_system])}, and {folder} has {decimal(free)} "
            f"free. Free {decimal(needed[file_system] - free)} more"
        )
        if not Path(actor.exp_manager.explicit_log_dir, "run.json").exists():
            raise UserError(f"{problem}, give another folder, or set trainer.ppo.save_interval=0.")
        # A role may be restarted while the disk is full for a moment. Its writes will wait for space.
        log.warning("%s.", problem)
