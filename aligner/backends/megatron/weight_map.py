"""Converts between Hugging Face's weights and megatron-core's shards, one parameter at a time.

parameter_table.py says which weights make up which parameter.
"""

import json
import math
from collections.abc import Callable, Iterable, Iterator, Mapping
from pathlib import Path

import torch
import torch.distributed as dist
from megatron.core.process_groups_config import ProcessGroupCollection
from torch import Tensor, nn
from transformers.utils import cached_file

from aligner.backends.megatron.parameter_table import SCORE_WEIGHT, ParameterMapping, parameter_mappings
from aligner.errors import UserError, first_line
from aligner.models.model_files import ModelFiles
from aligner.tensor_files import LazyTensor, open_tensors


class WeightMap:
    def __init__(self, files: ModelFiles, model: nn.Module, groups: ProcessGroupCollection) -> None:
        self._files = files
        self._tensor_group = groups.tp
        self._pipeline_group = groups.pp
        self._mappings = list(parameter_mappings(files, groups.tp.size(), groups.pp.size()))
        self._local_mappings = [mapping for mapping in self._mappings if mapping.stage == groups.pp.rank()]
        self._parameters = _find_parameters(model, self._local_mappings)
        for mapping in self._local_mappings:
            _set_tensor_parallel_attributes(self._parameters[mapping.name], mapping.shard_dim)

    @property
    def shapes(self) -> dict[str, tuple[int, ...]]:
        """Of the whole model's weights, by Hugging Face name, in the order of `gather`. Tied embeddings come once."""
        return {name: shape for mapping in self._mappings for name, shape in mapping.hf_shapes.items()}

    @torch.no_grad()
    def load(self, source: str, zero_head: bool) -> None:
        """Read this rank's shards from a Hugging Face model. With `zero_head`, the head is set to 0 and is not read."""
        stored = self._open(source)
        self._check_stored(stored, zero_head)
        for mapping in self._local_mappings:
            parameter = self._parameters[mapping.name]
            if zero_head and SCORE_WEIGHT in mapping.hf_shapes:
                parameter.zero_()
            else:
                self._read_into(parameter, mapping, stored)

    def read_state(
        self, stored: Mapping[str, LazyTensor], is_wanted: Callable[[Tensor], bool]
    ) -> Iterator[tuple[nn.Parameter, Tensor]]:
        """Each wanted parameter of this rank, with its part of float32 tensors that are stored as the weights are."""
        for mapping in self._local_mappings:
            parameter = self._parameters[mapping.name]
            if is_wanted(parameter):
                part = torch.empty_like(parameter, dtype=torch.float32)
                self._read_into(part, mapping, stored)
                yield parameter, part

    def gather(self) -> Iterator[tuple[str, Tensor]]:
        """Collective, at each item. Every rank gets every weight, whole and under its Hugging Face name."""
        return self.gather_state(Tensor.detach, self._any_parameter.dtype)

    def gather_state(self, state_of: Callable[[Tensor], Tensor], dtype: torch.dtype) -> Iterator[tuple[str, Tensor]]:
        """The same for the tensor that `state_of` gives for each parameter, which has that parameter's shape."""
        seen: set[str] = set()
        for mapping in self._mappings:
            if seen.issuperset(mapping.hf_shapes):  # the last stage's copy of tied embeddings
                continue
            seen.update(mapping.hf_shapes)
            weights: Iterable[Tensor]
            if mapping.stage == self._pipeline_group.rank():
                weights = self._gather_shards(mapping, state_of(self._parameters[mapping.name]))
            else:  # the broadcast fills these
                weights = (self._any_parameter.new_empty(shape, dtype=dtype) for shape in mapping.hf_shapes.values())
            for name, weight in zip(mapping.hf_shapes, weights, strict=True):
                if self._pipeline_group.size() > 1:
                    dist.broadcast(weight, group=self._pipeline_group, group_src=mapping.stage)
                yield name, weight

    @property
    def _any_parameter(self) -> nn.Parameter:
        return next(iter(self._parameters.values()))

    def _read_into(self, target: Tensor, mapping: ParameterMapping, stored: Mapping[str, LazyTensor]) -> None:
        shards = [self._read_shard(stored[name], mapping.shard_dim) for name in mapping.hf_shapes]
        fused = shards[0]
        if len(shards) > 1:
            fused = torch.cat([shard.unflatten(0, (mapping.interleave, -1)) for shard in shards], 1).flatten(0, 1)
        target[: len(fused)] = fused
        target[len(fused) :] = 0  # the rows that pad the vocabulary

    def _open(self, source: str) -> dict[str, LazyTensor]:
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

    def _check_stored(self, stored: dict[str, LazyTensor], zero_head: bool) -> None:
        """Every rank checks the weights of all stages, so that all ranks raise the same error."""
        expected = self.shapes
        for name, shape in expected.items():
            if zero_head and name == SCORE_WEIGHT:
                continue
            if name not in stored or stored[name].shape != shape:
                raise UserError(f"{self._files.origin} has no {name} of shape {list(shape)}. Give a whole model.")
        for name in stored:
            if name.startswith("model.layers.") and name not in expected and not name.endswith("inv_freq"):
                raise UserError(f"{self._files.origin} has {name}, which megatron would ignore. Use model.backend=hf.")

    def _read_shard(self, weight: LazyTensor, shard_dim: int | None) -> Tensor:
        """This tensor-parallel rank's part. Where the vocabulary does not divide evenly, the last part is shorter."""
        if shard_dim is None:
            return weight[...]
        length = weight.shape[shard_dim]
        shard_length = math.ceil(length / self._tensor_group.size())
        start = self._tensor_group.rank() * shard_length
        span = slice(start, min(length, start + shard_length))
        return weight[span] if shard_dim == 0 else weight[:, span]

    def _gather_shards(self, mapping: ParameterMapping, local_shard: Tensor) -> list[Tensor]:
        """Collective over the tensor-parallel ranks. The whole Hugging Face weights of one parameter of this stage."""
        if mapping.shard_dim is None:
            return [local_shard]
        shards = local_shard[None]
        if self._tensor_group.size() > 1:
            shards = local_shard.new_empty(self._tensor_group.size(), *local_shard.shape)
            dist.all_gather(list(shards), local_shard.contiguous(), self._tensor_group)
        row_counts = [shape[0] for shape in mapping.hf_shapes.values()]
        if len(row_counts) == 1:
            whole = shards.movedim(0, mapping.shard_dim).flatten(mapping.shard_dim, mapping.shard_dim + 1)
            return [whole[: row_counts[0]].contiguous()]  # without the vocabulary's padding
        # A fused parameter is a series of blocks, each of which has some rows of every weight.
        num_blocks = mapping.interleave * len(shards)
        blocks = shards.flatten(0, 1).unflatten(0, (num_blocks, -1))
        weights = blocks.split([count // num_blocks for count in row_counts], 1)
        return [weight.flatten(0, 1).clone() for weight in weights]


def _find_parameters(model: nn.Module, mappings: list[ParameterMapping]) -> dict[str, nn.Parameter]:
    """The model's parameters by `mapping.name`, whether it has the local layers or Transformer Engine's."""
    unmatched = dict(model.named_parameters())
    parameters = {}
    for mapping in mappings:
        name = mapping.name
        if name not in unmatched and mapping.transformer_engine_name:
            name = mapping.transformer_engine_name
        parameters[mapping.name] = unmatched.pop(name)
    assert not unmatched, f"no weights are known for {list(unmatched)}"
    return parameters


def _set_tensor_parallel_attributes(parameter: nn.Parameter, shard_dim: int | None) -> None:
    """megatron-core sets these only when it initializes a parameter, and we skip its initialization."""
    vars(parameter).update(
        tensor_model_parallel=shard_dim is not None,
        partition_stride=1,
        partition_dim=-1 if shard_dim is None else shard_dim,
    )
