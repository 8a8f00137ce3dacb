"""The keys of `aligner run`, and which roles they call for. The defaults are in examples/conf/ppo.yaml."""

import logging
from collections.abc import Mapping
from dataclasses import dataclass, replace
from pathlib import Path
from typing import ClassVar

from aligner.config.actor import ActorConfig
from aligner.config.critic import CriticConfig
from aligner.config.dotted_keys import field_hints, with_key
from aligner.config.generator import DEFAULT_PROGRAM, LORA_RANKS, GeneratorConfig
from aligner.config.reward import RewardConfig
from aligner.config.reward_training import RewardTrainingConfig
from aligner.config.server_sections import ScoringModelConfig
from aligner.config.value_checks import KeyConflict
from aligner.config.value_types import Natural, Text
from aligner.errors import UserError

log = logging.getLogger(__name__)
EVALUATION_OVERRIDE = "actor.trainer.ppo.validate_only=true"  # what `aligner eval` adds to those of `aligner run`


@dataclass(frozen=True)
class RunConfig:
    """The config of `aligner run`, with a section for each role."""

    DEFAULTS_FILE: ClassVar[str] = "ppo"

    run_dir: Text
    max_restarts: Natural
    reward: RewardConfig
    critic: CriticConfig
    generator: GeneratorConfig
    actor: ActorConfig

    @property
    def is_evaluation(self) -> bool:
        return self.actor.trainer.ppo.validate_only


ModelRoleConfig = RewardConfig | CriticConfig | ActorConfig  # of a role whose own ranks run its model
RoleConfig = ModelRoleConfig | GeneratorConfig  # of a role that `aligner run` may start
ProgramConfig = RoleConfig | RewardTrainingConfig


def log_dir(config: ProgramConfig) -> Path:
    """The role's own folder."""
    return Path(config.exp_manager.explicit_log_dir)


def wanted_roles(config: RunConfig) -> dict[str, RoleConfig]:
    """The roles that this run must start, by name. The actor and the critic agree on whether the critic is combined."""
    if config.actor.trainer.ppo.validate_only:
        config = _for_evaluation(config)
    if _distils_without_rewards(config) or _has_only_environment_rewards(config):
        try:
            config = with_key(config, "actor.remote_critic_rm.reward_model.enabled", False)
        except KeyConflict as conflict:
            raise UserError(f"actor.{conflict}") from None
    remotes = config.actor.remote_critic_rm
    ppo = config.actor.trainer.ppo
    has_rewards = remotes.reward_model.enabled
    combined = remotes.combine_rm_and_critic_server
    if combined is None:
        combined = has_rewards and ppo.needs_critic and config.critic.trainer.ppo.combine_rm_and_critic_server
    _check_one_reward_source(config, combined)

    roles: dict[str, RoleConfig] = {
        "critic": with_key(config.critic, "trainer.ppo.combine_rm_and_critic_server", combined),
        "actor": with_key(config.actor, "remote_critic_rm.combine_rm_and_critic_server", combined),
    }
    for name, section in vars(config).items():
        if isinstance(section, RoleConfig):
            roles.setdefault(name, section)

    # Every role with a section is started, unless a rule here drops it.
    if not ppo.needs_critic:
        del roles["critic"]
    if combined or remotes.reward_model.ip or ppo.replay_from or not has_rewards:
        del roles["reward"]
    if config.actor.model.ppo.generation.engine != "vllm" and config.generator.program != [DEFAULT_PROGRAM]:
        log.warning("generator.command is not used, since actor.model.ppo.generation.engine is not vllm.")
    if not config.actor.uses_vllm or config.actor.model.ppo.generation.urls:
        del roles["generator"]
    else:
        roles["generator"] = _generator_for(config.actor, config.generator)
    return roles


def _generator_for(actor: ActorConfig, generator: GeneratorConfig) -> GeneratorConfig:
    if (lora := actor.model.peft.lora) and generator.lora_rank is None:
        generator = with_key(generator, "lora_rank", min(lora.adapter_dim, LORA_RANKS[-1]))
    return with_key(generator, "return_routing", True) if actor.model.ppo.replay_routing else generator


def runs_a_model(config: ProgramConfig) -> bool:
    return not (isinstance(config, RewardConfig) and config.rm_model_file is None)


def works_alone(name: str, roles: Mapping[str, RoleConfig]) -> bool:
    """Whether the other roles are mostly idle while this one works, so that it may use every core."""
    actor = roles["actor"]
    assert isinstance(actor, ActorConfig)
    if "generator" in roles and actor.model.ppo.buffer.steps_ahead:
        return False
    return name == "generator" or (name == "actor" and "critic" not in roles)


def with_shared_gpus_noted(roles: dict[str, RoleConfig]) -> dict[str, RoleConfig]:
    """For roles on one machine: tells the generator whether another role has a model on its GPUs."""
    generator = roles.get("generator")
    if not isinstance(generator, GeneratorConfig) or generator.shares_gpus is not None:
        return roles
    others = [config for config in roles.values() if config is not generator]
    with_models = [config for config in others if not isinstance(config, RewardConfig) or config.rm_model_file]
    taken = {gpu for config in with_models for gpu in config.trainer.device_ids or ()}
    try:
        shares_gpus = not taken.isdisjoint(generator.trainer.device_ids or ())
        return roles | {"generator": with_key(generator, "shares_gpus", shares_gpus)}
    except KeyConflict as conflict:
        raise UserError(f"generator.{conflict}") from None


def without_adapters(actor: ActorConfig) -> ActorConfig:
    """An evaluation takes a run's overrides, and adds no new adapters to its model."""
    return with_key(actor, "model.peft.peft_scheme", "none")


def _for_evaluation(config: RunConfig) -> RunConfig:
    """No critic is started. If it would have given the rewards, a reward server takes its model."""
    critic = config.critic
    combined = config.actor.remote_critic_rm.combine_rm_and_critic_server
    if combined is None:
        combined = config.actor.trainer.ppo.uses_values and critic.trainer.ppo.combine_rm_and_critic_server
    reward = config.reward
    if combined and config.actor.remote_critic_rm.reward_model.enabled:
        _check_one_reward_source(config, combined=True)
        scoring = {name: getattr(critic.model, name) for name in field_hints(ScoringModelConfig)}
        model = replace(reward.model, **scoring)
        trainer = replace(reward.trainer, **{name: getattr(critic.trainer, name) for name in vars(reward.trainer)})
        reward = replace(
            reward, rm_model_file=critic.pretrained_checkpoint.restore_from_path, model=model, trainer=trainer
        )
    actor = with_key(without_adapters(config.actor), "remote_critic_rm.combine_rm_and_critic_server", False)
    return replace(config, actor=actor, reward=reward)


def _distils_without_rewards(config: RunConfig) -> bool:
    """Whether the keys of on-policy distillation are set by hand. In any other run, a missing reward is a mistake."""
    ppo = config.actor.trainer.ppo
    has_teacher = config.actor.model.ppo.reference.restore_from_path is not None
    distils = has_teacher and ppo.advantage_estimator == "reinforce_plus_plus" and ppo.discount_factor == 0
    return distils and not _names_reward_server(config)


def _has_only_environment_rewards(config: RunConfig) -> bool:
    combined = config.actor.remote_critic_rm.combine_rm_and_critic_server
    if combined is None:
        combined = config.actor.trainer.ppo.needs_critic and config.critic.trainer.ppo.combine_rm_and_critic_server
    return config.actor.environment.gives_rewards and not combined and not _names_reward_server(config)


def _names_reward_server(config: RunConfig) -> bool:
    reward = config.reward
    return bool(reward.rm_model_file or reward.has_function or config.actor.remote_critic_rm.reward_model.ip)


def _check_one_reward_source(config: RunConfig, combined: bool) -> None:
    remotes = config.actor.remote_critic_rm
    reward = config.reward
    if combined and (remotes.reward_model.ip or reward.has_function):
        raise UserError(
            "With combine_rm_and_critic_server=true the critic's model gives the rewards. "
            "Unset it, or unset actor.remote_critic_rm.reward_model.ip and reward.reward_function(s)."
        )
    if reward.rm_model_weight != 1 and (combined or remotes.reward_model.ip):
        raise UserError(
            f"reward.rm_model_weight={reward.rm_model_weight:g} would be ignored, as this run starts no reward server. "
            "Unset it, or unset combine_rm_and_critic_server and actor.remote_critic_rm.reward_model.ip."
        )
    if combined and reward.rm_model_file not in (None, config.critic.pretrained_checkpoint.restore_from_path):
        raise UserError(
            "With combine_rm_and_critic_server=true the critic's model gives the rewards. Unset reward.rm_model_file."
        )
    if remotes.reward_model.ip and reward.has_function:
        raise UserError(
            f"reward.{reward.functions[0].key} would be ignored, as actor.remote_critic_rm.reward_model.ip names a "
            "standing server. Give the function to that server, or unset the address."
        )
