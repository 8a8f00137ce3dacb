"""How the policy's weights get to the replicas, and the first way to do it: through files."""

import shutil
import threading
import uuid
from abc import ABC, abstractmethod
from collections.abc import Callable
from pathlib import Path
from typing import Protocol

import torch
from torch import Tensor

from aligner.backends.collective import CollectiveBackend
from aligner.files import cannot_write
from aligner.generation.vllm.description import MODEL_NAME
from aligner.generation.vllm.replica import Replica
from aligner.storage.full_disk import SpaceWait, check_space
from aligner.tensor_files import NamedTensors, write_tensors

CHUNK_BYTES = 2**27  # about as much of the weights as the actor holds at a time, apart from its own share


class SentWeights(ABC):
    """One version of the weights, which has left the trainer. It is kept for as long as anything holds it."""

    can_load_again = True  # whether a replica that is restarted can still get them

    def __init__(self, label: str) -> None:
        self.label = label
        self.send_seconds = 0.0
        self.load_seconds = 0.0  # on the slowest replica
        self._holders = 1
        self._lock = threading.Lock()

    def reach(self, replica: Replica) -> bool:
        return True

    @abstractmethod
    async def load(self, replica: Replica) -> None:
        """The replica has no request under way."""

    def hold(self) -> None:
        with self._lock:
            self._holders += 1

    def release(self) -> None:
        with self._lock:
            self._holders -= 1
            if not self._holders:
                self._discard()

    @abstractmethod
    def _discard(self) -> None: ...


class WeightTransfer(Protocol):
    needs_idle_replicas: bool

    def send(self, label: str) -> SentWeights:
        """Called on the actor's main thread. The policy's weights may change once it returns."""

    def close(self) -> None: ...


class FileTransfer:
    """The trainer writes a version and goes on. Each replica loads it when it has finished with the one before."""

    needs_idle_replicas = False

    def __init__(self, policy: CollectiveBackend, folder: Path, dtype: torch.dtype | None, space: SpaceWait) -> None:
        """`dtype` is that of the replicas, or None to send only LoRA's adapter. `folder` is this transfer's own."""
        self._policy = policy
        self._folder = folder
        self._dtype = dtype
        self._space = space

    def send(self, label: str) -> SentWeights:
        folder = self._folder / label
        self._space.retry(self._write, folder)
        return _WeightFiles(label, folder) if self._dtype else _AdapterFiles(label, folder)

    def close(self) -> None:
        shutil.rmtree(self._folder, ignore_errors=True)

    def _write(self, folder: Path) -> None:
        """Nothing is flushed to the disk, as a resume never reads these files."""
        try:
            folder.mkdir(parents=True)
            if self._dtype is None:
                check_space(folder, self._policy.checkpoint_bytes(with_optimizer=False), "the generator's adapter")
                self._policy.save_weights(folder)
            else:
                send_in(self._dtype, self._policy, lambda each: write_tensors(each, folder, "model", CHUNK_BYTES))
        except BaseException as error:
            shutil.rmtree(folder, ignore_errors=True)
            raise cannot_write(folder, error) if isinstance(error, OSError) else error from None


def fresh_folder(parent: Path) -> Path:
    """An empty folder with a new name, in `parent`. What earlier launches left there is deleted."""
    shutil.rmtree(parent, ignore_errors=True)
    folder = parent / uuid.uuid4().hex[:8]
    try:
        folder.mkdir(parents=True)
    except OSError as error:
        raise cannot_write(folder, error) from None
    return folder


def send_in(dtype: torch.dtype, policy: CollectiveBackend, send: Callable[[NamedTensors], None]) -> None:
    """Call `send` with the policy's weights in that precision. Biases, norms and scalars keep theirs, being small."""

    def cast(weight: Tensor) -> Tensor:
        return weight.to(dtype) if weight.ndim > 1 and weight.is_floating_point() else weight

    policy.stream_weights(lambda weights: send((name, cast(weight)) for name, weight in weights))


class _WeightFiles(SentWeights):
    def __init__(self, label: str, folder: Path) -> None:
        super().__init__(label)
        self._folder = folder

    async def load(self, replica: Replica) -> None:
        await replica.check_sees(self._folder)
        await replica.call_workers("aligner_reload_weights", weights_path=str(self._folder))

    def _discard(self) -> None:
        shutil.rmtree(self._folder, ignore_errors=True)


class _AdapterFiles(_WeightFiles):
    async def load(self, replica: Replica) -> None:
        await replica.check_sees(self._folder)
        if replica.model != MODEL_NAME:
            await replica.call("/v1/unload_lora_adapter", {"lora_name": replica.model})
        await replica.call("/v1/load_lora_adapter", {"lora_name": self.label, "lora_path": str(self._folder)})
        replica.model = self.label
