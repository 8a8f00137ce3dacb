"""Composes a config with Hydra from the defaults, a config file and overrides."""

import json
from collections.abc import Sequence
from dataclasses import asdict
from pathlib import Path
from typing import Any, TypeVar, cast

import yaml
from hydra import compose, initialize_config_dir
from hydra.core.override_parser.overrides_parser import OverridesParser
from hydra.errors import HydraException
from omegaconf import DictConfig, OmegaConf
from omegaconf.errors import OmegaConfBaseException

from aligner.config.keys import check_keys
from aligner.config.schema import ActorConfig, CriticConfig, RewardConfig, RunConfig
from aligner.config.typed import build, leaf_keys
from aligner.errors import UserError, first_line

T = TypeVar("T")

# Each kind's file of defaults, and the role under each of its key prefixes.
_KINDS: dict[type, tuple[str, dict[str, str]]] = {
    RewardConfig: ("inference_rm", {"": "reward"}),
    CriticConfig: ("gpt_ppo_critic", {"": "critic"}),
    ActorConfig: ("gpt_ppo_actor", {"": "actor"}),
    RunConfig: ("ppo", {"reward.": "reward", "critic.": "critic", "actor.": "actor"}),
}


def examples_dir() -> Path:
    """examples/ inside the package when installed from a wheel, or beside it in a checkout."""
    package = Path(__file__).resolve().parents[1]
    return package / "examples" if (package / "examples" / "conf").is_dir() else package.parent / "examples"


def load_config(kind: type[T], overrides: Sequence[str] = (), name: str | None = None, folder: str | None = None) -> T:
    """The defaults of `kind`, under the file `name` from `folder` or examples/conf, under `overrides`."""
    defaults, roles = _KINDS[kind]
    _register_resolvers()
    try:
        config = _compose(defaults, None)
        OmegaConf.set_struct(config, False)  # check_keys refuses unknown keys, with a better message
        if name or folder:
            config = cast(
                DictConfig, OmegaConf.merge(config, OmegaConf.to_container(_compose(name or defaults, folder)))
            )
        for override in overrides:
            _apply(config, override)
        check_keys(cast(dict, OmegaConf.to_container(config)), leaf_keys(kind), roles)
        data = OmegaConf.to_container(config, resolve=True, throw_on_missing=True)
    except OmegaConfBaseException as error:
        raise UserError(f"{error.full_key or name or 'config'}: {first_line(error)}") from None
    return build(kind, data)


def to_yaml(config: Any) -> str:
    return yaml.safe_dump(asdict(config), sort_keys=False, allow_unicode=True)


def write_resolved(config: Any, path: Path) -> None:
    """Hand a finished config to another process. Nothing in it is interpolated a second time."""
    path.write_text(json.dumps(asdict(config)))


def read_resolved(kind: type[T], path: Path) -> T:
    return build(kind, json.loads(path.read_text()))


def _register_resolvers() -> None:
    OmegaConf.register_new_resolver("examples", lambda path: str(examples_dir() / path), replace=True)
    OmegaConf.register_new_resolver("multiply", lambda a, b: a * b, replace=True)
    OmegaConf.register_new_resolver("int_div", lambda a, b: a // b, replace=True)
    OmegaConf.register_new_resolver("subtract", lambda a, b: a - b, replace=True)


def _compose(name: str, folder: str | None) -> DictConfig:
    shipped = examples_dir() / "conf"
    root = Path(folder).resolve() if folder else shipped
    file = root / f"{name.removesuffix('.yaml')}.yaml"
    if not file.is_file():
        there = ", ".join(sorted(path.stem for path in root.glob("*.yaml"))) or "no configs"
        raise UserError(f"--config-name {name}: {root} has {there}. Name one, or give a folder with --config-path.")
    try:
        with initialize_config_dir(str(file.parent), version_base="1.3"):
            return compose(file.stem, [f"hydra.searchpath=[{json.dumps(f'file://{shipped}', ensure_ascii=False)}]"])
    except (HydraException, yaml.YAMLError, OSError, ValueError) as error:
        raise UserError(f"{file}: {' '.join(str(error).split('Config search path')[0].split())}") from None


def _apply(config: DictConfig, text: str) -> None:
    """Set one key. `key=`, `+key=` and `++key=` mean the same, as every valid key has a default; `~key` unsets."""
    try:
        override = OverridesParser.create().parse_override(text)
    except HydraException as error:
        raise UserError(
            f"Cannot read the override {text!r}: {first_line(error)}. Write key=value, and put a value with special "
            """characters in quotes of its own: 'key="a=b"'."""
        ) from None
    if override.is_sweep_override():
        raise UserError(
            f"{text}: sweeps are not supported. Write a list as [a,b], and put text with a comma in quotes."
        )
    try:
        OmegaConf.update(config, override.key_or_group, None if override.is_delete() else override.value(), merge=True)
    except (OmegaConfBaseException, TypeError, ValueError) as error:
        raise UserError(f"{text}: the value does not fit this key ({first_line(error)}).") from None
