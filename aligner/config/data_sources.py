"""Reads `model.data.data_prefix.train` or `.validation`: paths, one data set, or data sets by name."""

import glob
import re
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from aligner.config.dotted_keys import leaf_keys
from aligner.config.value_checks import KeyConflict, validate_entry
from aligner.config.value_types import Positive, Text

SourcesValue = list[Text] | Text | dict[str, Any] | None
DATA_SUFFIXES = (".jsonl", ".ndjson", ".json", ".parquet", ".csv", ".tsv")
_HUB_NAME = re.compile(r"\w[\w.-]*(/\w[\w.-]*)?")
_SOURCE_NAME = re.compile(r"(?!reward)\w[\w.-]*", re.ASCII)  # rollout/reward/NAME is a part of the reward


@dataclass(frozen=True)
class SourceEntry:
    """One data set, as the user wrote it. `name`, `split` and `revision` are those of `datasets.load_dataset`."""

    path: list[Text] | Text
    name: Text | None = None
    split: Text | None = None
    revision: Text | None = None
    weight: Positive | None = None


@dataclass(frozen=True)
class DataSource:
    key: str  # below data_prefix: train, or train.NAME
    name: str | None  # of its metrics. None unless the config names its data sets
    entry: SourceEntry

    @property
    def paths(self) -> list[str]:
        return [self.entry.path] if isinstance(self.entry.path, str) else self.entry.path

    @property
    def selects_part(self) -> bool:
        return bool(self.entry.name or self.entry.split or self.entry.revision)

    def is_on_hub(self, path: str) -> bool:
        """What looks like a file, or lies in a folder that exists, is a path with a mistake in it."""
        if not _HUB_NAME.fullmatch(path) or Path(path).exists():
            return False
        if path.lower().endswith((*DATA_SUFFIXES, ".gz", ".txt", ".tab")):
            return False
        owner, _, name = path.partition("/")
        return self.selects_part or (bool(name) and not Path(owner).exists())


def local_paths(path: str) -> list[Path]:
    """The path itself, or what it matches as a pattern, in name order. Empty if there is nothing."""
    expanded = Path(path).expanduser()
    if expanded.exists():
        return [expanded]
    matches = [Path(match) for match in sorted(set(glob.glob(str(expanded), recursive=True)))]
    # `**` matches a folder and what is in it. With both, the folder's files would be read twice.
    parents = {parent for match in matches for parent in match.parents}
    return [match for match in matches if match not in parents]


def read_sources(key: str, value: SourcesValue) -> list[DataSource]:
    """A name whose value is null is left out, so that an override can remove one that a file has set."""
    if not value:
        return []
    if not isinstance(value, dict) or "path" in value:
        return [DataSource(key, None, _read_entry(key, value))]
    sources = []
    for given_name, entry in value.items():
        name = str(given_name)
        if name in leaf_keys(SourceEntry):
            raise KeyConflict(f"{key}.{name} describes a data set, and {key}.path is not set. Give that too.")
        if not _SOURCE_NAME.fullmatch(name):
            raise KeyConflict(
                f'{key} has the name {name!r}. Use letters, digits, _, - and ., and do not start with "reward".'
            )
        if entry is not None:
            sources.append(DataSource(f"{key}.{name}", name, _read_entry(f"{key}.{name}", entry)))
    return sources


def _read_entry(key: str, value: object) -> SourceEntry:
    entry = validate_entry(SourceEntry, value if isinstance(value, dict) else {"path": value}, key)
    if not entry.path:
        raise KeyConflict(f"{key} names no file. Give one, or set it to null.")
    return entry
