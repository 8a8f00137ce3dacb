"""One record of a data file, and the limits on its size, depth and text."""

import json
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from aligner.errors import UserError

MAX_RECORD_CHARACTERS = 2**24
MAX_DEPTH = 64
UNDECODABLE = "\udcff"  # stands for bytes that the file's encoding does not allow


@dataclass(slots=True)
class Record:
    path: Path
    line: int
    fields: dict[str, Any]
    source: str  # the fields as JSON, which takes far less memory than the dict does
    unit: str = "line"  # what `line` counts: lines, Parquet rows, or records in a JSON list
    # Only the records of a `PromptDataset` have these two.
    dataset: str | None = None  # from `dataset_names`
    index: int | None = None  # among all the records of its file or named source, from 0

    @classmethod
    def of(cls, path: Path, line: int, fields: dict[str, Any], unit: str = "line") -> "Record":
        """A checked record. Values that JSON has no type for, such as dates, become text."""
        source = json.dumps(fields, ensure_ascii=False, default=_as_text)
        record = cls(path, line, json.loads(source), source, unit)
        check_limits(record)
        return record

    @property
    def place(self) -> str:
        return f"{self.path} {self.unit} {self.line}"


def _as_text(value: object) -> str:
    return value.decode(errors="replace") if isinstance(value, bytes) else str(value)


def too_large_error(place: str) -> UserError:
    return UserError(f"{place}: the record has over {MAX_RECORD_CHARACTERS} characters. Fix it, or split it.")


def not_unicode_error(place: str) -> UserError:
    return UserError(
        f"{place}: the text is not valid Unicode, so the file has another encoding or is cut off. "
        'Save it as UTF-8, which Excel calls "CSV UTF-8".'
    )


def check_limits(record: Record) -> None:
    """This runs on every record, so each slow check comes after a quick look at the source text."""
    source = record.source
    if len(source) > MAX_RECORD_CHARACTERS:
        raise too_large_error(record.place)
    if source.count("[") + source.count("{") > MAX_DEPTH and _is_too_deep(record.fields):
        raise UserError(f"{record.place}: the record is nested too deeply, over {MAX_DEPTH} levels. Flatten it.")
    # A lone surrogate cannot be encoded. It comes from a JSON escape such as \ud800, or from an undecodable byte.
    try:
        if "\\ud" in source or "\\uD" in source:
            json.dumps(record.fields, ensure_ascii=False).encode()
        elif not source.isascii():
            source.encode()
    except UnicodeError:
        raise not_unicode_error(record.place) from None


def _is_too_deep(fields: dict[str, Any]) -> bool:
    level: list[dict | list] = [fields]
    for _ in range(MAX_DEPTH):
        children: list[object] = []
        for container in level:
            children += container.values() if isinstance(container, dict) else container
        level = [child for child in children if isinstance(child, dict | list)]
        if not level:
            return False
    return True
