"""Checks that need no model: required keys are set, and the files that they name exist."""

import os
from pathlib import Path

from aligner.config.layout import layout_of
from aligner.config.schema import ActorConfig, CriticConfig, RewardConfig
from aligner.errors import UserError

MODEL_KEY = "pretrained_checkpoint.restore_from_path"


def as_list(files: list[str] | str | None) -> list[Path]:
    return [Path(file).expanduser() for file in ([files] if isinstance(files, str) else files or [])]


def model_source(name: str | None, key: str) -> str:
    """`name` as `from_pretrained` takes it: a folder that exists, or what could be a name on the Hub."""
    remedy = "Give a Hugging Face model: a folder with config.json, or a name on the Hub."
    if name is None:
        raise UserError(f"{key} is not set. {remedy}")
    path = Path(os.path.expanduser(name))
    if name.endswith(".nemo"):
        raise UserError(f"{key}={name}: this version does not read .nemo archives yet. {remedy}")
    if path.exists():
        if not (path / "config.json").is_file():
            raise UserError(f"{key}={name}: there is no config.json in it. {remedy}")
        return str(path)
    if name.startswith(("/", ".", "~")) or name.count("/") > 1:
        raise UserError(f"{key}={name}: no such folder. {remedy}")
    return name


def check_reward(config: RewardConfig, prefix: str = "") -> None:
    layout_of(config, prefix)
    if config.rm_model_file is None and config.reward_function is None:
        raise UserError(f"Set {prefix}rm_model_file to a reward model, {prefix}reward_function to a function, or both.")
    if config.rm_model_file is not None:
        model_source(config.rm_model_file, f"{prefix}rm_model_file")


def check_critic(config: CriticConfig, prefix: str = "") -> None:
    layout_of(config, prefix)
    model_source(config.pretrained_checkpoint.restore_from_path, prefix + MODEL_KEY)


def check_actor(config: ActorConfig, prefix: str = "") -> None:
    layout_of(config, prefix)
    model_source(config.pretrained_checkpoint.restore_from_path, prefix + MODEL_KEY)
    if (dumps := config.trainer.ppo.replay_from) is not None:
        if not Path(dumps).is_dir():
            raise UserError(f"{prefix}trainer.ppo.replay_from={dumps}: no such folder. Give a run's actor/rollouts.")
        return
    key, files = f"{prefix}model.data.data_prefix", config.model.data.data_prefix
    if not files.train:
        raise UserError(f"{key}.train is not set. Give the prompts: '{key}={{train:[a.jsonl],validation:[b.jsonl]}}'.")
    for split, paths in (("train", files.train), ("validation", files.validation)):
        for path in as_list(paths):
            if not path.is_file():
                problem = "is not a file" if path.exists() else "does not exist"
                raise UserError(f"{key}.{split}: {path} {problem}. Give a JSON Lines file, relative to {Path.cwd()}.")
