"""One rollout as the page's browser shows it, with each token's text and numbers."""

import math
from pathlib import Path
from typing import TypedDict

import numpy as np
from tokenizers import Tokenizer

from aligner.report.excerpts import MAX_CHARACTERS, prompt_excerpt, response_excerpt
from aligner.report.rollout_text import rollout_facts
from aligner.rollouts.rollout import Rollout

_MAX_RESPONSE_TOKENS = 2048
_CONTEXT_TOKENS = 6  # a token's text can depend on the tokens before it
_MAX_TOKENS_PER_CHARACTER = 4  # a character has up to four bytes in UTF-8
# What the rest of a card adds to the page, counted in tokens.
_PROMPT_CHARACTERS_PER_TOKEN = 10
_FACTS_TOKENS = 10


class RolloutCard(TypedDict):
    """scripts/rollout_card.js reads these keys."""

    about: str
    prompt: str
    response: str  # only if there are no `tokens`
    is_blank: bool  # whether the response has no text but white space and special tokens
    tokens: list[str]  # each response token's text, if the run has a tokenizer
    more_tokens: int  # how many come after these
    numbers: dict[str, list[float | None]]  # by quantity, for each of `tokens`. None if it is not finite
    sampled: list[int]  # an episode's mask; otherwise empty


def load_tokenizer(folder: Path) -> Tokenizer | None:
    for path in (folder / "tokenizer.json", folder / "model/tokenizer.json"):
        try:
            return Tokenizer.from_file(str(path))
        except Exception:  # tokenizers raises nothing more specific
            continue
    return None


def card_size(rollout: Rollout) -> int:
    """In tokens."""
    prompt = min(len(rollout.prompt), MAX_CHARACTERS) // _PROMPT_CHARACTERS_PER_TOKEN
    return min(rollout.response_length, _MAX_RESPONSE_TOKENS) + prompt + _FACTS_TOKENS


def rollout_card(step: int, rollout: Rollout, tokenizer: Tokenizer | None) -> RolloutCard:
    tokens = _token_texts(rollout, tokenizer) if tokenizer else []
    shown = len(tokens)
    numbers = {"advantage": rollout.advantages}
    if rollout.kl is not None:
        numbers["KL"] = rollout.logprobs - rollout.ref_logprobs
    numbers["log-prob"] = rollout.logprobs
    return RolloutCard(
        about=" · ".join([f"step {step}", f"id {rollout.id}", *rollout_facts(rollout)]),
        prompt=prompt_excerpt(rollout.prompt),
        response="" if tokens else response_excerpt(rollout.response),
        is_blank=not rollout.response.strip(),
        tokens=tokens,
        more_tokens=rollout.response_length - shown if tokens else 0,
        numbers={name: _four_digits(values[:shown]) for name, values in numbers.items() if len(values) and tokens},
        sampled=rollout.sampled[:shown].astype(int).tolist() if rollout.is_episode else [],
    )


def _four_digits(values: np.ndarray) -> list[float | None]:
    return [float(f"{value:.4g}") if math.isfinite(value) else None for value in values.tolist()]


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
