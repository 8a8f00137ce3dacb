"""Turns the objects that a script gives as settings into files, which the roles' processes read as they do any."""

import hashlib
import json
import os
import sys
import uuid
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import pyarrow as pa
import pyarrow.parquet as pq

from aligner.errors import UserError, first_line
from aligner.files import atomic_write, remove
from aligner.workers.pickled_code import store_code

_STAND_IN = "object.py:name"


@dataclass(frozen=True)
class PromptList:
    """Records, or texts that are prompts. In an override, a list of texts names files."""

    items: Sequence[object]


def as_setting(key: str, value: object, folder: Path | None) -> object:
    """`value` with a path in place of each function and table. With no `folder`, nothing is written yet."""
    if isinstance(value, os.PathLike):
        return os.fspath(value)
    if "data_prefix" in key and _is_data(value):
        return _STAND_IN if folder is None else str(_store_data(key, value, folder))
    if isinstance(value, Mapping):
        return {name: as_setting(f"{key}.{name}", item, folder) for name, item in value.items()}
    if isinstance(value, list | tuple):
        return [as_setting(key, item, folder) for item in value]
    if callable(value):
        return _STAND_IN if folder is None else store_code(value, key, folder)
    if hasattr(value, "item") and getattr(value, "ndim", None) == 0:  # a number of numpy's
        return value.item()
    if value is None or isinstance(value, str | int | float):
        return value
    raise UserError(
        f"{key}: its type, {type(value).__name__}, cannot be a setting. Give text, numbers, lists or dicts."
    )


def _is_data(value: object) -> bool:
    if isinstance(value, list | tuple):
        return bool(value) and all(isinstance(item, Mapping | list) for item in value)
    is_table = type(value).__module__.partition(".")[0] in ("datasets", "pandas", "pyarrow")
    return is_table or isinstance(value, PromptList)


def _store_data(key: str, data: Any, folder: Path) -> Path:
    """The folder is named after the content, so data that a resume is refused for replaces nothing."""
    is_list = isinstance(data, PromptList | list | tuple)
    written = folder / f"{uuid.uuid4().hex}.new"
    with atomic_write(written) as draft:
        if is_list:
            _write_records(key, data.items if isinstance(data, PromptList) else data, draft)
        else:
            pq.write_table(_as_table(key, data), draft)
    with written.open("rb") as file:
        digest = hashlib.file_digest(file, "sha256").hexdigest()[:16]
    name = key.partition("data_prefix.")[2].removesuffix(".path").replace("/", "-")
    target = folder / digest / f"{name}.{'jsonl' if is_list else 'parquet'}"
    with atomic_write(target) as draft:
        written.rename(draft)
    remove(written)
    return target


def _write_records(key: str, items: Sequence[object], path: Path) -> None:
    with path.open("w", encoding="utf-8") as file:
        for index, item in enumerate(items):
            record = item if isinstance(item, Mapping) else {"prompt": item}
            try:
                file.write(json.dumps(dict(record), default=_as_json) + "\n")
            except (TypeError, ValueError, RecursionError) as error:
                raise UserError(f"{key}[{index}]: {first_line(error)}. Give text, numbers, lists and dicts.") from None


def _as_json(value: Any) -> object:
    if hasattr(value, "tolist"):
        return value.tolist()
    if hasattr(value, "isoformat"):  # as in a Parquet file
        return str(value)
    raise TypeError(f"a {type(value).__name__} cannot be stored as JSON")


def _as_table(key: str, data: Any) -> pa.Table:
    datasets = sys.modules.get("datasets")
    if datasets and isinstance(data, datasets.Dataset):
        return data.with_format("arrow")[:]  # with its selected rows only, and in its order
    if datasets and isinstance(data, dict):
        raise UserError(f"{key}: this data set has the splits {', '.join(data)}. Give one of them.")
    try:
        if type(data).__name__ == "DataFrame":
            return pa.Table.from_pandas(data, preserve_index=False)
        return pa.table(data)
    except (pa.ArrowException, TypeError, ValueError) as error:
        raise UserError(
            f"{key}: a {type(data).__name__} cannot be read as a table ({first_line(error)}). Give a list, a "
            "datasets.Dataset or an Arrow table."
        ) from None
