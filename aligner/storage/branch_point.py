"""The step of another run at which a branch starts, and what its state can be rebuilt from. Nothing here writes."""

import logging
import re
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from aligner.config.sections import BranchingExpManagerConfig
from aligner.errors import UserError
from aligner.storage.checkpoints import CheckpointStore
from aligner.storage.dumps import DamagedDump, RolloutDumps, read_metadata
from aligner.storage.metrics_reader import read_metrics
from aligner.storage.run_record import Parent, RunRecord, read_run_record

log = logging.getLogger(__name__)
BRANCH_KEY = "exp_manager.resume_from_checkpoint"
_NO_PART_IN_TRAINING = ("model.ppo.validation.",)


@dataclass(frozen=True)
class BranchPoint:
    folder: Path  # of the parent's actor
    record: RunRecord
    step: int

    def __str__(self) -> str:
        return f"step {self.step} of {self.folder}"

    @property
    def parent(self) -> Parent:
        return Parent(self.record.run, str(self.folder.absolute()), self.step)

    @property
    def conditions(self) -> dict[str, object]:
        """The settings and inputs under which the parent took this step."""
        return self.record.conditions_in(self.step)

    @property
    def dumps(self) -> RolloutDumps:
        return RolloutDumps(self.folder / "rollouts")

    def critic_folder(self) -> Path:
        folder = self.folder.resolve().with_name("critic")
        if not (folder / "run.json").is_file():
            raise UserError(
                f"{BRANCH_KEY}: the branch needs the parent's critic, and there is none in {folder}. If the parent "
                "had one, move or link its exp_manager.explicit_log_dir there."
            )
        return folder

    def newest_checkpoint(self, role_folder: Path) -> int:
        """The step from which that role would rebuild, going by the manifests. 0 stands for the first weights."""
        return max((step for step in CheckpointStore(role_folder).resumable_steps() if step <= self.step), default=0)

    def check_rebuild(self, start: int) -> None:
        """Refuse unless the parent took all the steps after `start` alike, and still has their dumps."""
        if start == self.step:
            return
        origin = f"its checkpoint of step {start}" if start else "its first weights"
        subject = f"{BRANCH_KEY}: {self} has no checkpoint, and cannot be rebuilt from {origin}"
        kept = ", ".join(map(str, CheckpointStore(self.folder).resumable_steps())) or "none"
        remedy = f"Choose another exp_manager.resume_from_step. The steps with a whole checkpoint are: {kept}."
        for change in self.record.changes:
            names = [n for n in change.before if n in self.record.settings and not n.startswith(_NO_PART_IN_TRAINING)]
            if names and start < change.step < self.step:
                raise UserError(f"{subject}: {', '.join(names)} changed after step {change.step}. {remedy}")
        planned = {}
        for step in range(start + 1, self.step + 1):
            try:
                planned[step] = read_metadata(self.dumps.path(step)).get("planned_rollouts")
            except DamagedDump as problem:
                raise UserError(f"{subject}: {self._why_no_dump(step, problem)} {remedy}") from None
            if planned[step] != planned[start + 1] and self._learning_rate_decays():
                raise UserError(
                    f"{subject}: its learning-rate schedule changed after step {step - 1}, with trainer.ppo.max_steps "
                    f"or max_epochs. {remedy}"
                )

    def warn_of_other_schedule(self, planned_rollouts: int) -> None:
        """A branch that is only meant to be shorter than its parent also gets other learning rates."""
        with suppress(DamagedDump):
            parents = read_metadata(self.dumps.path(self.step)).get("planned_rollouts", planned_rollouts)
            if parents != planned_rollouts and self._learning_rate_decays():
                log.warning(
                    "The branch's learning-rate schedule spans %d rollouts, and its parent's spanned %d at step %d. "
                    "So their rates differ from there on. trainer.ppo.max_steps and max_epochs set the span.",
                    planned_rollouts,
                    parents,
                    self.step,
                )

    def _why_no_dump(self, step: int, problem: DamagedDump) -> str:
        if self.dumps.path(step).exists():
            return str(problem)
        if (grandparent := self.record.parent) and step <= grandparent.step:
            return f"it is a branch itself, and the dumps up to step {grandparent.step} are in {grandparent.folder}."
        return f"the dump of step {step} was pruned (exp_manager.keep_dumps) or deleted."

    def _learning_rate_decays(self) -> bool:
        names = ("model.optim.sched.name", "critic.model.optim.sched.name")
        return any(self.conditions.get(name, "Constant") != "Constant" for name in names)


def pending_branch(manager: BranchingExpManagerConfig) -> BranchPoint | None:
    """None if the role's run is no branch, or has a checkpoint of its own, after which it needs no parent."""
    if manager.resume_from_checkpoint is None:
        return None
    folder = Path(manager.explicit_log_dir)
    record = read_run_record(folder)
    if record and record.parent and CheckpointStore(folder).resumable_steps():
        _check_same_point(manager, folder, record.parent)
        return None
    started = CheckpointStore(folder).steps() or any(row["step"] > 0 for row in read_metrics(folder))
    if record and not record.parent and (started or record.finished_step is not None):
        raise UserError(
            f"{BRANCH_KEY} starts a new run, and {folder} holds a run already. Give the branch a new run_dir. To "
            f"resume the run that is there, leave {BRANCH_KEY} out."
        )
    if record and record.parent:
        _check_same_point(manager, folder, record.parent)
        return _open(manager.resume_from_checkpoint, record.parent.step)
    return _open(manager.resume_from_checkpoint, manager.resume_from_step)


def _check_same_point(manager: BranchingExpManagerConfig, folder: Path, parent: Parent) -> None:
    """The parent may have been moved or deleted since."""
    parent_folder, named_step = _locate(manager.resume_from_checkpoint or "")
    record = read_run_record(parent_folder)
    if (record and record.run != parent.run) or (manager.resume_from_step or named_step or parent.step) != parent.step:
        raise UserError(
            f"{folder} holds a branch from step {parent.step} of {parent.folder}, and {BRANCH_KEY} and "
            "resume_from_step now name another. Set them back, or give a new run_dir."
        )


def _locate(name: str) -> tuple[Path, int | None]:
    """The actor's folder, from a run_dir, a role's folder or a checkpoint. A checkpoint also names its step."""
    path = Path(name).expanduser()
    step = None
    if (match := re.fullmatch(r"step_(\d+)", path.name)) and path.parent.name == "checkpoints":
        step = int(match[1])
        path = path.parent.parent
    if path.name == "critic" and not (path / "actor").is_dir():
        path = path.parent
    return path / "actor" if (path / "actor").is_dir() else path, step


def _open(name: str, wanted_step: int | None) -> BranchPoint:
    folder, named_step = _locate(name)
    record = read_run_record(folder)
    if record is None or "model.ppo.ratio_eps" not in record.settings:
        raise UserError(f"{BRANCH_KEY}={name} holds no run of an actor. Give the run_dir of an earlier run.")
    record.check_weights_were_saved(folder)
    if None not in (wanted_step, named_step) and wanted_step != named_step:
        raise UserError(f"exp_manager.resume_from_step={wanted_step}, and {BRANCH_KEY} names step {named_step}.")
    checkpoints = CheckpointStore(folder).resumable_steps()
    last_step = max([0, *checkpoints, *(int(row["step"]) for row in read_metrics(folder)[-1:])])
    step = wanted_step or named_step or max(checkpoints, default=last_step)
    if not last_step:
        raise UserError(f"{BRANCH_KEY}={name}: that run has taken no step. Leave the key out.")
    if step > last_step:
        raise UserError(f"exp_manager.resume_from_step={step}: the run in {folder} has taken only {last_step} steps.")
    return BranchPoint(folder, record, step)
