"""Writes a finished config, for people or for the processes that a launch starts, and reads it back.

Every role's process imports this module, so it must not import Hydra or OmegaConf.
"""

import json
from collections.abc import Mapping
from dataclasses import asdict
from pathlib import Path
from typing import Any, TypeVar

import yaml

from aligner.config.value_checks import validate

T = TypeVar("T")


def to_yaml(config: Any) -> str:
    """Of a config, or of several by name."""
    data = {name: asdict(own) for name, own in config.items()} if isinstance(config, Mapping) else asdict(config)
    return yaml.safe_dump(data, sort_keys=False, allow_unicode=True)


def to_json(config: Any) -> str:
    """For `read_resolved` in another process. Nothing in it is interpolated a second time."""
    return json.dumps(asdict(config))


def read_resolved(kind: type[T], path: Path) -> T:
    return validate(kind, json.loads(path.read_text()))
