"""Compares a run's first and last validation, prompt by prompt."""

from collections import Counter, defaultdict
from collections.abc import Sequence
from itertools import chain
from statistics import fmean
from typing import TypedDict

from aligner.report.excerpts import prompt_excerpt, response_excerpt
from aligner.report.figures import rounded
from aligner.rollouts.rollout import Rollout

_LEAST_CHANGE = 1e-6  # below this, a difference is only rounding error
_MIN_PER_OUTCOME = 2


class PromptSide(TypedDict):
    score: str
    response: str


class PromptChange(TypedDict):
    source: str  # empty unless the validation has several
    prompt: str
    before: PromptSide
    after: PromptSide


class ChangeOutcome(TypedDict):
    count: int  # of all the prompts with this outcome
    prompts: list[PromptChange]  # those that the page holds, the largest change first


class PromptChanges(TypedDict):
    """scripts/before_and_after.js reads these keys."""

    steps: list[int]
    unmatched: int  # how many prompts only one of the two validations has
    outcomes: dict[str, ChangeOutcome]


def prompt_changes(validations: dict[int, list[Rollout]], max_characters: int) -> PromptChanges | None:
    """`validations` are the first and the last, by step."""
    if len(validations) < 2:
        return None
    steps = sorted(validations)
    before, after = (_by_prompt(validations[step]) for step in steps)
    by_reward = any(rollout.has_reward for rollout in chain(*validations.values()))
    has_sets = len({rollout.source for rollout in validations[steps[1]]}) > 1
    gains = {key: _mean(after[key], by_reward) - _mean(before[key], by_reward) for key in before if key in after}
    by_outcome: dict[str, list[PromptChange]] = {"worse": [], "better": [], "same": []}
    for key, gain in sorted(gains.items(), key=lambda item: -abs(item[1])):
        outcome = "better" if gain > _LEAST_CHANGE else "worse" if gain < -_LEAST_CHANGE else "same"
        first = after[key][0]
        change = PromptChange(
            source=(first.source or "") if has_sets else "",
            prompt=prompt_excerpt(first.prompt),
            before=_side(before[key], by_reward),
            after=_side(after[key], by_reward),
        )
        by_outcome[outcome].append(change)
    outcomes = {
        outcome: ChangeOutcome(count=len(changes), prompts=_those_that_fit(changes, max_characters // len(by_outcome)))
        for outcome, changes in by_outcome.items()
    }
    return PromptChanges(steps=steps, unmatched=len(before.keys() ^ after.keys()), outcomes=outcomes)


def _by_prompt(rollouts: Sequence[Rollout]) -> dict[tuple[str, int], list[Rollout]]:
    """A key is the prompt's text and the number of that text's occurrence, since episodes may all start alike."""
    groups = defaultdict(list)
    for rollout in rollouts:
        groups[rollout.source, rollout.id if rollout.group is None else rollout.group].append(rollout)
    occurrences: Counter[str] = Counter()
    by_prompt = {}
    for group in groups.values():
        prompt = group[0].prompt
        occurrences[prompt] += 1
        by_prompt[prompt, occurrences[prompt]] = group
    return by_prompt


def _score(rollout: Rollout, by_reward: bool) -> float:
    """Higher is better: the reward, or minus the KL per token."""
    return (rollout.reward or 0) if by_reward else -(rollout.kl or 0) / max(1, rollout.sampled_length)


def _mean(group: Sequence[Rollout], by_reward: bool) -> float:
    return fmean(_score(rollout, by_reward) for rollout in group)


def _side(group: Sequence[Rollout], by_reward: bool) -> PromptSide:
    """Of several responses, it shows the one whose score is closest to their mean."""
    mean = _mean(group, by_reward)
    typical = min(group, key=lambda rollout: abs(_score(rollout, by_reward) - mean))
    measure, sign = ("reward", 1) if by_reward else ("KL per token", -1)
    score = f"{measure} {rounded(sign * mean)}"
    if by_reward and not any(rollout.has_reward for rollout in group):
        score = "no reward"
    elif len(group) > 1:
        score = f"mean {score} of {len(group)} responses; this one has {rounded(sign * _score(typical, by_reward))}"
    return PromptSide(score=score, response=response_excerpt(typical.response))


def _those_that_fit(changes: list[PromptChange], max_characters: int) -> list[PromptChange]:
    characters = 0
    for count, change in enumerate(changes):
        characters += len(change["prompt"]) + len(change["before"]["response"]) + len(change["after"]["response"])
        if characters > max_characters and count >= _MIN_PER_OUTCOME:
            return changes[:count]
    return changes
