"""Chooses the rollouts that the page's browser offers. Each choice says what it is a sample of."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from statistics import fmean
from typing import TypedDict, TypeVar

import numpy as np

from aligner.errors import counted
from aligner.report.extremes import find_extremes
from aligner.report.rollout_card import RolloutCard, card_size, load_tokenizer, rollout_card
from aligner.report.rollout_text import best_first
from aligner.report.run_view import RunView
from aligner.rollouts.rollout import Rollout
from aligner.rollouts.summarize import has_rewards

T = TypeVar("T")
_EXTREMES = 5
_MAX_STEPS = 50
_MIN_STEPS = 3
_WANTED_PER_STEP = 4  # fewer steps are offered, rather than fewer of each step's rollouts than this
_MAX_PER_STEP = 32
_VALIDATION_SHARE = 0.2  # of a training run's tokens


class RolloutChoice(TypedDict):
    key: str
    label: str
    note: str
    cards: list[RolloutCard]


class BrowserData(TypedDict):
    """scripts/rollout_browser.js reads these keys."""

    note: str
    choices: list[RolloutChoice]


def browser_data(run: RunView, max_tokens: int) -> BrowserData:
    """`max_tokens` is roughly how many the page may hold of this run, besides its best and worst rollouts."""
    chooser = _RolloutChooser(run)
    steps = run.dumps.steps()
    validation_tokens = _VALIDATION_SHARE * max_tokens if steps else max_tokens
    step_choices = list(chooser.steps(steps, max_tokens - validation_tokens))
    choices = [*chooser.extremes(), *step_choices, *chooser.last_validation(validation_tokens)]
    notes = []
    if len(step_choices) < len(steps):
        notes.append(
            f"A sample of {len(step_choices)} of the {len(steps):,} steps that have dumps is offered. "
            "`aligner rollouts RUN --step N` shows any of them."
        )
    if chooser.tokenizer is None:
        notes.append("The run has no tokenizer.json, so tokens are not coloured.")
    return BrowserData(note=" ".join(notes), choices=choices)


class _RolloutChooser:
    def __init__(self, run: RunView) -> None:
        self._run = run
        self.tokenizer = load_tokenizer(run.folder)

    def extremes(self) -> Iterator[RolloutChoice]:
        by_reward = has_rewards(self._run.rows)
        found = find_extremes(self._run.dumps, by_reward, _EXTREMES)
        if found is None:
            return
        measure = "reward" if by_reward else "KL per token"
        searched = f"the {found.ranked:,} training rollouts in the dumps of steps {found.steps[0]} to {found.steps[-1]}"
        for key, extreme in (("best", found.best), ("worst", found.worst)):
            cards = [rollout_card(step, rollout, self.tokenizer) for step, rollout in extreme.rollouts]
            note = f"The {len(cards)} {key} by {measure}, of {searched}."
            if extreme.ties > len(cards):
                note += f" {extreme.ties:,} tie for the {key}, and these are the latest."
            yield RolloutChoice(key=key, label=f"{key.capitalize()} of the run", note=note, cards=cards)

    def steps(self, steps: list[int], max_tokens: float) -> Iterator[RolloutChoice]:
        sizes = [_mean_size(batch) for batch in self._run.dumps.first_and_last().values()]
        if not sizes:
            return
        affordable = int(max_tokens / (_WANTED_PER_STEP * max(sizes)))
        chosen = _evenly_spaced(steps, min(_MAX_STEPS, max(_MIN_STEPS, affordable)))
        for step in chosen:
            if batch := self._run.dumps.read_if_whole(step):  # a run in progress may have just pruned it
                count = min(_MAX_PER_STEP, int(max_tokens / len(chosen) / _mean_size(batch)))
                yield self._sample(f"Step {step}", step, batch, count)

    def last_validation(self, max_tokens: float) -> Iterator[RolloutChoice]:
        if not self._run.validations:
            return
        step = max(self._run.validations)
        by_source = defaultdict(list)
        for rollout in self._run.validations[step]:
            by_source[rollout.source].append(rollout)
        title = "Responses" if self._run.is_evaluation else f"Validation at step {step}"
        for source, batch in by_source.items():
            label = f"{title}: {source}" if len(by_source) > 1 else title
            yield self._sample(label, step, batch, int(max_tokens / len(by_source) / _mean_size(batch)))

    def _sample(self, label: str, step: int, batch: list[Rollout], count: int) -> RolloutChoice:
        chosen = _evenly_spaced(best_first(batch), max(2, count))
        note = f"The whole set of {counted(len(batch), 'rollout')}."
        if len(chosen) < len(batch):
            note = f"A sample of {len(chosen)} of {len(batch):,} rollouts: the best, the worst and even ranks between."
        cards = [rollout_card(step, rollout, self.tokenizer) for rollout in chosen]
        return RolloutChoice(key=label, label=label, note=note, cards=cards)


def _mean_size(batch: Sequence[Rollout]) -> float:
    return fmean(card_size(rollout) for rollout in batch)


def _evenly_spaced(items: list[T], max_count: int) -> list[T]:
    positions = np.linspace(0, len(items) - 1, min(max_count, len(items)))
    return [items[round(position)] for position in positions]
