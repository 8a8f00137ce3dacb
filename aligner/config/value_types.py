"""The types of config values. Each `description` completes the error message "key=value: expected ..."."""

import math
import re
from collections.abc import Callable, Sequence
from typing import Annotated, Literal, TypeVar

from pydantic import AfterValidator, Field

T = TypeVar("T")


def _satisfies(condition: Callable[[T], bool]) -> AfterValidator:
    def check(value: T) -> T:
        if not condition(value):
            raise ValueError("the value is not allowed")
        return value

    return AfterValidator(check)


Count = Annotated[int, Field(ge=1, description="a whole number of 1 or more")]
Natural = Annotated[int, Field(ge=0, lt=2**63, description="a whole number of 0 or more")]
Limit = Annotated[
    int,
    Field(description="a whole number of 1 or more, or -1 for no limit"),
    _satisfies(lambda limit: limit >= 1 or limit == -1),
]
Port = Annotated[int, Field(ge=1, le=65535, description="a port from 1 to 65535")]
PortOrAny = Annotated[int, Field(ge=0, le=65535, description="a port up to 65535, or 0 for any free one")]

Positive = Annotated[float, Field(gt=0, description="a number above 0")]
NonNegative = Annotated[float, Field(ge=0, description="a number of 0 or more")]
Fraction = Annotated[float, Field(ge=0, le=1, description="a number from 0 to 1")]
Seconds = Annotated[float, Field(gt=0, le=2e6, description="a number of seconds above 0, up to 2000000")]
Temperature = Annotated[float, Field(gt=0, description="a number above 0. For greedy decoding set use_greedy=true")]
Betas = Annotated[
    list[Annotated[float, Field(ge=0, lt=1)]], Field(min_length=2, max_length=2, description="two numbers in [0, 1)")
]

# pydantic's own constraints on text refuse bytes that are not UTF-8, which a file's name may have.
Text = Annotated[str, Field(description="text that is not empty"), _satisfies(lambda text: text != "")]
Host = Annotated[
    str,
    Field(description="a host name or address, with no http://"),
    _satisfies(lambda host: host != "" and set(host).isdisjoint(" /\n")),
]
Url = Annotated[
    str,
    Field(description="an address such as http://127.0.0.1:8000"),
    _satisfies(lambda url: _is_url(url)),
]
WebUrl = Annotated[
    str,
    Field(description="an address such as http://127.0.0.1:8000"),
    _satisfies(lambda url: re.fullmatch(r"((http|ws)s?://)?[\w\[][\w.:\[\]-]*(/[^\s?#]*)?", url, re.I) is not None),
]
FunctionName = Annotated[
    str, Field(description="a name as file.py:name or module:name"), _satisfies(lambda text: _is_function_address(text))
]
ModelName = Annotated[str, Field(pattern=r"^[_-]*[A-Za-z0-9][A-Za-z0-9_-]*$", description="letters, digits, _ and -")]
Duration = Annotated[str, Field(pattern=r"^\d+(:\d+){3}$", description="a time as DD:HH:MM:SS, in quotes in a file")]

# What a role uses its model for. That decides which kinds of model it accepts, and which head is loaded.
Purpose = Literal["policy", "critic", "reward"]
# The rules in rollouts/diagnosis.py.
FailureName = Literal[
    "reward_from_length",
    "kl_running_away",
    "leaving_the_teacher",
    "entropy_collapse",
    "critic_not_learning",
    "truncation",
    "failing_tools",
    "no_gradient",
    "constant_reward",
]


def name_or_function(names: Sequence[str]) -> tuple[object, ...]:
    """The annotations of text that is one of `names` in any letter case, or the address of a user's function."""

    def is_valid(text: str) -> bool:
        return text in names or _is_function_address(text)

    return (
        Field(description=f"one of {', '.join(names)}, or your own function as file.py:name"),
        AfterValidator(lambda text: text.lower() if text.lower() in names else text),
        _satisfies(is_valid),
    )


def _is_url(text: str) -> bool:
    match = re.fullmatch(r"(https?://)?([\w.-]+|\[[\da-f:.]+\]):(\d{1,5})(/v1)?/?", text, re.ASCII | re.IGNORECASE)
    return match is not None and 0 < int(match[3]) < 65536


def _is_function_address(text: str) -> bool:
    location, _, name = text.rpartition(":")
    return location != "" and name.isidentifier()


def seconds_of(duration: str | None) -> float:
    """The length of a `Duration`. None means no limit."""
    if duration is None:
        return math.inf
    days, hours, minutes, seconds = duration.split(":")
    return int(days) * 86400 + int(hours) * 3600 + int(minutes) * 60 + int(seconds)
