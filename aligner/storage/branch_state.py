"""What both the actor and the critic do to get the first checkpoint of a branch."""

import logging
import shutil
import time
from collections.abc import Iterator, Mapping
from dataclasses import asdict, replace
from pathlib import Path
from typing import Any, TypeVar

from aligner.algorithm.schedule import RunPlan
from aligner.config.dotted_keys import leaf_keys
from aligner.config.value_checks import validate
from aligner.errors import UserError
from aligner.files import atomic_write
from aligner.rollouts.metrics import Metrics
from aligner.rollouts.rollout import Rollout
from aligner.storage.branch_point import BRANCH_KEY, BranchPoint
from aligner.storage.checkpoints import Checkpoint, CheckpointStore
from aligner.storage.dumps import read_rollouts
from aligner.storage.full_disk import check_space
from aligner.storage.metrics_reader import read_metrics

log = logging.getLogger(__name__)
Config = TypeVar("Config")
_PROGRESS_SECONDS = 30
_ROUNDING = 0.01  # of a gradient's norm


def starting_checkpoint(point: BranchPoint, role_folder: Path) -> Checkpoint | None:
    """The newest intact one that is not after the branch's step. None stands for the first weights."""
    checkpoint, _ = CheckpointStore(role_folder).newest(up_to=point.step)
    point.check_rebuild(checkpoint.step if checkpoint else 0)
    return checkpoint


def copy_checkpoint(checkpoint: Checkpoint, role_folder: Path) -> None:
    """It is no link, so that nothing which happens to one run's files can reach the other's."""
    target = CheckpointStore(role_folder).path(checkpoint.step)
    with atomic_write(target) as draft:
        size = sum(path.stat().st_size for path in checkpoint.path.rglob("*"))
        check_space(target.parent, size, f"the checkpoint of step {checkpoint.step}")
        shutil.copytree(checkpoint.path, draft, copy_function=shutil.copyfile)


def with_settings(config: Config, settings: Mapping[str, object]) -> Config:
    """`settings` are by dotted key. They are set together, since one alone may conflict with another key."""
    data = asdict(config)  # type: ignore[call-overload]
    for key in settings.keys() & leaf_keys(type(config)):
        *sections, name = key.split(".")
        section: dict[str, Any] = data
        for outer in sections:
            section = section[outer]
        section[name] = settings[key]
    return validate(type(config), data)


class Rebuild:
    """Gives a role the parent's batches, and compares what it computes from them with what the parent logged."""

    def __init__(self, point: BranchPoint, start: int, role: str) -> None:
        self._point = point
        self._start = start
        self._role = role
        self._logged = {int(row["step"]): row for row in read_metrics(point.folder)}
        self._has_history = True
        self._warned = False

    def batches(self) -> Iterator[tuple[int, list[Rollout], RunPlan]]:
        point = self._point
        origin = f"its checkpoint of step {self._start}" if self._start else "its first weights"
        log.info("Rebuilding the %s at %s, from %s and its dumps.", self._role, point, origin, extra={"about": "run"})
        names = ("model.ppo.num_rollout_samples", "trainer.ppo.num_inner_epochs", "model.seed")
        settings: list[Any] = [point.conditions[name] for name in names]
        plan = RunPlan(point.step * settings[0], *settings)
        reported_at = time.monotonic()
        for step in range(self._start + 1, point.step + 1):
            rollouts, metadata = read_rollouts(point.dumps.path(step))
            self._has_history = "schedule" in metadata  # the first release wrote neither that nor a run's changes
            yield step, rollouts, replace(plan, rollouts=metadata.get("planned_rollouts", plan.rollouts))
            if time.monotonic() - reported_at > _PROGRESS_SECONDS:
                reported_at = time.monotonic()
                log.info("The %s is rebuilt up to step %d of %d.", self._role, step, point.step, extra={"about": "run"})

    def compare(self, step: int, metrics: Metrics) -> None:
        logged = self._logged.get(step, {})
        for name in (f"{self._role}/lr", f"{self._role}/grad_norm"):
            if name not in metrics or name not in logged:
                continue
            ours = metrics[name]
            theirs = logged[name]
            difference = abs(ours - theirs) / max(abs(ours), abs(theirs), 1e-12)
            if difference < 1e-6:  # the critic's figures were sent in float32
                continue
            found = f"in step {step}, {name} is {ours:.6g}, and the parent logged {theirs:.6g}"
            if name.endswith("/lr") or (difference > _ROUNDING and not self._has_history):
                raise UserError(
                    f"{BRANCH_KEY}: {self._point} cannot be rebuilt: {found}. Its settings or its schedule changed on "
                    "the way. Choose a step that has a checkpoint."
                )
            if not self._warned:
                self._warned = True
                log.warning(
                    "The rebuilt %s is not the parent's to the bit: %s. Other devices, threads or micro-batches round "
                    "differently.",
                    self._role,
                    found,
                )
