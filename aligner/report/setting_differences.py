"""The settings in which overlaid runs differ."""

import json
import re
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import yaml

from aligner.config.dotted_keys import flatten
from aligner.report.run_view import RunView

_SERVER_ROLES = ("reward", "critic", "generator")
_ALWAYS_DIFFERS = re.compile(r"(^|\.)(explicit_log_dir|weights_dir|port|host|ip|urls?|wandb_logger_kwargs)(\.|$)")
_SECRET = re.compile(r"(api_?key|secret|password|authorization|(^|\.|(access|auth|api|hf)_)token)$", re.IGNORECASE)
_DIGEST = "digest of "


@dataclass(frozen=True)
class _KnownSettings:
    values: dict[str, object]
    whole_roles: set[str]  # those whose whole config is known, so that a key which it lacks is not set

    def text(self, key: str) -> str | None:
        """None if the run did not record whether it has this key."""
        if key in self.values:
            return _as_text(self.values[key])
        role = key.partition(".")[0]
        if not key.startswith(_DIGEST) and (role if role in _SERVER_ROLES else "actor") in self.whole_roles:
            return "not set"
        return None


def differing_settings(runs: Sequence[RunView]) -> dict[str, list[str]]:
    """For each key that differs, its value in each run."""
    known = [_known_settings(run) for run in runs]
    keys = dict.fromkeys(key for settings in known for key in settings.values)
    differences = {}
    for key in sorted(keys, key=lambda key: key.startswith(_DIGEST)):
        texts = [settings.text(key) for settings in known]
        if len(set(texts) - {None}) > 1 and not _ALWAYS_DIFFERS.search(key):
            shown = ["not recorded" if text is None else text for text in texts]
            differences[key] = ["hidden"] * len(runs) if _SECRET.search(key) else shown
    return differences


def setting_text(key: str, value: object) -> str:
    return "hidden" if _SECRET.search(key) else _as_text(value)


def _as_text(value: object) -> str:
    return value if value and isinstance(value, str) else json.dumps(_masked(value), ensure_ascii=False, default=str)


def _masked(value: object) -> object:
    """Reports get passed around, and a reward function's kwargs may hold a key to some service."""
    if isinstance(value, dict):
        return {str(key): "hidden" if _SECRET.search(str(key)) else _masked(item) for key, item in value.items()}
    return [_masked(item) for item in value] if isinstance(value, list) else value


def _known_settings(run: RunView) -> _KnownSettings:
    config = _read_mapping(run.folder / "config.yaml")
    servers = _read_mapping(run.folder / "servers.yaml")
    values = dict(flatten(config | servers))
    for key, value in flatten(run.settings):
        if not (config and " " in key):  # those with spaces are sentences that sum up keys of the config
            values.setdefault(key, value)
    if run.record:
        values |= {_DIGEST + name: digest for name, digest in run.record.inputs.items()}
    whole_roles = set(servers) | ({"actor"} if config else set())
    return _KnownSettings({key: value for key, value in values.items() if value != {}}, whole_roles)


def _read_mapping(path: Path) -> dict[str, object]:
    """Empty if the file is missing or damaged. run.json then still has the settings that affect results."""
    try:
        data = yaml.safe_load(path.read_bytes())
    except (OSError, yaml.YAMLError):
        return {}
    return data if isinstance(data, dict) else {}
