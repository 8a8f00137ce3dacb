"""The generator's keys. Their defaults and meanings are in examples/conf/vllm_generator.yaml."""

import os
import re
import shlex
from dataclasses import dataclass
from typing import Annotated, ClassVar, Literal

from pydantic import Field

from aligner.config.sections import ExpManagerConfig, HardwareConfig, PretrainedConfig
from aligner.config.value_checks import KeyConflict
from aligner.config.value_types import Count, Host, Natural, PortOrAny, Purpose, Seconds, Text

WeightTransferName = Literal["files", "nccl"]
DEFAULT_PROGRAM = "vllm"
LORA_RANKS = (1, 8, 16, 32, 64, 128, 256, 320, 512)  # the limits that vLLM can be started with
CPU_CACHE_BYTES = 2**31  # of each replica's KV cache
_LOGPROBS = "The log-probs would not be the policy's."
_OWN_ADDRESS = "Use inference.host and inference.port."
_OWN_ROUTES = "The actor and the token need the generator's plain HTTP routes."
_OWN_FLAG = "The generator needs its own value."
# The flags of `vllm serve` that `args` may not hold, each with its reason or remedy.
_RESERVED_FLAGS = {
    "--host": _OWN_ADDRESS,
    "--port": _OWN_ADDRESS,
    "--uds": _OWN_ADDRESS,
    **dict.fromkeys(["--grpc", "--grpc-port", "--headless", "--ssl-keyfile", "--ssl-certfile"], _OWN_ROUTES),
    "--config": "Put that file's flags in args, where they are checked.",
    "--hf-overrides": "vLLM must compute the policy's own architecture. Edit the model's config.json.",
    "--api-key": "Set ALIGNER_TOKEN, which guards every route.",
    "--model": "Use pretrained_checkpoint.restore_from_path.",
    "--dtype": "Use trainer.precision.",
    "--tensor-parallel-size": "Use tensor_parallel_size.",
    "-tp": "Use tensor_parallel_size.",
    "--data-parallel-size": "Raise trainer.devices for more replicas.",
    "-dp": "Raise trainer.devices for more replicas.",
    "--max-lora-rank": "Use lora_rank.",
    "--enable-return-routed-experts": "Use return_routing.",
    "--weight-transfer-config": "Use weight_transfer.",
    "--logprobs-mode": _LOGPROBS,
    **dict.fromkeys(["--speculative-config", "-sc", "--spec-method", "--spec-model", "--spec-tokens"], _LOGPROBS),
    "--enable-batch-sharded-sampling": _LOGPROBS,
    "--generation-config": "The actor's sampling_params apply.",
    "--override-generation-config": "The actor's sampling_params apply.",
    "--served-model-name": _OWN_FLAG,
    "--worker-extension-cls": _OWN_FLAG,
    "--middleware": _OWN_FLAG,
    "--api-server-count": _OWN_FLAG,
    "-asc": _OWN_FLAG,
    "--load-format": _OWN_FLAG,
}


@dataclass(frozen=True)
class GeneratorAddressConfig:
    """`inference`."""

    host: Host
    port: PortOrAny


@dataclass(frozen=True)
class GeneratorModelConfig:
    """`model`."""

    encoder_seq_length: Count | None


@dataclass(frozen=True)
class GeneratorConfig:
    """The config of `aligner serve-generator`, and `generator` in that of `aligner run`."""

    DEFAULTS_FILE: ClassVar[str] = "vllm_generator"
    ROLE: ClassVar[str] = "generator"
    MODEL_PURPOSE: ClassVar[Purpose] = "policy"

    pretrained_checkpoint: PretrainedConfig
    command: Annotated[list[Text], Field(min_length=1, description="a list that starts with a program")] | Text
    args: list[Text | int | float] | Text
    tensor_parallel_size: Count
    lora_rank: Annotated[int, Field(ge=0, le=LORA_RANKS[-1], description=f"a rank up to {LORA_RANKS[-1]}")] | None
    return_routing: bool
    weight_transfer: WeightTransferName
    shares_gpus: bool | None
    max_restarts: Natural
    startup_seconds: Seconds
    shutdown_seconds: Seconds
    trainer: HardwareConfig
    inference: GeneratorAddressConfig
    exp_manager: ExpManagerConfig
    model: GeneratorModelConfig

    def __post_init__(self) -> None:
        if self.trainer.devices % self.tensor_parallel_size:
            raise KeyConflict(
                f"tensor_parallel_size={self.tensor_parallel_size} does not divide trainer.devices="
                f"{self.trainer.devices}. Set that to {self.tensor_parallel_size}, or a multiple of it."
            )
        if self.inference.port + self.replicas > 65536:
            raise KeyConflict(f"inference.port={self.inference.port} leaves no ports for {self.replicas} replicas.")
        if self.weight_transfer == "nccl" and self.shares_gpus:
            raise KeyConflict(
                "weight_transfer=nccl cannot send weights within one GPU, and the generator shares its GPUs. Set it "
                "to files, or give the generator GPUs of its own."
            )
        for argument in self.arguments:
            flag = re.split(r"[=.]", argument)[0].replace("_", "-")
            if flag in _RESERVED_FLAGS:
                raise KeyConflict(f"args may not hold {flag}. {_RESERVED_FLAGS[flag]}")

    @property
    def replicas(self) -> int:
        """On each node. Each is a vLLM server with a port of its own."""
        return self.trainer.devices // self.tensor_parallel_size

    @property
    def program(self) -> list[str]:
        first, *rest = [self.command] if isinstance(self.command, str) else self.command
        return [os.path.expanduser(first), *rest]

    @property
    def arguments(self) -> list[str]:
        if not isinstance(self.args, str):
            return [str(argument) for argument in self.args]
        try:
            return shlex.split(self.args)
        except ValueError as error:
            raise KeyConflict(f"args={self.args}: {error}.") from None
