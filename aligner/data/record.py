"""One record of a data file, and the limits on it."""

import json
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from aligner.errors import UserError

MAX_RECORD_CHARACTERS = 2**24
MAX_DEPTH = 64


@dataclass(slots=True)
class Record:
    path: Path
    line: int
    fields: dict[str, Any]
    source: str  # the fields as JSON, which takes far less memory than they do
    unit: str = "line"  # what `line` counts

    @classmethod
    def of(cls, path: Path, line: int, fields: dict[str, Any], unit: str = "line") -> "Record":
        """Values that JSON has no type for, such as dates, become text."""
        source = json.dumps(fields, ensure_ascii=False, default=_as_text)
        check_limits(record := cls(path, line, json.loads(source), source, unit))
        return record

    @property
    def place(self) -> str:
        return f"{self.path} {self.unit} {self.line}"


def _as_text(value: Any) -> str:
    return value.decode(errors="replace") if isinstance(value, bytes) else str(value)


def too_large(place: str) -> UserError:
    return UserError(f"{place}: the record has over {MAX_RECORD_CHARACTERS} characters. Mend it, or split it.")


def check_limits(record: Record) -> None:
    source = record.source
    if len(source) > MAX_RECORD_CHARACTERS:
        raise too_large(record.place)
    if source.count("[") + source.count("{") > MAX_DEPTH:
        level: list[Any] = [record.fields]
        for _ in range(MAX_DEPTH):
            children = (child for item in level for child in (item.values() if isinstance(item, dict) else item))
            level = [child for child in children if isinstance(child, dict | list)]
        if level:
            raise UserError(f"{record.place}: the record is nested too deeply, over {MAX_DEPTH} levels. Flatten it.")
    try:
        if "\\ud" in source or "\\uD" in source:
            json.dumps(record.fields, ensure_ascii=False).encode()
        elif not source.isascii():
            source.encode()
    except UnicodeError:
        raise UserError(f"{record.place}: the text is not valid Unicode. Save the file as UTF-8.") from None
