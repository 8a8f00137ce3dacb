"""Decides which roles `aligner run` starts, and gives each its port, device and threads."""

import logging
import os
import shutil
import subprocess
import sys
from dataclasses import replace
from typing import Any

from aligner.config.load import load_config
from aligner.config.schema import ActorConfig, CriticConfig, RewardConfig, RunConfig
from aligner.errors import UserError
from aligner.serving.ports import free_port, local_address

log = logging.getLogger(__name__)
RoleConfig = RewardConfig | CriticConfig | ActorConfig
_STARTUP_SECONDS = 86_400.0  # the supervisor sees a server that fails, so one that is loading may take its time


def wanted_roles(config: RunConfig) -> dict[str, RoleConfig]:
    remotes, reward = config.actor.remote_critic_rm, config.reward
    combined = remotes.combine_rm_and_critic_server or config.critic.trainer.ppo.combine_rm_and_critic_server
    if combined and (remotes.reward_model.ip or reward.reward_function):
        raise UserError(
            "With combine_rm_and_critic_server=true the critic's model gives the rewards. "
            "Unset it, or unset actor.remote_critic_rm.reward_model.ip and reward.reward_function."
        )
    if combined and reward.rm_model_file not in (None, config.critic.pretrained_checkpoint.restore_from_path):
        raise UserError(
            "With combine_rm_and_critic_server=true the critic's model gives the rewards. Unset reward.rm_model_file."
        )
    if remotes.reward_model.ip and reward.reward_function:
        raise UserError(
            "reward.reward_function would be ignored, as actor.remote_critic_rm.reward_model.ip names a standing "
            "server. Give the function to that server, or unset the address."
        )
    roles: dict[str, RoleConfig] = {
        "critic": with_key(config.critic, "trainer.ppo.combine_rm_and_critic_server", combined),
        "actor": with_key(config.actor, "remote_critic_rm.combine_rm_and_critic_server", combined),
    }
    if not (combined or remotes.reward_model.ip or config.actor.trainer.ppo.replay_from):
        roles["reward"] = reward
    return roles


def wire(wanted: dict[str, RoleConfig]) -> dict[str, RoleConfig]:
    roles: dict[str, Any] = dict(wanted)
    defaults = load_config(RunConfig)
    taken: set[int] = set()
    for role, section, remote in (("reward", "inference", "reward_model"), ("critic", "trainer.ppo", "critic")):
        if role not in roles:
            continue
        serving = _get(roles[role], section)
        is_default = serving.port == _get(defaults, f"{role}.{section}.port")
        port = free_port(serving.host, taken) if is_default else serving.port
        taken.add(port)
        given, default = (_get(actor, f"remote_critic_rm.{remote}") for actor in (roles["actor"], defaults.actor))
        if given.port not in (default.port, port) or given.ip not in (default.ip, local_address(serving.host)):
            log.warning(
                "actor.remote_critic_rm.%s.ip and .port are replaced by the address of this run's own server. "
                "Choose that with %s.%s.host and .port.",
                *(remote, role, section),
            )
        roles[role] = with_key(roles[role], f"{section}.port", port)
        roles["actor"] = with_key(roles["actor"], f"remote_critic_rm.{remote}.port", port)
        roles["actor"] = with_key(roles["actor"], f"remote_critic_rm.{remote}.ip", local_address(serving.host))
    if "reward" in roles:
        roles["actor"] = with_key(
            roles["actor"], "remote_critic_rm.reward_model.name", roles["reward"].inference.model_name
        )
    remotes = roles["actor"].remote_critic_rm
    all_ours = "reward" in roles or remotes.reward_model.ip is None
    if all_ours and remotes.startup_seconds == defaults.actor.remote_critic_rm.startup_seconds:
        roles["actor"] = with_key(roles["actor"], "remote_critic_rm.startup_seconds", _STARTUP_SECONDS)
    return share_machine(roles, len(os.sched_getaffinity(0)), count_gpus())


def share_machine(roles: dict[str, Any], cores: int, gpus: int) -> dict[str, RoleConfig]:
    """Half the cores each, as actor and critic train side by side. GPUs go in turn while they last, then are shared."""
    shared: dict[str, RoleConfig] = {}
    used = 0
    for role in (role for role in ("actor", "critic", "reward") if role in roles):
        machine = roles[role].trainer
        device_ids = machine.device_ids
        if device_ids is None and machine.devices <= gpus and machine.accelerator != "cpu":
            first = min(used, gpus - machine.devices)
            device_ids, used = list(range(first, first + machine.devices)), first + machine.devices
        machine = replace(machine, threads=machine.threads or max(1, cores // 2), device_ids=device_ids)
        shared[role] = replace(roles[role], trainer=machine)
    return shared


def count_gpus() -> int:
    """Asked of PyTorch in another process, and only where there is a driver."""
    if not shutil.which("nvidia-smi"):
        return 0
    command = [sys.executable, "-c", "import torch; print(torch.cuda.device_count())"]
    try:
        return int(subprocess.run(command, capture_output=True, text=True, timeout=300, check=True).stdout.split()[-1])
    except (subprocess.SubprocessError, ValueError, IndexError):
        return 0


def _get(config: Any, key: str) -> Any:
    for name in key.split("."):
        config = getattr(config, name)
    return config


def with_key(config: Any, key: str, value: Any) -> Any:
    name, _, rest = key.partition(".")
    return replace(config, **{name: with_key(getattr(config, name), rest, value) if rest else value})
