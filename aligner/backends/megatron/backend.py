"""One rank's part of a model that megatron-core runs. It implements `RankBackend` (interfaces.py).

As there, a method marked *collective* communicates between ranks, so every rank must call it.
"""

import math
import threading
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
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
from aligner.backends.megatron.parameter_table import ROUTER_BIAS
from aligner.backends.megatron.pipeline import PipelineRunner
from aligner.backends.megatron.weights import MegatronWeights
from aligner.backends.named_tensors import weights_digest
from aligner.backends.pack_routing import read_counts, sum_tallies
from aligner.backends.spec import ModelSpec
from aligner.distributed.world import World
from aligner.models.architectures import mixture_of

_FORMAT_1_FOLDER = "optimizer"


class MegatronBackend:
    def __init__(self, spec: ModelSpec, world: World) -> None:
        """Collective, because it creates process groups."""
        self._spec = spec
        self.world = world
        groups = build_groups(spec.layout, world)
        self._groups = groups
        model = build_model(spec, world.compute, groups)
        self._pipeline = PipelineRunner(spec, world, groups, model)
        self._weights = MegatronWeights(spec, model, groups, world)
        self._mixture = mixture_of(spec.files.config)
        # On one rank, a second thread may precompute the first forward pass. The adapters' switch and the dispatcher
        # of tokens to experts have one state for both.
        self._forward_lock = threading.RLock()
        self._forward_count = 0
        self._snapshot: RankSnapshot | None = None
        if spec.training:
            self._optimizer = DistributedOptimizer(model, groups, spec.training, spec.files.purpose == "critic")
            self._pipeline.wait_for_weights = self._optimizer.wait_for_weights

    # Scoring

    @torch.no_grad()
    def score(self, rows: Sequence[Row]) -> list[np.ndarray]:
        """Collective."""
        micro_batches = self._pipeline.micro_batches(rows, self._spec.micro_batch_rows, pairs=False)
        with self._forward_lock:
            outputs = self._pipeline.forward(rows, micro_batches)
        self._forward_count += len(micro_batches)
        return [outputs[i] for i in range(len(rows))]

    def score_without_adapters(self, rows: Sequence[Row]) -> list[np.ndarray]:
        """Collective."""
        assert self._weights.adapters is not None
        with self._forward_lock, self._weights.adapters.disabled():
            return self.score(rows)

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
        with self._forward_lock:
            return self._pipeline.precompute(rows, self._training_micro_batches(rows)[0])

    @torch.enable_grad()
    def train_step(self, rows: Sequence[Row], loss: Loss, lr_factor: float) -> StepResult:
        """Collective."""
        self._optimizer.zero_grad()
        result = self._pipeline.forward_backward(rows, self._training_micro_batches(rows), loss, self._optimizer.ddp)
        # A replica's tensor- and context-parallel ranks all have its loss.
        own_loss = result.loss * (self._groups.tp.rank() == 0 and self._groups.cp.rank() == 0)
        own_counts = sum_tallies(result.tallies, self._mixture, own_loss.device)
        totals = torch.cat([self._optimizer.own_squared_norm().to(own_loss.device)[None], own_loss[None], own_counts])
        dist.all_reduce(totals, group=self._groups.intra_dist_opt)
        outputs, (squared_norm, total_loss, *counts) = result.outputs.read_with(totals)
        grad_norm = math.sqrt(squared_norm)
        check_finite(total_loss, grad_norm)
        self._optimizer.step(grad_norm, lr_factor)
        outputs = self._pipeline.from_last_stage(outputs)
        routing = read_counts(counts, self._mixture)
        return StepResult(total_loss, grad_norm, [outputs[i] for i in range(len(rows))], routing)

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
        self._pipeline.wait_for_weights()
        self._weights.export(folder)

    def save_weights(self, folder: Path) -> None:
        """Collective."""
        self._pipeline.wait_for_weights()
        self._weights.save(folder)

    def save_optimizer(self, folder: Path) -> None:
        """Collective."""
        save_state(self._optimizer, self._weights.trained, folder, self.world)
        self.offload_optimizer()

    def load(self, weights: Path | None, optimizer: Path | None) -> None:
        """Collective."""
        self._pipeline.drop_precomputed()
        self._weights.load(weights)
        self._optimizer.reset()
        if optimizer and (optimizer / _FORMAT_1_FOLDER).exists():
            self._optimizer.load_format_1(optimizer / _FORMAT_1_FOLDER)
        elif optimizer:
            load_state(self._optimizer, self._weights.trained, optimizer)

    def checkpoint_bytes(self, with_optimizer: bool) -> int:
        saved = self._weights.trained if self._weights.adapters else self._weights.base
        size = sum(weight.nbytes for weight in saved.placeholders.values())
        if with_optimizer:
            trained = sum(math.prod(shape) for shape in self._weights.trained.shapes.values())
            size += trained * torch.float32.itemsize * len(self._optimizer.state_kinds)
        return size

    # Generation

    @contextmanager
    def generation_model(self) -> Iterator[GenerationModel]:
        """Collective."""
        self.offload_optimizer()
        self._pipeline.wait_for_weights()
        adapters = self._weights.adapters
        if adapters and self.world.compute.dtype != torch.float32:
            # Merged into a bf16 weight, a small update would be rounded away.
            weights = self._weights.base.gather()
            updates = adapters.updates()
        else:
            weights = self._weights.gathered()
            updates = {}
        with self._generation_replica.loaded_with(weights, updates) as model:
            yield model

    def named_weights(self) -> Iterator[tuple[str, Tensor]]:
        """Collective."""
        self._pipeline.wait_for_weights()
        return ((name, weight) for name, weight in self._weights.gathered() if not name.endswith(ROUTER_BIAS))

    def stored_weights(self) -> Iterator[tuple[str, Tensor]]:
        """Collective."""
        self._pipeline.wait_for_weights()
        return self._weights.as_stored()

    @cached_property
    def _generation_replica(self) -> GenerationReplica:
        """Collective at its first use, when it may create a process group."""
        return GenerationReplica(self._spec, self.world)
