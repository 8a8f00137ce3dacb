"""LoRA on megatron-core's linear layers. It adapts the same layers as the hf back end, from the same initial weights.

Every tensor-parallel rank has a whole adapter in float32, and uses the part that matches its shard of the layer.
Shapes: T tokens, r the adapters' rank.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import torch
import torch.distributed as dist
from megatron.core import tensor_parallel
from megatron.core.process_groups_config import ProcessGroupCollection
from torch import Tensor, nn
from torch.nn.functional import linear

from aligner.backends.hf.adapter_files import AdapterFiles, draw_initial_a, read_adapter_weights
from aligner.backends.hf.lora import LowRankUpdate
from aligner.backends.hf.model_classes import empty_model
from aligner.backends.megatron.parameter_table import SCORE_WEIGHT, ParameterMapping
from aligner.backends.megatron.weight_map import WeightMap
from aligner.backends.spec import ModelSpec
from aligner.distributed.device import ComputeDevice
from aligner.tensor_files import NamedTensors


class MegatronAdapters:
    def __init__(
        self, spec: ModelSpec, model: nn.Module, base: WeightMap, groups: ProcessGroupCollection, compute: ComputeDevice
    ) -> None:
        """Adds the adapters to `model`, whose own weights have been loaded."""
        assert spec.training is not None and spec.training.lora is not None
        lora = spec.training.lora
        hf_model = empty_model(spec.files)
        self.files = AdapterFiles(hf_model, spec.files, lora)
        self._scale = (lora.alpha or lora.adapter_dim) / lora.adapter_dim
        self._modules: list[_LinearAdapters] = []
        mappings = []
        for of_layer in base.mappings:
            own = list(_adapter_mappings(of_layer, set(self.files.targets), lora.adapter_dim))
            mappings += own
            if own and of_layer.stage == groups.pp.rank():
                adapters = _LinearAdapters(of_layer, own, self._scale, groups.tp, spec.layout.sequence_parallel)
                adapters.to(compute.device).attach_to(model.get_submodule(of_layer.name.removesuffix(".weight")))
                self._modules.append(adapters)
        heads = [mapping for mapping in base.mappings if mapping.holds(SCORE_WEIGHT)]
        self.weights = WeightMap(mappings + heads, model, groups, compute)  # all that trains
        initial = {name: torch.zeros(shape) for name, shape in self.weights.shapes.items()}
        for name, a in draw_initial_a(hf_model, lora, spec.training.seed).items():
            initial[f"{name}.lora_A.weight"] = a
        for head in heads:
            if head.name in base.parameters:
                initial[SCORE_WEIGHT] = base.parameters[head.name].detach().clone()
        self._initial_weights = initial
        self.load(folder=None)

    def load(self, folder: Path | None) -> None:
        """Without a folder, all that trains goes back to its initial weights."""
        self.weights.load(read_adapter_weights(folder) if folder else self._initial_weights)

    @contextmanager
    def disabled(self) -> Iterator[None]:
        try:
            for module in self._modules:
                module.is_enabled = False
            yield
        finally:
            for module in self._modules:
                module.is_enabled = True

    def updates(self) -> dict[str, LowRankUpdate]:
        """Collective. By the name of the Hugging Face layer."""
        weights = dict(self.weights.gather())
        return {
            name: LowRankUpdate(weights[f"{name}.lora_A.weight"], weights[f"{name}.lora_B.weight"], self._scale)
            for name in self.files.targets
        }

    def merged_into(self, weights: NamedTensors) -> Iterator[tuple[str, Tensor]]:
        """Collective. The results are in float32, since bf16 would round a small update away."""
        updates = self.updates()
        for name, weight in weights:
            update = updates.get(name.removesuffix(".weight"))
            yield name, weight.float() + update.b @ update.a * update.scale if update else weight.float()


def _adapter_mappings(of_layer: ParameterMapping, targets: set[str], rank: int) -> Iterator[ParameterMapping]:
    """An A and a B for each of the Hugging Face layers in `of_layer` that is a target."""
    module = of_layer.name.removesuffix(".weight")
    for index, (name, shape) in enumerate(of_layer.hf_shapes.items()):
        layer = name.removesuffix(".weight")
        if layer in targets:
            for matrix, own_shape in (("A", (rank, shape[1])), ("B", (shape[0], rank))):
                hf_shapes = {f"{layer}.lora_{matrix}.weight": own_shape}
                yield ParameterMapping(f"{module}.lora.{matrix}{index}", hf_shapes, stage=of_layer.stage, float32=True)


class _LinearAdapters(nn.Module):
    """Of one megatron-core layer. A fused layer, such as Q, K and V, has an adapter for each part that is a target."""

    def __init__(
        self,
        of_layer: ParameterMapping,
        own: list[ParameterMapping],
        scale: float,
        group: dist.ProcessGroup,
        sequence_parallel: bool,
    ) -> None:
        super().__init__()
        self.is_enabled = True
        self._of_layer = of_layer
        self._scale = scale
        self._group = group
        self._sequence_parallel = sequence_parallel
        for mapping in own:
            (shape,) = mapping.hf_shapes.values()
            self.register_parameter(mapping.name.rpartition(".")[2], nn.Parameter(torch.empty(shape)))

    def attach_to(self, layer: nn.Module) -> None:
        def add_update(_: nn.Module, inputs: tuple[Tensor, ...], result: tuple[Tensor, Tensor | None]) -> object:
            output, bias = result
            return (output + self(inputs[0], output), bias) if self.is_enabled else result

        layer.add_module("lora", self)
        layer.register_forward_hook(add_update)

    def forward(self, hidden: Tensor, output: Tensor) -> Tensor:
        """Collective. What to add to the layer's `output`."""
        if self._of_layer.shard_dim == 0:
            return self._split_by_output(hidden, output) * self._scale
        return self._split_by_input(hidden) * self._scale

    def _split_by_output(self, hidden: Tensor, output: Tensor) -> Tensor:
        if not self._sequence_parallel:
            hidden = self._summing_gradient(hidden)
        parts = []
        for index, (outputs, _) in enumerate(self._of_layer.hf_shapes.values()):
            if not hasattr(self, f"A{index}"):
                parts.append(output.new_zeros(len(output), 1, outputs // self._group.size()))
                continue
            low = linear(hidden, self._matrix(f"A{index}").to(hidden.dtype))  # [T, 1, r]
            if self._sequence_parallel:
                low = tensor_parallel.gather_from_sequence_parallel_region(low, group=self._group)
            parts.append(linear(low, self._own_part(self._matrix(f"B{index}"), dim=0).to(hidden.dtype)))
        return torch.cat([part.unflatten(-1, (self._of_layer.interleave, -1)) for part in parts], -1).flatten(-2)

    def _split_by_input(self, hidden: Tensor) -> Tensor:
        low = linear(hidden, self._own_part(self._matrix("A0"), dim=1).to(hidden.dtype))
        if self._sequence_parallel:
            low = tensor_parallel.reduce_scatter_to_sequence_parallel_region(low, group=self._group)
            return linear(low, self._matrix("B0").to(hidden.dtype))
        low = tensor_parallel.reduce_from_tensor_model_parallel_region(low, group=self._group)
        return linear(low, self.get_parameter("B0").to(hidden.dtype))  # every rank has its whole gradient

    def _matrix(self, name: str) -> Tensor:
        """For a use in which each rank has only a part of its gradient."""
        return self._summing_gradient(self.get_parameter(name))

    def _own_part(self, matrix: Tensor, dim: int) -> Tensor:
        return matrix.chunk(self._group.size(), dim)[self._group.rank()]

    def _summing_gradient(self, tensor: Tensor) -> Tensor:
        """Flattened, because megatron-core 0.16 does not sum a gradient that is not contiguous."""
        return tensor_parallel.copy_to_tensor_model_parallel_region(tensor.flatten(), group=self._group).view_as(tensor)
