"""Records from CSV, TSV and Parquet."""

import ast
import csv
import json
import logging
import re
from collections.abc import Iterator, Sequence
from contextlib import suppress
from itertools import chain, islice
from pathlib import Path
from typing import IO, Any

from aligner.data.record import MAX_RECORD_CHARACTERS, Record, too_large
from aligner.errors import UserError, first_line

log = logging.getLogger(__name__)
_SEPARATORS = ",\t;|"
_LINES_ABOVE_HEADER = 20
HOLDS_MESSAGES = re.compile(r"""\s*\[\s*\{\s*["'](role|content|from|value)["']""")


def column_name(name: str) -> str:
    """A name as it is compared, whatever its case and spacing."""
    return re.sub(r"[\s_-]+", "_", name.strip().lower())


def parquet_records(path: Path, file: IO[bytes]) -> Iterator[Record]:
    import pyarrow as pa
    import pyarrow.parquet as pq

    try:
        batches = pq.ParquetFile(file).iter_batches(1024, use_threads=False)
        for number, fields in enumerate(chain.from_iterable(batch.to_pylist() for batch in batches), 1):
            yield Record.of(path, number, fields, "row")
    except (pa.ArrowException, ValueError, OverflowError) as error:
        raise UserError(f"Cannot read {path}: {first_line(error)}. Give a whole Parquet file.") from None


def csv_records(path: Path, file: IO[str], columns: Sequence[str]) -> Iterator[Record]:
    csv.field_size_limit(MAX_RECORD_CHARACTERS)
    lines = _lines(path, file)
    if not (top := list(islice(lines, _LINES_ABOVE_HEADER))):
        return
    skipped, separator = _find_header(path, top, {column_name(name) for name in columns})
    rest = chain(top[skipped + 1 :], lines)
    header = [name.strip() for name in _cells(top[skipped], separator)]
    if twice := [name for name in header if name and header.count(name) > 1]:
        raise UserError(f"{path} line {skipped + 1}: two columns are named {twice[0]!r}. Rename one.")
    spaced = f"{separator} " in top[skipped]  # elsewhere a space at the start of a cell belongs to its text
    # Strict, or a quote that is never closed would swallow the rows after it.
    reader, line = csv.reader(rest, delimiter=separator, strict=True, skipinitialspace=spaced), skipped + 2
    warned = False
    try:
        for cells in reader:
            if any(cell.strip() for cell in cells) and [cell.strip() for cell in cells] != header:
                if any(cell.strip() for cell in cells[len(header) :]):
                    raise UserError(
                        f"{path} line {line}: {len(cells)} cells under {len(header)} columns. "
                        f"Put a text that holds {separator!r} in double quotes."
                    )
                if separator == "\t" and not warned and any("\t" in cell and "\n" in cell for cell in cells):
                    warned = True
                    log.warning(
                        "%s line %d: a cell in quotes holds tabs and goes over several lines. If those are rows, quote "
                        "the text that starts with a quote, and double the quotes in it.",
                        *(path, line),
                    )
                padded = chain(cells, [""] * len(header))
                yield Record.of(path, line, {k: parsed(v) for k, v in zip(header, padded, strict=False) if k})
            line = skipped + 2 + reader.line_num
    except csv.Error as error:
        raise UserError(
            f"{path} line {line}: not valid CSV ({error}). Put such a text in double quotes, and double those in it."
        ) from None


def _lines(path: Path, file: IO[str]) -> Iterator[str]:
    for number, line in enumerate(iter(lambda: file.readline(MAX_RECORD_CHARACTERS + 1), ""), 1):
        if len(line) > MAX_RECORD_CHARACTERS:
            raise too_large(f"{path} line {number}")
        yield line.removeprefix("\ufeff")


def _cells(line: str, separator: str) -> list[str]:
    return next(csv.reader([line], delimiter=separator, skipinitialspace=True), [])


def _find_header(path: Path, lines: list[str], known: set[str]) -> tuple[int, str]:
    """The header's index and separator. It names a known column, if any line does; a title above it has fewer cells."""
    separators = sorted(_SEPARATORS, key=lambda mark: (mark == "\t") != (".tsv" in path.name.lower()))
    cut = [
        (i, mark, list(filter(str.strip, _cells(line, mark)))) for i, line in enumerate(lines) for mark in separators
    ]
    naming = [(i, mark, cells) for i, mark, cells in cut if known & set(map(column_name, cells))]
    if not naming:
        filled = [(i, mark, cells) for i, mark, cells in cut if lines[i].strip(_SEPARATORS + " \n")] or cut
        return min(filled, key=lambda found: (found[0], -len(found[2])))[:2]
    index, separator, cells = min(naming, key=lambda found: (-len(found[2]), found[0]))
    # Under a full line of plain names, it is a row of data that happens to hold such a word.
    above = (i for i, mark, names in cut[: index * len(separators)] if mark == separator and len(names) == len(cells))
    plain = (i for i in above if len(cells) > 1 and re.fullmatch(r'[\w"\n]+', lines[i].replace(separator, "")))
    return next(plain, index), separator


def parsed(text: str) -> Any:
    """Text, except for a conversation as JSON, or as Python or numpy prints it."""
    for parse in (json.loads, ast.literal_eval, _from_numpy) if HOLDS_MESSAGES.match(text) else ():
        with suppress(ValueError, SyntaxError, TypeError, RecursionError, MemoryError):
            return parse(text)
    return text


def _from_numpy(text: str) -> Any:
    return ast.literal_eval(re.sub(r"""(?<=['"]\})\s+(?=\{')""", ", ", text))
