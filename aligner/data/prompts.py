"""Turns prompt files into token ids, leaving out the prompts that have no room for a response."""

import hashlib
import json
import logging
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import islice
from pathlib import Path

import numpy as np

from aligner.data.content import Messages, prompt_of
from aligner.data.records import Record, read_records
from aligner.data.tokenizer import TemplateError, Tokenizer
from aligner.errors import UserError

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Prompt:
    record: Record
    text: str  # as the policy sees it: after the chat template
    messages: Messages | None
    tokens: np.ndarray


@dataclass(frozen=True)
class PromptRules:
    tokenizer: Tokenizer
    add_bos: bool | None
    context: int
    max_new_tokens: int


def load_prompts(paths: Sequence[Path], rules: PromptRules) -> list[Prompt]:
    room = rules.context - rules.max_new_tokens
    limit = f"encoder_seq_length={rules.context} leaves room for {room} beside max_length={rules.max_new_tokens}"
    remedy = "Raise model.encoder_seq_length, or lower model.ppo.length_params.max_length."
    prompts: list[Prompt] = []
    for path in paths:
        skipped = []
        for prompt in _tokenized(read_records(path), rules):
            if len(prompt.tokens) <= room:
                prompts.append(prompt)
            else:
                skipped.append(f"line {prompt.record.line} ({len(prompt.tokens)} tokens)")
        if skipped:
            lines = ", ".join(skipped[:10]) + (f" and {len(skipped) - 10} more" if len(skipped) > 10 else "")
            log.warning("%s: skipped %d too long: %s. %s. %s", path, len(skipped), lines, limit, remedy)
    if not prompts:
        raise UserError(
            f"{', '.join(map(str, paths))}: no prompt to use. Add some if it is empty; else {limit}. {remedy}"
        )
    return prompts


def prompts_digest(prompts: Sequence[Prompt]) -> str:
    """Changes when a prompt, its tokens, its other fields or the order changes; not when the file moves."""
    state = hashlib.sha256()
    for prompt in prompts:
        state.update(json.dumps(prompt.record.fields, sort_keys=True).encode() + prompt.tokens.tobytes())
    return state.hexdigest()[:16]


def _tokenized(records: Iterator[Record], rules: PromptRules) -> Iterator[Prompt]:
    while chunk := list(islice(records, 1024)):
        texts, conversations = zip(*(_rendered(record, rules.tokenizer) for record in chunk), strict=True)
        rows = rules.tokenizer.encode_prompts(
            texts, [messages is not None for messages in conversations], rules.add_bos
        )
        for record, text, messages, row in zip(chunk, texts, conversations, rows, strict=True):
            if not row:
                raise UserError(f"{record.place}: the prompt {text[:40]!r} has no tokens. Remove it.")
            yield Prompt(record, text, messages, np.array(row, np.int64))


def _rendered(record: Record, tokenizer: Tokenizer) -> tuple[str, Messages | None]:
    content = prompt_of(record)
    if isinstance(content, str):
        return content, None
    if tokenizer.template is None:
        raise UserError(f'{record.place}: "messages" need a chat template, and the policy has none. Use "text".')
    try:
        return tokenizer.render(content, for_generation=True), content
    except TemplateError as error:
        raise UserError(f"{record.place}: the chat template refuses it: {error}. Mend the messages.") from None
