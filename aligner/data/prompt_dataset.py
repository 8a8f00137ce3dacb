"""Loads and holds the prompts of a run.

Every record is checked at the start. To keep that fast for a million of them, a prompt is tokenized only if it is near
the top of its file, if it may be too long, or when it is used.
"""

import hashlib
import json
from array import array
from bisect import bisect_right
from collections.abc import Iterator, Sequence
from itertools import compress, count, islice
from pathlib import Path
from typing import overload

import numpy as np

from aligner.config.data_sources import DataSource
from aligner.data.folders import DataFile, data_files, dataset_names, source_paths
from aligner.data.prompts import ROWS_ONLY_HINT, Prompt, PromptEncoder, warn_of_skipped
from aligner.data.readers import read_records
from aligner.data.record import Record
from aligner.errors import UserError

_ALWAYS_TOKENIZED = 1000  # this many records at the top of each file; digests depend on the number
_LONGEST_CANDIDATES = 64
_SEARCH_BATCH_SIZE = 1024


class PromptDataset(Sequence[Prompt]):
    """Stores only the JSON of each record, to save memory, and tokenizes a prompt each time that it is asked for."""

    def __init__(self, encoder: PromptEncoder) -> None:
        self.encoder = encoder
        self._replaced: dict[int, PromptEncoder] = {}  # by index, for the prompts that another encoder makes
        # One item per prompt.
        self._sources: list[bytes] = []
        self._lines = array("q")
        self._indices_in_file = array("q")  # skipped and held-out records count too
        self._token_bounds = array("q")  # the number of tokens, or an upper bound on it
        self.hashes = array("q")  # equal for equal prompts
        # One item per file.
        self._file_starts: list[int] = []  # the index of its first prompt
        self._files: list[tuple[Path, str, str | None]] = []  # its path, and its records' `unit` and `dataset`

    def __len__(self) -> int:
        return len(self._sources)

    @overload
    def __getitem__(self, index: int) -> Prompt: ...

    @overload
    def __getitem__(self, index: slice) -> list[Prompt]: ...

    def __getitem__(self, index: int | slice) -> Prompt | list[Prompt]:
        selected = range(len(self))[index]  # resolves negative indices and slices, and raises IndexError
        if isinstance(selected, int):
            return self.take([selected])[0]
        return self.take(selected)

    def take(self, indices: Sequence[int]) -> list[Prompt]:
        prompts = self.encoder.tokenize([self.record(index) for index in indices])
        for position, index in enumerate(indices):
            if index in self._replaced:
                (prompts[position],) = self._replaced[index].tokenize([self.record(index)])
        for prompt in prompts:
            if len(prompt.tokens) > self.encoder.max_prompt_tokens:  # its token bound was wrong
                raise UserError(f"{prompt.record.place}: this prompt has more tokens than bytes, and is too long.")
        return prompts

    def add(self, record: Record, dataset: str | None, index_in_file: int, token_bound: int) -> None:
        if not self._files or self._files[-1][0] is not record.path:
            self._file_starts.append(len(self))
            self._files.append((record.path, record.unit, dataset))
        self._sources.append(record.source.encode())
        self._lines.append(record.line)
        self._indices_in_file.append(index_in_file)
        self._token_bounds.append(token_bound)
        self.hashes.append(hash(self.encoder.finder.identity(record)))

    def replace(self, index: int, encoder: PromptEncoder, tokens: int) -> None:
        """From here on, `encoder` makes this prompt. No prompt may be removed afterwards."""
        self._replaced[index] = encoder
        self._token_bounds[index] = tokens

    def remove(self, indices: Sequence[int]) -> None:
        keep = np.ones(len(self), dtype=bool)
        keep[list(indices)] = False
        self._sources = list(compress(self._sources, keep.tolist()))
        self._lines = _select(self._lines, keep)
        self._indices_in_file = _select(self._indices_in_file, keep)
        self._token_bounds = _select(self._token_bounds, keep)
        self.hashes = _select(self.hashes, keep)
        self._file_starts = [int(keep[:start].sum()) for start in self._file_starts]

    def indices_of(self, dataset: str) -> range:
        """Of the prompts of a named source, which lie side by side."""
        ends = [*self._file_starts[1:], len(self)]
        files = [i for i, (_, _, name) in enumerate(self._files) if name == dataset]
        return range(self._file_starts[files[0]], ends[files[-1]])

    def longest(self) -> list[Prompt]:
        """The prompts with the highest token bounds, longest first. In a large file, another may be longer still."""
        by_bound = np.argsort(-np.array(self._token_bounds), kind="stable")
        candidates = self.take(by_bound[:_LONGEST_CANDIDATES].tolist())
        return sorted(candidates, key=lambda prompt: -len(prompt.tokens))

    def longer_than(self, tokens: int) -> Iterator[Prompt]:
        """Every prompt that has more than `tokens`. Unlike `longest`, this misses none."""
        candidates = np.flatnonzero(np.array(self._token_bounds) > tokens).tolist()
        for start in range(0, len(candidates), _SEARCH_BATCH_SIZE):
            for prompt in self.take(candidates[start : start + _SEARCH_BATCH_SIZE]):
                if len(prompt.tokens) > tokens:
                    yield prompt

    def digest(self) -> str:
        return prompts_digest(self[:_ALWAYS_TOKENIZED], untokenized=self._sources[_ALWAYS_TOKENIZED:])

    def record(self, index: int) -> Record:
        path, unit, dataset = self._files[bisect_right(self._file_starts, index) - 1]
        source = self._sources[index].decode()
        return Record(path, self._lines[index], json.loads(source), source, unit, dataset, self._indices_in_file[index])


def _select(numbers: "array[int]", mask: np.ndarray) -> "array[int]":
    return array("q", np.array(numbers)[mask].tobytes())


def load_sources(sources: Sequence[DataSource], encoder: PromptEncoder) -> PromptDataset:
    prompts = PromptDataset(encoder)
    for source in sources:
        _add_prompts(prompts, source_paths(source), source.name)
    return prompts


def load_prompts(paths: Sequence[DataFile], encoder: PromptEncoder) -> PromptDataset:
    prompts = PromptDataset(encoder)
    _add_prompts(prompts, paths, source_name=None)
    return prompts


def _add_prompts(prompts: PromptDataset, paths: Sequence[DataFile], source_name: str | None) -> None:
    """A prompt that leaves no room for the response is skipped, with a warning.

    The records of a named source are numbered through all its files. Otherwise each file is a source of its own.
    """
    encoder = prompts.encoder
    max_tokens = encoder.max_prompt_tokens
    advice = (
        f"encoder_seq_length={encoder.context_length} leaves room for {max_tokens} beside "
        f"max_length={encoder.max_new_tokens}. "
        "Raise model.encoder_seq_length, or lower model.ppo.length_params.max_length."
    )
    if encoder.finder.prompt_is_optional:
        advice += f" {ROWS_ONLY_HINT}"
    count_before = len(prompts)
    files = data_files(paths)
    indices = count()
    for path, file_name in zip(files, dataset_names(files), strict=True):
        if source_name is None:
            indices = count()
        records = read_records(path, encoder.finder.columns, encoder.finder.trims_tables)
        skipped = []
        for (record, tokens), index in zip(_with_token_counts(records, encoder), indices, strict=False):
            if tokens <= max_tokens:
                prompts.add(record, source_name or file_name, index, token_bound=tokens)
            else:
                skipped.append(f"{record.unit} {record.line} ({tokens} tokens)")
        warn_of_skipped(path, skipped, advice)
    if len(prompts) == count_before:
        raise UserError(f"{', '.join(map(str, paths))}: no prompt to use. Add some if it is empty; else {advice}")


def _with_token_counts(records: Iterator[Record], encoder: PromptEncoder) -> Iterator[tuple[Record, int]]:
    """Each record with its number of tokens, or with an upper bound if that already shows that the prompt fits."""
    max_tokens = encoder.max_prompt_tokens
    # Only tokenizing shows whether a prompt holds a token that the policy has no embedding for.
    may_lack_embeddings = encoder.vocab_size is not None and encoder.tokenizer.size > encoder.vocab_size
    is_first_chunk = True
    while chunk := list(islice(records, _ALWAYS_TOKENIZED)):
        if is_first_chunk or may_lack_embeddings:
            counts = [len(prompt.tokens) for prompt in encoder.tokenize(chunk)]
        else:
            counts = [encoder.token_bound(record) for record in chunk]
            maybe_too_long = [index for index, bound in enumerate(counts) if bound > max_tokens]
            prompts = encoder.tokenize([chunk[index] for index in maybe_too_long])
            for index, prompt in zip(maybe_too_long, prompts, strict=True):
                counts[index] = len(prompt.tokens)
        yield from zip(chunk, counts, strict=True)
        is_first_chunk = False


def prompts_digest(prompts: Sequence[Prompt], untokenized: Sequence[bytes] = ()) -> str:
    """The digest changes with a prompt, its tokens, its other fields or the order, but not when the file moves.

    `untokenized` is the JSON of further records, which count by their text alone.
    """
    state = hashlib.sha256()
    for prompt in prompts:
        state.update(json.dumps(prompt.record.fields, sort_keys=True).encode() + prompt.tokens.tobytes())
    for source in untokenized:
        state.update(source)
    return state.hexdigest()[:16]
