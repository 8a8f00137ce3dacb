"""Turns overrides in Hydra's sweep syntax into a config for each run, with a folder of its own."""

import math
import re
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import product
from pathlib import Path

from aligner.config.load import Setting, load_config
from aligner.config.overrides import swept_values
from aligner.config.run import RunConfig, log_dir
from aligner.digests import digest
from aligner.errors import UserError

MAX_RUNS = 256
_MAX_VALUE_CHARACTERS = 40
_MAX_NAME_CHARACTERS = 160


@dataclass(frozen=True)
class SweepRun:
    values: dict[str, str]  # of the swept keys
    config: RunConfig

    @property
    def name(self) -> str:
        return Path(self.config.run_dir).name

    @property
    def results_folder(self) -> Path:
        return log_dir(self.config.actor)

    @property
    def holds_prompts_out(self) -> bool:
        return not self.config.actor.model.data.data_prefix.validation_sources

    @property
    def ranking_metric(self) -> str | None:
        ranking = self.config.actor.exp_manager.checkpoint_callback_params.ranking
        return ranking[0] if ranking else None


@dataclass(frozen=True)
class Sweep:
    folder: Path  # the run_dir that the user gave
    runs: list[SweepRun]


def load_sweep(overrides: Sequence[Setting], name: str | None = None, folder: str | None = None) -> Sweep:
    """A run's folder is named after its values, so a sweep that is given more values keeps the runs that it has."""
    swept = _swept_overrides(overrides)
    keys = [key for key, _ in swept.values()]
    combinations = [dict(zip(keys, values, strict=True)) for values in product(*(own for _, own in swept.values()))]

    def load(values: dict[str, str], *more: Setting) -> RunConfig:
        own = [f"{swept[i][0]}={values[swept[i][0]]}" if i in swept else item for i, item in enumerate(overrides)]
        return load_config(RunConfig, [*own, *more], name, folder)

    roots = {load(values).run_dir for values in (combinations[0], combinations[-1])}
    if len(roots) > 1:
        raise UserError("run_dir must be the same for all of a sweep's runs. Each gets a folder of its own in it.")
    root = Path(roots.pop())
    runs = [SweepRun(values, load(values, ("run_dir", str(root / _folder_name(values))))) for values in combinations]
    for role, section in vars(runs[0].config).items():
        if hasattr(section, "exp_manager") and not log_dir(section).is_relative_to(runs[0].config.run_dir):
            raise UserError(f"{role}.exp_manager.explicit_log_dir would be shared by a sweep's runs. Leave it out.")
    return Sweep(root, runs)


def _swept_overrides(overrides: Sequence[Setting]) -> dict[int, tuple[str, list[str]]]:
    """The key and the values of each, by its position."""
    swept = {}
    for i, override in enumerate(overrides):
        if isinstance(override, str) and (found := swept_values(override, MAX_RUNS + 1)):
            swept[i] = (found[0], list(dict.fromkeys(found[1])))
    if not swept:
        raise UserError("No override has several values. Give some, as in actor.model.optim.lr=1e-6,1e-5.")
    for i, (key, values) in swept.items():
        if not values:
            raise UserError(f"{overrides[i]} has no values.")
        if any(_key_of(later) == key for later in overrides[i + 1 :]):
            raise UserError(f"{key} is swept, and a later override sets it again. Give it once.")
    if math.prod(len(values) for _, values in swept.values()) > MAX_RUNS:
        raise UserError(f"This sweep has over {MAX_RUNS} runs. Give fewer values, or split it.")
    return swept


def _key_of(override: Setting) -> str:
    return override.partition("=")[0].lstrip("+~") if isinstance(override, str) else override[0]


def _folder_name(values: dict[str, str]) -> str:
    name = "_".join(f"{short_key(key, list(values))}={_as_file_name(value)}" for key, value in values.items())
    return name if len(name.encode()) <= _MAX_NAME_CHARACTERS else f"{name[:40]}-{digest(name)[:8]}"


def short_key(key: str, keys: Sequence[str]) -> str:
    """The last part of `key`, with its role or with all of it if another of `keys` ends alike."""
    parts = key.split(".")
    for short in (lambda own: own[-1:], lambda own: [own[0], own[-1]], lambda own: own[-2:]):
        if sum(short(other.split(".")) == short(parts) for other in keys) == 1:
            return ".".join(short(parts))
    return key


def _as_file_name(value: str) -> str:
    """A value that cannot stand as it is gets a digest too, so that no two share a folder."""
    plain = re.sub(r"[^\w.+-]+", "-", value)[-_MAX_VALUE_CHARACTERS:].strip("-")
    is_whole = re.fullmatch(rf"[\w.+-]{{1,{_MAX_VALUE_CHARACTERS}}}", value)
    return value if is_whole else f"{plain}-{digest(value)[:6]}"
