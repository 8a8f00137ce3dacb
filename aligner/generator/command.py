"""The command and the environment of each replica's `vllm serve`."""

import json
import os
from dataclasses import asdict, dataclass, replace
from pathlib import Path

from aligner.config.generator import CPU_CACHE_BYTES, LORA_RANKS, GeneratorConfig
from aligner.distributed.device import threads_per_rank
from aligner.generation.vllm.description import MODEL_NAME, GeneratorDescription
from aligner.serving.access import REWARD_TOKEN_VARIABLE

_PLUGIN_FOLDER = Path(__file__).with_name("plugin")
# The KV cache's share of a GPU's memory, if others use that GPU too. They keep their weights there while vLLM is awake.
_SHARED_CACHE_FRACTION = 0.2
_LAUNCHER_VARIABLES = ("RANK", "LOCAL_RANK", "WORLD_SIZE", "LOCAL_WORLD_SIZE", "MASTER_ADDR", "MASTER_PORT")
_ROUTING_ON_GPU = ("--enable-return-routed-experts",)
_ROUTING_ON_CPU = (
    "--scheduler-cls=aligner_vllm_cpu_routing.RoutingScheduler",
    "--worker-cls=aligner_vllm_cpu_routing.RoutingWorker",
)


@dataclass(frozen=True)
class VllmCommand:
    config: GeneratorConfig
    source: str  # the model's folder or Hub name
    description: GeneratorDescription
    gpu_bytes: int | None  # the memory of one GPU. None on a CPU

    def arguments(self, replica: int) -> list[str]:
        """Of a flag that is given twice, the last counts. So the user's override our defaults, and nothing else."""
        config = self.config
        return [*config.program, "serve", self.source, *self._defaults(), *config.arguments, *self._required(replica)]

    def environment(self, replica: int) -> dict[str, str]:
        inherited = {name: value for name, value in os.environ.items() if name not in _LAUNCHER_VARIABLES}
        for name in ("VLLM_API_KEY", REWARD_TOKEN_VARIABLE):
            inherited.pop(name, None)
        required = {
            "PYTHONPATH": os.pathsep.join(filter(None, [str(_PLUGIN_FOLDER), os.environ.get("PYTHONPATH")])),
            "ALIGNER_GENERATOR_DESCRIPTION": json.dumps(asdict(self.description)),
            "VLLM_SERVER_DEV_MODE": "1",  # the routes that load weights
            "VLLM_ALLOW_RUNTIME_LORA_UPDATING": "1" if self.description.lora_rank else "0",
            "VLLM_USE_RUST_FRONTEND": "0",  # that server would not load the guard
            "VLLM_NO_USAGE_STATS": "1",
            "DO_NOT_TRACK": "1",
            "HF_HUB_DISABLE_TELEMETRY": "1",
            # A replica is on one node, so the ports through which its processes talk can stay on loopback.
            "VLLM_HOST_IP": "127.0.0.1",
            "GLOO_SOCKET_IFNAME": "lo",
        }
        if not self.description.takes_nccl:  # otherwise the actor's node must reach its NCCL sockets
            required["NCCL_SOCKET_IFNAME"] = "lo"
        if self.gpu_bytes:
            return inherited | required | {"CUDA_VISIBLE_DEVICES": self._visible_gpus(replica)}
        threads = threads_per_rank(self.config.trainer.threads, self.config.trainer.devices)
        # Otherwise vLLM pins its threads to cores that other roles use, and runs g++ at the first request.
        cpu_defaults = {"VLLM_CPU_OMP_THREADS_BIND": "nobind", "TORCH_COMPILE_DISABLE": "1"}
        if self.description.returns_routing:
            required["VLLM_USE_V2_MODEL_RUNNER"] = "0"
        if self.config.tensor_parallel_size == 1:  # otherwise the model runs in a third process, which starts slowly
            cpu_defaults["VLLM_ENABLE_V1_MULTIPROCESSING"] = "0"
        return cpu_defaults | inherited | required | {"OMP_NUM_THREADS": str(threads), "CUDA_VISIBLE_DEVICES": ""}

    def without_adapters(self, reason: str) -> "VllmCommand":
        return replace(self, description=replace(self.description, lora_rank=0, why_no_adapters=reason))

    def _defaults(self) -> list[str]:
        config = self.config
        flags = [f"--max-model-len={config.model.encoder_seq_length or 'auto'}", "--disable-uvicorn-access-log"]
        if config.tensor_parallel_size == 1:
            flags.append("--distributed-executor-backend=uni")
        if not self.gpu_bytes:
            flags += ["--enforce-eager", f"--kv-cache-memory-bytes={CPU_CACHE_BYTES}"]
        elif config.shares_gpus:
            # With no size given, vLLM would count what other roles load during its start as its own memory.
            flags += [
                "--enable-sleep-mode",
                f"--kv-cache-memory-bytes={int(_SHARED_CACHE_FRACTION * self.gpu_bytes)}",
                f"--gpu-memory-utilization={_SHARED_CACHE_FRACTION}",  # it only checks that this much is free
            ]
        return flags

    def _required(self, replica: int) -> list[str]:
        config = self.config
        flags = [
            f"--host={config.inference.host}",
            f"--port={config.inference.port + replica}",
            f"--served-model-name={MODEL_NAME}",
            f"--dtype={self.description.dtype}",
            f"--tensor-parallel-size={config.tensor_parallel_size}",
            "--enable-scale-out",  # the route that takes and gives token ids
            "--generation-config=vllm",  # otherwise the model's own sampling defaults apply
            "--logprobs-mode=raw_logprobs",
            "--middleware=aligner_vllm.Guard",
            "--worker-extension-cls=aligner_vllm.WorkerExtension",
        ]
        if lora_rank := self.description.lora_rank:
            flags += [
                "--enable-lora",
                f"--max-lora-rank={min(rank for rank in LORA_RANKS if rank >= lora_rank)}",
            ]
        if self.description.takes_nccl:
            flags.append('--weight-transfer-config={"backend": "nccl"}')
        if self.description.returns_routing:
            flags += ["--enable-prefix-caching", *(_ROUTING_ON_GPU if self.gpu_bytes else _ROUTING_ON_CPU)]
        return flags

    def _visible_gpus(self, replica: int) -> str:
        """Our indices count the GPUs that this process sees, which Slurm may have chosen."""
        hardware = self.config.trainer
        size = self.config.tensor_parallel_size
        indices = list(hardware.device_ids or range(hardware.devices))[replica * size : (replica + 1) * size]
        visible = os.environ.get("CUDA_VISIBLE_DEVICES")
        return ",".join(visible.split(",")[index] if visible else str(index) for index in indices)
