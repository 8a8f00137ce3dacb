"""One rank's part of a model that megatron-core runs. It implements `RankBackend` (interfaces.py).

As there, a method marked *collective* communicates between ranks, so every rank must call it.
"""

import math
from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager
from functools import cached_property
from pathlib import Path

import numpy as np
import torch
import torch.distributed as dist
from torch import Tensor

from aligner.backends.decoder import GenerationModel
from aligner.backends.hf.generation_replica import GenerationReplica
from aligner.backends.interfaces import Loss, Row, StepResult, check_finite
from aligner.backends.megatron.groups import build_groups
from aligner.backends.megatron.model import build_model
from aligner.backends.megatron.optimizer import DistributedOptimizer, RankSnapshot
from aligner.backends.megatron.optimizer_files import load_state, save_state
from aligner.backends.megatron.pipeline import PipelineRunner
from aligner.backends.megatron.weight_map import WeightMap
from aligner.backends.named_tensors import help_to_gather, placeholder, weights_digest
from aligner.backends.spec import ModelSpec
from aligner.distributed.world import World
from aligner.models.export_files import ExportFiles
from aligner.models.peft_folder import classifier_name
from aligner.tensor_files import stream_tensors

_FORMAT_1_FOLDER = "optimizer"


class MegatronBackend:
    def __init__(self, spec: ModelSpec, world: World) -> None:
        """Collective, because it creates process groups."""
        self._spec = spec
        self.world = world
        groups = build_groups(spec.layout, world)
        self._groups = groups
        model = build_model(spec, world.compute, groups)
        self._pipeline = PipelineRunner(spec, world.compute, groups, model)
        self._weights = WeightMap(spec.files, model, groups)
        self._load_initial_weights()
        self._forward_count = 0
        self._snapshot: RankSnapshot | None = None
        if spec.training:
            self._optimizer = DistributedOptimizer(model, groups, spec.training, spec.files.purpose == "critic")
            self._pipeline.wait_for_weights = self._optimizer.wait_for_weights
        if spec.training and world.rank == 0:
            self._export_files = ExportFiles(spec.files)

    # Scoring

    @torch.no_grad()
    def score(self, rows: Sequence[Row]) -> list[np.ndarray]:
        """Collective."""
        micro_batches = self._pipeline.micro_batches(rows, self._spec.micro_batch_rows, pairs=False)
        outputs = self._pipeline.forward(rows, micro_batches)
        self._forward_count += len(micro_batches)
        return [outputs[i] for i in range(len(rows))]

    def score_without_adapters(self, rows: Sequence[Row]) -> list[np.ndarray]:
        raise TypeError("the megatron back end has no adapters")

    def digest(self) -> str:
        """Collective."""
        return weights_digest(self.named_weights(), self.world)

    def forward_count(self) -> int:
        return self._forward_count

    # Training

    @torch.enable_grad()
    def precompute_first_forward(self, rows: Sequence[Row]) -> dict[int, np.ndarray]:
        """Collective."""
        self._forward_count += 1
        return self._pipeline.precompute(rows, self._training_micro_batches(rows)[0])

    @torch.enable_grad()
    def train_step(self, rows: Sequence[Row], loss: Loss, lr_factor: float) -> StepResult:
        """Collective."""
        self._optimizer.zero_grad()
        result = self._pipeline.forward_backward(rows, self._training_micro_batches(rows), loss, self._optimizer.ddp)
        # A replica's tensor- and context-parallel ranks all have its loss.
        own_loss = result.loss * (self._groups.tp.rank() == 0 and self._groups.cp.rank() == 0)
        totals = torch.stack([self._optimizer.own_squared_norm().to(own_loss.device), own_loss])
        dist.all_reduce(totals, group=self._groups.intra_dist_opt)
        outputs, (squared_norm, total_loss) = result.outputs.read_with(*totals)
        grad_norm = math.sqrt(squared_norm)
        check_finite(total_loss, grad_norm)
        self._optimizer.step(grad_norm, lr_factor)
        outputs = self._pipeline.from_last_stage(outputs)
        return StepResult(total_loss, grad_norm, [outputs[i] for i in range(len(rows))])

    def _training_micro_batches(self, rows: Sequence[Row]) -> list[list[int]]:
        training = self._spec.training
        assert training is not None
        return self._pipeline.micro_batches(rows, training.micro_batch_rows, training.pairs)

    def snapshot(self) -> None:
        """Collective."""
        self._snapshot = self._optimizer.snapshot()

    def end_snapshot(self, roll_back: bool) -> None:
        """Collective."""
        snapshot = self._snapshot
        self._snapshot = None
        if roll_back:
            assert snapshot is not None
            self._pipeline.drop_precomputed()
            self._optimizer.restore(snapshot)

    def offload_optimizer(self) -> None:
        """Collective."""
        if self._spec.training and self._spec.training.offload_optimizer:
            self._optimizer.offload()

    # Weights

    def export(self, folder: Path) -> None:
        """Collective."""
        if self.world.rank == 0:
            dtype = self.world.compute.dtype
            placeholders = {name: placeholder(shape, dtype) for name, shape in self._weights.shapes.items()}
            stream_tensors(self.named_weights(), placeholders, folder, "model")
            files = self._spec.files
            architecture = None if files.purpose == "policy" else classifier_name(files.config)
            self._export_files.write(folder, architecture, dtype)
        else:
            help_to_gather(self.named_weights())
        self.world.barrier()

    def save_weights(self, folder: Path) -> None:
        """Collective."""
        self.export(folder)

    def save_optimizer(self, folder: Path) -> None:
        """Collective."""
        save_state(self._optimizer, self._weights, folder, self.world)
        self.offload_optimizer()

    def load(self, weights: Path | None, optimizer: Path | None) -> None:
        """Collective."""
        self._pipeline.drop_precomputed()
        if weights:
            self._weights.load(str(weights), zero_head=False)
        else:
            self._load_initial_weights()
        self._optimizer.reset()
        if optimizer and (optimizer / _FORMAT_1_FOLDER).exists():
            self._optimizer.load_format_1(optimizer / _FORMAT_1_FOLDER)
        elif optimizer:
            load_state(self._optimizer, self._weights, optimizer)

    def checkpoint_bytes(self, with_optimizer: bool) -> int:
        bytes_per_parameter = self.world.compute.dtype.itemsize
        if with_optimizer:
            bytes_per_parameter += torch.float32.itemsize * len(self._optimizer.state_kinds)
        return bytes_per_parameter * sum(math.prod(shape) for shape in self._weights.shapes.values())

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
        self._pipeline.wait_for_weights()
        return self._weights.gather()

    def stored_weights(self) -> Iterator[tuple[str, Tensor]]:
        """Collective."""
        return self.named_weights()

    @cached_property
    def _generation_replica(self) -> GenerationReplica:
        """Collective at its first use, when it may create a process group."""
        return GenerationReplica(self._spec, self.world)
