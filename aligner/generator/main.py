"""The generator, from its checks to its shutdown. It starts this node's vLLM servers, and keeps them running.

The actor talks to those servers directly. plugin/aligner_vllm.py runs inside each, and guards it.
"""

import logging
import threading
import time
from collections.abc import Sequence

import torch

from aligner.check.generator_checks import check_generator_device
from aligner.check.inspection import checked_models
from aligner.config.generator import GeneratorConfig
from aligner.config.run import log_dir
from aligner.context import RoleContext
from aligner.distributed.device import check_gpus, uses_gpu
from aligner.generation.vllm.description import GeneratorDescription, architecture_of, model_location
from aligner.generator.command import VllmCommand
from aligner.generator.vllm_process import VllmProcess
from aligner.models.model_files import ModelFiles, with_weights
from aligner.serving.access import TOKEN_VARIABLE, access_token
from aligner.signals import on_stop_signal

log = logging.getLogger(__name__)
_EXIT_SECONDS = 4.0  # for vLLM to clean up


def main(config: GeneratorConfig, context: RoleContext) -> None:
    check_gpus(config.trainer)
    files = checked_models("generator", config)["generator"]
    check_generator_device(config, files)
    first_gpu = (config.trainer.device_ids or [0])[0]
    gpu = torch.cuda.get_device_properties(first_gpu) if uses_gpu(config.trainer) else None  # takes no memory there
    description = _describe(config, files, supports_bf16=gpu is not None and gpu.major >= 8)
    command = VllmCommand(config, with_weights(files).source, description, gpu.total_memory if gpu else None)
    if description.lora_rank and not gpu and _has_experts(description):
        command = command.without_adapters("on a CPU, vLLM has no LoRA for a mixture of experts")
    token = access_token(TOKEN_VARIABLE)

    stop_requested = threading.Event()
    on_stop_signal(lambda *_: stop_requested.set())
    replicas: list[VllmProcess] = []
    try:
        for index in range(config.replicas):
            log_file = log_dir(config) / f"vllm_{context.node * config.replicas + index}.log"
            replicas.append(VllmProcess(command, index, token, log_file))
        context.on_loaded()
        while not stop_requested.is_set():
            for replica in replicas:
                replica.supervise()
            time.sleep(min(0.5, config.trainer.stall_seconds / 10))
        _finish_requests(replicas, config.shutdown_seconds)
    finally:
        for replica in replicas:
            replica.ask_to_stop()
        deadline = time.monotonic() + _EXIT_SECONDS
        for replica in replicas:
            replica.kill(after_seconds=max(0, deadline - time.monotonic()))


def _describe(config: GeneratorConfig, files: ModelFiles, supports_bf16: bool) -> GeneratorDescription:
    precision = config.trainer.precision
    use_bf16 = supports_bf16 if precision == "auto" else "bf16" in precision
    return GeneratorDescription(
        model=model_location(files),
        architecture=architecture_of(files.base_config or files.config),
        dtype="bfloat16" if use_bf16 else "float32",
        lora_rank=config.lora_rank or 0,
        takes_nccl=config.weight_transfer == "nccl",
        shares_gpus=bool(config.shares_gpus),
        devices=config.tensor_parallel_size,
        returns_routing=config.return_routing,
    )


def _has_experts(description: GeneratorDescription) -> bool:
    return any(key.endswith("_experts") and count for key, count in description.architecture.items())


def _finish_requests(replicas: Sequence[VllmProcess], seconds: float) -> None:
    """An actor that got the same signal needs the rollouts that are under way for its checkpoint."""
    log.info("Stopping.")
    deadline = time.monotonic() + seconds
    while any(replica.is_busy for replica in replicas) and time.monotonic() < deadline:
        time.sleep(0.1)
