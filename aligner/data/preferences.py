"""Reads what a reward model learns from: pairs of a chosen and a rejected text, or texts with labels."""

import hashlib
import os
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from aligner.data.columns import ColumnFinder
from aligner.data.conversations import Content
from aligner.data.field_values import as_labels
from aligner.data.folders import DataFile, data_files
from aligner.data.prompts import warn_of_skipped
from aligner.data.readers import read_records
from aligner.data.record import Record
from aligner.data.rendering import ChatRenderer
from aligner.errors import UserError
from aligner.models.ending import SampleEnding
from aligner.models.messages import join_messages, message_text
from aligner.models.tokenizer import Tokenizer

_TOKENIZE_BATCH_SIZE = 512
_REMEDY = (
    "Give columns named chosen and rejected, or the two as `text` in records of their own, one after the other. "
    "For labelled texts, set model.reward_model_type=regression."
)


@dataclass(frozen=True, slots=True)
class TextSample:
    """A sample before it is tokenized."""

    path: Path
    place: str  # within the file, such as "line 3"
    texts: tuple[str, ...]  # the chosen and the rejected text, or one text that has labels
    templated: bool  # whether the texts went through the chat template
    conversation: bool  # whether the record held messages
    prompt: str  # samples with the same prompt stay on the same side of the validation split
    labels: tuple[float, ...] = ()  # NaN where one is missing


@dataclass(frozen=True, slots=True, eq=False)
class TokenizedSample:
    rows: tuple[np.ndarray, ...]  # the token ids of each text
    labels: tuple[float, ...]
    lengths: tuple[int, ...]  # of the texts, in characters
    prompt: str
    index: int = 0  # among the samples that were read


def read_pairs(paths: Sequence[DataFile], finder: ColumnFinder, tokenizer: Tokenizer) -> Iterator[TextSample]:
    """A record holds a whole pair. Or, as in NeMo-Aligner, it holds the chosen text and the next the rejected one."""
    renderer = ChatRenderer(tokenizer, for_generation=False, warns=finder.warns)
    for path in data_files(paths):
        records = read_records(path, finder.columns, finder.trims_tables)
        starts_alike = []  # for each pair that was made from two records
        for record in records:
            pair = finder.pair(record)
            if pair is None:
                pair = _pair_from_two_records(record, next(records, None), finder)
                starts_alike.append(_may_share_prompt(pair))
            yield _text_sample(record, pair, finder, renderer)
        if 2 * sum(starts_alike) < len(starts_alike):
            raise UserError(f"{path}: most texts do not start as the next does, so they are no pairs. {_REMEDY}")


def read_labelled(
    paths: Sequence[DataFile], finder: ColumnFinder, tokenizer: Tokenizer, key: str, missing: float
) -> Iterator[TextSample]:
    """`key` names the column of labels, and `missing` is the value that marks a missing one."""
    renderer = ChatRenderer(tokenizer, for_generation=False, warns=finder.warns)
    for path in data_files(paths):
        for record in read_records(path, finder.columns, finder.trims_tables):
            labels = as_labels(record, key, finder.value(record, key), missing)
            content = finder.sample(record)
            yield _text_sample(record, [content], finder, renderer, labels)


def tokenize_samples(
    samples: Sequence[TextSample], tokenizer: Tokenizer, ending: SampleEnding, context: int
) -> list[TokenizedSample]:
    """Tokenize whole texts, with the same calls as a reward server. A sample longer than `context` is skipped."""
    kept = []
    skipped: dict[Path, list[str]] = {}
    for index, (sample, rows) in enumerate(_with_token_ids(samples, tokenizer, ending)):
        token_counts = [len(row) for row in rows]
        if min(token_counts) == 0:
            raise UserError(f"{sample.path} {sample.place}: a text has no tokens. Remove it.")
        if max(token_counts) > context:
            skipped.setdefault(sample.path, []).append(f"{sample.place} ({max(token_counts)} tokens)")
        else:
            lengths = tuple(len(text) for text in sample.texts)
            kept.append(TokenizedSample(rows, sample.labels, lengths, sample.prompt, index))
    for path, places in skipped.items():
        warn_of_skipped(path, places, f"Raise model.encoder_seq_length={context} to use them.")
    return kept


def samples_digest(samples: Sequence[TokenizedSample]) -> str:
    state = hashlib.sha256()
    for sample in samples:
        state.update(b"|".join(row.tobytes() for row in sample.rows) + repr(sample.labels).encode())
    return state.hexdigest()[:16]


def _with_token_ids(
    samples: Sequence[TextSample], tokenizer: Tokenizer, ending: SampleEnding
) -> Iterator[tuple[TextSample, tuple[np.ndarray, ...]]]:
    for start in range(0, len(samples), _TOKENIZE_BATCH_SIZE):
        batch = samples[start : start + _TOKENIZE_BATCH_SIZE]
        texts = [ending(text) for sample in batch for text in sample.texts]
        encoded = iter(tokenizer.encode_samples(texts, templated=batch[0].templated))
        for sample in batch:
            yield sample, tuple(np.array(next(encoded), np.int32) for _ in sample.texts)


def _pair_from_two_records(first: Record, second: Record | None, finder: ColumnFinder) -> tuple[Content, Content]:
    if second is None or not (finder.is_lone_text(first) and finder.is_lone_text(second)):
        raise UserError(f"{first.place} is not part of a pair, with {list(first.fields)[:12]}. {_REMEDY}")
    return finder.sample(first), finder.sample(second)


def _may_share_prompt(pair: tuple[Content, Content]) -> bool:
    """Conversations are taken on trust. For texts, `_infer_prompt` gives the whole first one if they share nothing."""
    chosen = pair[0]
    return not isinstance(chosen, str) or _infer_prompt(pair) != chosen


def _text_sample(
    record: Record,
    contents: Sequence[Content],
    finder: ColumnFinder,
    renderer: ChatRenderer,
    labels: tuple[float, ...] = (),
) -> TextSample:
    is_conversation = isinstance(contents[0], list)
    return TextSample(
        path=record.path,
        place=f"{record.unit} {record.line}",
        texts=tuple(_render(record, content, finder, renderer) for content in contents),
        templated=is_conversation and renderer.tokenizer.template is not None,
        conversation=is_conversation,
        prompt=finder.separate_prompt(record) or _infer_prompt(contents),
        labels=labels,
    )


def _render(record: Record, content: Content, finder: ColumnFinder, renderer: ChatRenderer) -> str:
    if isinstance(content, str):
        return content
    if renderer.tokenizer.template:
        return renderer.render(record, content, finder.template_arguments(record))
    return join_messages(content)


def _infer_prompt(contents: Sequence[Content]) -> str:
    """A conversation's first question, or the lines or words that both texts start with, or else the first text."""
    first = contents[0]
    if isinstance(first, list):
        questions = [message for message in first if message["role"] == "user"]
        return message_text((questions or first)[0])
    if len(contents) == 1:
        return first
    shared = os.path.commonprefix([str(content) for content in contents])
    for boundary in ("\n", " "):
        before_boundary = shared.rpartition(boundary)[0]
        if before_boundary:
            return before_boundary
    return shared if len(shared) > 8 else first  # some scripts have no spaces, but a few characters may match by chance
