"""Finds the prompt, the replies and the labels among a record's columns. docs/data.md lists the layouts."""

import logging
import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from typing import ClassVar

from aligner.data.conversations import (
    Content,
    append_reply,
    common_prefix,
    is_missing,
    is_whole_conversation,
    parse_if_text,
    prompt_in_shared_text,
    without_final_replies,
)
from aligner.data.message_fields import (
    read_answer,
    read_content,
    read_earlier_turns,
    read_template_arguments,
    read_tools,
)
from aligner.data.record import Record
from aligner.data.schema import (
    ANSWER_COLUMNS,
    ARGUMENTS_COLUMN,
    KNOWN_COLUMNS,
    LLAMA_FACTORY_COLUMNS,
    MEDIA_COLUMNS,
    OPENING_COLUMNS,
    REPLY_OR_LABEL,
    RESPONSE_COLUMNS,
    VERBATIM_COLUMNS,
    Schema,
    normalize_name,
    unused_columns,
)
from aligner.errors import UserError
from aligner.models.messages import Messages, TemplateArguments, as_function, join_messages

log = logging.getLogger(__name__)

_BLANK: tuple[object, ...] = (None, "", [], {}, "[]", "{}")


@dataclass(frozen=True)
class ColumnFinder:
    warns: ClassVar[bool] = True
    prompt_is_optional: ClassVar[bool] = False

    prompt_key: str | None = None
    as_chat: bool | None = None  # whether plain text is a user's turn; with None, its column's name decides
    has_template: bool = True
    default_arguments: TemplateArguments = field(default_factory=dict)  # a record's own take precedence
    trims_tables: bool = True  # as in `read_records`
    _schemas: dict[tuple[str, ...], Schema] = field(default_factory=dict)  # cached by a record's field names
    _checked_layouts: set[tuple[object, ...]] = field(default_factory=set)
    _warnings: set[str] = field(default_factory=set)

    @property
    def columns(self) -> tuple[str, ...]:
        """The names that a reader should look for in a file."""
        return (self.prompt_key,) if self.prompt_key else KNOWN_COLUMNS

    def prompt(self, record: Record) -> Content:
        """A conversation is cut before its final answer. A pair with no prompt column gives what its replies share."""
        prompt = self._read_prompt_column(record)
        if prompt is None:
            prompt = self._shared_prompt(record)
        if isinstance(prompt, list) and prompt[-1]["role"] == "assistant":
            prompt = self._without_answer(record, prompt)
            if not without_final_replies(prompt):
                raise UserError(f"{record.place}: the conversation holds only answers. Add a message to respond to.")
        self._warn_of_unused_columns(record, prompt)
        return prompt

    def identity(self, record: Record) -> str:
        """Records that share this are held out for validation together."""
        return str(self.prompt(record))

    def with_system_prompt(self, record: Record, messages: Messages) -> Messages:
        return _with_system_prompt(record, self._schema(record), messages)

    def pair(self, record: Record) -> tuple[Content, Content] | None:
        """The chosen and the rejected sample, each with its prompt, or None if the record is not a pair."""
        schema = self._schema(record)
        if schema.pair_fields is None:
            return None
        chosen_field, rejected_field = schema.pair_fields
        chosen = self._reply(record, chosen_field)
        rejected = self._reply(record, rejected_field)
        if not (is_whole_conversation(chosen) and is_whole_conversation(rejected)):
            prompt = self._read_prompt_column(record)
            self._warn_if_prompt_is_missing(record, prompt, (chosen, rejected))
            if isinstance(prompt, list):
                prompt = self._without_answer(record, prompt)
            if not (_repeats_prompt(chosen, prompt) and _repeats_prompt(rejected, prompt)):
                chosen = append_reply(prompt, chosen)
                rejected = append_reply(prompt, rejected)
        if isinstance(chosen, list):
            chosen = _with_system_prompt(record, schema, chosen)
        if isinstance(rejected, list):
            rejected = _with_system_prompt(record, schema, rejected)
        self._warn_of_unused_columns(record, chosen)
        return chosen, rejected

    def sample(self, record: Record) -> Content:
        """The prompt, followed by the record's response if that has a column of its own."""
        prompt = self._read_prompt_column(record)
        if prompt is None:
            raise _no_prompt_error(record)
        self._warn_of_unused_columns(record, prompt)
        if isinstance(prompt, list) and prompt[-1]["role"] == "assistant":
            return prompt
        field_names = self._schema(record).field_names
        response_columns = RESPONSE_COLUMNS if "text" in field_names else RESPONSE_COLUMNS + ANSWER_COLUMNS
        for column in response_columns:
            name = field_names.get(column)
            if name is not None and column != normalize_name(self.prompt_key or "") and record.fields[name] is not None:
                return append_reply(prompt, self._reply(record, name))
        return prompt

    def template_arguments(self, record: Record) -> TemplateArguments:
        """What the chat template gets besides the record's messages."""
        schema = self._schema(record)
        arguments = self.default_arguments
        for name in schema.tools_fields:
            tools = read_tools(record, name)
            if tools is None:
                self._warn_once(record, f"no model sees {name!r}, which holds no JSON schemas of tools.")
            elif tools:
                if self._prompt_column(record) in LLAMA_FACTORY_COLUMNS:  # it wraps definitions, and TRL does not
                    tools = [as_function(tool) for tool in tools]
                arguments = arguments | {"tools": tools}
        if ARGUMENTS_COLUMN in schema.field_names:
            arguments = arguments | read_template_arguments(record, schema.field_names[ARGUMENTS_COLUMN])
        return arguments

    def separate_prompt(self, record: Record) -> str:
        """The prompt, if it is plain text and the replies have columns of their own. Otherwise ""."""
        schema = self._schema(record)
        has_response = any(column in schema.field_names for column in RESPONSE_COLUMNS + ANSWER_COLUMNS)
        if not (schema.pair_fields or has_response):
            return ""
        if not self.prompt_key and len(_filled(record, schema.prompt_fields)) > 1:  # beside two whole conversations
            return ""
        prompt = self._read_prompt_column(record)
        return prompt if isinstance(prompt, str) else ""

    def is_lone_text(self, record: Record) -> bool:
        """Whether the record is one whole text, with no column that looks like a reply or a label."""
        columns = self._schema(record).field_names
        has_text = self.prompt_key is not None or "text" in columns
        return has_text and not any(REPLY_OR_LABEL.search(column) for column in columns)

    def value(self, record: Record, key: str) -> object:
        """The field named `key` in any case, or a nested field for `outer.inner`. None if there is no such field."""
        name = self._schema(record).field_names.get(normalize_name(key))
        if name is not None:
            return record.fields[key if key in record.fields else name]
        value: object = record.fields
        for part in key.split("."):
            value = _nested_field(value, part)
        return value

    def _content(self, record: Record, name: str, value: object) -> Content:
        return read_content(record, name, value)

    def _reply(self, record: Record, name: str) -> Content:
        return read_answer(record, name)

    def _without_answer(self, record: Record, messages: Messages) -> Messages:
        """In TRL's `prompt`, a final message of the assistant's opens the answer. Elsewhere it is a whole answer."""
        if messages[-1]["role"] != "assistant":
            return messages
        column = self._prompt_column(record)
        if column in OPENING_COLUMNS and not messages[-1].get("tool_calls"):
            return messages
        if column and column not in LLAMA_FACTORY_COLUMNS:  # whose conversations always end with their answer
            self._warn_once(
                record,
                "the assistant's final message is cut from the prompt, as an answer. To have the model continue "
                "a message's text, put the conversation in a column named prompt.",
            )
        return without_final_replies(messages)

    def _schema(self, record: Record) -> Schema:
        names = tuple(record.fields)
        schema = self._schemas.get(names)
        if schema is None:
            schema = Schema.of(names)
            self._schemas[names] = schema
        return schema

    def _warn_of_unused_columns(self, record: Record, content: Content) -> None:
        """Name the filled columns that look like part of the prompt, but are left out of it. Refuse images."""
        context_fields = _filled(record, self._schema(record).context_fields)
        filled = [name for name in context_fields if not is_missing(record.fields[name])]
        if not filled:
            return
        column = self._prompt_column(record)
        media = [name for name in filled if normalize_name(name) in MEDIA_COLUMNS and normalize_name(name) != column]
        if media and self.warns:
            raise UserError(
                f"{record.place}: this record has {_listed(media)}, and aligner trains on text only. Leave such "
                "records out, or remove the column if the prompt makes sense without it."
            )
        layout = (column, type(content), *filled)
        if layout in self._checked_layouts:
            return
        self._checked_layouts.add(layout)
        is_user_turn = bool(column) and (column not in VERBATIM_COLUMNS or bool(self.as_chat)) and self._is_text(record)
        unused = unused_columns(column, is_user_turn, isinstance(content, list), self.has_template)
        if names := sorted(name for name in filled if normalize_name(name) in unused):
            self._warn_once(record, f"no model sees {_listed(names)}. If one should, write it into the prompt.")

    def _warn_if_prompt_is_missing(self, record: Record, prompt: Content | None, replies: Sequence[Content]) -> None:
        """Among pairs that have a prompt, one whose replies start differently and have none has probably lost it."""
        if prompt is not None or replies[0][:1] == replies[1][:1]:
            return
        if any(schema.prompt_fields for schema in self._schemas.values()):
            self._warn_once(record, "this pair has no prompt, so its replies are read as whole texts.")

    def _is_text(self, record: Record) -> bool:
        name = self._prompt_field(record) or ""
        value = self.value(record, name)
        return not value or isinstance(self._content(record, name, value), str)

    def _warn_once(self, record: Record, warning: str) -> None:
        if self.warns and warning not in self._warnings:
            self._warnings.add(warning)
            log.warning("%s: %s", record.place, warning)

    def _prompt_field(self, record: Record) -> str | None:
        """A table gives every row every column, so the empty ones do not count. A pair needs no prompt."""
        schema = self._schema(record)
        names = schema.prompt_fields
        if self.prompt_key:
            return self.prompt_key
        if len(names) == 1 and not schema.pair_fields:
            return names[0]
        filled = _filled(record, names) if schema.pair_fields else _not_empty(record, names)
        if len(filled) > 1:
            raise UserError(
                f"{record.place}: {_listed(filled)} could each be the prompt. Name one with model.data.prompt_key."
            )
        if filled:
            return filled[0]
        if schema.pair_fields and not self._task_input(record):
            return None
        return names[0] if names else None

    def _prompt_column(self, record: Record) -> str:
        """The normalized name of the prompt's field, or "" if there is no single one."""
        try:
            return normalize_name(self._prompt_field(record) or "")
        except UserError:
            return ""

    def _task_input(self, record: Record) -> str:
        """Alpaca's `input`, which goes with an `instruction`."""
        field_names = self._schema(record).field_names
        if "instruction" not in field_names or "input" not in field_names:
            return ""
        task_input = record.fields[field_names["input"]]
        if type(task_input) in (int, float) and math.isfinite(task_input):  # pandas writes NaN for an empty cell
            return str(task_input)
        return task_input if isinstance(task_input, str) and task_input.strip() else ""

    def _read_prompt_column(self, record: Record) -> Content | None:
        """The prompt with any system prompt, history and input, or None if no column holds a prompt."""
        name = self._prompt_field(record)
        if name is None:
            return None
        value = self.value(record, name) if self.prompt_key else record.fields[name]
        if self.prompt_key and value is None:
            raise UserError(
                f"{record.place}: model.data.prompt_key={name} is not among its fields ({_listed(record.fields)})."
            )

        # A fast path for the commonest layout. Text in this column is never parsed as a conversation.
        if name == "text" and value and type(value) is str and not self.as_chat:
            return value
        schema = self._schema(record)
        column = normalize_name(name)
        task_input = self._task_input(record) if column == "instruction" else ""
        content = self._content(record, name, value or task_input or value)
        if isinstance(content, list):
            return _with_system_prompt(record, schema, content)
        if column in VERBATIM_COLUMNS and not self.as_chat:
            return content
        if value and task_input:
            content = f"{content}\n\n{task_input}"
        messages = _as_user_turn(record, schema, content)
        use_template = self.has_template if self.as_chat is None else self.as_chat
        return messages if use_template else join_messages(messages)

    def _shared_prompt(self, record: Record) -> Content:
        """What both replies of a pair start with."""
        pair = self.pair(record)
        if pair is None:
            raise _no_prompt_error(record)
        shared = common_prefix(*pair)
        if isinstance(shared, str):
            shared = self._text_prompt(shared, pair)
        if not shared:
            raise UserError(f"{record.place}: its two replies share no prompt. Add a column named prompt.")
        return shared

    def _text_prompt(self, shared: str, texts: Sequence[Content]) -> str:
        return prompt_in_shared_text(shared, texts)


def _not_empty(record: Record, names: Sequence[str]) -> list[str]:
    return [name for name in names if record.fields[name] not in (None, "")]


def _filled(record: Record, names: Sequence[str]) -> list[str]:
    return [name for name in names if record.fields[name] not in _BLANK]


def _nested_field(value: object, name: str) -> object:
    value = parse_if_text(value)  # as it is in a table's cell
    if not isinstance(value, dict):
        return None
    if name in value:
        return value[name]
    return next((item for key, item in value.items() if normalize_name(key) == normalize_name(name)), None)


def _as_user_turn(record: Record, schema: Schema, text: str) -> Messages:
    """A conversation that ends with `text`, with the record's system prompt and `history`."""
    field_names = schema.field_names
    history = read_earlier_turns(record, field_names["history"]) if "history" in field_names else []
    return _with_system_prompt(record, schema, [*history, {"role": "user", "content": text}])


def _with_system_prompt(record: Record, schema: Schema, messages: Messages) -> Messages:
    """Put the record's system prompt first, unless the conversation has its own."""
    for name in schema.system_fields:
        text = record.fields[name]
        if text and isinstance(text, str) and messages[0]["role"] != "system":
            return [{"role": "system", "content": text}, *messages]
    return messages


def _repeats_prompt(reply: Content, prompt: Content | None) -> bool:
    return isinstance(prompt, str) and isinstance(reply, str) and reply.startswith(prompt)


def _no_prompt_error(record: Record) -> UserError:
    return UserError(
        f"{record.place}: no prompt is known among its fields ({_listed(record.fields)}). "
        "Name its column with model.data.prompt_key."
    )


def _listed(names: Iterable[str]) -> str:
    return ", ".join(repr(name[:40]) for name in list(names)[:12]) or "none"
