"""RankBackend for a transformers model on one rank. sharded.py overrides what differs on several ranks."""

import threading
from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager
from pathlib import Path

import numpy as np
import torch
from torch import Tensor

from aligner.backends.decoder import GenerationModel
from aligner.backends.device_outputs import DeviceOutputs
from aligner.backends.hf.generation_model import HFGenerationModel
from aligner.backends.hf.loading import unmerged_weights
from aligner.backends.hf.model_runner import ModelRunner
from aligner.backends.hf.training import ModelTrainer
from aligner.backends.hf.weights import ModelWeights
from aligner.backends.interfaces import Loss, Row, StepResult
from aligner.backends.named_tensors import weights_digest
from aligner.backends.spec import ModelSpec
from aligner.distributed.world import World


class HFBackend:
    _runner_class = ModelRunner

    def __init__(self, spec: ModelSpec, world: World) -> None:
        self._spec = spec
        self.world = world
        self._runner = self._runner_class(spec, world)
        self._weights = ModelWeights(self._runner, spec.files, world)
        if spec.training:  # a frozen model is only asked to score
            self._trainer = ModelTrainer(self._runner, spec.training, world)
        self._in_place_generation = HFGenerationModel(
            self._runner.model, world.compute, self._runner.packed, self._runner.micro_batch_tokens
        )
        self._forward_count = 0
        # The adapters must not be turned off while another thread precomputes the first forward pass.
        self._adapters_lock = threading.Lock()

    # ScoringBackend

    def score(self, rows: Sequence[Row]) -> list[np.ndarray]:
        own_outputs = DeviceOutputs(rows)
        with torch.no_grad(), self._runner.compute.autocast():
            for members in self._runner.micro_batches(rows, self._spec.micro_batch_rows):
                own_outputs.add(self._runner.forward(rows, members), members)
                self._forward_count += 1
        outputs = own_outputs.read()
        return [outputs[i] for i in range(len(rows))]

    def score_without_adapters(self, rows: Sequence[Row]) -> list[np.ndarray]:
        assert self._runner.adapters is not None
        with self._adapters_lock, self._runner.adapters.disabled():
            return self.score(rows)

    def digest(self) -> str:
        files = self._spec.files
        if files.purpose == "reward" and files.adapters and files.whole_source == files.source:
            # Stored runs know such a reward model by its weights before the merge.
            return weights_digest(unmerged_weights(files, self.world.compute.dtype), self.world)
        return weights_digest(self.named_weights(), self.world)

    def forward_count(self) -> int:
        return self._forward_count

    # TrainingBackend

    def precompute_first_forward(self, rows: Sequence[Row]) -> dict[int, np.ndarray]:
        with self._adapters_lock:
            outputs = self._trainer.precompute_first_forward(rows)
        self._forward_count += 1
        return outputs

    def train_step(self, rows: Sequence[Row], loss: Loss, lr_factor: float) -> StepResult:
        return self._trainer.step(rows, loss, lr_factor)

    def snapshot(self) -> None:
        self._trainer.snapshot()

    def end_snapshot(self, roll_back: bool) -> None:
        self._trainer.end_snapshot(roll_back)

    def offload_optimizer(self) -> None:
        if self._spec.training and self._spec.training.offload_optimizer:
            self._trainer.optimizer.move_state_to_host()

    # WeightsBackend

    def export(self, folder: Path) -> None:
        self._weights.export(folder)

    def save_weights(self, folder: Path) -> None:
        if self._runner.adapters:
            self._weights.save_adapters(folder)
        else:
            self.export(folder)

    def save_optimizer(self, folder: Path) -> None:
        self._trainer.save_optimizer(folder)
        self.offload_optimizer()

    @torch.no_grad()
    def load(self, weights: Path | None, optimizer: Path | None) -> None:
        self._trainer.drop_precomputed_forward()
        self._weights.load(weights, self._trainer.optimizer.parameters)
        self._trainer.load_optimizer(optimizer)

    def checkpoint_bytes(self, with_optimizer: bool) -> int:
        optimizer = self._trainer.optimizer
        parameter_count = sum(parameter.numel() for parameter in optimizer.parameters.values())
        copies = 1 + optimizer.moments_per_parameter if with_optimizer else 1
        return copies * torch.float32.itemsize * parameter_count

    # GenerationBackend

    def generation_model(self) -> AbstractContextManager[GenerationModel]:
        self.offload_optimizer()
        return self._prepare_generation()

    def named_weights(self) -> Iterator[tuple[str, Tensor]]:
        return self._weights.gathered()

    def stored_weights(self) -> Iterator[tuple[str, Tensor]]:
        return self._weights.as_stored()

    @contextmanager
    def _prepare_generation(self) -> Iterator[GenerationModel]:
        """On one rank the training model generates, so there are no weights to copy and none can go stale."""
        # One autocast block covers all of generation, so that each weight is cast to bf16 only once.
        with torch.no_grad(), self._runner.compute.autocast(), self._in_place_generation.prepared():
            yield self._in_place_generation
