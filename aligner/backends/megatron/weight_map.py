"""Converts between Hugging Face's weights and megatron-core's shards, one parameter at a time.

parameter_table.py says which weights make up which parameter.
"""

import math
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from functools import partial
from typing import Any, Protocol

import torch
import torch.distributed as dist
from megatron.core.process_groups_config import ProcessGroupCollection
from torch import Tensor, nn

from aligner.backends.megatron.parameter_table import ParameterMapping
from aligner.backends.named_tensors import placeholder
from aligner.distributed.device import ComputeDevice


class Readable(Protocol):
    """A tensor, or one on disk, of which only the part that is indexed is read."""

    def __getitem__(self, index: Any, /) -> Tensor: ...


class WeightMap:
    """For all of a model's parameters, or for some, such as those that train."""

    def __init__(
        self,
        mappings: Sequence[ParameterMapping],
        model: nn.Module,
        groups: ProcessGroupCollection,
        compute: ComputeDevice,
    ) -> None:
        """`mappings` are those of all pipeline stages."""
        self.mappings = mappings
        self._groups = groups
        self._compute = compute
        self._local_mappings = [mapping for mapping in mappings if mapping.stage == groups.pp.rank()]
        self.parameters = _find_parameters(model, self._local_mappings)  # this rank's, by `mapping.name`
        for mapping in self._local_mappings:
            _set_tensor_parallel_attributes(self.parameters[mapping.name], mapping)

    @property
    def shapes(self) -> dict[str, tuple[int, ...]]:
        """Of the whole weights, by Hugging Face name, in the order of `gather`. Tied embeddings come once."""
        return {name: shape for mapping in self.mappings for name, shape in mapping.hf_shapes.items()}

    @property
    def placeholders(self) -> dict[str, Tensor]:
        """Of what `gather` gives."""
        return {
            name: placeholder(shape, self._dtype_of(mapping))
            for mapping in self.mappings
            for name, shape in mapping.hf_shapes.items()
        }

    @torch.no_grad()
    def load(self, weights: Mapping[str, Readable]) -> None:
        """Read this rank's shards of the whole `weights`."""
        for mapping in self._local_mappings:
            self._read_into(self.parameters[mapping.name], mapping, weights)

    def read_state(
        self, stored: Mapping[str, Readable], is_wanted: Callable[[Tensor], bool]
    ) -> Iterator[tuple[nn.Parameter, Tensor]]:
        """Each wanted parameter of this rank, with its part of float32 tensors that are stored as the weights are."""
        for mapping in self._local_mappings:
            parameter = self.parameters[mapping.name]
            if is_wanted(parameter):
                part = torch.empty_like(parameter, dtype=torch.float32)
                self._read_into(part, mapping, stored)
                yield parameter, part

    def gather(self) -> Iterator[tuple[str, Tensor]]:
        """Collective, at each item. Every rank gets every weight, whole and under its Hugging Face name."""
        return self.gather_state(Tensor.detach, dtype=None)

    def gather_state(
        self, state_of: Callable[[Tensor], Tensor], dtype: torch.dtype | None
    ) -> Iterator[tuple[str, Tensor]]:
        """The same for the tensor that `state_of` gives for each parameter, which has that parameter's shape.

        `dtype` is theirs, or None if each has its parameter's.
        """
        seen: set[str] = set()
        pipeline = self._groups.pp
        for mapping in self.mappings:
            if seen.issuperset(mapping.hf_shapes):  # the last stage's copy of tied embeddings
                continue
            seen.update(mapping.hf_shapes)
            weights: Iterable[Tensor]
            if mapping.stage == pipeline.rank():
                weights = self._gather_shards(mapping, state_of(self.parameters[mapping.name]))
            else:  # the broadcast fills these
                empty = partial(torch.empty, dtype=dtype or self._dtype_of(mapping), device=self._compute.device)
                weights = map(empty, mapping.hf_shapes.values())
            for name, weight in zip(mapping.hf_shapes, weights, strict=True):
                if pipeline.size() > 1:
                    dist.broadcast(weight, group=pipeline, group_src=mapping.stage)
                yield name, weight

    def _dtype_of(self, mapping: ParameterMapping) -> torch.dtype:
        return torch.float32 if mapping.float32 else self._compute.dtype

    def _group_of(self, mapping: ParameterMapping) -> dist.ProcessGroup:
        return self._groups.ep if mapping.by_expert else self._groups.tp

    def _read_into(self, target: Tensor, mapping: ParameterMapping, stored: Mapping[str, Readable]) -> None:
        shards = [self._read_shard(stored[name], shape, mapping) for name, shape in mapping.hf_shapes.items()]
        fused = shards[0]
        if len(shards) > 1:
            fused = torch.cat([shard.unflatten(0, (mapping.interleave, -1)) for shard in shards], 1).flatten(0, 1)
        target[: len(fused)] = fused
        target[len(fused) :] = 0  # the rows that pad the vocabulary

    def _read_shard(self, weight: Readable, shape: tuple[int, ...], mapping: ParameterMapping) -> Tensor:
        """This rank's part. Where the vocabulary does not divide evenly, the last part is shorter."""
        if mapping.shard_dim is None:
            return weight[...]
        group = self._group_of(mapping)
        length = shape[mapping.shard_dim]
        shard_length = math.ceil(length / group.size())
        start = group.rank() * shard_length
        span = slice(start, min(length, start + shard_length))
        return weight[span] if mapping.shard_dim == 0 else weight[:, span]

    def _gather_shards(self, mapping: ParameterMapping, local_shard: Tensor) -> list[Tensor]:
        """Collective over the ranks that split it. The whole Hugging Face weights of one parameter of this stage."""
        if mapping.shard_dim is None:
            return [local_shard]
        group = self._group_of(mapping)
        shards = local_shard[None]
        if group.size() > 1:
            shards = local_shard.new_empty(group.size(), *local_shard.shape)
            dist.all_gather(list(shards), local_shard.contiguous(), group)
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
    by_name = dict(model.named_parameters())
    parameters = {}
    for mapping in mappings:
        name = mapping.name
        if name not in by_name and mapping.transformer_engine_name:
            name = mapping.transformer_engine_name
        parameters[mapping.name] = by_name[name]
    return parameters


def _set_tensor_parallel_attributes(parameter: nn.Parameter, mapping: ParameterMapping) -> None:
    """megatron-core sets these only when it initializes a parameter, and we skip its initialization."""
    shard_dim = None if mapping.by_expert else mapping.shard_dim
    vars(parameter).update(
        tensor_model_parallel=shard_dim is not None,
        partition_stride=1,
        partition_dim=-1 if shard_dim is None else shard_dim,
    )
