"""Runs the checks that need no weights, on one role or several. Every launch starts with this."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path

from aligner.check.algorithm_checks import check_overlong_buffer, check_own_functions
from aligner.check.branch_checks import check_branch
from aligner.check.compatibility import (
    check_critic_model,
    check_critic_request_size,
    check_prompts_fit_reward_model,
    check_reward_is_scalar,
    warn_if_prompt_format_differs,
)
from aligner.check.disk_space import check_disk_space
from aligner.check.environment_checks import check_reward_names, check_template_suits_tools
from aligner.check.function_checks import check_reward_function
from aligner.check.generator_checks import check_generator_suits_policy, check_policy_suits_vllm
from aligner.check.reference_model import open_reference
from aligner.check.role_model import open_role_models
from aligner.check.validation_checks import check_validation
from aligner.check.workload import Workload
from aligner.config.actor import ActorConfig
from aligner.config.critic import CriticConfig
from aligner.config.generator import GeneratorConfig
from aligner.config.reward import RewardConfig
from aligner.config.run import RoleConfig, log_dir
from aligner.data.run_start import RunStart
from aligner.data.training_prompts import PromptData, read_prompts
from aligner.environments.host_messages import HostDescription
from aligner.environments.worker_slot import describe_environment
from aligner.errors import collect_problems, raise_problems
from aligner.models.model_files import ModelFiles
from aligner.models.template_choice import install_chat_template
from aligner.serving.served_model import describe_model
from aligner.storage.branch_point import pending_branch
from aligner.storage.replay import ReplayData, read_replay
from aligner.storage.run_start import read_run_start


@dataclass
class Inspection:
    """What could be opened and read, and what is wrong."""

    files: dict[str, ModelFiles] = field(default_factory=dict)  # by role, and "reference" if that is another model
    data: PromptData | ReplayData | None = None
    workload: Workload | None = None
    environment: HostDescription | None = None  # None in a run that plays no episodes
    problems: list[str] = field(default_factory=list)


def inspect_roles(roles: Mapping[str, RoleConfig], named: bool = False, reach_servers: bool = True) -> Inspection:
    """With `named`, each problem starts with its role. A check is skipped if what it needs could not be read.

    Without `reach_servers`, an OpenEnv server is not contacted.
    """
    inspection = Inspection()
    for role, config in roles.items():
        prefix = f"{role}: " if named else ""
        inspection.files |= open_role_models(role, config, inspection.problems, prefix)

    actor = roles.get("actor")
    if not isinstance(actor, ActorConfig) or "actor" not in inspection.files:
        return inspection
    prefix = "actor: " if named else ""
    with collect_problems(inspection.problems, prefix):
        if (
            actor.environment.is_set
            and not actor.trainer.ppo.replay_from
            and (reach_servers or not actor.environment.url)
        ):
            inspection.environment = describe_environment(actor, inspection.files["actor"].context_length)
        branch_point = pending_branch(actor.exp_manager)
        start = read_run_start(branch_point.folder if branch_point else log_dir(actor))
        inspection.data = _read_data(actor, inspection.files["actor"], inspection.environment, start)
        inspection.workload = Workload.of(actor, inspection.data)
        if branch_point:
            check_branch(branch_point, actor, inspection.data.digests())
    if isinstance(inspection.data, PromptData):
        with collect_problems(inspection.problems, prefix):
            check_validation(actor, inspection.data)
    with collect_problems(inspection.problems, prefix):
        check_own_functions(actor)
    with collect_problems(inspection.problems, prefix):
        check_overlong_buffer(actor, inspection.files["actor"])
    if actor.model.ppo.reference.restore_from_path is not None and isinstance(inspection.data, PromptData):
        with collect_problems(inspection.problems, prefix):
            inspection.files["reference"] = open_reference(actor, inspection.files["actor"], inspection.data)
    if actor.uses_vllm:
        with collect_problems(inspection.problems, prefix):
            check_policy_suits_vllm(actor, inspection.files["actor"])
    _check_generator(roles.get("generator"), inspection)
    _check_critic(actor, roles.get("critic"), inspection)
    _check_reward_model(roles.get("reward"), inspection)
    _check_reward_function(actor, roles.get("reward"), inspection)
    if inspection.workload:
        with collect_problems(inspection.problems, prefix):
            check_disk_space(actor, roles, inspection.files, inspection.workload)
    return inspection


def checked_models(role: str, config: RoleConfig) -> dict[str, ModelFiles]:
    """The models of one server, by role. Raises all of the server's problems in one error."""
    inspection = inspect_roles({role: config})
    raise_problems(inspection.problems)
    return inspection.files


def _read_data(
    actor: ActorConfig, policy: ModelFiles, environment: HostDescription | None, start: RunStart
) -> PromptData | ReplayData:
    if actor.trainer.ppo.replay_from:
        install_chat_template(policy, actor.model.data)  # for the saved model
        return read_replay(actor, policy, Path(actor.trainer.ppo.replay_from))
    tools = environment.get("tools") if environment else None
    data = read_prompts(actor, policy, start, tools)
    if tools:
        check_template_suits_tools(actor, policy, data.train[0], tools)
    return data


def _check_generator(generator: RoleConfig | None, inspection: Inspection) -> None:
    files = inspection.files
    if isinstance(generator, GeneratorConfig) and "generator" in files:
        prompts = inspection.data if isinstance(inspection.data, PromptData) else None
        with collect_problems(inspection.problems, "generator: "):
            check_generator_suits_policy(generator, files["generator"], files["actor"], prompts)


def _check_critic(actor: ActorConfig, critic: RoleConfig | None, inspection: Inspection) -> None:
    files = inspection.files
    if not isinstance(critic, CriticConfig) or "critic" not in files:
        return
    with collect_problems(inspection.problems, "critic: "):
        check_critic_model(describe_model(files["critic"]), "the critic", files["actor"], inspection.data)
    with collect_problems(inspection.problems, "critic: "):
        check_critic_request_size(actor, critic, inspection.data)


def _check_reward_model(reward: RoleConfig | None, inspection: Inspection) -> None:
    """`reward` is None if there is no reward server. A combined critic may still serve a reward model."""
    files = inspection.files
    if "reward" not in files:
        return
    if isinstance(reward, RewardConfig):
        with collect_problems(inspection.problems, "reward: "):
            check_reward_is_scalar(reward, files["reward"])
    if isinstance(inspection.data, PromptData):
        with collect_problems(inspection.problems, "reward: "):
            check_prompts_fit_reward_model(files["reward"], files["actor"], inspection.data)
            warn_if_prompt_format_differs(files["reward"], inspection.data)


def _check_reward_function(actor: ActorConfig, reward: RoleConfig | None, inspection: Inspection) -> None:
    if isinstance(reward, RewardConfig):
        with collect_problems(inspection.problems, "reward: "):
            check_reward_function(reward, inspection.data if isinstance(inspection.data, PromptData) else None)
        with collect_problems(inspection.problems, "reward: "):
            check_reward_names(actor, reward)
