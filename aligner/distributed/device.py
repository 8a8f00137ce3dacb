"""Chooses a role's device, precision and threads."""

import ctypes
import os
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass

import torch

from aligner.config.sections import HardwareConfig, TrainingHardwareConfig
from aligner.errors import UserError

MICRO_BATCH_TOKENS = {"cpu": 1024, "cuda": 8192}
CPU_CACHE_BYTES = 2**31
# The parameters of glibc's mallopt, from malloc.h.
_M_MXFAST = 1
_M_TRIM_THRESHOLD = -1
_M_MMAP_MAX = -4
_M_ARENA_MAX = -8


@dataclass(frozen=True)
class ComputeDevice:
    device: torch.device
    dtype: torch.dtype  # of the arithmetic, and of frozen weights
    local_ranks: int = 1  # how many of this role's ranks are on this node

    @property
    def micro_batch_tokens(self) -> int:
        return MICRO_BATCH_TOKENS[self.device.type]

    @property
    def dist_backend(self) -> str:
        """The `backend` argument of torch.distributed."""
        return "gloo" if self.device.type == "cpu" else "cpu:gloo,cuda:nccl"

    @property
    def cache_bytes(self) -> int:
        """Room for the KV cache. It is a share of all memory, not of free memory, which would vary between runs."""
        if self.device.type == "cpu":
            return CPU_CACHE_BYTES
        return torch.cuda.get_device_properties(self.device).total_memory // 8

    def autocast(self) -> torch.autocast:
        return torch.autocast(self.device.type, dtype=torch.bfloat16, enabled=self.dtype == torch.bfloat16)


def all_cores() -> int:
    return len(os.sched_getaffinity(0))


def threads_per_rank(threads: int | None, local_ranks: int) -> int:
    return max(1, (threads or all_cores()) // local_ranks)


def uses_gpu(machine: HardwareConfig) -> bool:
    wants_gpu = machine.accelerator in ("gpu", "cuda") or machine.device_ids is not None
    return machine.accelerator != "cpu" and (wants_gpu or torch.cuda.is_available())


def check_gpus(machine: HardwareConfig, remedy: str = "Ask only for those.") -> None:
    needed = max(_gpu_index(machine, local_rank) for local_rank in range(machine.devices)) + 1
    if uses_gpu(machine) and needed > torch.cuda.device_count():
        raise UserError(
            f"trainer.devices and device_ids need {needed} GPUs, and PyTorch sees {torch.cuda.device_count()}. {remedy}"
        )


def set_up_device(machine: HardwareConfig, local_rank: int, local_ranks: int) -> ComputeDevice:
    """Pick this rank's device, and tune the process for it."""
    torch.set_num_threads(threads_per_rank(machine.threads, local_ranks))
    if not uses_gpu(machine):
        _keep_freed_memory()  # on a GPU rank it would keep the host memory of a load or a save for the whole run
        dtype = torch.bfloat16 if "bf16" in machine.precision else torch.float32
        return ComputeDevice(torch.device("cpu"), dtype, local_ranks)
    device = _set_up_gpu(machine, local_rank)
    if machine.precision == "auto":
        use_bf16 = torch.cuda.is_bf16_supported(including_emulation=False)
    else:
        use_bf16 = "bf16" in machine.precision
    return ComputeDevice(device, torch.bfloat16 if use_bf16 else torch.float32, local_ranks)


def _set_up_gpu(machine: HardwareConfig, local_rank: int) -> torch.device:
    """Make this rank's GPU the current one, and choose its kernels."""
    index = _gpu_index(machine, local_rank)
    if index >= torch.cuda.device_count():
        raise UserError(
            f"trainer.accelerator, trainer.devices and trainer.device_ids={machine.device_ids} ask for GPU "
            f"{index}, and PyTorch sees {torch.cuda.device_count()} GPUs. Ask only for those."
        )
    choose_gpu_kernels(machine)
    torch.cuda.set_device(index)
    return torch.device("cuda", index)


def _gpu_index(machine: HardwareConfig, local_rank: int) -> int:
    if machine.device_ids:
        return machine.device_ids[local_rank]
    is_srun_task = int(os.environ.get("SLURM_STEP_NUM_TASKS", 1)) > 1
    sees_only_its_own = is_srun_task and "SLURM_GPUS_PER_TASK" in os.environ and torch.cuda.device_count() == 1
    return 0 if sees_only_its_own else local_rank


def choose_gpu_kernels(machine: HardwareConfig) -> None:
    # cuDNN's attention builds a plan for each new shape, and nearly every call of ours has a new one.
    torch.backends.cuda.enable_cudnn_sdp(False)
    trains = isinstance(machine, TrainingHardwareConfig)
    if isinstance(machine, TrainingHardwareConfig) and not machine.deterministic:
        return
    os.environ.setdefault("CUBLAS_WORKSPACE_CONFIG", ":4096:8")
    os.environ.setdefault("NVTE_ALLOW_NONDETERMINISTIC_ALGO", "0")
    # With warn_only, attention's backward pass would keep its kernel that is not deterministic.
    torch.use_deterministic_algorithms(True, warn_only=not trains)
    # Otherwise that mode fills every torch.empty, and a model with no weights yet would take its whole size.
    torch.utils.deterministic.fill_uninitialized_memory = False  # type: ignore[attr-defined]


@contextmanager
def working_on(device: torch.device) -> Iterator[None]:
    """For a call on any thread. Each of a server's threads has its own current GPU, which starts as GPU 0."""
    if device.type == "cuda":
        torch.cuda.set_device(device)
    try:
        yield
    except RuntimeError as error:
        operation, is_refusal, _ = str(error).partition(" does not have a deterministic implementation")
        if not is_refusal:
            raise
        raise UserError(
            f"This model uses {operation}, which PyTorch cannot repeat to the bit on this device. Set "
            "trainer.deterministic=false. A resumed run then differs from an unbroken one by rounding."
        ) from None


@contextmanager
def using_threads(count: int) -> Iterator[None]:
    before = torch.get_num_threads()
    torch.set_num_threads(count)
    try:
        yield
    finally:
        torch.set_num_threads(before)


def _keep_freed_memory() -> None:
    """By default glibc returns large blocks to the system at once, so every micro-batch pays for new page faults."""
    with suppress(AttributeError, OSError):  # the C library may not be glibc
        mallopt = ctypes.CDLL(None).mallopt
        mallopt(_M_TRIM_THRESHOLD, -1)
        mallopt(_M_MMAP_MAX, 0)
        mallopt(_M_ARENA_MAX, 1)
        mallopt(_M_MXFAST, 0)  # a small block in a "fast bin" would keep its large free neighbours from merging
