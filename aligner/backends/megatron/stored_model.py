"""Converts between a Hugging Face model's files and its weights as transformers names them in memory.

The two differ for a mixture: the files have three matrices for each expert, and memory has two stacks for each layer.
"""

import json
import re
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path

import torch
from torch import Tensor
from transformers.utils import cached_file

from aligner.backends.megatron.weight_map import Readable
from aligner.backends.named_tensors import placeholder
from aligner.errors import UserError, first_line
from aligner.models.architectures import architecture_of, mixture_of
from aligner.models.model_files import ModelFiles
from aligner.tensor_files import LazyTensor, NamedTensors, open_tensors


@dataclass(frozen=True)
class _StackedExperts:
    """Reads only the experts that it is indexed with."""

    by_expert: list[list[LazyTensor]]  # each one's matrices, which are concatenated

    def __getitem__(self, experts: slice) -> Tensor:
        return torch.stack([torch.cat([matrix[...] for matrix in own]) for own in self.by_expert[experts]])


class StoredModel:
    def __init__(self, files: ModelFiles) -> None:
        self._files = files
        self._mixture = mixture_of(files.config)

    def open(self, source: str, shapes: Mapping[str, tuple[int, ...]]) -> dict[str, Readable]:
        """The weights that `shapes` names. Every rank checks those of all stages, so that all raise the same error."""
        stored = self._open_files(source)
        unused = set(stored).difference(self._prediction_weights(stored))
        weights: dict[str, Readable] = {}
        for name, shape in shapes.items():
            parts = {name: placeholder(shape)}
            if name not in stored:  # save_pretrained can also write a mixture as it is in memory
                parts = dict(self.as_stored(parts.items()))
            for part_name, part in parts.items():
                if part_name not in stored or stored[part_name].shape != part.shape:
                    raise UserError(
                        f"{self._files.origin} has no {part_name} of shape {list(part.shape)}. Give a whole model."
                    )
            unused -= parts.keys()
            found = [stored[part_name] for part_name in parts]
            weights[name] = found[0] if found[0].shape == shape else _stacked(found, experts=shape[0])
        for name in sorted(unused):
            if name.startswith("model.layers.") and not name.endswith("inv_freq"):
                raise UserError(f"{self._files.origin} has {name}, which megatron would ignore. Use model.backend=hf.")
        return weights

    def prediction_layers(self) -> dict[str, Tensor]:
        """A copy of the source's layers for multi-token prediction. That folder may be deleted during the run."""
        if not architecture_of(self._files.config).prediction_layers:
            return {}
        stored = self._open_files(self._files.source)
        return {name: stored[name][...].clone() for name in self._prediction_weights(stored)}

    def as_stored(self, weights: NamedTensors) -> Iterator[tuple[str, Tensor]]:
        if self._mixture is None:
            yield from weights
            return
        gate, up, down = self._mixture.stored_projections
        projections = {"gate_up_proj": (gate, up), "down_proj": (down,)}
        for name, weight in weights:
            name = name.replace(".mlp.", f".{self._mixture.stored_block}.")
            module, _, kind = name.rpartition(".")
            if kind not in projections:
                yield name, weight
                continue
            for index, expert in enumerate(weight):
                for projection, matrix in zip(projections[kind], expert.chunk(len(projections[kind])), strict=True):
                    yield f"{module}.{index}.{projection}.weight", matrix.clone()  # safetensors refuses shared memory

    def _prediction_weights(self, stored: Mapping[str, LazyTensor]) -> list[str]:
        config = self._files.config
        if not architecture_of(config).prediction_layers:
            return []
        matches = filter(None, (re.fullmatch(r"model\.layers\.(\d+)\..*", name) for name in sorted(stored)))
        return [match[0] for match in matches if int(match[1]) >= config.num_hidden_layers]

    def _open_files(self, source: str) -> dict[str, LazyTensor]:
        try:
            index = cached_file(source, "model.safetensors.index.json", _raise_exceptions_for_missing_entries=False)
            file_names = {"model.safetensors"}
            if index:
                file_names = set(json.loads(Path(index).read_text())["weight_map"].values())
            return open_tensors(cached_file(source, name) for name in sorted(file_names))
        except Exception as error:  # the Hub client, JSON and safetensors each raise their own exception types
            raise UserError(
                f"{self._files.origin}: cannot read its weights ({first_line(error)}). "
                "The megatron back end needs them in safetensors files."
            ) from None


def _stacked(matrices: list[LazyTensor], experts: int) -> _StackedExperts:
    each = len(matrices) // experts
    return _StackedExperts([matrices[start : start + each] for start in range(0, len(matrices), each)])
