"""One rank's part of a model that megatron-core runs. It implements `RankBackend` (interfaces.py).

As there, a method marked *collective* communicates between ranks, so every rank must call it with the same arguments.
"""

from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager
from functools import cached_property
from pathlib import Path

import numpy as np
import torch
from torch import Tensor

from aligner.backends.decoder import GenerationModel
from aligner.backends.hf.generation_replica import GenerationReplica
from aligner.backends.interfaces import Loss, Row, StepResult
from aligner.backends.megatron.groups import build_groups
from aligner.backends.megatron.model import build_model
from aligner.backends.megatron.optimizer import DistributedOptimizer, RankSnapshot
from aligner.backends.megatron.pipeline import PipelineRunner
from aligner.backends.megatron.weight_map import WeightMap
from aligner.backends.named_tensors import weights_digest
from aligner.backends.spec import ModelSpec
from aligner.distributed.world import World
from aligner.models.export_files import ExportFiles
from aligner.models.peft_folder import classifier_name
from aligner.tensor_files import write_tensors

_OPTIMIZER_FOLDER = "optimizer"


class MegatronBackend:
    def __init__(self, spec: ModelSpec, world: World) -> None:
        """Collective, because it creates process groups."""
        self._spec = spec
        self._world = world
        groups = build_groups(spec.layout, world)
        model = build_model(spec, world.compute, groups)
        self._pipeline = PipelineRunner(spec, world, groups, model)
        self._weights = WeightMap(spec.files, model, groups)
        self._load_initial_weights()
        self._forward_count = 0
        self._snapshot: RankSnapshot | None = None
        if spec.training:
            self._optimizer = DistributedOptimizer(model, groups, spec.training, spec.files.purpose == "critic")
        if spec.training and world.rank == 0:
            self._export_files = ExportFiles(spec.files)

    # Scoring

    @torch.no_grad()
    def score(self, rows: Sequence[Row]) -> list[np.ndarray]:
        """Collective."""
        micro_batches = self._pipeline.local_micro_batches(rows, self._spec.micro_batch_rows, pairs=False)
        result = self._pipeline.forward(rows, micro_batches)
        self._forward_count += len(micro_batches)
        return result.in_row_order()

    def score_without_adapters(self, rows: Sequence[Row]) -> list[np.ndarray]:
        raise TypeError("the megatron back end has no adapters")

    def digest(self) -> str:
        """Collective."""
        return weights_digest(self.named_weights(), self._world)

    def forward_count(self) -> int:
        return self._forward_count

    # Training

    def precompute_first_forward(self, rows: Sequence[Row]) -> dict[int, np.ndarray]:
        return {}  # megatron-core's schedule decides the order of forward and backward passes

    @torch.enable_grad()
    def train_step(self, rows: Sequence[Row], loss: Loss, lr_factor: float) -> StepResult:
        """Collective."""
        training = self._spec.training
        assert training is not None
        self._optimizer.zero_grad()
        micro_batches = self._pipeline.local_micro_batches(rows, training.micro_batch_rows, training.pairs)
        result = self._pipeline.forward_backward(rows, micro_batches, loss, self._optimizer.ddp)
        grad_norm = self._optimizer.step(result.loss, lr_factor)
        return StepResult(result.loss, grad_norm, result.in_row_order())

    def snapshot(self) -> None:
        """Collective."""
        self._snapshot = self._optimizer.snapshot()

    def end_snapshot(self, roll_back: bool) -> None:
        """Collective."""
        snapshot = self._snapshot
        self._snapshot = None
        if roll_back:
            assert snapshot is not None
            self._optimizer.restore(snapshot)

    def offload_optimizer(self) -> None:
        """Collective."""
        if self._spec.training and self._spec.training.offload_optimizer:
            self._optimizer.offload()

    # Weights

    def export(self, folder: Path) -> None:
        """Collective."""
        write_tensors(self.named_weights(), folder, "model", is_writer=self._world.rank == 0)
        if self._world.rank == 0:
            files = self._spec.files
            architecture = None if files.purpose == "policy" else classifier_name(files.config)
            self._export_files.write(folder, architecture, self._world.compute.dtype)
        self._world.barrier()

    def save_weights(self, folder: Path) -> None:
        """Collective."""
        self.export(folder)

    def save_optimizer(self, folder: Path) -> None:
        """Collective."""
        self._optimizer.save(folder / _OPTIMIZER_FOLDER)
        self.offload_optimizer()
        self._world.barrier()

    def load(self, weights: Path | None, optimizer: Path | None) -> None:
        """Collective."""
        if weights:
            self._weights.load(str(weights), zero_head=False)
        else:
            self._load_initial_weights()
        self._optimizer.reset()
        if optimizer:
            self._optimizer.load(optimizer / _OPTIMIZER_FOLDER)

    def checkpoint_bytes(self, with_optimizer: bool) -> int:
        bytes_per_parameter = self._world.compute.dtype.itemsize
        if with_optimizer:
            bytes_per_parameter += 12 if self._optimizer.is_adam else 4  # float32 weights, and Adam's two moments
        return self._weights.parameter_count * bytes_per_parameter

    def _load_initial_weights(self) -> None:
        """A critic that starts from a causal language model gets a head of zeros."""
        files = self._spec.files
        self._weights.load(files.source, zero_head=files.purpose == "critic" and not files.is_classifier)

    # Generation

    def generation_model(self) -> AbstractContextManager[GenerationModel]:
        """Collective."""
        self.offload_optimizer()
        return self._generation_replica.loaded_with(self.named_weights())

    def named_weights(self) -> Iterator[tuple[str, Tensor]]:
        """Collective."""
        return self._weights.gather()

    def stored_weights(self) -> Iterator[tuple[str, Tensor]]:
        """Collective."""
        return self.named_weights()

    @cached_property
    def _generation_replica(self) -> GenerationReplica:
        """Collective at its first use, when it may create a process group."""
        return GenerationReplica(self._spec, self._world)
