"""Rollouts that wait to be trained on, and which step each of them goes to. Nothing here depends on timing."""

from dataclasses import asdict, dataclass, field
from typing import Any

from aligner.rollouts.rollout import Rollout


@dataclass
class StepPlan:
    """The ids of a step's rollouts. They are settled when the step is requested, before the rollouts exist."""

    ids: list[int] = field(default_factory=list)  # of those that it trains on, or that dynamic sampling drops
    generated: list[int] = field(default_factory=list)  # of those generated for it, of which later steps may get some

    @property
    def all_ids(self) -> list[int]:
        return sorted({*self.ids, *self.generated})


@dataclass
class RolloutBuffer:
    """A batch leaves only after its update, so a step can be abandoned with nothing lost."""

    rollouts: dict[int, Rollout] = field(default_factory=dict)  # by id: those that have arrived
    plans: dict[int, StepPlan] = field(default_factory=dict)  # by step: those that are requested, and not finished
    surplus: list[int] = field(default_factory=list)  # the ids that are requested and in no plan yet, oldest first
    generated: int = 0  # how many rollouts were ever requested, which is also the next rollout's id
    refills: int = 0  # how many of the finished steps had rollouts generated for them

    @property
    def used(self) -> int:
        """How many rollouts have been trained on, or dropped by dynamic sampling."""
        return self.generated - len(self.surplus) - sum(len(plan.ids) for plan in self.plans.values())

    def assign(self, step: int, count: int, spare: int, available: int) -> None:
        """Give `step` that many more rollouts, or fewer if the `available` ids run out.

        If the surplus is too small, `count` new ones are generated, and `spare` more for later steps.
        """
        plan = self.plans.setdefault(step, StepPlan())
        if len(self.surplus) < count:
            new_ids = range(self.generated, min(self.generated + count + spare, available))
            plan.generated += new_ids
            self.surplus += new_ids
            self.generated += len(new_ids)
        self._give(step, self.surplus[:count])
        del self.surplus[:count]
        if not plan.ids:
            del self.plans[step]

    def move(self, count: int, source: int, target: int) -> list[int]:
        """Move up to `count` rollouts from one step to another. Returns their ids."""
        giver = self.plans[source]
        moved = giver.ids[:count]
        del giver.ids[:count]
        self._give(target, moved)
        if not giver.ids:
            del self.plans[source]
        return moved

    def finish(self, step: int) -> None:
        plan = self.plans.pop(step)
        self.refills += bool(plan.generated)
        for rollout_id in plan.ids:
            self.rollouts.pop(rollout_id, None)

    def drop_generated_ahead(self) -> None:
        """Their ids stay in the plans, so they are generated again."""
        for plan in self.plans.values():
            for rollout_id in plan.generated:
                self.rollouts.pop(rollout_id, None)

    def schedule(self) -> dict[str, Any]:
        """A copy of all but the rollouts, as JSON."""
        plans = {str(step): asdict(plan) for step, plan in self.plans.items()}
        return {"plans": plans, "surplus": list(self.surplus), "generated": self.generated, "refills": self.refills}

    def restore(self, rollouts: list[Rollout], schedule: dict[str, Any]) -> None:
        """A `schedule` needs only its two counts if no later step was requested."""
        self.generated = schedule["generated"]
        self.refills = schedule["refills"]
        self.rollouts = {rollout.id: rollout for rollout in rollouts if rollout.id < self.generated}
        self.plans = {int(step): StepPlan(**plan) for step, plan in schedule.get("plans", {}).items()}
        self.surplus = schedule.get("surplus", sorted(self.rollouts))

    def _give(self, step: int, ids: list[int]) -> None:
        """A later step must not list them as generated for it, since they are gone by the time that it starts."""
        taker = self.plans[step]
        taker.ids += ids
        for later in (plan for other_step, plan in self.plans.items() if other_step > step):
            taker.generated += sorted(set(later.generated).intersection(ids))
            later.generated = sorted(set(later.generated).difference(ids))
