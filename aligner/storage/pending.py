"""actor/pending/: generations and rewards, written as they arrive, so that a resume never makes them again."""

import hashlib
import json
import logging
import threading
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from weakref import WeakValueDictionary

import numpy as np

from aligner.config.environment import ENVIRONMENT_PART
from aligner.errors import first_line
from aligner.files import remove_leftovers, write_json
from aligner.rollouts.rollout import Rollout
from aligner.storage.dumps import read_if_whole, write_rollouts
from aligner.storage.full_disk import SpaceWait
from aligner.storage.step_files import StepFiles

log = logging.getLogger(__name__)
FORMAT_VERSION = 1


@dataclass(frozen=True)
class Reward:
    value: float
    truncated: bool  # whether the text was too long for the reward model, and was cut for it
    parts: dict[str, float] | None = None  # as in Rollout.reward_parts

    def plus_turn_rewards(self, rollout: Rollout) -> "Reward":
        if not len(rollout.turn_rewards):
            return self
        earned = float(rollout.turn_rewards.sum(dtype=np.float64))
        parts = {"server": self.value} if self.parts is None else self.parts
        total = float(np.float32(self.value + earned))  # as a dump holds it
        return Reward(total, self.truncated, parts | {ENVIRONMENT_PART: earned})


class StepRewards:
    """The rewards that have arrived for one step. Each belongs to a rollout's id and tokens together.

    Any thread may add to it.
    """

    def __init__(self, path: Path, space: SpaceWait, step: int, validation: bool) -> None:
        self.step = step
        self.validation = validation
        self._path = path
        self._space = space
        self._rewards = self._read()
        self._writing = threading.Lock()

    def cover(self, rollouts: Sequence[Rollout]) -> bool:
        return all(_key(rollout) in self._rewards for rollout in rollouts)

    def of(self, rollout: Rollout) -> Reward:
        return self._rewards[_key(rollout)]

    def applied_to(self, rollout: Rollout) -> Rollout:
        reward = self.of(rollout)
        return replace(rollout, reward=reward.value, reward_parts=reward.parts)

    def count_truncated(self, rollouts: Sequence[Rollout]) -> int:
        return sum(self.of(rollout).truncated for rollout in rollouts if self.cover([rollout]))

    def add(self, rollouts: Sequence[Rollout], rewards: Sequence[Reward]) -> None:
        """Take a server's rewards, and add each episode's own to them."""
        self._store(rollouts, [reward.plus_turn_rewards(r) for r, reward in zip(rollouts, rewards, strict=True)])

    def _store(self, rollouts: Sequence[Rollout], rewards: Sequence[Reward]) -> None:
        """They are on disk when this returns. A rollout that already has a reward keeps it."""
        arrived = {_key(rollout): reward for rollout, reward in zip(rollouts, rewards, strict=True)}
        with self._writing:
            merged = arrived | self._rewards
            stored = {key: vars(reward) for key, reward in merged.items()}
            self._space.retry(write_json, self._path, {"format_version": FORMAT_VERSION, "rewards": stored})
            self._rewards = merged

    def add_from_dumps(self, rollouts: Sequence[Rollout]) -> None:
        """Take the rewards of rollouts that an earlier launch scored and dumped."""
        if not self.cover(rollouts):
            rewards = [
                Reward(rollout.reward or 0.0, truncated=False, parts=rollout.reward_parts) for rollout in rollouts
            ]
            self._store(rollouts, rewards)

    def _read(self) -> dict[str, Reward]:
        if not self._path.exists():
            return {}
        try:
            stored = json.loads(self._path.read_text())["rewards"]
            return {key: Reward(row["value"], row["truncated"], row.get("parts")) for key, row in stored.items()}
        except (OSError, ValueError, KeyError, TypeError, AttributeError) as error:
            log.warning("%s is damaged (%s), so it is not used.", self._path, first_line(error))
            return {}


class PendingRollouts:
    """For training or for validation.

    A step has one file of rewards, for the rollouts that it uses. It also has a folder for the rollouts that were
    requested during it, with a file for each lot that arrived together.
    """

    def __init__(self, folder: Path, space: SpaceWait, is_validation: bool) -> None:
        self._folder = folder
        self._space = space
        self._is_validation = is_validation
        self._generations = StepFiles(folder, "")
        self._reward_files = StepFiles(folder, ".rewards.json")
        self._rewards_in_use: WeakValueDictionary[int, StepRewards] = WeakValueDictionary()
        self._damaged: list[Path] = []

    def generated(self, step: int, ids: Sequence[int]) -> dict[int, Rollout]:
        """Those of `ids` that were requested during `step` and are on disk."""
        found: dict[int, Rollout] = {}
        names = {path.name for path in self._generations.path(step).glob("*")}
        for first_id in ids:
            path = self._generation_path(step, first_id)
            if first_id not in found and path.name in names:
                found = {rollout.id: rollout for rollout in read_if_whole(path, self._damaged) or []} | found
        return {i: found[i] for i in ids if i in found}

    def all_generated(self) -> list[Rollout]:
        paths = sorted(self._folder.glob("step_*/from_*.parquet"))
        return [rollout for path in paths for rollout in read_if_whole(path, self._damaged) or []]

    def add_generation(self, step: int, rollouts: Sequence[Rollout]) -> None:
        self._space.retry(write_rollouts, self._generation_path(step, rollouts[0].id), rollouts, {})

    def rewards(self, step: int) -> StepRewards:
        """All who use a step's rewards at one time get the same object, so that none overwrites another's."""
        rewards = self._rewards_in_use.get(step)
        if rewards is None:
            rewards = StepRewards(self._reward_files.path(step), self._space, step, self._is_validation)
            self._rewards_in_use[step] = rewards
        return rewards

    def remove_generations_before(self, step: int) -> None:
        self._generations.remove_before(step)

    def remove_rewards_before(self, step: int) -> None:
        self._reward_files.remove_before(step)

    def remove_after(self, step: int, steps_ahead: int = 0) -> None:
        """The rewards of the next `steps_ahead` steps stay, as their rollouts were requested by `step`."""
        self._generations.remove_after(step)
        self._reward_files.remove_after(step + steps_ahead)
        if not self._rewards_in_use:  # otherwise a draft may be one that is being written
            remove_leftovers(self._folder)

    def upgrade(self) -> None:
        """Earlier versions kept a step's generations in step_N.parquet and in step_N.make_up/."""
        first_rounds, make_ups = StepFiles(self._folder, ".parquet"), StepFiles(self._folder, ".make_up")
        for step in make_ups.steps():
            make_ups.path(step).rename(self._generations.path(step))
        for step in first_rounds.steps():
            if rollouts := read_if_whole(first_rounds.path(step), self._damaged):
                self.add_generation(step, rollouts)
            first_rounds.path(step).unlink()

    def _generation_path(self, step: int, first_id: int) -> Path:
        return self._generations.path(step) / f"from_{first_id}.parquet"


def _key(rollout: Rollout) -> str:
    return f"{rollout.id}:{hashlib.sha256(rollout.tokens.tobytes()).hexdigest()[:16]}"
