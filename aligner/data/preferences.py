"""Reads what a reward model learns from: pairs of a chosen and a rejected text, or texts with labels."""

import hashlib
import json
import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from aligner.data.content import Content, Finder, joined
from aligner.data.ending import Ending
from aligner.data.prompts import warn_of_skipped
from aligner.data.record import Record
from aligner.data.records import data_files, read_records
from aligner.data.tokenizer import TemplateError, Tokenizer
from aligner.errors import UserError


@dataclass(frozen=True, slots=True)
class Written:
    """A sample as text: the chosen and the rejected one, or one with labels."""

    path: Path
    place: str
    texts: tuple[str, ...]
    templated: bool
    labels: tuple[float, ...] = ()  # NaN where one is missing


@dataclass(frozen=True, slots=True, eq=False)
class Sample:
    rows: tuple[np.ndarray, ...]
    labels: tuple[float, ...]
    lengths: tuple[int, ...]  # of the texts, in characters


def read_pairs(paths: Sequence[Path], finder: Finder, tokenizer: Tokenizer) -> Iterator[Written]:
    """A record that is no pair is the chosen text, and the next one the rejected, as in NeMo-Aligner's files."""
    for path in data_files(paths):
        records = read_records(path, finder.columns)
        for record in records:
            if (pair := finder.pair(record)) is None:
                second = next(records, None)
                if second is None or finder.pair(second) or {"label", "rating", "score"} & set(record.fields):
                    raise UserError(
                        f"{record.place} is not part of a pair. Give chosen and rejected as columns, or as unlabelled "
                        "records in turn. For labelled texts, set model.reward_model_type=regression."
                    )
                pair = finder.sample(record), finder.sample(second)
            yield _written(record, pair, tokenizer)


def read_labelled(
    paths: Sequence[Path], finder: Finder, tokenizer: Tokenizer, key: str, missing: float
) -> Iterator[Written]:
    for path in data_files(paths):
        for record in read_records(path, finder.columns):
            labels = _labels(finder.value(record, key), missing)
            if all(map(math.isnan, labels)) or any(map(math.isinf, labels)):
                raise UserError(
                    f"{record.place}: {key} is {json.dumps(finder.value(record, key))[:40]}. Give a number or a list "
                    "of them, at least one not missing, or name their column with model.data.label_key."
                )
            yield _written(record, (finder.sample(record),), tokenizer, labels)


def tokenized(written: Sequence[Written], tokenizer: Tokenizer, ending: Ending, context: int) -> list[Sample]:
    """By the calls that a server makes, on whole texts. A sample that is too long is skipped."""
    samples: list[Sample] = []
    skipped: dict[Path, list[str]] = {}
    for start in range(0, len(written), 512):
        chunk = written[start : start + 512]
        texts = [ending(text) for sample in chunk for text in sample.texts]
        encoded = iter(tokenizer.encode_samples(texts, chunk[0].templated))
        for sample in chunk:
            rows = tuple(np.array(next(encoded), np.int32) for _ in sample.texts)
            if not all(map(len, rows)):
                raise UserError(f"{sample.path} {sample.place}: a text has no tokens. Remove it.")
            if (longest := max(map(len, rows))) > context:
                skipped.setdefault(sample.path, []).append(f"{sample.place} ({longest} tokens)")
            else:
                samples.append(Sample(rows, sample.labels, tuple(map(len, sample.texts))))
    for path, places in skipped.items():
        warn_of_skipped(path, places, f"Raise model.encoder_seq_length={context} to use them.")
    return samples


def samples_digest(samples: Sequence[Sample]) -> str:
    state = hashlib.sha256()
    for sample in samples:
        state.update(b"|".join(row.tobytes() for row in sample.rows) + repr(sample.labels).encode())
    return state.hexdigest()[:16]


def _written(
    record: Record, contents: Sequence[Content], tokenizer: Tokenizer, labels: tuple[float, ...] = ()
) -> Written:
    def text(content: Content) -> str:
        if isinstance(content, str):
            return content
        return tokenizer.render(content, for_generation=False) if tokenizer.template else joined(content)

    try:
        texts = tuple(map(text, contents))
    except TemplateError as error:
        raise UserError(f"{record.place}: the chat template refuses it: {error}. Mend the messages.") from None
    templated = isinstance(contents[0], list) and tokenizer.template is not None
    return Written(record.path, f"{record.unit} {record.line}", texts, templated, labels)


def _labels(value: Any, missing: float) -> tuple[float, ...]:
    """Nothing, if `value` is not made of numbers."""
    try:
        value = json.loads(value) if isinstance(value, str) else value  # a table's cell
        numbers = [math.nan if item is None else float(item) for item in (value if type(value) is list else [value])]
    except (TypeError, ValueError, OverflowError, RecursionError):
        return ()
    return tuple(math.nan if number == missing else number for number in numbers)
