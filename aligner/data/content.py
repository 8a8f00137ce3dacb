"""Finds the prompt in a record: plain text, or a conversation."""

import json
from typing import Any

from aligner.data.records import Record
from aligner.errors import UserError

Messages = list[dict[str, Any]]


def messages_problem(messages: Any) -> str | None:
    if not isinstance(messages, list) or not messages:
        return "is not a list of messages"
    for number, message in enumerate(messages, 1):
        if not (isinstance(message, dict) and all(isinstance(message.get(key), str) for key in ("role", "content"))):
            return f'has no text under "role" or "content" in message {number}'
    return None


def prompt_of(record: Record) -> str | Messages:
    text, messages = record.fields.get("text"), record.fields.get("messages")
    if text is not None and messages is not None:
        raise UserError(f'{record.place}: the record has both "text" and "messages". Keep one.')
    if messages is not None:
        if problem := messages_problem(messages):
            raise UserError(f'{record.place}: "messages" {problem}. Write [{{"role": "user", "content": "..."}}].')
        # A conversation that ends with an answer is cut before it.
        while messages and messages[-1]["role"] == "assistant":
            messages = messages[:-1]
        if not messages:
            raise UserError(f'{record.place}: "messages" holds only answers. Add a message to respond to.')
        return messages
    if "text" not in record.fields:
        found = ", ".join(map(repr, list(record.fields)[:10])) or "none"
        raise UserError(f'{record.place}: no "text" or "messages" among its fields ({found}). Put the prompt in one.')
    if not isinstance(text, str) or not text:
        raise UserError(f'{record.place}: "text" is {json.dumps(text)[:40]}. Give a string that is not empty.')
    return text
