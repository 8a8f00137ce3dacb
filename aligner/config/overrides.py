"""Reads one `key=value` from the command line.

Hydra's grammar decides wherever it can. It refuses most characters outside quotes, such as é, = and #, and the
shell removes the quotes that a user types. Such a value is read as the text that it is.
"""

import re
from contextlib import suppress
from itertools import islice

from hydra.core.override_parser.overrides_parser import OverridesParser
from hydra.core.override_parser.types import Glob, Override
from hydra.errors import HydraException

from aligner.errors import UserError, first_line

# An escape of Hydra's, which stays; or else an apostrophe inside a word, or a character that has no place in a value.
_REFUSED_CHARACTER = re.compile(
    r"""(\\[\\()\[\]{}:=, \t'"])|(?<=\w)'(?=\w)|[^A-Za-z0-9_/\-\\+.$%*@?|:,\[\]{}'" \t]""",
)
_PLACEHOLDER = re.compile(r"_unquoted_(\d+)_")


def parse_override(text: str) -> tuple[str, object]:
    """`key=`, `+key=` and `++key=` mean the same, as every valid key has a default. `~key` gives null."""
    try:
        return _key_and_value(_parse(text), text)
    except HydraException as error:
        reason = first_line(error)
    key, equals, value = text.partition("=")
    with suppress(HydraException):
        name, parsed = _key_and_value(_parse(key + equals + _with_placeholders(value)), text)
        return name, _without_placeholders(parsed)
    if equals and not _is_left_open(value.strip()):
        with suppress(HydraException):
            override = _parse(f"{key}=text")
            return override.key_or_group, None if override.is_delete() else value.strip()
    raise UserError(
        f"Cannot read the override {text!r}: {reason}. Write key=value, and close each bracket and quote. Put text "
        """that starts with one in quotes of its own: 'key="[a"'."""
    )


def swept_values(text: str, limit: int) -> tuple[str, list[str]] | None:
    """The key and at most `limit` values of an override in Hydra's sweep syntax. None if it has one value."""
    key, equals, value = text.partition("=")
    for form in (text, key + equals + _with_placeholders(value)):
        with suppress(HydraException):
            override = _parse(form)
            if not override.is_sweep_override():
                return None
            if not override.is_discrete_sweep() or override.is_delete() or isinstance(override.value(), Glob):
                raise UserError(f"{text}: a sweep takes a list of values, as in a,b, choice(a,b) or range(1,4).")
            values = islice(override.sweep_string_iterator(), limit)
            return override.key_or_group, [str(_without_placeholders(value)) for value in values]
    return None


def _parse(text: str) -> Override:
    return OverridesParser.create().parse_override(text)


def _key_and_value(override: Override, text: str) -> tuple[str, object]:
    if override.is_sweep_override():
        raise UserError(
            f"{text} has several values. For a sweep, use `aligner run -m`. Otherwise write a list as [a,b], and put "
            "text with a comma in quotes."
        )
    value = None if override.is_delete() else override.value()
    return override.key_or_group, value


def _with_placeholders(value: str) -> str:
    """With a plain word in place of each refused character, Hydra can still read the lists and dicts around them."""
    return _REFUSED_CHARACTER.sub(lambda match: match[1] or f"_unquoted_{ord(match[0])}_", value)


def _without_placeholders(value: object) -> object:
    if isinstance(value, str):
        return _PLACEHOLDER.sub(lambda match: chr(int(match[1])), value)
    if isinstance(value, list):
        return [_without_placeholders(item) for item in value]
    if isinstance(value, dict):
        return {_without_placeholders(key): _without_placeholders(item) for key, item in value.items()}
    return value


def _is_left_open(value: str) -> bool:
    """Whether the value looks like a list, a dict or a quoted string with a mistake in it, and not like text."""
    if value.startswith(("'", '"')):
        return value.count(value[0]) % 2 == 1
    if value.startswith(("[", "{")):
        return value.count("[") != value.count("]") or value.count("{") != value.count("}")
    return False
