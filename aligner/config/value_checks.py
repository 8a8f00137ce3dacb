"""Builds frozen dataclasses from plain data with pydantic, and reports every problem under its dotted key.

The data comes from YAML, the command line or a JSON request. pydantic's lax mode accepts too much for these (true or
"3" as a number), and its strict mode too little (3.0 as a whole number, or a dict for a dataclass). So each type hint
is first translated to a strict type with the few conversions that we want. The dataclasses can then use plain hints.
"""

import dataclasses
import functools
import operator
from types import NoneType, UnionType
from typing import Annotated, Any, Literal, TypeVar, Union, cast, get_args, get_origin

from pydantic import (
    AfterValidator,
    BeforeValidator,
    Field,
    FiniteFloat,
    Strict,
    StrictBool,
    StrictInt,
    StrictStr,
    TypeAdapter,
    ValidationError,
    ValidatorFunctionWrapHandler,
    WrapValidator,
)
from pydantic.fields import FieldInfo
from typing_extensions import TypedDict  # before Python 3.12, pydantic refuses the one from typing

from aligner.config.dotted_keys import field_hints
from aligner.errors import UserError

T = TypeVar("T")


class KeyConflict(ValueError):
    """Raised by a section's `__post_init__`. The message starts with a key relative to that section."""


def validate(section: type[T], data: object, path: str = "") -> T:
    """Build the dataclass `section` from `data`. A missing key counts as null, and unknown keys are ignored.

    In error messages, every key is prefixed with `path`.
    """
    try:
        return _adapter(section).validate_python(data)  # type: ignore[arg-type]  # mypy doubts that classes hash
    except ValidationError as error:
        problems = [_format_problem(path, details["loc"], details["ctx"]["error"]) for details in error.errors()]
        raise UserError("\n".join(problems)) from None


def validate_entry(section: type[T], data: object, key: str) -> T:
    """`validate` for an entry of a mapping whose names the user chooses. Call it from a `__post_init__`."""
    keys = field_hints(cast(type, section))
    if not isinstance(data, dict):
        raise KeyConflict(f"{key}={data!r}: expected a mapping, with any of {', '.join(keys)}.")
    for name, value in data.items():
        if name not in keys:
            raise KeyConflict(f"{key}.{name}: there is no such key. {key} has {', '.join(keys)}.")
        if dataclasses.is_dataclass(inner := next(iter(get_args(keys[name])), None)) and value is not None:
            validate_entry(cast(type, inner), value, f"{key}.{name}")
    try:
        return validate(section, data, key)
    except UserError as error:
        raise KeyConflict(str(error)) from None


def _format_problem(path: str, location: tuple[str | int, ...], cause: ValueError) -> str:
    """`cause` is a section's KeyConflict, or an error from below whose message starts with the bad value."""
    key = ".".join(str(name) for name in (path, *location) if name)
    if isinstance(cause, KeyConflict):
        return f"{key}.{cause}" if key else str(cause)
    return f"{key}={cause}"


@functools.cache
def _adapter(section: type) -> TypeAdapter:
    return TypeAdapter(_section_type(section))


@functools.cache
def _section_type(section: type) -> Any:
    """A type that validates a dict key by key, and then builds the dataclass `section` from it."""
    fields = {name: _field_type(hint) for name, hint in field_hints(section).items()}

    def fill_missing_keys(data: object) -> dict[str, object]:
        if not isinstance(data, dict):
            raise ValueError(f"{data!r}: this is a section. Set the keys under it.")
        return {name: data.get(name) for name in fields}

    return Annotated[
        TypedDict(section.__name__, fields),  # type: ignore[operator]
        BeforeValidator(fill_missing_keys),
        AfterValidator(lambda values: section(**values)),
    ]


def _field_type(hint: Any) -> Any:
    """A bad value gets one error that says what is expected, where pydantic gives one per list item or union member."""
    if _is_section(hint):
        return _strict_type(hint)

    def report_once(value: object, validate_value: ValidatorFunctionWrapHandler) -> object:
        try:
            return validate_value(value)
        except ValidationError:
            shown = "null" if value is None else repr(value)
            raise ValueError(f"{shown}: expected {_describe(hint)}.") from None

    return Annotated[_strict_type(hint), WrapValidator(report_once)]


def _is_section(hint: Any) -> bool:
    """Whether `hint` is a dataclass, which may be annotated or optional."""
    if get_origin(hint) in (Annotated, Union, UnionType):
        return _is_section(get_args(hint)[0])
    return dataclasses.is_dataclass(hint)


def _whole_float_to_int(value: object) -> object:
    return int(value) if isinstance(value, float) and value.is_integer() else value


def _int_to_text(value: object) -> object:
    """YAML reads the name of a folder called 1 as a number."""
    return str(value) if type(value) is int else value


def _match_in_any_case(options: tuple[str, ...], value: object) -> object:
    """Compares as text, so that the number 32 matches "32". Null does not match "none"."""
    if value is None:
        return None
    by_lower_case = {option.lower(): option for option in options}
    return by_lower_case.get(str(value).lower(), value)


_STRICT_SCALARS = {
    bool: StrictBool,
    int: Annotated[StrictInt, BeforeValidator(_whole_float_to_int)],
    float: Annotated[FiniteFloat, Strict()],
    str: Annotated[StrictStr, BeforeValidator(_int_to_text)],
}
_SCALAR_DESCRIPTIONS = {bool: "true or false", int: "a whole number", float: "a number", str: "text", NoneType: "null"}


def _strict_type(hint: Any) -> Any:
    origin = get_origin(hint)
    arguments = get_args(hint)
    if origin is Annotated:
        return Annotated[_strict_type(arguments[0]), *arguments[1:]]
    if origin in (Union, UnionType):
        return _strict_union(arguments)
    if origin is Literal:
        return Annotated[hint, BeforeValidator(functools.partial(_match_in_any_case, arguments))]
    if origin is list:
        return Annotated[list[_strict_type(arguments[0])], Strict()]  # type: ignore[misc]
    if origin is dict:  # keyword arguments for someone else's code, so the contents are not checked
        return Annotated[dict, Strict()]
    if hint in _STRICT_SCALARS:
        return _STRICT_SCALARS[hint]
    return _section_type(hint)


def _strict_union(members: tuple[Any, ...]) -> Any:
    """The first member that accepts a value wins: `Fraction | Count` reads 1 as the fraction 1.0."""
    options = [_strict_type(member) for member in members if member is not NoneType]
    union = functools.reduce(operator.or_, options)
    if len(options) > 1:
        union = Annotated[union, Field(union_mode="left_to_right")]
    return union | None if NoneType in members else union


def _describe(hint: Any) -> str:
    """What `hint` accepts, in words that follow "expected"."""
    origin = get_origin(hint)
    arguments = get_args(hint)
    if origin is Annotated:
        for annotation in arguments[1:]:
            if isinstance(annotation, FieldInfo) and annotation.description:
                return annotation.description
        return _describe(arguments[0])
    if origin in (Union, UnionType):
        return ", or ".join(map(_describe, arguments))
    if origin is Literal:
        return "one of " + ", ".join(arguments)
    if origin is list:
        return f"a list [a,b] with each item {_describe(arguments[0])}"
    if origin is dict:
        return "a mapping {key:value}"
    return _SCALAR_DESCRIPTIONS[hint]
