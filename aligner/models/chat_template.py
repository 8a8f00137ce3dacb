"""Runs a chat template, at a fixed time if it writes the date, and with tool calls in a form that it accepts."""

import json
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from datetime import datetime
from functools import lru_cache
from itertools import combinations
from typing import TYPE_CHECKING, Any

from aligner.errors import first_line
from aligner.models.messages import TIME_ARGUMENT, Messages, TemplateArguments, arguments_problem, as_function

if TYPE_CHECKING:
    from transformers import PreTrainedTokenizerBase

_PROBE = "Is this written?"
_TIME_DIRECTIVES = [f"%{flag}{letter}" for flag in ("", "-") for letter in "aAbBcCdDeFgGhHIjklmMprRSTuUVwWxXyYzZ"]
# apply_chat_template passes only plain data to a template, so the function is replaced by a macro in the template.
_FIXED_TIME_MACRO = (
    "{% macro strftime_now(format) %}{% for part in format.split('%%') %}{% set result = namespace(text=part) %}"
    "{% for directive, text in DIRECTIVES %}{% set result.text = result.text.replace(directive, text) %}{% endfor %}"
    "{{ result.text }}{{ '' if loop.last else '%' }}{% endfor %}{% endmacro %}\n"
)


class TemplateError(ValueError):
    """The chat template refused a conversation."""


@dataclass(frozen=True)
class _TemplateInput:
    messages: Messages
    arguments: TemplateArguments


def render_chat(
    tokenizer: "PreTrainedTokenizerBase", messages: Messages, for_generation: bool, arguments: TemplateArguments
) -> str:
    """What apply_chat_template gives. Only if the template refuses that are other forms of the tool calls tried."""
    if problem := arguments_problem(arguments):
        raise TemplateError(f"chat_template_kwargs {problem}")
    errors = []
    for form in _forms(_TemplateInput(messages, arguments)):
        try:
            return _apply(tokenizer, form, for_generation)
        except Exception as error:  # a template is a program, and may raise anything
            errors.append(first_line(error))
    raise TemplateError(errors[0])


def _apply(tokenizer: "PreTrainedTokenizerBase", form: _TemplateInput, for_generation: bool) -> str:
    arguments = dict(form.arguments)
    tools = arguments.pop("tools", None) or None  # Llama's templates announce tools even for an empty list
    time = arguments.pop(TIME_ARGUMENT, None)
    template = tokenizer.get_chat_template(tools=tools)
    messages = _with_content_in_parts(form.messages) if _reads_only_parts(tokenizer, template) else form.messages
    if time and TIME_ARGUMENT in template:
        template = _fixed_time_macro(time) + template
    continues = for_generation and form.messages[-1]["role"] == "assistant"
    return tokenizer.apply_chat_template(
        # transformers 5.27 drops null fields itself. With 5.17, a template would write "None" for them.
        [{key: value for key, value in message.items() if value is not None} for message in messages],
        tools=tools,
        chat_template=template,
        tokenize=False,
        add_generation_prompt=for_generation and not continues,
        continue_final_message=continues,
        **arguments,
    )


@lru_cache(maxsize=16)
def _reads_only_parts(tokenizer: "PreTrainedTokenizerBase", template: str) -> bool:
    """A processor's template, such as LLaVA's, may write nothing for content that is not a list of parts."""

    def writes_content(messages: Messages) -> bool:
        try:
            return _PROBE in tokenizer.apply_chat_template(messages, chat_template=template, tokenize=False)
        except Exception:
            return False

    messages = [{"role": "user", "content": _PROBE}]
    return not writes_content(messages) and writes_content(_with_content_in_parts(messages))


def _with_content_in_parts(messages: Messages) -> Messages:
    return [
        message | {"content": [{"type": "text", "text": message["content"]}]} if message.get("content") else message
        for message in messages
    ]


@lru_cache(maxsize=16)
def _fixed_time_macro(time: str) -> str:
    moment = datetime.fromisoformat(time)
    directives = [(directive, moment.strftime(directive)) for directive in _TIME_DIRECTIVES]
    return _FIXED_TIME_MACRO.replace("DIRECTIVES", repr(directives))


def _forms(given: _TemplateInput) -> Iterator[_TemplateInput]:
    """`given`, and then each combination of the rewrites that change it, the fewest first."""
    yield given
    rewrites = [rewrite for rewrite in _REWRITES if rewrite(given) != given]
    for count in range(1, len(rewrites) + 1):
        for chosen in combinations(rewrites, count):
            form = given
            for rewrite in chosen:
                form = rewrite(form)
            yield form


def _with_empty_content(form: _TemplateInput) -> _TemplateInput:
    """For templates that add every message's content to a string, such as SmolLM2's."""
    return replace(form, messages=[message | {"content": message.get("content") or ""} for message in form.messages])


def _with_wrapped_tools(form: _TemplateInput) -> _TemplateInput:
    """For templates that read `tool.function`."""
    tools = form.arguments.get("tools")
    if not tools:
        return form
    return replace(form, arguments=form.arguments | {"tools": [as_function(tool) for tool in tools]})


def _with_call_ids(form: _TemplateInput) -> _TemplateInput:
    """For Mistral's templates, which want ids of nine characters. A result with no id answers the oldest open call."""
    messages = []
    open_calls: list[tuple[object, str]] = []  # the given id and the new id
    count = 0
    for message in form.messages:
        if message.get("tool_calls"):
            open_calls = []
            calls = []
            for call in message["tool_calls"]:
                count += 1
                calls.append(call | {"id": f"call{count:05d}"})
                open_calls.append((call.get("id"), calls[-1]["id"]))
            message = message | {"tool_calls": calls}
        elif message["role"] == "tool" and open_calls:
            answered = next((ids for ids in open_calls if ids[0] == message.get("tool_call_id")), open_calls[0])
            open_calls.remove(answered)
            message = message | {"tool_call_id": answered[1]}
        messages.append(message)
    return replace(form, messages=messages)


def _with_arguments_as_text(form: _TemplateInput) -> _TemplateInput:
    """For templates that add a call's arguments to a string, such as DeepSeek's."""
    messages = []
    for message in form.messages:
        if message.get("tool_calls"):
            message = message | {"tool_calls": [_call_with_text(call) for call in message["tool_calls"]]}
        messages.append(message)
    return replace(form, messages=messages)


def _call_with_text(call: dict[str, Any]) -> dict[str, Any]:
    function = call.get("function")
    if not isinstance(function, dict) or not isinstance(function.get("arguments"), dict):
        return call
    return call | {"function": function | {"arguments": json.dumps(function["arguments"], ensure_ascii=False)}}


_REWRITES: tuple[Callable[[_TemplateInput], _TemplateInput], ...] = (
    _with_empty_content,
    _with_wrapped_tools,
    _with_call_ids,
    _with_arguments_as_text,
)
