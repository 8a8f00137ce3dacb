"""Composes a config with Hydra from the defaults, a preset, a config file, a recipe and overrides.

A config class names its file of defaults in `DEFAULTS_FILE`. A role's class also has `ROLE`, its name in the presets
and in nemo_keys.py.
"""

import json
import re
import tempfile
import warnings
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from copy import deepcopy
from functools import cache, partial
from pathlib import Path
from typing import Any, TypeVar, cast, get_args, get_type_hints

import yaml
from hydra import compose, initialize_config_dir
from hydra.core.global_hydra import GlobalHydra
from hydra.errors import HydraException
from omegaconf import DictConfig, OmegaConf
from omegaconf.errors import OmegaConfBaseException

from aligner.config.command_keys import CommandKeys
from aligner.config.dotted_keys import flatten, leaf_keys
from aligner.config.hints import unknown_flag_problems
from aligner.config.key_checks import check_keys
from aligner.config.overrides import parse_override
from aligner.config.recipes import RECIPE_FOLDER, is_recipe_override, recipe_settings
from aligner.config.run import ProgramConfig, RunConfig
from aligner.config.value_checks import validate
from aligner.errors import UserError, first_line
from aligner.nemo.archive import is_nemo, open_archive

T = TypeVar("T")
Setting = str | tuple[str, object]  # an override as it is typed, or a key with its value
_DATA_KEY = re.compile(r".*\bdata_prefix\.(train|validation)\b")


def examples_dir() -> Path:
    """examples/ inside the package when installed from a wheel, or beside it in a checkout."""
    package = Path(__file__).resolve().parents[1]
    return package / "examples" if (package / "examples" / "conf").is_dir() else package.parent / "examples"


def defaults_file(kind: type[Any]) -> Path:
    return _conf_dir() / f"{kind.DEFAULTS_FILE}.yaml"


def load_config(
    kind: type[T], overrides: Sequence[Setting] = (), name: str | None = None, folder: str | None = None
) -> T:
    """Build the config class `kind`. Each of these sources overrides those before it:

    1. the defaults of `kind`
    2. a preset, if `overrides` has `preset=NAME`
    3. the file `name`, from `folder` or examples/conf
    4. a recipe, if `overrides` has `recipe=NAME`; one that the file lists is then left out
    5. the rest of `overrides`
    """
    _register_resolvers()
    roles = {prefix: role_class.ROLE for prefix, role_class in _role_classes(kind).items()}
    try:
        config = _merge_sources(kind, roles, overrides, name, folder)
        for key in check_keys(_to_dict(config), leaf_keys(kind), roles, partial(OmegaConf.select, config)):
            OmegaConf.update(config, key, value=None)  # its value may refer to keys that do not exist here
        data = OmegaConf.to_container(config, resolve=True, throw_on_missing=True)
    except OmegaConfBaseException as error:
        raise UserError(f"{error.full_key or name or 'config'}: {first_line(error)}") from None
    return validate(kind, data)


def default_of(kind: type, key: str) -> object:
    """The value that a key of `kind` has when nothing sets it."""
    return OmegaConf.select(_defaults(defaults_file(kind).stem), key, throw_on_missing=True)


def refuse_flags(kind: type, flags: Sequence[str]) -> None:
    """Refuse flags such as TRL's --learning_rate, and name the keys of `kind` to use for them."""
    roles = {prefix: role_class.ROLE for prefix, role_class in _role_classes(kind).items()}
    raise UserError("\n".join(unknown_flag_problems(flags, CommandKeys(leaf_keys(kind), roles))))


@cache
def _defaults(name: str) -> DictConfig:
    """Composing takes a quarter of a second, and a launch needs the defaults twice. Callers must not change them."""
    return _compose(name, folder=None, conf_dir=_conf_dir())


def _conf_dir() -> Path:
    return examples_dir() / "conf"


def _role_classes(kind: type[Any]) -> dict[str, type[Any]]:
    """The config class of each role in `kind`, by the prefix of that role's keys."""
    if hasattr(kind, "ROLE"):
        return {"": kind}
    return {f"{name}.": hint for name, hint in get_type_hints(kind).items() if hasattr(hint, "ROLE")}


def _merge_sources(
    kind: type, roles: dict[str, str], overrides: Sequence[Setting], name: str | None, folder: str | None
) -> DictConfig:
    defaults_name = defaults_file(kind).stem
    config = deepcopy(_defaults(defaults_name))
    OmegaConf.set_struct(config, value=False)  # check_keys refuses unknown keys, with a better message

    overrides = [f"{item[0]}={item[1]}" if item[:1] in (("recipe",), ("preset",)) else item for item in overrides]
    typed = [override for override in overrides if isinstance(override, str)]
    presets = [override for override in typed if override.lstrip("+").startswith("preset=")]
    for preset in presets:
        _apply_preset(config, preset.partition("=")[2], roles)
    defaults = _to_dict(config)

    recipes = [override for override in typed if is_recipe_override(override)]
    if name or folder:
        from_file = _compose(name or defaults_name, folder, _conf_dir())
        emptied: list[Path] = []
        if presets:  # a file that builds on ours brings our defaults along, and those must not undo a preset
            emptied += [defaults_file(config_class) for config_class in (RunConfig, *get_args(ProgramConfig))]
        if recipes and folder:  # as in Hydra, the override takes the place of a recipe that the user's file lists
            emptied += (_conf_dir() / RECIPE_FOLDER).glob("*.yaml")
        if emptied:
            with _conf_dir_without(emptied) as conf_dir:
                from_file = _compose(name or defaults_name, folder, conf_dir)
        for key, value in flatten(_to_dict(from_file)):
            _set_key(config, defaults, key, value, origin=f"{key}={value}")

    for key, value in recipe_settings(_conf_dir(), recipes, roles):
        _set_key(config, defaults, key, value, origin=recipes[-1])

    for override in overrides:
        if isinstance(override, tuple):
            _set_key(config, defaults, *override, origin=f"{override[0]}={override[1]!r}")
        elif override not in presets + recipes:
            key, value = parse_override(override)
            _set_key(config, defaults, key, value, origin=override)
    return config


def _register_resolvers() -> None:
    OmegaConf.register_new_resolver("examples", lambda path: str(examples_dir() / path), replace=True)
    OmegaConf.register_new_resolver("multiply", lambda a, b: a * b, replace=True)
    OmegaConf.register_new_resolver("int_div", lambda a, b: a // b, replace=True)
    OmegaConf.register_new_resolver("subtract", lambda a, b: a - b, replace=True)
    OmegaConf.register_new_resolver("equal", lambda a, b: a == b, replace=True)
    OmegaConf.register_new_resolver("nonzero", lambda value: bool(value), replace=True)
    OmegaConf.register_new_resolver("one_of", lambda value, *choices: value in choices, replace=True)
    OmegaConf.register_new_resolver("size_in_archive", _size_in_archive, replace=True)


@contextmanager
def _conf_dir_without(emptied: Sequence[Path]) -> Iterator[Path]:
    """A temporary copy of examples/conf, in which those files are empty."""
    with tempfile.TemporaryDirectory() as copy:
        for path in _conf_dir().rglob("*.yaml"):
            target = copy / path.relative_to(_conf_dir())
            target.parent.mkdir(exist_ok=True)
            target.write_text("# @package _global_\n{}" if path in emptied else path.read_text())
        yield Path(copy)


def _compose(name: str, folder: str | None, conf_dir: Path) -> DictConfig:
    """Compose the file `name` from `folder`, or else from `conf_dir`. It may build on the files in `conf_dir`."""
    root = conf_dir
    if folder and Path(folder).resolve() != _conf_dir():
        root = Path(folder).resolve()
    file = root / f"{name.removesuffix('.yaml')}.yaml"
    if not file.is_file():
        choices = ", ".join(sorted(path.stem for path in root.glob("*.yaml"))) or "no configs"
        raise UserError(f"--config-name {name}: {root} has {choices}. Name one, or give a folder with --config-path.")
    quoted_url = json.dumps(f"file://{conf_dir}", ensure_ascii=False)
    try:
        with _own_hydra(file.parent), warnings.catch_warnings():
            warnings.filterwarnings("ignore", ".*missing `_self_`")  # as in NeMo-Aligner's own files
            return compose(file.stem, [f"hydra.searchpath=[{quoted_url}]"])
    except (HydraException, yaml.YAMLError, OSError, ValueError) as error:
        reason = str(error).partition("Config search path")[0]
        raise UserError(f"{file}: {' '.join(reason.split())}") from None


@contextmanager
def _own_hydra(folder: Path) -> Iterator[None]:
    """A script that calls `aligner.train` may be using Hydra itself."""
    users_hydra = GlobalHydra.instance().hydra
    GlobalHydra.instance().clear()
    try:
        with initialize_config_dir(str(folder), version_base="1.3"):
            yield
    finally:
        GlobalHydra.instance().hydra = users_hydra


def _to_dict(config: DictConfig) -> dict[str, object]:
    """Interpolations are left unresolved."""
    return cast(dict, OmegaConf.to_container(config))


def _apply_preset(config: DictConfig, name: str, roles: dict[str, str]) -> None:
    files = {path.stem: path for path in (_conf_dir() / "preset").glob("*.yaml")}
    if name not in files:
        raise UserError(f"preset={name}: there is no such preset. Choose from {', '.join(files)}.")
    by_role = yaml.safe_load(files[name].read_text())
    for prefix, role in roles.items():
        for key, value in flatten(by_role.get(role, {}), prefix):
            OmegaConf.update(config, key, value)


def _size_in_archive(model: str | None, key: str) -> int:
    """A parallel size from the config of a .nemo archive, or 1 for any other model."""
    if model is not None and is_nemo(model):
        # If the archive cannot be read, the check of the model reports that later.
        with suppress(UserError), open_archive(Path(model).expanduser()) as archive:
            return archive.config.get(key) or 1
    return 1


def _set_key(config: DictConfig, defaults: dict[str, object], key: str, value: object, origin: str) -> None:
    """A section that is set to null goes back to its defaults. `origin` is how an error message quotes the setting."""
    default: object = defaults
    for name in key.split("."):
        default = default.get(name) if isinstance(default, dict) else None
    try:
        if value is None and isinstance(default, dict):
            OmegaConf.update(config, key, default, merge=False)
        else:
            _clear_other_form_of_data(config, key, value)
            OmegaConf.update(config, key, value, merge=True)
    except (OmegaConfBaseException, TypeError, ValueError) as error:
        raise UserError(f"{origin}: the value does not fit this key ({first_line(error)}).") from None


def _clear_other_form_of_data(config: DictConfig, key: str, value: object) -> None:
    """Data sets by name take the place of a list of files, and the reverse. OmegaConf would try to merge the two."""
    given = dict(flatten({key: value}))
    for data_key in {match[0] for name in given if (match := _DATA_KEY.match(name))}:
        holds_mapping = isinstance(OmegaConf.select(config, data_key, throw_on_resolution_failure=False), DictConfig)
        if data_key in given or not holds_mapping:
            OmegaConf.update(config, data_key, value=None)
