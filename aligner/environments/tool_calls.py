"""Finds the tool calls in a turn: by the tokenizer's response template, or in Qwen's, Llama 3's or Mistral's format."""

import json
import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

from aligner.environments.host_messages import ToolCall
from aligner.errors import first_line
from aligner.models.messages import Message
from aligner.models.tokenizer import Tokenizer

_QWEN_CALL = re.compile(r"<tool_call>\s*")
_QWEN_FUNCTION = re.compile(r"<function=([^>\n]+)>(.*?)</function>", re.DOTALL)
_QWEN_PARAMETER = re.compile(r"<parameter=([^>\n]+)>\n?(.*?)\n?</parameter>", re.DOTALL)
_MISTRAL_CALL = re.compile(r"\[TOOL_CALLS\]\s*")
_MISTRAL_NAME = re.compile(r"([\w.-]+)\s*(?:\[CALL_ID\](\w+))?\s*(?:\[ARGS\])?\s*")
# Llama 3 writes a bare object. An answer may be JSON too, so only a name beside arguments counts as a call.
_LLAMA_CALL = re.compile(
    r"""\s*<\|python_tag\|>\s*|\s*(?=\{(?=.*"name"\s*:)(?=.*"(?:parameters|arguments)"\s*:))""", re.DOTALL
)
_LLAMA_SEPARATOR = re.compile(r"[\s;]*(?=\{)")
_THINK_TOKENS = 10  # enough for <think> and a blank line, with a token for each character
_FORM = 'a tool call must be a JSON object with a "name" and an object of "arguments".'


@dataclass(frozen=True)
class ParsedTurn:
    text: str
    content: str  # what comes before the calls
    calls: list[ToolCall]

    def message(self) -> Message:
        """A turn with a malformed call stays text."""
        if not self.calls or any("problem" in call for call in self.calls):
            return {"role": "assistant", "content": self.text}
        return {"role": "assistant", "content": self.content, "tool_calls": [as_template_call(c) for c in self.calls]}


def as_template_call(call: ToolCall) -> dict[str, Any]:
    function = {"name": call.get("name", "unknown"), "arguments": call.get("arguments", {})}
    return ({"id": call["id"]} if "id" in call else {}) | {"type": "function", "function": function}


@dataclass(frozen=True)
class ToolCallParser:
    tokenizer: Tokenizer
    tools: list[dict[str, Any]]  # their JSON schemas

    def parse(self, before: Sequence[int], tokens: Sequence[int], text: str) -> ParsedTurn:
        """`text` is that of the turn's `tokens`. `before` are the episode's earlier tokens."""
        if getattr(self.tokenizer.hf, "response_template", None):
            return self._parse_with_transformers(before, tokens, text)
        # What the model writes while it thinks is no call. A template may have opened the block for it.
        opened = self.tokenizer.decode(before[-_THINK_TOKENS:], special_tokens=True).rstrip().endswith("<think>")
        thought, closed, answer = text.partition("</think>")
        if not closed:
            thought, answer = (text, "") if opened or text.lstrip().startswith("<think>") else ("", text)
        start, calls = self._find_calls(answer)
        return ParsedTurn(text, (thought + closed + answer[:start]).rstrip(), calls)

    def _parse_with_transformers(self, before: Sequence[int], tokens: Sequence[int], text: str) -> ParsedTurn:
        try:
            message: Any = self.tokenizer.hf.parse_response(list(tokens), prefix=list(before), tools=self.tools)
        except Exception as error:  # each kind of field fails in its own way
            return ParsedTurn(text, text, [ToolCall(problem=f"the tool call cannot be read: {first_line(error)}")])
        found = message.get("tool_calls") or []
        calls = [_call_of(call) for call in (found if isinstance(found, list) else [found])]
        return ParsedTurn(text, message.get("content") or "", calls)

    def _find_calls(self, text: str) -> tuple[int, list[ToolCall]]:
        """Where the first call starts, and the calls."""
        if match := _QWEN_CALL.search(text):
            return match.start(), list(self._qwen_calls(text))
        if match := _MISTRAL_CALL.search(text):
            return match.start(), list(_mistral_calls(text))
        if match := _LLAMA_CALL.match(text):
            return 0, list(_llama_calls(text, match.end()))
        return len(text), []

    def _qwen_calls(self, text: str) -> Iterator[ToolCall]:
        """The closing tag may be missing, as when it is an end string."""
        position = 0
        while match := _QWEN_CALL.search(text, position):
            if function := _QWEN_FUNCTION.match(text, match.end()):  # Qwen3-Coder and Qwen3.5
                parameters = _QWEN_PARAMETER.findall(function[2])
                arguments = {name: self._typed(function[1], name, value) for name, value in parameters}
                yield ToolCall(name=function[1], arguments=arguments)
                position = function.end()
            else:
                value, position = _json_at(text, match.end())
                yield _call_of(value)

    def _typed(self, tool: str, parameter: str, text: str) -> object:
        """That format writes every value as bare text."""
        schemas = [schema["function"] for schema in self.tools if schema["function"]["name"] == tool]
        kind = schemas[0]["parameters"]["properties"].get(parameter, {}).get("type") if schemas else None
        value, end = _json_at(text, 0)
        return value if kind != "string" and end == len(text) and not isinstance(value, _Malformed) else text


def _mistral_calls(text: str) -> Iterator[ToolCall]:
    """A list of objects or, in later models, a name and its arguments for each call."""
    position = 0
    while match := _MISTRAL_CALL.search(text, position):
        named = _MISTRAL_NAME.match(text, match.end())
        value, position = _json_at(text, (named or match).end())
        if named and not isinstance(value, _Malformed):
            value = {"name": named[1], "arguments": value, "id": named[2]}
        yield from map(_call_of, value if isinstance(value, list) and value else [value])


def _llama_calls(text: str, position: int) -> Iterator[ToolCall]:
    while True:
        value, position = _json_at(text, position)
        yield _call_of(value)
        if isinstance(value, _Malformed) or not (match := _LLAMA_SEPARATOR.match(text, position)):
            return
        position = match.end()


@dataclass(frozen=True)
class _Malformed:
    problem: str


def _json_at(text: str, position: int) -> tuple[object, int]:
    """The value that starts there, and where it ends."""
    try:
        return json.JSONDecoder(strict=False).raw_decode(text, position)
    except (ValueError, RecursionError) as error:
        reason = error.msg if isinstance(error, json.JSONDecodeError) else first_line(error)
        return _Malformed(f"the tool call is not valid JSON ({reason})."), position


def _call_of(value: object) -> ToolCall:
    if isinstance(value, _Malformed):
        return ToolCall(problem=value.problem)
    if not isinstance(value, dict):
        return ToolCall(problem=_FORM)
    function = value["function"] if isinstance(value.get("function"), dict) else value
    arguments = function.get("arguments", function.get("parameters", {}))
    if isinstance(arguments, str):  # as in OpenAI's API
        arguments, _ = _json_at(arguments, 0)
    if not isinstance(function.get("name"), str) or not isinstance(arguments, dict):
        return ToolCall(problem=_FORM)
    call = ToolCall(name=function["name"], arguments=arguments)
    if isinstance(value.get("id"), str):
        call["id"] = value["id"]
    try:
        json.dumps(call, ensure_ascii=False).encode()
    except UnicodeError:  # an escape such as \ud800, which no tokenizer or file takes
        return ToolCall(problem="the tool call is not valid Unicode.")
    return call
