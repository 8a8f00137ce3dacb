"""The data of the page's rollout browser: a bounded sample of rollouts, with each token's text and numbers."""

from pathlib import Path
from typing import TypedDict, TypeVar

import numpy as np
from tokenizers import Tokenizer

from aligner.report.rollout_text import best_first, rollout_facts
from aligner.rollouts.rollout import Rollout
from aligner.storage.dumps import RolloutDumps

T = TypeVar("T")
_MAX_STEPS = 10
_MAX_ROLLOUTS_PER_STEP = 16
_MAX_RESPONSE_TOKENS = 2048
_MAX_PROMPT_CHARACTERS = 4000
_CONTEXT_TOKENS = 6  # a token's text can depend on the tokens before it
_MAX_TOKENS_PER_CHARACTER = 4  # a character has up to four bytes in UTF-8


class BrowserRollout(TypedDict):
    """page.js reads these keys."""

    about: str
    prompt: str
    response: str  # only if the run has no tokenizer
    tokens: list[str]  # each response token's text, if the run has a tokenizer
    more: bool  # whether the response goes on after these tokens
    advantage: list[float]
    kl: list[float]  # empty if the run has no reference
    sampled: list[int]  # an episode's mask; otherwise empty


class BrowserStep(TypedDict):
    step: int
    count: int  # of all the step's rollouts
    rollouts: list[BrowserRollout]


def browser_steps(folder: Path, dumps: RolloutDumps) -> list[BrowserStep]:
    """Steps spread evenly over the run, each with rollouts spread evenly from the best to the worst."""
    tokenizer = _load_tokenizer(folder)
    steps = []
    for step in _evenly_spaced(dumps.steps(), _MAX_STEPS):
        batch = dumps.read_if_whole(step)  # a run in progress may have just pruned it
        if batch is None:
            continue
        ranked = best_first(batch)
        rollouts = [_browser_rollout(rollout, tokenizer) for rollout in _evenly_spaced(ranked, _MAX_ROLLOUTS_PER_STEP)]
        steps.append(BrowserStep(step=step, count=len(ranked), rollouts=rollouts))
    return steps


def prompt_excerpt(prompt: str) -> str:
    return prompt if len(prompt) <= _MAX_PROMPT_CHARACTERS else "…" + prompt[-_MAX_PROMPT_CHARACTERS:]


def _evenly_spaced(items: list[T], max_count: int) -> list[T]:
    positions = np.linspace(0, len(items) - 1, min(max_count, len(items)))
    return [items[round(position)] for position in positions]


def _load_tokenizer(folder: Path) -> Tokenizer | None:
    for path in (folder / "tokenizer.json", folder / "model/tokenizer.json"):
        try:
            return Tokenizer.from_file(str(path))
        except Exception:  # tokenizers raises nothing more specific
            continue
    return None


def _browser_rollout(rollout: Rollout, tokenizer: Tokenizer | None) -> BrowserRollout:
    return BrowserRollout(
        about=" · ".join([f"id {rollout.id}", *rollout_facts(rollout)]),
        prompt=prompt_excerpt(rollout.prompt),
        response=rollout.response if tokenizer is None else "",
        tokens=[] if tokenizer is None else _token_texts(rollout, tokenizer),
        more=rollout.response_length > _MAX_RESPONSE_TOKENS,
        advantage=_rounded(rollout.advantages),
        kl=[] if rollout.kl is None else _rounded(rollout.logprobs - rollout.ref_logprobs),
        sampled=rollout.sampled[:_MAX_RESPONSE_TOKENS].astype(int).tolist() if rollout.is_episode else [],
    )


def _rounded(per_token: np.ndarray) -> list[float]:
    return np.nan_to_num(per_token[:_MAX_RESPONSE_TOKENS].astype(np.float64)).round(3).tolist()


def _token_texts(rollout: Rollout, tokenizer: Tokenizer) -> list[str]:
    """The text that each response token adds. A character that takes several tokens belongs to the last of them."""
    tokens = rollout.tokens.tolist()

    def decode(start: int, end: int) -> str:
        return tokenizer.decode(tokens[start:end], skip_special_tokens=False)

    texts = []
    start = rollout.prompt_length  # the first token whose text is not in `texts` yet
    last_end = min(len(tokens), rollout.prompt_length + _MAX_RESPONSE_TOKENS)
    for end in range(rollout.prompt_length + 1, last_end + 1):
        context_start = max(0, start - _CONTEXT_TOKENS)
        before = decode(context_start, start)
        after = decode(context_start, end)
        ends_mid_character = after.endswith("\ufffd")
        if ends_mid_character and end - start < _MAX_TOKENS_PER_CHARACTER and end < len(tokens):
            texts.append("")
            continue
        texts.append(after[len(before) :] if after.startswith(before) else decode(start, end))
        start = end
    return texts
