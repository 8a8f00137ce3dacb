"""`aligner run` and `aligner eval` from a script or a notebook. docs/python.md is the manual."""

import os
import time
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from aligner.config.data_sources import DATA_SUFFIXES
from aligner.config.load import Setting, load_config
from aligner.config.run import EVALUATION_OVERRIDE, RunConfig, log_dir
from aligner.config.sweep import load_sweep
from aligner.data.schema import PROMPT_COLUMNS, normalize_name
from aligner.errors import Interrupted, UserError
from aligner.launch.python_inputs import PromptList, as_setting
from aligner.launch.run import run
from aligner.launch.sweep import raise_failures, run_sweep
from aligner.report.find_run import actor_dir
from aligner.report.results import Run
from aligner.workers.pickled_code import code_name

Overrides = Sequence[str | Mapping[str, Any]] | Mapping[str, Any]
PathLike = str | os.PathLike[str]
_INPUTS_FOLDER = "inputs"


def train(
    overrides: Overrides = (),
    config_name: str | None = None,
    config_path: PathLike | None = None,
    *,
    reward: Any = None,
    data: Any = None,
    validation: Any = None,
) -> Run:
    """Do what `aligner run` does, and return the finished run. Called again, it resumes.

    `overrides` are texts such as "run_dir=runs/a", a dict of keys and values, or a list of both. `reward` is a
    function, or a list or dict of them. `data` and `validation` are each a list of records or prompts, a
    datasets.Dataset, an Arrow table or a path, or a dict of those by name.

    Raises UserError for a mistake in the input, Paused at the time limit, and AlignerError for any other failure. An
    interrupt saves a checkpoint, ends every process, and then raises KeyboardInterrupt.
    """
    return _run_one(_settings(overrides, reward, data, validation), config_name, config_path)


def evaluate(
    overrides: Overrides = (),
    config_name: str | None = None,
    config_path: PathLike | None = None,
    *,
    model: PathLike | Run | None = None,
    reward: Any = None,
    data: Any = None,
    validation: Any = None,
) -> Run:
    """Do what `aligner eval` does. `model` is the model, adapter, checkpoint or run, and the rest is as in `train`.

    With `data` and no validation data, it takes the prompts that `train` holds out.
    """
    settings = _settings(overrides, reward, data, validation)
    if model is not None:
        settings.append(
            ("actor.pretrained_checkpoint.restore_from_path", model.model if isinstance(model, Run) else model)
        )
    return _run_one([*settings, EVALUATION_OVERRIDE], config_name, config_path)


def sweep(
    overrides: Overrides,
    config_name: str | None = None,
    config_path: PathLike | None = None,
    *,
    reward: Any = None,
    data: Any = None,
    validation: Any = None,
) -> list[Run]:
    """Do what `aligner run -m` does, for overrides such as "actor.model.optim.lr=1e-6,1e-5".

    If any run fails, the error is raised once the others are done.
    """
    launched_at = time.monotonic()
    settings = _settings(overrides, reward, data, validation)
    folder = None if config_path is None else os.fspath(config_path)
    root = load_sweep(_with_files(settings, None), config_name, folder).folder
    runs = load_sweep(_with_files(settings, root), config_name, folder)
    with _interruptible():
        raise_failures(run_sweep(runs, launched_at), runs)
    return [_results(member.config) for member in runs.runs]


def open_run(path: PathLike) -> Run:
    """`path` is a run_dir, or an actor's own folder. The run may be under way."""
    folder = Path(path).expanduser()
    return Run(folder, actor_dir(folder))


def _run_one(settings: list[Setting], config_name: str | None, config_path: PathLike | None) -> Run:
    launched_at = time.monotonic()
    folder = None if config_path is None else os.fspath(config_path)
    root = Path(load_config(RunConfig, _with_files(settings, None), config_name, folder).run_dir)
    config = load_config(RunConfig, _with_files(settings, root), config_name, folder)
    with _interruptible():
        if late_signal := run(config, launched_at):
            raise late_signal
    return _results(config)


def _results(config: RunConfig) -> Run:
    return Run(Path(config.run_dir), log_dir(config.actor))


@contextmanager
def _interruptible() -> Iterator[None]:
    """A loop that catches the errors of its runs must still end at Ctrl-C."""
    try:
        yield
    except Interrupted as interrupt:
        raise KeyboardInterrupt(str(interrupt)) from None


def _settings(overrides: Overrides, reward: Any, data: Any, validation: Any) -> list[Setting]:
    settings: list[Setting] = []
    is_several = isinstance(overrides, Iterable) and not isinstance(overrides, str | Mapping)
    for item in overrides if is_several else [overrides]:
        if not isinstance(item, str | Mapping) or not all(isinstance(key, str) for key in item):
            raise UserError(f'The override {item!r} is neither a text such as "run_dir=runs/a" nor a dict of keys.')
        settings += [item] if isinstance(item, str) else item.items()
    if reward is not None:
        settings += _reward_settings(reward)
    for split, given in (("train", data), ("validation", validation)):
        if given is not None:
            key = f"actor.model.data.data_prefix.{split}"
            settings += [(key, None), (key, _as_data(key, given))]
    return settings


def _reward_settings(reward: Any) -> list[Setting]:
    """They replace the config's functions. A reward model stays, and its score is added."""
    cleared: list[Setting] = [("reward.reward_function", None), ("reward.reward_functions", None)]
    if not isinstance(reward, list | tuple | Mapping):
        return [*cleared, ("reward.reward_function", reward)]
    if isinstance(reward, Mapping):
        named = dict(reward)
    else:
        named = {own.rpartition(":")[2] if isinstance(own, str) else code_name(own): own for own in reward}
        if len(named) < len(reward):
            raise UserError("Two reward functions have the same name. Give a dict, with a name for each.")
    entries = {name: own if isinstance(own, Mapping) else {"function": own} for name, own in named.items()}
    return [*cleared, ("reward.reward_functions", entries)]


def _as_data(key: str, given: Any) -> object:
    if type(given) is dict:
        _refuse_columns(key, given)
        return {name: _as_data(f"{key}.{name}", item) for name, item in given.items()}
    if not isinstance(given, list | tuple) or any(isinstance(item, os.PathLike) for item in given):
        return given
    if given and all(_is_file_name(item) for item in given):
        raise UserError(
            f"{key}: a list of texts holds prompts, and {given[0]!r} looks like a file. Give files as pathlib.Path, "
            'or such a prompt as {"prompt": ...}.'
        )
    return PromptList(given)


def _refuse_columns(key: str, given: dict[Any, Any]) -> None:
    """Each column would be a source by that name, and the answers would be trained on as prompts."""
    if len(given) < 2 or not all(isinstance(item, list | tuple) for item in given.values()):
        return
    has_prompts = any(normalize_name(str(name)) in PROMPT_COLUMNS for name in given)
    if has_prompts and len({len(item) for item in given.values()}) == 1:
        raise UserError(
            f"{key}: a dict holds data sets by name, and {', '.join(map(str, given))} look like the columns of one. "
            'Give columns as pyarrow.table(...), or each data set as {"path": ...}.'
        )


def _is_file_name(item: object) -> bool:
    is_one_word = isinstance(item, str) and len(item.split()) == 1
    return is_one_word and str(item).lower().removesuffix(".gz").endswith(DATA_SUFFIXES)


def _with_files(settings: list[Setting], run_dir: Path | None) -> list[Setting]:
    folder = None if run_dir is None else run_dir / _INPUTS_FOLDER
    return [item if isinstance(item, str) else (item[0], as_setting(*item, folder)) for item in settings]
