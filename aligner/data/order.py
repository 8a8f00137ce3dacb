"""Decides which prompt each rollout answers."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

_SHUFFLE_STREAM = 1  # each use of the seed has its own random stream


@dataclass(frozen=True)
class MixturePart:
    indices: range  # of its prompts
    weight: float


def prompts_per_epoch(mixture: Sequence[MixturePart]) -> list[int]:
    """How many each part gives. An epoch has as many as all the parts hold, and at least one from each."""
    weights = np.array([part.weight for part in mixture])
    exact = weights / weights.sum() * sum(len(part.indices) for part in mixture)
    counts = np.maximum(1, np.floor(exact).astype(int))
    while difference := round(exact.sum()) - counts.sum():
        if difference > 0:
            counts[np.argmax(exact - counts)] += 1
        else:
            counts[np.argmin(np.where(counts > 1, exact - counts, np.inf))] -= 1
    return counts.tolist()


class PromptOrder:
    """Maps a rollout's id to a prompt's index. Each epoch is a seeded shuffle of all the prompts.

    In a weighted mixture the parts take turns, so that every step has their shares. Each part goes through shuffles of
    its own, and repeats no prompt before it has given them all.

    The index depends on nothing but the id, so a checkpoint needs no state from here.
    """

    def __init__(self, prompts: int, rollouts_per_prompt: int, seed: int, mixture: Sequence[MixturePart] = ()) -> None:
        self._prompts = prompts
        self._rollouts_per_prompt = rollouts_per_prompt
        self._seed = seed
        self._mixture = mixture
        self._cached_epoch: int | None = None
        self._indices = np.empty(0, dtype=np.int64)

    def __getitem__(self, rollout_id: int) -> int:
        epoch, position = divmod(rollout_id // self._rollouts_per_prompt, self._prompts)
        if epoch != self._cached_epoch:
            self._indices = self._mixed(epoch) if self._mixture else self._shuffle(self._prompts, epoch)
            self._cached_epoch = epoch
        return int(self._indices[position])

    def _mixed(self, epoch: int) -> np.ndarray:
        indices = []
        times = []  # at which each prompt is due, as a share of the epoch
        for number, (part, count) in enumerate(zip(self._mixture, prompts_per_epoch(self._mixture), strict=True)):
            size = len(part.indices)
            first_pass, offset = divmod(epoch * count, size)
            passes = range(first_pass, first_pass + (offset + count - 1) // size + 1)
            shuffles = np.concatenate([self._shuffle(size, own_pass, number + 1) for own_pass in passes])
            indices.append(part.indices.start + shuffles[offset : offset + count])
            times.append((np.arange(count) + 0.5) / count)
        return np.concatenate(indices)[np.argsort(np.concatenate(times), kind="stable")]

    def _shuffle(self, size: int, *stream: int) -> np.ndarray:
        return np.random.default_rng([self._seed, _SHUFFLE_STREAM, *stream]).permutation(size)
