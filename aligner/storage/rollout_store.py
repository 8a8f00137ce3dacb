"""All that a run has on disk of its training or its validation rollouts: the dumps, and what is pending."""

from collections.abc import Sequence
from pathlib import Path

from aligner.files import remove, remove_leftovers
from aligner.rollouts.rollout import Rollout
from aligner.storage.dumps import RolloutDumps
from aligner.storage.full_disk import SpaceWait
from aligner.storage.pending import PendingRollouts

PENDING_FOLDER = "pending"
DROPPED_FOLDER = "dropped"


class RolloutStore:
    def __init__(self, run_folder: Path, name: str, space: SpaceWait, is_validation: bool) -> None:
        self.dumps = RolloutDumps(run_folder / name)
        self.pending = PendingRollouts(run_folder / PENDING_FOLDER / name, space, is_validation)
        self._space = space
        self._is_validation = is_validation

    def generated(self, step: int, ids: Sequence[int]) -> dict[int, Rollout]:
        """Those of `ids`, which are requested during `step`, that an earlier launch has put on disk."""
        found = self.pending.generated(step, ids)
        if len(found) == len(ids) or self._is_validation:  # every validation has the same ids
            return found
        wanted = set(ids)
        for later_step in self._scored_steps():  # surplus rollouts, and those made ahead, are in later steps' dumps
            if later_step >= step and len(found) < len(ids):
                found |= {
                    rollout.id: rollout.as_generated() for rollout in self.scored(later_step) if rollout.id in wanted
                }
        return found

    def scored(self, step: int) -> list[Rollout]:
        """The rollouts of `step` that are stored with their rewards."""
        return self.dumps.read_if_whole(step) or []

    def write_dump(self, step: int, batch: Sequence[Rollout], metadata: dict[str, object] | None = None) -> None:
        self._space.retry(self.dumps.write, step, batch, metadata)

    def remove_dumps_before(self, step: int) -> None:
        self.dumps.remove_before(step)

    def remove_after(self, step: int, steps_ahead: int = 0) -> None:
        self.dumps.remove_after(step)
        remove_leftovers(self.dumps.folder)
        self.pending.remove_after(step, steps_ahead)

    def _scored_steps(self) -> list[int]:
        return self.dumps.steps()


class TrainingStore(RolloutStore):
    """It also holds the groups that dynamic sampling dropped. They are apart, so that a dump is what trained."""

    def __init__(self, run_folder: Path, space: SpaceWait) -> None:
        super().__init__(run_folder, "rollouts", space, is_validation=False)
        self.dropped = RolloutDumps(run_folder / DROPPED_FOLDER)

    def scored(self, step: int) -> list[Rollout]:
        return super().scored(step) + (self.dropped.read_if_whole(step) or [])

    def write_dropped(self, step: int, rollouts: Sequence[Rollout]) -> None:
        """Call it before `write_dump`. A step that dropped nothing has no file."""
        if rollouts:
            self._space.retry(self.dropped.write, step, rollouts)
        else:
            remove(self.dropped.path(step))

    def remove_dumps_before(self, step: int) -> None:
        super().remove_dumps_before(step)
        self.dropped.remove_before(step)

    def remove_after(self, step: int, steps_ahead: int = 0) -> None:
        super().remove_after(step, steps_ahead)
        self.dropped.remove_after(step)
        remove_leftovers(self.dropped.folder)

    def _scored_steps(self) -> list[int]:
        return sorted({*self.dumps.steps(), *self.dropped.steps()})
