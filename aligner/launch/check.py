"""`aligner check`: every problem at once, a prompt as each model will see it, and what the run will need."""

import math
import os
import shutil
from collections import defaultdict
from contextlib import closing
from pathlib import Path

import psutil
import torch
from huggingface_hub import constants, list_repo_files, snapshot_download

from aligner.backends.device import all_cores
from aligner.backends.model_files import ModelFiles, with_weights
from aligner.checkpoint.run_record import open_run
from aligner.checkpoint.store import CheckpointStore
from aligner.config.layout import layout_of
from aligner.config.required import quick_problems
from aligner.config.schema import ActorConfig, RewardConfig, RoleConfig, RunConfig
from aligner.errors import UserError, first_line, noting, printable, refuse
from aligner.launch.estimate import GIB, Device, Work, disk_bytes, rank_bytes
from aligner.launch.inspection import Inspection, inspect_roles, reward_ids
from aligner.launch.placement import LAUNCH_VARIABLE
from aligner.launch.wiring import share_machine, wanted_roles, with_key
from aligner.serving.function import RewardFunction
from aligner.training.actor_data import PromptData

_RESPONSE = "RESPONSE"
_WEIGHT_SUFFIXES = (".safetensors", ".bin")


def check(config: RunConfig, cluster: bool) -> None:
    """On a `cluster` each role has nodes of its own, and this machine's devices say nothing about theirs."""
    roles = wanted_roles(config)
    if cluster and LAUNCH_VARIABLE not in os.environ:  # no job script has said yet how many ranks there are
        roles = {role: _with_fewest_ranks(role_config) for role, role_config in roles.items()}
    found = inspect_roles(roles, named=True)
    problems = _merged([problem for role in roles for problem in _quick(roles[role], role)], found.problems)
    cluster = cluster or any(role.trainer.num_nodes > 1 for role in roles.values())
    for role, role_config in roles.items():
        with noting(problems, f"{role}: "):
            _check_start(role_config, cluster)
    with noting(problems):
        _say(_prompt(found))
    with noting([]):  # whatever keeps the sizes from being known is among the problems
        _say(_needs(config, roles, found, found.work, cluster) if found.work else [])
    for files in found.files.values() if not problems and (cluster or shutil.which("sbatch")) else ():
        with noting(problems):
            _fill_cache(files)
    refuse(problems)
    print("No problems found.")


def _with_fewest_ranks(config: RoleConfig) -> RoleConfig:
    model = config.model
    ranks = model.tensor_model_parallel_size * model.pipeline_model_parallel_size * model.context_parallel_size
    if isinstance(config, ActorConfig):
        ranks = math.lcm(ranks, config.model.ppo.generation_tensor_parallel_size)
    unset = config.trainer.num_nodes == config.trainer.devices == 1 and config.trainer.device_ids is None
    return with_key(config, "trainer.devices", ranks) if unset else config


def _quick(config: RoleConfig, role: str) -> list[str]:
    return [f"{role}: {problem}" for problem in quick_problems(config)]


def _merged(quick: list[str], thorough: list[str]) -> list[str]:
    """A file that is missing is not reported again as one that cannot be read."""
    echoes = ("No such file or directory", ": no prompt to use") if any("data_prefix" in p for p in quick) else ()
    return quick + [problem for problem in thorough if not any(echo in problem for echo in echoes)]


def _check_start(config: RoleConfig, cluster: bool) -> None:
    machine = config.trainer
    if not cluster and (machine.accelerator in ("gpu", "cuda") or machine.device_ids or torch.cuda.device_count()):
        wanted = max(machine.device_ids) + 1 if machine.device_ids else machine.devices
        if machine.accelerator != "cpu" and wanted > torch.cuda.device_count():
            raise UserError(
                f"trainer.devices and device_ids need {wanted} GPUs, and PyTorch sees {torch.cuda.device_count()}. "
                "Ask only for those, or add --cluster if the run is for other machines."
            )
    folder = Path(config.exp_manager.explicit_log_dir)
    there = next(path for path in (folder.absolute(), *folder.absolute().parents) if os.path.lexists(path))
    if not (there.is_dir() and os.access(there, os.W_OK | os.X_OK)):
        raise UserError(f"Cannot write {folder}: {there} is no folder that you may write to. Give another run_dir.")
    if not isinstance(config, RewardConfig):
        open_run(folder, config, started=bool(CheckpointStore(folder).steps()))
    elif config.reward_function:
        with closing(RewardFunction(config)):
            pass


def _prompt(found: Inspection) -> list[str]:
    if not isinstance(data := found.data, PromptData):
        return []
    policy, prompt = found.files["actor"], data.train[0]
    seen = {"policy": (policy, prompt.tokens.tolist())}
    if "critic" in found.files:
        sampled = policy.tokenizer.encode_samples([_RESPONSE], True)[0]
        seen["critic"] = policy, [*prompt.tokens.tolist(), *sampled]
    if reward := found.files.get("reward"):
        seen["reward model"] = reward, reward_ids(reward, policy, prompt, _RESPONSE)[0].tolist()
    lines = [
        f"{len(data.train)} training and {len(data.validation)} validation prompts. The longest has "
        f"{data.longest - data.max_new_tokens} tokens, and a response up to {data.max_new_tokens}.",
        f"\n{prompt.record.place}, as each model sees it, with {_RESPONSE} for the response:",
    ]
    for name, (files, ids) in seen.items():
        lines.append(f"  {name} ({len(ids)} tokens): {files.tokenizer.decode(ids, special_tokens=True)!r}")
    return [*lines, ""]


def _needs(config: RunConfig, roles: dict[str, RoleConfig], found: Inspection, work: Work, cluster: bool) -> list[str]:
    gpus = 0 if cluster else torch.cuda.device_count()
    placed = roles if cluster else share_machine(roles, all_cores(), gpus)
    loads: dict[str, dict[str, float]] = defaultdict(dict)
    capacity = {"this machine": float(psutil.virtual_memory().total)}
    for role, role_config in placed.items():
        machine, files = role_config.trainer, found.files.get(role)
        if machine.accelerator == "cpu" or not (cluster or machine.device_ids):
            place = f"each node of the {role}" if cluster else "this machine"
            loads[place][role] = machine.devices * rank_bytes(role_config, files, work, Device("cpu"))
        elif cluster:
            loads[f"each GPU of the {role}"][role] = rank_bytes(role_config, files, work, Device("cuda"))
        else:
            for index in (i for i in machine.device_ids or () if i < gpus):
                capacity[f"GPU {index}"] = memory = torch.cuda.get_device_properties(index).total_memory
                loads[f"GPU {index}"][role] = rank_bytes(role_config, files, work, Device("cuda", memory))
    lines = [f"{work.steps} steps of {work.rollouts} rollouts."]
    lines += [f"  {role}: {layout_of(role_config)}" for role, role_config in roles.items()]
    for place, load in loads.items():
        parts, total = ", ".join(f"{role} {size / GIB:.1f}" for role, size in load.items()), sum(load.values())
        lines.append(f"Estimated memory on {place}: {total / GIB:.1f} GiB ({parts})")
        if total > capacity.get(place, total):
            lines.append(f"  That is more than its {capacity[place] / GIB:.1f} GiB. docs/sizing.md lists what helps.")
    trained = ((c, found.files[r]) for r, c in roles.items() if r in found.files and not isinstance(c, RewardConfig))
    saved = sum(disk_bytes(role_config, files, config.actor, work) for role_config, files in trained)
    dumps = f"up to {work.dump_bytes / GIB:.2f} GiB of dumps"
    return [*lines, f"Estimated disk: {saved / GIB:.1f} GiB of checkpoints and models, and {dumps}"]


def _fill_cache(files: ModelFiles) -> None:
    """So that compute nodes need no network, and no job waits for a conversion."""
    if Path(with_weights(files).source).is_dir() or constants.HF_HUB_OFFLINE:
        return
    try:
        names = [name for name in list_repo_files(files.source) if "/" not in name]
        suffix = next((end for end in _WEIGHT_SUFFIXES if any(name.endswith(end) for name in names)), "")
        wanted = [name for name in names if name.endswith((suffix, ".json", ".txt", ".model", ".jinja"))]
        snapshot_download(files.source, allow_patterns=wanted)
    except Exception as error:  # the Hub client raises its own kinds
        raise UserError(
            f"{files.origin}: cannot download it ({first_line(error)}). Check the network and HF_TOKEN, or set "
            "HF_HUB_OFFLINE=1 if it is cached."
        ) from None
    print(f"{files.source} is in the model cache.")


def _say(lines: list[str]) -> None:
    for line in lines:
        print(printable(line), flush=True)
