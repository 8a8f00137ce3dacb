"""Finds the data files in the folders and patterns that a config names."""

import logging
import re
from collections import Counter
from collections.abc import Sequence
from pathlib import Path

from aligner.config.data_sources import DATA_SUFFIXES, DataSource, local_paths
from aligner.data.dataset_reader import DatasetSplit, is_saved_dataset
from aligner.errors import UserError

log = logging.getLogger(__name__)

DataFile = Path | DatasetSplit
_HUB_METADATA_FILES = ("dataset_info.json", "dataset_infos.json", "dataset_dict.json", "state.json")
_SPLIT_NAME = re.compile(r"(?<![a-z])(train|test|val|valid|validation|dev|eval)(?![a-z])")


def source_paths(source: DataSource) -> list[DataFile]:
    """What a source names. A folder of data files stays a folder."""
    found: list[DataFile] = []
    for text in source.paths:
        if source.is_on_hub(text):
            found.append(DatasetSplit(text, source))
            continue
        for path in local_paths(text) or [Path(text).expanduser()]:
            if source.selects_part and path.is_file():
                raise UserError(f"model.data.data_prefix.{source.key}: {path} is a file, which has no split or name.")
            is_dataset = path.is_dir() and (source.selects_part or is_saved_dataset(path))
            found.append(DatasetSplit(str(path), source) if is_dataset else path)
    return found


def data_files(paths: Sequence[DataFile]) -> list[DataFile]:
    """`paths`, with each folder replaced by the data files in it and below it, in the order of their names."""
    files: list[DataFile] = []
    for path in paths:
        if isinstance(path, Path) and path.is_dir():
            files += _files_in_folder(path)
        else:
            files.append(path)
    return files


def dataset_names(files: Sequence[DataFile]) -> list[str]:
    """Each file's name, with as many of its folders as tell it from the others. Moving them all changes no name."""
    parts = {file: file.absolute().parts for file in files if isinstance(file, Path)}
    names: dict[Path, str] = {}
    depth = 0
    while len(names) < len(parts):
        depth += 1
        uses = Counter(whole[-depth:] for whole in set(parts.values()))
        for file, whole in parts.items():
            if file not in names and uses[whole[-depth:]] == 1:
                name = Path(*whole[-depth:]).as_posix()
                names[file] = name.encode(errors="backslashreplace").decode()  # a path need not be valid UTF-8
    return [names[file] if isinstance(file, Path) else str(file) for file in files]


def format_suffix(path: Path) -> str:
    """The suffix that names the format: `.csv` for both `a.CSV` and `a.csv.gz`."""
    return Path(path.name.lower().removesuffix(".gz")).suffix


def _files_in_folder(folder: Path) -> list[Path]:
    files = [file for file in sorted(folder.rglob("*")) if file.is_file() and _is_data(file.relative_to(folder))]
    if not files:
        raise UserError(f"{folder} holds no file that ends in {', '.join(DATA_SUFFIXES)}. Name the files.")
    splits: set[str] = set()
    for file in files:
        splits.update(_SPLIT_NAME.findall(str(file.relative_to(folder)).lower()))
    if "train" in splits and len(splits) > 1:
        listed = ", ".join(sorted(splits))
        log.warning("%s holds the splits %s, and all are read. Name the files of one.", folder, listed)
    return files


def _is_data(relative_path: Path) -> bool:
    hidden = any(part.startswith((".", "_")) for part in relative_path.parts)
    if hidden or relative_path.name in _HUB_METADATA_FILES:
        return False
    return format_suffix(relative_path) in DATA_SUFFIXES
