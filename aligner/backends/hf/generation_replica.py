"""A separate copy of the policy for generation, with its own layout. It holds weights only while it generates."""

from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from functools import partial

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.nn.functional import linear
from transformers import PreTrainedModel
from transformers.initialization import no_init_weights

from aligner.backends.decoder import GenerationModel
from aligner.backends.hf.generation_model import HFGenerationModel
from aligner.backends.hf.lora import LowRankUpdate
from aligner.backends.hf.mixture_layers import install_mixture_layers
from aligner.backends.hf.model_classes import config_for, model_class, own_attention
from aligner.backends.hf.packing import packed_attention
from aligner.backends.spec import ModelSpec
from aligner.distributed.world import World
from aligner.models.architectures import head_size, mixture_of
from aligner.models.model_files import ModelFiles

# Tensor parallelism splits the outputs of column-parallel layers, and the inputs of row-parallel layers.
_COLUMN_PARALLEL = ("q_proj", "k_proj", "v_proj", "gate_proj", "up_proj")
_ROW_PARALLEL = ("o_proj", "down_proj")


class GenerationReplica(HFGenerationModel):
    """There is a replica on each rank, or on each tensor-parallel group. All ranks generate, whatever they train."""

    def __init__(self, spec: ModelSpec, world: World) -> None:
        tp_size = spec.layout.generation_tensor
        self._world = world
        self._tp_size = tp_size
        self._tp_rank = world.rank % tp_size
        self._tp_group: dist.ProcessGroup | None = None
        if tp_size > 1:
            self._tp_group = world.group(spec.layout.generation_replicas)
        attention = packed_attention(spec.files)
        super().__init__(
            self._build_empty_model(spec.files, attention),
            world.compute,
            packed=attention is not None,
            micro_batch_tokens=spec.micro_batch_tokens or world.compute.micro_batch_tokens,
        )

    @contextmanager
    def loaded_with(
        self, weights: Iterable[tuple[str, Tensor]], updates: Mapping[str, LowRankUpdate]
    ) -> Iterator[GenerationModel]:
        """Load the weights, with any buffers among them, and LoRA's unmerged updates, until the block ends."""
        try:
            self._load_weights(weights)
            # Fused layers would pass over the hooks that add the updates.
            with torch.no_grad(), self._adapted_by(updates) if updates else self.prepared():
                yield self
        finally:
            _release_weights(self._model)

    def sample_on_first_rank(self, sample: Callable[[], Tensor], rows: int) -> Tensor:
        device = self._world.compute.device
        samples = sample() if self._tp_rank == 0 else torch.empty(2, rows, dtype=torch.float64, device=device)
        if self._tp_size > 1:
            dist.broadcast(samples, group=self._tp_group, group_src=0)
        return samples

    @contextmanager
    def _adapted_by(self, updates: Mapping[str, LowRankUpdate]) -> Iterator[None]:
        """Add LoRA's updates to these layers' outputs until the block ends."""
        dtype = self._world.compute.dtype
        with ExitStack() as hooks:
            for name, update in updates.items():
                is_row_parallel = name.rpartition(".")[2] in _ROW_PARALLEL
                a = self._own_shard(f"{name}.weight", update.a) if is_row_parallel else update.a
                b = update.b if is_row_parallel else self._own_shard(f"{name}.weight", update.b)
                add = partial(_add_update, LowRankUpdate(a.to(dtype), b.to(dtype), update.scale))
                # It goes first, as a row-parallel layer has a hook that sums its output over the ranks.
                hooks.enter_context(self._model.get_submodule(name).register_forward_hook(add, prepend=True))
            yield

    def _load_weights(self, weights: Iterable[tuple[str, Tensor]]) -> None:
        """The weights arrive one at a time, and this rank keeps only its shard of each."""
        compute = self._world.compute
        unloaded = dict(self._model.named_parameters())
        buffers = dict(self._model.named_buffers())
        for name, weight in weights:
            if name in unloaded:
                parameter = unloaded.pop(name)
                parameter.data = self._own_shard(name, weight.detach()).to(
                    compute.device, compute.dtype, copy=True, memory_format=torch.contiguous_format
                )
            elif name in buffers:  # some come from the checkpoint, such as the bias of a mixture's router
                module_name, _, attribute = name.rpartition(".")
                setattr(self._model.get_submodule(module_name), attribute, weight.to(compute.device))
        assert not unloaded, f"no weights came for {list(unloaded)}"

    def _own_shard(self, name: str, weight: Tensor) -> Tensor:
        if self._tp_size == 1:
            return weight
        if name.endswith("experts.gate_up_proj"):  # [experts, 2 * width, hidden]
            return weight.unflatten(1, (2, self._tp_size, -1))[:, :, self._tp_rank].flatten(1, 2)
        if name.endswith("experts.down_proj"):
            return weight.chunk(self._tp_size, dim=2)[self._tp_rank]
        layer_name = name.split(".")[-2]
        if layer_name in _COLUMN_PARALLEL:
            return weight.chunk(self._tp_size, dim=0)[self._tp_rank]
        if layer_name in _ROW_PARALLEL:
            return weight.chunk(self._tp_size, dim=1)[self._tp_rank]
        return weight

    def _build_empty_model(self, files: ModelFiles, attention: str | None) -> PreTrainedModel:
        built_class = model_class(files)
        config = config_for(built_class, files.config)
        compute = self._world.compute
        if self._tp_size > 1:  # each rank runs a model with fewer heads and a narrower MLP
            config.head_dim = head_size(config)
            config.num_attention_heads //= self._tp_size
            config.num_key_value_heads //= self._tp_size
            config.intermediate_size //= self._tp_size
            if mixture_of(config) and hasattr(config, "moe_intermediate_size"):  # Mixtral has only the one width
                config.moe_intermediate_size //= self._tp_size
        attention = attention or own_attention(config)
        with no_init_weights():  # pages that are never written take no memory
            model = built_class._from_config(config, dtype=compute.dtype, attn_implementation=attention)
        model.tie_weights()
        install_mixture_layers(model)
        if self._tp_rank > 0:  # only the group's first rank samples, so the others compute no logits
            model.set_output_embeddings(nn.Identity())
        if self._tp_size > 1:
            for name, module in model.named_modules():
                if name.rpartition(".")[2] in (*_ROW_PARALLEL, "experts"):
                    module.register_forward_hook(self._all_reduce_output)
        _release_weights(model)
        return model.to(compute.device).eval().requires_grad_(False)

    def _all_reduce_output(self, module: nn.Module, inputs: tuple[Tensor, ...], output: Tensor) -> None:
        dist.all_reduce(output, group=self._tp_group)


def _add_update(update: LowRankUpdate, layer: nn.Module, inputs: tuple[Tensor, ...], output: Tensor) -> Tensor:
    return output + linear(linear(inputs[0], update.a), update.b) * update.scale


def _release_weights(model: nn.Module) -> None:
    for parameter in model.parameters():
        parameter.data = parameter.new_empty(0)
