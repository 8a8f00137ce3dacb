"""Checks that validation has prompts, and gives the metrics by which the run stops and chooses its best step."""

import logging

from aligner.config.actor import ActorConfig
from aligner.config.validation import MonitorConfig
from aligner.data.training_prompts import PromptData
from aligner.errors import UserError
from aligner.rollouts.metric_names import STDERR_SUFFIX
from aligner.rollouts.metrics import Metrics

log = logging.getLogger(__name__)
_EPISODE_METRICS = ("turns", "context_tokens", "reached_max_turns", "cut_turns", "cut_observations", "errors")


def check_validation(config: ActorConfig, data: PromptData) -> None:
    if not data.validation_sets:
        if config.trainer.ppo.validate_only or config.exp_manager.early_stopping_callback_params.is_on:
            raise UserError("There is no prompt to validate on. Give model.data.data_prefix.validation.")
        return
    for name in data.validation_sets:
        _warn_if_samples_are_equal(config, name)
    names = _metric_names(config)
    for key, metric in _monitored(config).items():
        total, is_part, _ = metric.partition("/reward/")  # only a validation shows which parts a reward has
        if (f"{total}/reward" if is_part else metric.removesuffix(STDERR_SUFFIX)) not in names:
            raise _no_such_metric(key, metric, names)


def check_monitored_parts(config: ActorConfig, metrics: Metrics) -> None:
    """`metrics` are those of the validation before training."""
    for key, metric in _monitored(config).items():
        if "/reward/" in metric and metric not in metrics:
            names = [name for name in metrics if "/reward" in name and not name.endswith(STDERR_SUFFIX)]
            raise _no_such_metric(key, metric, names)


def validated_sources(config: ActorConfig) -> list[str]:
    """The names that get metrics of their own. Prompts that are held out keep those of the training data."""
    paths = config.model.data.data_prefix
    return [source.name for source in paths.validation_sources or paths.train_sources if source.name]


def _monitored(config: ActorConfig) -> dict[str, str]:
    """The metric that each key names."""
    if config.trainer.ppo.validate_only:
        return {}
    sections: dict[str, MonitorConfig] = {
        "checkpoint_callback_params": config.exp_manager.checkpoint_callback_params,
        "early_stopping_callback_params": config.exp_manager.stopping_monitor,
    }
    return {f"exp_manager.{name}.monitor": own.ranking[0] for name, own in sections.items() if own.ranking}


def _metric_names(config: ActorConfig) -> list[str]:
    common = ["length", "finished"]
    if config.has_rewards:
        common = ["reward", "reward_std", "reward_per_token", *common]
    if config.has_reference:
        common.append("kl")
    if config.environment.is_set:
        common += _EPISODE_METRICS
    if config.environment.tools:
        common += ["tool_calls", "valid_calls"]
    validation = config.model.ppo.validation
    ks = {f"val/{name}": validation.of_set(name).ks for name in validated_sources(config)}
    ks = {"val": [k for k in next(iter(ks.values()), validation.ks) if all(k in own for own in ks.values())]} | ks
    return [
        f"{prefix}/{name}"
        for prefix, own in ks.items()
        for name in common + [f"pass@{k}" for k in own if config.has_rewards]
    ]


def _no_such_metric(key: str, metric: str, names: list[str]) -> UserError:
    return UserError(f"{key}={metric}: validation gives no such metric. Choose from {', '.join(names)}.")


def _warn_if_samples_are_equal(config: ActorConfig, name: str | None) -> None:
    settings = config.model.ppo.validation.of_set(name)
    sampling = settings.sampling_params.applied_to(config.model.ppo.sampling_params)
    if settings.samples_per_prompt > 1 and (sampling.use_greedy or sampling.top_k == 1):
        log.warning(
            "Validation%s decodes greedily, so a prompt's %d samples are all the same. Set "
            "model.ppo.validation.samples_per_prompt=1, or sample.",
            "" if name is None else f" on {name}",
            settings.samples_per_prompt,
        )
