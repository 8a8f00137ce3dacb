"""Reads records with the `datasets` library: from the Hub, or from a folder that `save_to_disk` wrote."""

from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from aligner.config.data_sources import DataSource
from aligner.data.record import Record
from aligner.errors import UserError, first_line

# The splits that are taken if the config names none, in order of preference.
_DEFAULT_SPLITS = {"train": ("train",), "validation": ("validation", "valid", "val", "dev", "test")}


def is_saved_dataset(folder: Path) -> bool:
    has_table = (folder / "state.json").is_file() and any(folder.glob("*.arrow"))
    return has_table or (folder / "dataset_dict.json").is_file()


@dataclass(frozen=True)
class DatasetSplit:
    """Takes a data file's place."""

    path: str  # a name on the Hub, or a folder
    source: DataSource

    def __str__(self) -> str:
        entry = self.source.entry
        return "/".join(part for part in (self.path, entry.name, entry.split) if part)

    def records(self) -> Iterator[Record]:
        label = Path(str(self))
        number = 0
        for batch in self._load().with_format("arrow").iter(batch_size=1024):  # so that no image is decoded
            for fields in batch.to_pylist():
                number += 1
                yield Record.of(label, number, fields, unit="row")

    def _load(self) -> Any:
        try:
            import datasets
        except ImportError:
            raise self._error("it needs the datasets library. Install aligner's extra `datasets`.") from None
        entry = self.source.entry
        is_saved = is_saved_dataset(Path(self.path))
        if is_saved and (entry.name or entry.revision):
            raise self._error("a folder from save_to_disk has no name or revision. Leave those out.")
        try:
            if is_saved:
                loaded = datasets.load_from_disk(self.path)
            else:
                loaded = datasets.load_dataset(self.path, entry.name, split=entry.split, revision=entry.revision)
        except Exception as error:  # the library's errors share no base class
            place = "" if Path(self.path).exists() else "there is no such file or folder, and on the Hub "
            raise self._error(
                f"{place}it cannot be loaded: {' '.join(str(error).split())[:400] or first_line(error)}"
            ) from None
        if isinstance(loaded, datasets.DatasetDict):
            return loaded[self._choose_split(list(loaded))]
        if is_saved and entry.split:
            raise self._error("this folder holds one table, and no splits. Leave the split out.")
        return loaded

    def _choose_split(self, splits: list[str]) -> str:
        split = self.source.entry.split
        for wanted in [split] if split else _DEFAULT_SPLITS[self.source.key.partition(".")[0]]:
            if wanted in splits:
                return wanted
        raise self._error(
            f"its splits are {', '.join(splits)}. Name one, as in {{path:{self.path},split:{splits[0]}}}."
        )

    def _error(self, problem: str) -> UserError:
        return UserError(f"model.data.data_prefix.{self.source.key}={self}: {problem}")
