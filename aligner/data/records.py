"""Reads JSON Lines files."""

import codecs
import json
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from aligner.errors import UserError

MAX_LINE_CHARACTERS = 2**24
_MARKS = {
    codecs.BOM_UTF32_LE: "utf-32",
    codecs.BOM_UTF32_BE: "utf-32",
    codecs.BOM_UTF16_LE: "utf-16",
    codecs.BOM_UTF16_BE: "utf-16",
}


@dataclass(frozen=True)
class Record:
    path: Path
    line: int
    fields: dict[str, Any]

    @property
    def place(self) -> str:
        return f"{self.path} line {self.line}"


def read_records(path: Path) -> Iterator[Record]:
    try:
        with path.open("rb") as raw:
            start = raw.read(4)
        encoding = next((name for mark, name in _MARKS.items() if start.startswith(mark)), "utf-8")
        # Undecodable bytes are let through here and refused below, where the line is known.
        with path.open(encoding=encoding, errors="surrogateescape") as file:
            for number, line in enumerate(iter(lambda: file.readline(MAX_LINE_CHARACTERS + 1), ""), 1):
                line = line.removeprefix("\ufeff")  # on any line, as joined files keep their marks
                if line.strip():
                    yield Record(path, number, _parse(line, f"{path} line {number}"))
    except (OSError, UnicodeError) as error:
        raise UserError(f"Cannot read {path}: {error}. Give a readable JSON Lines file in UTF-8.") from None


def _parse(line: str, place: str) -> dict[str, Any]:
    remedy = 'Each line must be one JSON object, such as {"text": "..."}.'
    if len(line) > MAX_LINE_CHARACTERS:
        raise UserError(f"{place}: the line has over {MAX_LINE_CHARACTERS} characters. {remedy}")
    try:
        line.encode()
        fields = json.loads(line)
        if "\\ud" in line or "\\uD" in line:
            json.dumps(fields, ensure_ascii=False).encode()
    except UnicodeError:
        raise UserError(f"{place}: the text is not valid Unicode. Save the file as UTF-8.") from None
    except json.JSONDecodeError as error:
        raise UserError(f"{place}: not valid JSON ({error.msg}: column {error.pos + 1}). {remedy}") from None
    except (RecursionError, ValueError):
        raise UserError(f"{place}: the record is nested too deeply, or holds a huge number. {remedy}") from None
    if not isinstance(fields, dict):
        raise UserError(f"{place}: found a JSON {type(fields).__name__}. {remedy}")
    return fields
