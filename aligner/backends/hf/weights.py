"""Gathers, exports and restores the weights of a model that may be sharded, and may have LoRA adapters."""

from collections.abc import Iterator
from pathlib import Path

import torch
from torch import Tensor

from aligner.backends.hf.loading import load_model
from aligner.backends.hf.model_runner import ModelRunner
from aligner.backends.hf.model_writer import ModelWriter
from aligner.backends.hf.optimizer import local_shard
from aligner.backends.named_tensors import help_to_gather
from aligner.distributed.world import World
from aligner.models.model_files import ModelFiles


class ModelWeights:
    def __init__(self, runner: ModelRunner, files: ModelFiles, world: World) -> None:
        self._runner = runner
        self._model = runner.model
        self._adapters = runner.adapters
        self._files = files
        self._world = world
        trains = any(parameter.requires_grad for parameter in self._model.parameters())
        self._writer = ModelWriter(self._model, files) if trains and world.rank == 0 else None

    def gathered(self) -> Iterator[tuple[str, Tensor]]:
        """Collective. Each whole weight in turn, with any adapter merged into it."""
        gather = self._runner.gather
        if self._adapters:
            return self._adapters.merged_weights(gather)
        return ((name, gather(parameter.detach())) for name, parameter in self._model.named_parameters())

    def as_stored(self) -> Iterator[tuple[str, Tensor]]:
        """Collective. Only rank 0's have their names on disk."""
        return self._writer.stream(self.gathered()) if self._writer else self.gathered()

    def export(self, folder: Path) -> None:
        """Collective. Every rank helps to gather the weights, and rank 0 writes them as they arrive."""
        if self._writer:
            self._writer.write(self.gathered(), folder)
        else:
            assert self._world.rank > 0, "only a model that trains is exported"
            help_to_gather(self.gathered())
        if self._adapters:
            self.save_adapters(folder / "adapter")
        self._world.barrier()

    def save_adapters(self, folder: Path) -> None:
        assert self._adapters is not None
        self._adapters.save(folder, self._runner.gather, is_writer=self._world.rank == 0)

    def load(self, folder: Path | None, parameters: dict[str, Tensor]) -> None:
        """Restore `parameters`, which are those that train. Without a folder, they go back to their initial values."""
        weights = self._read(folder)
        for name, parameter in parameters.items():
            local_shard(parameter).copy_(local_shard(self._runner.shard(weights[name], like=parameter)))

    def _read(self, folder: Path | None) -> dict[str, Tensor]:
        if self._adapters:
            return self._adapters.read(folder)
        # from_pretrained knows how each architecture's weights are named and fused on disk.
        source = str(folder) if folder else None
        saved_model = load_model(self._files, torch.float32, attention=None, source=source, place=self._runner.place)
        return dict(saved_model.named_parameters())
