"""Turns a record into a prompt: it applies the chat template, and tokenizes."""

import logging
from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import cached_property

import numpy as np

from aligner.data.columns import ColumnFinder
from aligner.data.conversations import Content
from aligner.data.folders import DataFile
from aligner.data.record import Record
from aligner.data.rendering import ChatRenderer
from aligner.errors import UserError
from aligner.models.messages import Messages, TemplateArguments
from aligner.models.tokenizer import Tokenizer

log = logging.getLogger(__name__)
ROWS_ONLY_HINT = "If the environment writes the prompts, set environment.use_record_prompts=false."

_MAX_SKIPPED_LISTED = 10


@dataclass(frozen=True)
class Prompt:
    record: Record
    text: str  # as the policy sees it: after the chat template
    messages: Messages | None  # None for plain text. A final message of the assistant's is the response's opening
    tokens: np.ndarray
    template_arguments: TemplateArguments = field(default_factory=dict)  # such as `tools`; empty for plain text


@dataclass(frozen=True)
class PromptEncoder:
    tokenizer: Tokenizer
    add_bos: bool | None
    context_length: int
    max_new_tokens: int
    finder: ColumnFinder = field(default_factory=ColumnFinder)
    vocab_size: int | None = None  # of the policy's embedding, which may be smaller than its tokenizer
    # How many tokens the chat template adds, cached by a conversation's sequence of roles.
    _template_tokens: dict[tuple[str, ...], int] = field(default_factory=dict)

    @property
    def max_prompt_tokens(self) -> int:
        return self.context_length - self.max_new_tokens

    @cached_property
    def _renderer(self) -> ChatRenderer:
        return ChatRenderer(
            self.tokenizer, for_generation=True, warns=self.finder.warns or self.finder.prompt_is_optional
        )

    def tokenize(self, records: Sequence[Record]) -> list[Prompt]:
        return self._tokenize(records, [self.read(record) for record in records])

    def with_content(self, record: Record, content: Content) -> Prompt:
        """The prompt that an environment gave for this record. Text is a user's turn if the policy has a template."""
        as_chat = self.finder.has_template if self.finder.as_chat is None else self.finder.as_chat
        if isinstance(content, str) and as_chat:
            content = [{"role": "user", "content": content}]
        if isinstance(content, list):
            content = self.finder.with_system_prompt(record, content)
        arguments = {} if isinstance(content, str) else self.finder.template_arguments(record)
        return self._tokenize([record], [(content, arguments)])[0]

    def _tokenize(self, records: Sequence[Record], inputs: Sequence[tuple[Content, TemplateArguments]]) -> list[Prompt]:
        texts = [self._render(record, *read) for record, read in zip(records, inputs, strict=True)]
        templated = [isinstance(content, list) for content, _ in inputs]
        rows = self.tokenizer.encode_prompts(texts, templated, self.add_bos)
        prompts = []
        for record, (content, arguments), text, ids in zip(records, inputs, texts, rows, strict=True):
            if not ids and not self.finder.prompt_is_optional:
                raise UserError(f"{record.place}: the prompt {text[:40]!r} has no tokens. Remove it.")
            if self.vocab_size and max(ids, default=0) >= self.vocab_size:
                raise UserError(f"{record.place}: the policy has no embedding for token {max(ids)}. Remove it.")
            messages = None if isinstance(content, str) else content
            prompts.append(Prompt(record, text, messages, np.array(ids, np.int64), arguments))
        return prompts

    def read(self, record: Record) -> tuple[Content, TemplateArguments]:
        content = self.finder.prompt(record)
        return content, {} if isinstance(content, str) else self.finder.template_arguments(record)

    def token_bound(self, record: Record) -> int:
        """An upper bound on the prompt's number of tokens, which is found without tokenizing it."""
        content, arguments = self.read(record)
        if isinstance(content, str):
            return _text_token_bound(content)
        # A template may print the record's own arguments, and fields other than role and content.
        if arguments != self.finder.default_arguments or any(len(message) > 2 for message in content):
            return _text_token_bound(self._render(record, content, arguments))
        roles = tuple(message["role"] for message in content)
        if roles not in self._template_tokens:
            text = self._render(record, [{"role": role, "content": "a"} for role in roles], arguments)
            (ids,) = self.tokenizer.encode_prompts([text], templated=[True], add_bos=self.add_bos)
            self._template_tokens[roles] = len(ids)
        return self._template_tokens[roles] + sum(_text_token_bound(message["content"]) for message in content)

    def _render(self, record: Record, content: Content, arguments: TemplateArguments) -> str:
        if isinstance(content, str):
            return content
        if self.tokenizer.template is None:
            raise UserError(
                f"{record.place}: messages need a chat template, and the policy has none. "
                'Name one with model.data.chat_template, or use "text".'
            )
        return self._renderer.render(record, content, arguments)


def _text_token_bound(text: str) -> int:
    """A token holds at least one byte, and a tokenizer may add a BOS and a leading space."""
    return len(text.encode()) + 2


def warn_of_skipped(path: DataFile, places: list[str], advice: str) -> None:
    """Warn of the prompts or samples in a file that were too long, if there were any."""
    if not places:
        return
    listed = ", ".join(places[:_MAX_SKIPPED_LISTED])
    if len(places) > _MAX_SKIPPED_LISTED:
        listed += f" and {len(places) - _MAX_SKIPPED_LISTED} more"
    log.warning("%s: skipped %d too long: %s. %s", path, len(places), listed, advice)
