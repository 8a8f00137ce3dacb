"""Writes each step's batch before the update, and reads it back when that step has to be trained again."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path

from aligner.algorithm.schedule import RunPlan
from aligner.rollouts.buffer import RolloutBuffer
from aligner.rollouts.rollout import Rollout
from aligner.storage.dumps import read_rollouts
from aligner.storage.rollout_store import RolloutStore


@dataclass(frozen=True)
class StepBatch:
    """All that a step's update depends on."""

    rollouts: Sequence[Rollout]  # with their rewards and advantages
    plan: RunPlan  # as it was when the step was first taken, so that extending a run changes no finished step


@dataclass(frozen=True)
class StepDumps:
    store: RolloutStore
    plan: RunPlan
    metadata: dict[str, object]
    buffer: RolloutBuffer  # its schedule lets a branch start from any step

    def path(self, step: int) -> Path:
        return self.store.dumps.path(step)

    def write(self, step: int, rollouts: Sequence[Rollout]) -> StepBatch:
        self.store.write_dump(step, rollouts, self.metadata | {"schedule": self.buffer.schedule()})
        return StepBatch(rollouts, self.plan)

    def read(self, step: int) -> StepBatch:
        """Raises DamagedDump."""
        rollouts, metadata = read_rollouts(self.path(step))
        return StepBatch(rollouts, replace(self.plan, rollouts=metadata.get("planned_rollouts", self.plan.rollouts)))

    def find(self, step: int, rollouts: Sequence[Rollout]) -> StepBatch | None:
        """The step's batch, if an earlier launch dumped it whole, and it is made of these rollouts."""
        dumped = self.store.dumps.read_if_whole(step) or []
        if [rollout.id for rollout in dumped] != [rollout.id for rollout in rollouts]:
            return None
        return self.read(step)
