"""Opens a data file and hands it to the reader of its format. docs/data.md describes the formats and limits."""

import codecs
import csv
import gzip
import io
import json
import zlib
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import BinaryIO, TextIO

from aligner.data.csv_reader import csv_records
from aligner.data.folders import DataFile, format_suffix
from aligner.data.json_reader import json_records
from aligner.data.parquet_reader import parquet_records
from aligner.data.record import UNDECODABLE, Record
from aligner.errors import UserError, first_line

_GZIP_MAGIC = b"\x1f\x8b"
_PARQUET_MAGIC = b"PAR1"
_SPREADSHEET_MAGICS = (b"PK\x03\x04", b"\xd0\xcf\x11\xe0")  # zip, which .xlsx and .ods are; and .xls
_MARK_UNDECODABLE = "aligner.mark_undecodable"


def read_records(path: DataFile, columns: Sequence[str] = (), trim: bool = True) -> Iterator[Record]:
    """`columns` are the names that a record is likely to have.

    They tell a table's header from a title above it, and a JSON record from an object that only wraps the records.
    Without `trim`, a table keeps its Markdown layout and its row of totals.
    """
    if not isinstance(path, Path):
        yield from path.records()
        return
    try:
        with _open(path) as raw:
            first_bytes = raw.read(4)
            raw.seek(0)
            if first_bytes == _PARQUET_MAGIC:
                yield from parquet_records(path, raw)
                return
            if first_bytes in _SPREADSHEET_MAGICS:
                raise UserError(f"{path} is a zip archive or a spreadsheet. Unpack it, or save it as CSV.")
            codecs.register_error(_MARK_UNDECODABLE, _mark_undecodable)
            text = io.TextIOWrapper(raw, encoding=json.detect_encoding(first_bytes), errors=_MARK_UNDECODABLE)
            if _is_table(path, text):
                yield from csv_records(path, text, columns, trim)
            else:
                yield from json_records(path, text, columns)
    except (OSError, EOFError, zlib.error, csv.Error) as error:
        raise UserError(f"Cannot read {path}: {first_line(error)}. Give a whole file, with text in UTF-8.") from None


def _mark_undecodable(error: UnicodeError) -> tuple[str, int]:
    """Leaves a lone surrogate, which is refused where its line is known. `surrogateescape` fails on UTF-16."""
    assert isinstance(error, UnicodeDecodeError)
    return UNDECODABLE, error.end


def _is_table(path: Path, text: TextIO) -> bool:
    """A spreadsheet saves tab-separated text as .txt, but such a file may hold JSON too."""
    suffix = format_suffix(path)
    if suffix not in (".txt", ".tab"):
        return suffix in (".csv", ".tsv")
    start = text.read(4096).lstrip("\ufeff \t\n")
    text.seek(0)
    return start[:1] not in ("{", "[", "")


def _open(path: Path) -> BinaryIO:
    with path.open("rb") as file:
        gzipped = file.read(2) == _GZIP_MAGIC
    return gzip.open(path) if gzipped else path.open("rb")  # type: ignore[return-value]
