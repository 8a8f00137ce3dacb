"""Loads, gathers and exports the weights of one rank's part of a model, which may have LoRA adapters."""

from collections.abc import Iterator
from dataclasses import replace
from itertools import chain
from pathlib import Path

import torch
from megatron.core.process_groups_config import ProcessGroupCollection
from torch import Tensor

from aligner.backends.megatron.lora import MegatronAdapters
from aligner.backends.megatron.model import MegatronModel
from aligner.backends.megatron.parameter_table import ROUTER_BIAS, ROUTER_WEIGHT, SCORE_WEIGHT, parameter_mappings
from aligner.backends.megatron.stored_model import StoredModel
from aligner.backends.megatron.weight_map import WeightMap
from aligner.backends.named_tensors import help_to_gather, placeholder
from aligner.backends.spec import ModelSpec
from aligner.distributed.world import World
from aligner.models.export_files import ExportFiles
from aligner.models.peft_folder import classifier_name
from aligner.tensor_files import stream_tensors


class MegatronWeights:
    def __init__(self, spec: ModelSpec, model: MegatronModel, groups: ProcessGroupCollection, world: World) -> None:
        """Loads the initial weights, adds any adapters, and marks the parameters that train."""
        self._files = spec.files
        self._world = world
        self._stored = StoredModel(spec.files)
        training = spec.training
        has_adapters = training is not None and training.lora is not None
        mappings = list(parameter_mappings(spec.files, groups.tp.size(), groups.pp.size()))
        if has_adapters and spec.files.purpose == "critic":  # its head trains in float32, as the adapters do
            mappings[-1] = replace(mappings[-1], float32=True)
            if model.post_process:
                model.output_layer.float()
        self.base = WeightMap(mappings, model, groups, world.compute)
        assert len(self.base.parameters) == len(list(model.parameters())), "some parameters have no mapping"
        self._load_base(folder=None)

        self.adapters = MegatronAdapters(spec, model, self.base, groups, world.compute) if has_adapters else None
        if self.adapters:
            self.trained = self.adapters.weights
        else:
            frozen = (ROUTER_BIAS, ROUTER_WEIGHT) if training and training.freeze_router else (ROUTER_BIAS,)
            trained = [mapping for mapping in mappings if training and not any(map(mapping.holds, frozen))]
            self.trained = WeightMap(trained, model, groups, world.compute)
        for parameter in self.trained.parameters.values():
            parameter.requires_grad_(True)

        self._unloaded_weights: dict[str, Tensor] = {}
        if training and world.rank == 0:
            self._export_files = ExportFiles(spec.files)
            if spec.files.purpose == "policy":
                self._unloaded_weights = self._stored.prediction_layers()

    def load(self, folder: Path | None) -> None:
        """Read what `save` wrote. Without a folder, what trains goes back to its initial weights."""
        if self.adapters:
            self.adapters.load(folder)
        else:
            self._load_base(folder)

    def gathered(self) -> Iterator[tuple[str, Tensor]]:
        """Collective. Each whole weight in turn, with any adapter merged into it. A router's bias is among them."""
        return self.adapters.merged_into(self.base.gather()) if self.adapters else self.base.gather()

    def as_stored(self) -> Iterator[tuple[str, Tensor]]:
        """Collective. Only rank 0's are as on disk."""
        if self._world.rank > 0:
            return self.gathered()
        return chain(self._stored.as_stored(self.gathered()), self._unloaded_weights.items())

    def export(self, folder: Path) -> None:
        """Collective."""
        if self._world.rank == 0:
            placeholders = self.base.placeholders
            if self.adapters:
                placeholders = {name: placeholder(weight.shape) for name, weight in placeholders.items()}
            stored_placeholders = dict(self._stored.as_stored(placeholders.items())) | self._unloaded_weights
            stream_tensors(self.as_stored(), stored_placeholders, folder, "model")
            architecture = None if self._files.purpose == "policy" else classifier_name(self._files.config)
            dtype = torch.float32 if self.adapters else self._world.compute.dtype
            self._export_files.write(folder, architecture, dtype)
        else:
            help_to_gather(self.gathered())
        if self.adapters:
            self.save(folder / "adapter")
        self._world.barrier()

    def save(self, folder: Path) -> None:
        """Collective. The same as `export`, or with LoRA only the adapters."""
        if self.adapters is None:
            self.export(folder)
        elif self._world.rank == 0:
            self.adapters.files.write(self.trained.gather(), folder)
        else:
            help_to_gather(self.trained.gather())

    def _load_base(self, folder: Path | None) -> None:
        """A critic that starts from a causal language model gets a head of zeros."""
        shapes = self.base.shapes
        zeros = {}
        if folder is None and self._files.purpose == "critic" and not self._files.is_classifier:
            zeros[SCORE_WEIGHT] = torch.zeros(shapes.pop(SCORE_WEIGHT))
        self.base.load(self._stored.open(str(folder) if folder else self._files.source, shapes) | zeros)
