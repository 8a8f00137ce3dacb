"""Writes a model in the form of its source, so that it loads wherever the source does."""

import re
from collections.abc import Collection, Iterator
from itertools import groupby
from pathlib import Path

import torch
from torch import Tensor
from transformers import PreTrainedModel
from transformers.core_model_loading import revert_weight_conversion

from aligner.backends.named_tensors import placeholder
from aligner.models.export_files import ExportFiles
from aligner.models.model_files import ModelFiles
from aligner.models.repository import map_model_weights
from aligner.tensor_files import NamedTensors, stream_tensors

_MAX_FILE_BYTES = 50 * 10**9  # as in save_pretrained


class ModelWriter:
    """It reads what it needs of the source at once, because that folder may be deleted or replaced during the run."""

    def __init__(self, model: PreTrainedModel, files: ModelFiles) -> None:
        self._model = model
        self._files = files
        self._export_files = ExportFiles(files)
        source = map_model_weights(files.source) if files.purpose == "policy" else {}
        self._source_names = set(source)
        placeholders = {name: placeholder(weight.shape) for name, weight in _parameters(model).items()}
        own_names = {name for name, _ in self._converted(placeholders.items())}
        self._prefix = _prefix_in_source(own_names, source)
        # A policy's export keeps what was never loaded, such as a vision tower or layers for multi-token prediction.
        unloaded = self._unloaded_names({self._prefix + name for name in own_names})
        self._first_names = _first_names_of_tied(model)
        tied = self._tied_copies(placeholders)
        self._unloaded_weights = {name: source[name].clone() for name in unloaded if name not in tied}
        self._stored_placeholders = dict(self._with_tied_copies(placeholders.items()))

    def write(self, weights: NamedTensors, folder: Path) -> None:
        """`weights` are the model's parameters, in float32. A tied one is there under its first name alone."""
        model = self._model
        stream_tensors(self._with_tied_copies(weights), self._stored_placeholders, folder, "model", _MAX_FILE_BYTES)
        keeps_architecture = self._files.purpose == "policy" and self._files.is_multimodal
        architecture = None if keeps_architecture else type(model).__name__
        quantized = getattr(model.config, "quantization_config", None) is not None
        self._export_files.write(folder, architecture, torch.float32, quantized)

    def stream(self, weights: NamedTensors) -> Iterator[tuple[str, Tensor]]:
        """The tensors that `write` would store, but for tied copies."""
        for name, weight in self._converted(weights):
            yield self._prefix + name, weight
        yield from self._unloaded_weights.items()

    def _with_tied_copies(self, weights: NamedTensors) -> Iterator[tuple[str, Tensor]]:
        """A copy is stored only if the source has it too."""
        copies: dict[str, Tensor] = {}

        def noting_copies() -> Iterator[tuple[str, Tensor]]:
            for name, weight in weights:
                tied = self._tied_copies({name: weight})
                copies.update({other: copy for other, copy in tied.items() if other in self._source_names})
                yield name, weight

        yield from self.stream(noting_copies())
        yield from copies.items()

    def _converted(self, weights: NamedTensors) -> Iterator[tuple[str, Tensor]]:
        """With the buffers that are saved, and named and fused as on disk. Fusing stays within a layer."""
        buffers = self._saved_buffers()
        for layer, members in groupby(weights, key=lambda named: _layer_of(named[0])):
            part = dict(members)
            device = next(iter(part.values())).device
            part |= {name: buffers.pop(name).to(device) for name in list(buffers) if _layer_of(name) == layer}
            yield from revert_weight_conversion(self._model, part).items()
        yield from revert_weight_conversion(self._model, buffers).items()

    def _saved_buffers(self) -> dict[str, Tensor]:
        state = self._model.state_dict()
        return {name: buffer for name, buffer in self._model.named_buffers() if name in state}

    def _tied_copies(self, weights: dict[str, Tensor]) -> dict[str, Tensor]:
        """Those of `weights` that are tied, under the other names that they would have in the source."""
        copies = {name: weights[first] for name, first in self._first_names.items() if first in weights}
        converted = revert_weight_conversion(self._model, copies) if copies else {}
        return {self._prefix + name: copy for name, copy in converted.items()}

    def _unloaded_names(self, own_names: set[str]) -> list[str]:
        """The source's weights that the model does not store under its own names."""
        source_names = sorted(self._source_names)
        # An adapter may have untied the LM head, which the source then lacks.
        if all(name in self._source_names or "lm_head" in name for name in own_names):
            own_modules = {name.rpartition(".")[0] for name in own_names}
            return [name for name in source_names if name.rpartition(".")[0] not in own_modules]
        if type(self._model.config) is not type(self._files.config):  # only the text model was loaded
            text_parts = tuple({".".join(name.split(".")[:2]) for name in own_names})
            return [name for name in source_names if not name.startswith(text_parts)]
        return []  # the source has older names, so its other weights may be stale copies of the model's


def _layer_of(name: str) -> str:
    """Such as model.layers.3. for a weight in a numbered layer, and its own module for any other."""
    in_layer = re.match(r".*?\.\d+\.", name)
    return in_layer[0] if in_layer else name.rpartition(".")[0]


def _parameters(model: PreTrainedModel, remove_duplicate: bool = True) -> dict[str, Tensor]:
    """By the names that they have without LoRA's adapters."""
    parameters = model.named_parameters(remove_duplicate=remove_duplicate)
    return {name.replace(".base_layer.", "."): parameter for name, parameter in parameters if ".lora_" not in name}


def _first_names_of_tied(model: PreTrainedModel) -> dict[str, str]:
    """From each further name of a tied weight to its first one."""
    first_names = {id(parameter): name for name, parameter in _parameters(model).items()}
    every_name = _parameters(model, remove_duplicate=False)
    return {name: first_names[id(weight)] for name, weight in every_name.items() if first_names[id(weight)] != name}


def _prefix_in_source(own_names: Collection[str], source_names: Collection[str]) -> str:
    """Where a multimodal model keeps the text model that was loaded from it, such as "language_model.", or ""."""
    prefixes = sorted({"", *(name.partition(".")[0] + "." for name in source_names)})
    return max(prefixes, key=lambda prefix: sum(prefix + name in source_names for name in own_names))
