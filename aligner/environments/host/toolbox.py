"""An environment that answers the policy's calls to plain functions. Whatever goes wrong in a call is its result."""

import inspect
import json
from collections.abc import Callable, Mapping
from functools import wraps
from typing import Any

from pydantic import ConfigDict, PydanticUserError, TypeAdapter, ValidationError, validate_call
from pydantic_core import to_jsonable_python

from aligner.environments.host.awaiting import settled
from aligner.environments.host_messages import EpisodeReply, ToolCall
from aligner.errors import first_line
from aligner.workers.user_failures import BadFunction

Tool = Callable[..., object]


class Toolbox:
    """It has no state, so all episodes share one."""

    def __init__(self, tools: Mapping[str, Tool]) -> None:
        """Arguments are checked against the type hints, and converted where that is safe, as "3" to 3."""
        with_checks = validate_call(config=ConfigDict(arbitrary_types_allowed=True))
        self._tools = {name: with_checks(tool) for name, tool in tools.items()}

    def reset(self, row: dict[str, Any], seed: int) -> EpisodeReply:
        return EpisodeReply(observation=None)

    def step(self, action: Any) -> EpisodeReply:
        answers = [self._answer(call) for call in action]
        messages = [{"role": "tool", "content": text} for text, _ in answers]
        return EpisodeReply(observation=messages, reward=0.0, done=False, errors=sum(failed for _, failed in answers))

    def close(self) -> None:
        pass

    def _answer(self, call: ToolCall) -> tuple[str, bool]:
        """The result as text, and whether it is an error."""
        if "problem" in call:
            return f"Error: {call['problem']}", True
        if call["name"] not in self._tools:
            return f"Error: there is no tool named {call['name']}. The tools are: {', '.join(self._tools)}.", True
        try:
            result = settled(self._tools[call["name"]](**call["arguments"]))
            return _as_text(result), False
        except ValidationError as error:
            problems = [f"{'.'.join(map(str, problem['loc']))}: {problem['msg']}" for problem in error.errors()]
            return f"Error: {'; '.join(problems)}.", True
        except BaseException as error:  # sys.exit() too
            return f"Error: {type(error).__name__}: {error}", True


def _as_text(result: object) -> str:
    """numpy's and torch's values have `tolist`."""
    plain = to_jsonable_python(
        result, fallback=lambda value: value.tolist() if hasattr(value, "tolist") else str(value)
    )
    return plain if isinstance(plain, str) else json.dumps(plain, ensure_ascii=False)


def as_function(tool: Tool) -> Tool:
    """pydantic takes only plain functions, and one under functools.cache is none."""
    if inspect.isfunction(tool) or inspect.ismethod(tool):
        return tool
    return wraps(tool)(lambda *args, **kwargs: tool(*args, **kwargs))


def describe_tool(name: str, tool: Tool) -> dict[str, Any]:
    """As transformers describes it. That needs a docstring for every argument, and otherwise the signature serves."""
    # At the top, this import would delay every worker by a second.
    from transformers.utils import DocstringParsingException, TypeHintParsingException, get_json_schema

    try:
        schema = get_json_schema(tool)["function"]
    except (DocstringParsingException, TypeHintParsingException):
        schema = {"name": name, "description": inspect.getdoc(tool) or "", "parameters": _parameters(name, tool)}
    return {"type": "function", "function": schema | {"name": name}}


def _parameters(name: str, tool: Any) -> dict[str, Any]:
    try:
        schema = TypeAdapter(tool).json_schema()
    except PydanticUserError as error:
        raise BadFunction(f"cannot describe {name} to the model: {first_line(error)}") from None
    if schema.get("type") != "object":
        raise BadFunction(
            f"cannot describe {name} to the model, which passes arguments by name. Remove its *args or /."
        )
    schema.pop("additionalProperties", None)
    for parameter in schema["properties"].values():
        parameter.pop("title", None)
        parameter.setdefault("description", "")  # some templates refuse a parameter without one
    return {"type": "object"} | schema
