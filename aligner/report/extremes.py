"""Finds a run's best and worst rollouts. It reads every dump, but only the columns that rank them."""

from dataclasses import dataclass
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from aligner.rollouts.rollout import Rollout
from aligner.storage.dumps import RolloutDumps


@dataclass(frozen=True)
class Extreme:
    rollouts: list[tuple[int, Rollout]]  # with their steps, the most extreme first. In a tie, the latest come first
    ties: int  # how many of the run's rollouts score exactly as the first of those


@dataclass(frozen=True)
class RunExtremes:
    best: Extreme
    worst: Extreme
    steps: list[int]  # of the dumps that were searched
    ranked: int  # how many rollouts in them have a score


def find_extremes(dumps: RolloutDumps, by_reward: bool, count: int) -> RunExtremes | None:
    """Unless `by_reward`, the best is the one with the lowest KL per token. None if no rollout has a score."""
    by_step = {}
    for step in dumps.steps():
        try:
            by_step[step] = _rewards(dumps.path(step)) if by_reward else _closeness(dumps.path(step))
        except (OSError, pa.ArrowException, KeyError, TypeError, ValueError):
            dumps.read_if_whole(step)  # names the dump if it is damaged. A run in progress may have just pruned it
    if not by_step:
        return None
    scores = np.concatenate(list(by_step.values()))
    steps = np.repeat(list(by_step), [len(step_scores) for step_scores in by_step.values()])
    ranked = np.flatnonzero(~np.isnan(scores))[::-1]
    if not len(ranked):
        return None

    def extreme(sign: int) -> Extreme:
        order = ranked[np.argsort(sign * scores[ranked], kind="stable")[:count]]
        batches = {step: dumps.read_if_whole(step) for step in set(steps[order].tolist())}
        rollouts = []
        for position in order:
            step = int(steps[position])
            if batch := batches[step]:
                rollouts.append((step, batch[position - np.searchsorted(steps, step)]))
        return Extreme(rollouts, ties=int((scores == scores[order[0]]).sum()))

    return RunExtremes(best=extreme(-1), worst=extreme(1), steps=list(by_step), ranked=len(ranked))


def _rewards(path: Path) -> np.ndarray:
    """NaN where no reward function applied, which a dump stores as a reward of 0 with an empty map of parts."""
    table = _read_columns(path, ["reward", "reward_parts"])
    rewards = table["reward"].to_numpy().astype(np.float64)
    if "reward_parts" in table.column_names:
        parts = table["reward_parts"].combine_chunks()
        is_empty = np.diff(parts.offsets.to_numpy()) == 0
        rewards[is_empty & parts.is_valid().to_numpy(zero_copy_only=False)] = np.nan
    return rewards


def _closeness(path: Path) -> np.ndarray:
    """Minus the KL per sampled token. NaN where there is no reference."""
    table = _read_columns(path, ["logprobs", "ref_logprobs", "mask"])
    columns = {name: table[name].to_numpy() for name in table.column_names}
    scores = np.full(len(table), np.nan)
    for row, (own, reference) in enumerate(zip(columns["logprobs"], columns["ref_logprobs"], strict=True)):
        sampled = columns["mask"][row] if "mask" in columns else np.ones(len(own), bool)
        if len(reference) and sampled.any():
            scores[row] = (reference - own)[sampled].mean(dtype=np.float64)
    return scores


def _read_columns(path: Path, names: list[str]) -> pa.Table:
    """A column that the dump lacks is left out."""
    with path.open("rb") as file:
        return pq.ParquetFile(file, page_checksum_verification=True).read(names, use_threads=False)
