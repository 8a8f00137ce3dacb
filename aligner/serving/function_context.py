"""Reads a request's `context`: for each row, a JSON object with what a reward function may need besides the texts."""

from collections.abc import Callable
from dataclasses import replace
from typing import Any

from aligner.models.messages import message_text, messages_problem, with_response
from aligner.serving.conversation_input import conversations_in
from aligner.serving.protocol import Tensors
from aligner.serving.request_checks import BadRequest, json_values
from aligner.workers.function_input import FunctionInput


def _is_a(kind: type) -> Callable[[object], bool]:
    return lambda value: type(value) is kind


def _is_list_of(kind: type) -> Callable[[object], bool]:
    return lambda value: isinstance(value, list) and all(type(item) is kind for item in value)


# Each key's test, and what it expects. The last four apply to the whole request, and are read from its first row.
_KEYS: dict[str, tuple[Callable[[object], bool], str]] = {
    "prompt_messages": (lambda value: messages_problem(value) is None, "a list of messages"),
    "turn_messages": (lambda value: messages_problem(value) is None, "a list of messages"),
    "tokens": (_is_list_of(int), "a list of whole numbers"),
    "finished": (_is_a(bool), "true or false"),
    "group": (_is_a(int), "a whole number"),
    "step": (_is_a(int), "a whole number"),
    "max_steps": (_is_a(int), "a whole number"),
    "validation": (_is_a(bool), "true or false"),
    "columns": (_is_list_of(str), "a list of names"),
}


def with_context(batch: FunctionInput, request: Tensors) -> FunctionInput:
    if "context" not in request:
        return _with_conversations(batch, request) if "messages" in request else batch
    contexts = [_checked(context, row) for row, context in enumerate(json_values(request, "context"))]
    first = contexts[0]
    batch = replace(
        batch,
        tokens=[context.get("tokens") for context in contexts],
        finished=[context.get("finished", True) for context in contexts],
        groups=[context.get("group") for context in contexts],
        step=first.get("step"),
        max_steps=first.get("max_steps"),
        validation=first.get("validation", False),
        columns=first.get("columns"),
    )
    prompt_messages = [context.get("prompt_messages") for context in contexts]
    if "messages" in request and not any(prompt_messages):
        return _with_conversations(batch, request)
    turn_messages = [context.get("turn_messages") for context in contexts]
    messages = [
        prompt and (prompt + turns if turns else with_response(_with_text_opening(prompt), response))
        for prompt, turns, response in zip(prompt_messages, turn_messages, batch.responses, strict=True)
    ]
    return replace(batch, prompt_messages=prompt_messages, turn_messages=turn_messages, messages=messages)


def _with_conversations(batch: FunctionInput, request: Tensors) -> FunctionInput:
    conversations = [conversation.messages for conversation in conversations_in(request)]
    return replace(batch, prompt_messages=[whole[:-1] for whole in conversations], messages=list(conversations))


def _with_text_opening(prompt: list[dict[str, Any]]) -> list[dict[str, Any]]:
    """A response continues the assistant's last message, whose content a client may have sent as a list of parts."""
    last = prompt[-1]
    return [*prompt[:-1], last | {"content": message_text(last)}] if last["role"] == "assistant" else prompt


def _checked(context: object, row: int) -> dict[str, Any]:
    if not isinstance(context, dict):
        raise BadRequest(f"context row {row}: not a JSON object")
    given = {key: value for key, value in context.items() if value is not None}
    for key, value in given.items():
        if key not in _KEYS:
            raise BadRequest(f"context row {row}: unknown key {key!r}. It may have {', '.join(_KEYS)}.")
        is_valid, expected = _KEYS[key]
        if not is_valid(value):
            raise BadRequest(f"context row {row}: {key} is {value!r:.60}, and must be {expected}")
    return given
