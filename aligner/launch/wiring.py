"""Decides which roles `aligner run` starts, and gives each its port, device and threads."""

import logging
import os
import shutil
import subprocess
import sys
from dataclasses import dataclass, replace
from functools import cache
from typing import Any

from aligner.config.load import load_config
from aligner.config.schema import ActorConfig, RoleConfig, RunConfig
from aligner.errors import UserError
from aligner.serving.ports import free_port, local_address
from aligner.serving.protocol import REWARD_TOKEN_VARIABLE, TOKEN_VARIABLE, access_token

log = logging.getLogger(__name__)
_STARTUP_SECONDS = 86_400.0  # a server that fails ends the launch, so one that is loading may take its time


@dataclass(frozen=True)
class _Keys:
    section: str  # where a server's config has its host and port
    remote: str  # where the actor's has them


SERVERS = {
    "reward": _Keys("inference", "remote_critic_rm.reward_model"),
    "critic": _Keys("trainer.ppo", "remote_critic_rm.critic"),
}


def wanted_roles(config: RunConfig) -> dict[str, RoleConfig]:
    remotes, reward = config.actor.remote_critic_rm, config.reward
    has_critic, combined = config.actor.trainer.ppo.needs_critic, remotes.combine_rm_and_critic_server
    if combined is None:
        combined = has_critic and config.critic.trainer.ppo.combine_rm_and_critic_server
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
    if not has_critic:
        del roles["critic"]
    if not (combined or remotes.reward_model.ip or config.actor.trainer.ppo.replay_from):
        roles["reward"] = reward
    return roles


@cache
def default_run() -> RunConfig:
    return load_config(RunConfig)


def use_own_token(wanted: dict[str, RoleConfig]) -> None:
    for variable in (TOKEN_VARIABLE, REWARD_TOKEN_VARIABLE):
        access_token(variable)
    if "reward" in wanted:  # this run's own reward server takes ALIGNER_TOKEN
        os.environ.pop(REWARD_TOKEN_VARIABLE, None)


def wire(wanted: dict[str, RoleConfig]) -> dict[str, RoleConfig]:
    roles: dict[str, Any] = dict(wanted)
    defaults = default_run()
    addresses: dict[str, tuple[str, int]] = {}
    for role in (role for role in SERVERS if role in roles):
        section = SERVERS[role].section
        serving = get_key(roles[role], section)
        host = "127.0.0.1" if serving.host == "auto" else serving.host
        is_open = serving.port in (0, get_key(defaults, f"{role}.{section}.port"))
        port = free_port(host, {port for _, port in addresses.values()}) if is_open else serving.port
        addresses[role] = local_address(host), port
        roles[role] = with_key(with_key(roles[role], f"{section}.host", host), f"{section}.port", port)
    roles["actor"] = pointed_at(roles["actor"], wanted, addresses)
    return share_machine(roles, len(os.sched_getaffinity(0)), count_gpus())


def pointed_at(actor: ActorConfig, wanted: dict[str, RoleConfig], addresses: dict[str, tuple[str, int]]) -> ActorConfig:
    """The actor's config with the addresses of the run's own servers."""
    defaults, remotes = default_run().actor, actor.remote_critic_rm
    for role, (host, port) in addresses.items():
        keys = SERVERS[role]
        given, default = get_key(actor, keys.remote), get_key(defaults, keys.remote)
        if given.port not in (default.port, port) or given.ip not in (default.ip, host):
            log.warning(
                "actor.%s.ip and .port are replaced by the address of this run's own server. "
                "Choose that with %s.%s.host and .port.",
                *(keys.remote, role, keys.section),
            )
        actor = with_key(actor, keys.remote, replace(given, ip=host, port=port))
    if "reward" in wanted:
        actor = with_key(actor, "remote_critic_rm.reward_model.name", get_key(wanted["reward"], "inference.model_name"))
    all_ours = "reward" in wanted or remotes.reward_model.ip is None
    if all_ours and remotes.startup_seconds == defaults.remote_critic_rm.startup_seconds:
        actor = with_key(actor, "remote_critic_rm.startup_seconds", _STARTUP_SECONDS)
    return actor


def share_machine(roles: dict[str, Any], cores: int, gpus: int) -> dict[str, RoleConfig]:
    """Half the cores each where actor and critic train side by side. GPUs go in turn while they last."""
    shared: dict[str, RoleConfig] = {}
    used = 0
    for role in (role for role in ("actor", "critic", "reward") if role in roles):
        machine = roles[role].trainer
        device_ids = machine.device_ids
        if device_ids is None and machine.devices <= gpus and machine.accelerator != "cpu":
            first = min(used, gpus - machine.devices)
            device_ids, used = list(range(first, first + machine.devices)), first + machine.devices
        fair = cores if role == "actor" and "critic" not in roles else max(1, cores // 2)
        machine = replace(machine, threads=machine.threads or fair, device_ids=device_ids)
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


def get_key(config: Any, key: str) -> Any:
    for name in key.split("."):
        config = getattr(config, name)
    return config


def with_key(config: Any, key: str, value: Any) -> Any:
    name, _, rest = key.partition(".")
    return replace(config, **{name: with_key(getattr(config, name), rest, value) if rest else value})
