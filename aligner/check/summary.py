"""What `aligner check` prints: a prompt as each model will see it, and the memory and disk that the run will need."""

from collections import defaultdict
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from itertools import islice

import psutil
import torch
from rich.filesize import decimal

from aligner.check.compatibility import reward_model_input
from aligner.check.estimate import (
    disk_bytes,
    host_bytes_per_node,
    other_reference_bytes,
    rank_bytes,
    rows_that_could_decode,
)
from aligner.check.memory import GIB, GenerationMemory, TargetDevice
from aligner.check.workload import Workload
from aligner.config.actor import ActorConfig
from aligner.config.critic import CriticConfig
from aligner.config.layout import layout_of
from aligner.config.reward import MODEL_PART, RewardConfig
from aligner.config.run import RoleConfig
from aligner.data.order import prompts_per_epoch
from aligner.data.training_prompts import PromptData
from aligner.errors import counted
from aligner.models.architectures import mixture_of
from aligner.models.model_files import ModelFiles

_PLACEHOLDER = "RESPONSE"


@dataclass(frozen=True)
class _MemoryPool:
    """A machine's or a GPU's memory, which several roles may share."""

    name: str
    capacity: float | None = None  # unknown on a cluster


def describe_prompts(data: PromptData, files: Mapping[str, ModelFiles]) -> list[str]:
    policy = files["actor"]
    prompt = data.train[0]
    if data.max_episode_tokens:  # `describe_episode` shows the prompt
        records = f"{len(data.train)} training and {len(data.validation)} validation records."
        limits = f"A turn has up to {counted(data.max_new_tokens, 'token')}, and an episode {data.max_episode_tokens}."
        return [f"{records if prompt.record.fields else 'There is no data.'} {limits}", ""]
    prompt_tokens = prompt.tokens.tolist()
    lines = [
        f"{len(data.train)} training and {len(data.validation)} validation prompts. The longest has "
        f"{data.max_rollout_tokens - data.max_new_tokens} tokens, and a response up to {data.max_new_tokens}.",
        f"\n{prompt.record.place}, as each model sees it, with {_PLACEHOLDER} for the response:",
        _describe_input("policy", policy, prompt_tokens),
    ]
    if "critic" in files:
        response_tokens = policy.tokenizer.encode_samples([_PLACEHOLDER], templated=True)[0]
        lines.append(_describe_input("critic", policy, prompt_tokens + response_tokens))
    if "reward" in files:
        tokens, _ = reward_model_input(files["reward"], policy, prompt, _PLACEHOLDER)
        lines.append(_describe_input("reward model", files["reward"], tokens.tolist()))
    return [*_describe_sources(data), *lines, ""]


def _describe_sources(data: PromptData) -> list[str]:
    lines = []
    for part, count in zip(data.mixture, prompts_per_epoch(data.mixture) if data.mixture else [], strict=True):
        name = data.train.record(part.indices[0]).dataset
        size = len(part.indices)
        lines.append(f"{name} gives {count / len(data.train):.0%} of the prompts: {count} an epoch, from its {size}.")
    return lines + [
        f"Validation on {name} has {len(own)} prompts." for name, own in data.validation_sets.items() if name
    ]


def _describe_input(name: str, files: ModelFiles, tokens: list[int]) -> str:
    return f"  {name} ({len(tokens)} tokens): {files.tokenizer.decode(tokens, special_tokens=True)!r}"


def describe_layouts(roles: Mapping[str, RoleConfig], workload: Workload) -> list[str]:
    layouts = [f"  {role}: {layout_of(config)}" for role, config in roles.items()]
    return [
        f"{counted(workload.steps, 'step')} of {workload.rollouts_per_step} rollouts.",
        *layouts,
        *_describe_reward(roles),
    ]


def _describe_reward(roles: Mapping[str, RoleConfig]) -> list[str]:
    config = roles.get("reward")
    if not isinstance(config, RewardConfig) or not config.has_function:
        return []
    lines = ["The reward is the sum of:"]
    if config.rm_model_file:
        lines.append(f"  {config.rm_model_weight:g} x {MODEL_PART} ({config.rm_model_file})")
    for function in config.functions:
        workers = f", in {function.workers} workers" if function.workers > 1 else ""
        lines.append(f"  {function.weight:g} x {function.name} ({function.function}{workers})")
    return lines


def describe_memory(
    roles: Mapping[str, RoleConfig], files: Mapping[str, ModelFiles], workload: Workload, cluster: bool
) -> list[str]:
    usage: dict[_MemoryPool, dict[str, float]] = defaultdict(dict)
    for role, config in roles.items():
        for pool, device, ranks in _pools_used(role, config, cluster):
            usage[pool][role] = ranks * rank_bytes(config, files.get(role), workload, device)
            if isinstance(config, ActorConfig) and "reference" in files:
                usage[pool][role] += ranks * other_reference_bytes(config, files["reference"], device)
            if not device.is_cpu:
                host = _MemoryPool(f"each node of the {role}, in host memory") if cluster else _this_machine()
                usage[host][role] = host_bytes_per_node(config, files.get(role), workload, device)

    lines = []
    for pool, bytes_by_role in usage.items():
        total = sum(bytes_by_role.values())
        shares = ", ".join(f"{role} {size / GIB:.1f}" for role, size in bytes_by_role.items())
        by_role = f" ({shares})" if len(bytes_by_role) > 1 else ""
        lines.append(f"Estimated memory on {pool.name}: {total / GIB:.1f} GiB{by_role}")
        if pool.capacity is not None and total > pool.capacity:
            lines.append(f"  That is more than its {pool.capacity / GIB:.1f} GiB. docs/sizing.md lists what helps.")
    actor = roles["actor"]
    assert isinstance(actor, ActorConfig)
    for pool, device, _ in islice(_pools_used("actor", actor, cluster), 1):
        if not device.is_cpu and len(usage[pool]) == 1 and not actor.uses_vllm and "reference" not in files:
            lines += _advice_on_cache(actor, files["actor"], workload, device)
    return lines


def _advice_on_cache(actor: ActorConfig, files: ModelFiles, workload: Workload, gpu: TargetDevice) -> list[str]:
    """A role cannot tell whether it has its GPU to itself, so its default cache is small."""
    generation = GenerationMemory(actor, files, workload, gpu)
    possible = rows_that_could_decode(actor, files, workload, gpu)
    if actor.model.ppo.rollout_micro_batch_size or possible <= generation.rows_at_once:
        return []
    return [
        f"Each replica generates {generation.rows_at_once} of its {generation.rows_per_replica} responses at a time. "
        f"With {gpu.memory / GIB:.0f} GiB to itself, actor.model.ppo.rollout_micro_batch_size={possible} should fit."
    ]


def _this_machine() -> _MemoryPool:
    return _MemoryPool("this machine", psutil.virtual_memory().total)


def _pools_used(role: str, config: RoleConfig, cluster: bool) -> Iterator[tuple[_MemoryPool, TargetDevice, int]]:
    """Each pool that the role uses, with its device and the number of the role's ranks in it."""
    hardware = config.trainer
    if cluster and hardware.accelerator == "cpu":
        yield _MemoryPool(f"each node of the {role}"), TargetDevice("cpu"), hardware.devices
    elif cluster:
        yield _MemoryPool(f"each GPU of the {role}"), TargetDevice("cuda"), 1
    elif hardware.accelerator == "cpu" or not hardware.device_ids:
        yield _this_machine(), TargetDevice("cpu"), hardware.devices
    else:
        for index in hardware.device_ids:
            if index < torch.cuda.device_count():  # a missing GPU is reported as a problem
                memory = torch.cuda.get_device_properties(index).total_memory
                yield _MemoryPool(f"GPU {index}", memory), TargetDevice("cuda", memory), 1


def describe_disk(
    actor: ActorConfig, roles: Mapping[str, RoleConfig], files: Mapping[str, ModelFiles], workload: Workload
) -> str:
    total = 0
    for role, config in roles.items():
        if role in files and isinstance(config, ActorConfig | CriticConfig):
            total += disk_bytes(config, files[role], actor, workload)
    dumps = workload.dump_bytes
    if actor.model.ppo.replay_routing and "actor" in files and (mixture := mixture_of(files["actor"].config)):
        tokens = workload.steps * workload.rollouts_per_step * workload.mean_sequence_length
        dumps += int(tokens * len(mixture.layers) * mixture.choices * mixture.experts.bit_length() / 8)
    return f"Estimated disk: {decimal(total)} of checkpoints and models, and up to {decimal(dumps)} of dumps"
