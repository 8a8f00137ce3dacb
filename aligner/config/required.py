"""Checks that need no model: required keys are set, and the files that they name exist."""

import glob
import importlib.util
import os
import shutil
from pathlib import Path

from aligner.config.actor import ActorConfig
from aligner.config.data_sources import DataSource, local_paths
from aligner.config.generator import GeneratorConfig
from aligner.config.layout import layout_of
from aligner.config.reward import JUDGE, RewardConfig
from aligner.config.reward_training import RewardTrainingConfig
from aligner.config.run import ProgramConfig
from aligner.config.sections import DataPrefixConfig
from aligner.errors import UserError, collect_problems
from aligner.nemo.archive import is_nemo

MODEL_KEY = "pretrained_checkpoint.restore_from_path"
REFERENCE_KEY = "model.ppo.reference.restore_from_path"
VLLM_REMEDY = (
    "vLLM needs an environment of its own: `python3 -m venv ~/vllm && ~/vllm/bin/pip install vllm`. Then set the "
    "generator's command=~/vllm/bin/vllm. See docs/vllm.md."
)


def model_source(name: str | None, key: str) -> str:
    """`name` with ~ expanded. It must be a model's folder, a .nemo archive, or a possible name on the Hub.

    A checkpoint or a finished run stands for the model in it.
    """
    remedy = "Give a folder with config.json, a name on the Hugging Face Hub, or a .nemo archive."
    if name is None:
        raise UserError(f"{key} is not set. {remedy}")
    path = Path(os.path.expanduser(name))
    if path.exists():
        if is_nemo(name):
            return str(path)
        for folder in (path, path / "model", path / "actor/model"):
            if any((folder / file).is_file() for file in ("config.json", "adapter_config.json")):
                return str(folder)
        if checkpoints := sorted([*path.glob("checkpoints/step_*"), *path.glob("actor/checkpoints/step_*")]):
            raise UserError(f"{key}={name}: that run has not finished. Give a checkpoint, such as {checkpoints[-1]}.")
        raise UserError(f"{key}={name}: there is no config.json in it. {remedy}")
    if is_nemo(name):
        raise UserError(f"{key}={name}: no such file. {remedy}")
    if name.startswith(("/", ".", "~")) or name.count("/") > 1:
        raise UserError(f"{key}={name}: no such folder. {remedy}")
    return name


def quick_problems(config: ProgramConfig, prefix: str = "") -> list[str]:
    """A message for each problem. In the messages, every key is prefixed with `prefix`."""
    problems: list[str] = []
    with collect_problems(problems):
        layout_of(config, prefix)
    with collect_problems(problems):
        _check_model(config, prefix)
    if isinstance(config, ActorConfig) and config.model.ppo.reference.restore_from_path is not None:
        with collect_problems(problems):
            model_source(config.model.ppo.reference.restore_from_path, prefix + REFERENCE_KEY)
    if isinstance(config, ActorConfig | RewardTrainingConfig):
        if config.exp_manager.create_wandb_logger and importlib.util.find_spec("wandb") is None:
            problems.append(f"{prefix}exp_manager.create_wandb_logger needs wandb. Install aligner's extra `wandb`.")
        problems += _data_problems(config, prefix)
    if isinstance(config, RewardConfig):
        problems += _judge_key_problems(config, prefix)
    if isinstance(config, GeneratorConfig) and not shutil.which(config.program[0]):
        in_environment = shutil.which(f"{config.program[0]}/bin/vllm")
        remedy = f"Did you mean {in_environment}?" if in_environment else VLLM_REMEDY
        problems.append(f"{prefix}command={config.program[0]}: there is no such program. {remedy}")
    return problems


def _check_model(config: ProgramConfig, prefix: str) -> None:
    if not isinstance(config, RewardConfig):
        model_source(config.pretrained_checkpoint.restore_from_path, prefix + MODEL_KEY)
    elif config.rm_model_file is not None:
        model_source(config.rm_model_file, f"{prefix}rm_model_file")
    elif not config.has_function:
        raise UserError(f"Set {prefix}rm_model_file to a reward model, {prefix}reward_function to a function, or both.")


def _judge_key_problems(config: RewardConfig, prefix: str) -> list[str]:
    problems = []
    for function in config.functions:
        if function.function == JUDGE:
            from aligner.rewards.judge_key import ApiKey  # at the top, this import would delay every command

            try:
                ApiKey(function.kwargs.get("api_key_env"))
            except ValueError as error:
                problems.append(f"{prefix}{function.kwargs_key}: {error}")
    return problems


def _data_problems(config: ActorConfig | RewardTrainingConfig, prefix: str) -> list[str]:
    replay_from = config.trainer.ppo.replay_from if isinstance(config, ActorConfig) else None
    if isinstance(config, RewardTrainingConfig):
        sources = config.model.data.data_prefix.train_sources
        if weighted := [source.key for source in sources if source.entry.weight is not None]:
            return [f"model.data.data_prefix.{weighted[0]}.weight: a reward model trains on each sample. Leave it out."]
    elif config.trainer.ppo.validate_only:
        return _missing_evaluation_data(config, f"{prefix}model.data.data_prefix")
    if replay_from is None:
        if isinstance(config, ActorConfig) and config.environment.may_write_prompts:
            return _missing_rows(config, prefix)
        return _missing_files(config.model.data.data_prefix, f"{prefix}model.data.data_prefix")
    if not Path(replay_from).is_dir():
        return [f"{prefix}trainer.ppo.replay_from={replay_from}: no such folder. Give a run's actor/rollouts."]
    return []


def _missing_evaluation_data(config: ActorConfig, key: str) -> list[str]:
    """With no validation data, an evaluation takes the prompts that a run would hold out."""
    files = config.model.data.data_prefix
    sources = files.validation_sources or files.train_sources
    if not sources and not config.environment.may_write_prompts:
        return [f"{key}.validation is not set. Give the prompts to evaluate on: {key}.validation=test.jsonl"]
    return _missing_sources(sources, key)


def _missing_rows(config: ActorConfig, prefix: str) -> list[str]:
    """An environment may make up its own tasks."""
    files = config.model.data.data_prefix
    key = f"{prefix}model.data.data_prefix"
    if not files.train_sources and config.trainer.ppo.max_steps <= 0:
        return [f"With no {key}.train, nothing would end the run. Set {prefix}trainer.ppo.max_steps, or give the data."]
    return _missing_files(files, key, needs_train=False)


def _missing_files(files: DataPrefixConfig, key: str, needs_train: bool = True) -> list[str]:
    if needs_train and not files.train_sources:
        return [f"{key}.train is not set. Give the data: '{key}={{train:[a.jsonl],validation:[b.jsonl]}}'."]
    return _missing_sources(files.train_sources + files.validation_sources, key)


def _missing_sources(sources: list[DataSource], key: str) -> list[str]:
    problems = []
    for source in sources:
        for text in source.paths:
            paths = local_paths(text)
            if source.is_on_hub(text) or (paths and all(path.is_file() or path.is_dir() for path in paths)):
                continue
            reason = "is not a file" if paths else "matches no file" if glob.has_magic(text) else "does not exist"
            problems.append(
                f"{key}.{source.key}: {Path(text).expanduser()} {reason}. "
                f"Give a file or folder, relative to {Path.cwd()}."
            )
    return problems
