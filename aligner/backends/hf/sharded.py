"""The hf back end on several ranks. It shards any architecture with FSDP2."""

import math
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from functools import cached_property
from itertools import chain

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.fsdp import FSDPModule, MixedPrecisionPolicy, fully_shard
from torch.distributed.tensor import DTensor

from aligner.backends.decoder import GenerationModel
from aligner.backends.hf.activation_checkpointing import transformer_layers
from aligner.backends.hf.backend import HFBackend
from aligner.backends.hf.forward_pass import ForwardPass
from aligner.backends.hf.generation_replica import GenerationReplica
from aligner.backends.hf.model_runner import ModelRunner
from aligner.backends.hf.optimizer import Sliceable
from aligner.backends.hf.placed_loading import Place
from aligner.backends.interfaces import Row
from aligner.backends.named_tensors import placeholder
from aligner.backends.pack_routing import RoutingTally

_OWN_ROWS = "aligner_own_rows"  # the attribute in which a weight on the meta device carries this rank's part of it


class _FSDPRoot(nn.Module):
    """Calling this makes FSDP gather the weights outside the layers, whichever parts of the model then run."""

    def __init__(self, model: nn.Module, forward_pass: ForwardPass) -> None:
        super().__init__()
        self.model = model
        self._forward_pass = forward_pass

    def forward(self, rows: Sequence[Row], tally: RoutingTally | None) -> Tensor:
        # FSDP hooks the backward pass on this tensor, which must not be a view.
        return self._forward_pass(rows, tally).clone()


class ShardedModelRunner(ModelRunner):
    @property
    def place(self) -> Place:
        return self._keep_own_rows

    def sum_over_ranks(self, number: Tensor) -> Tensor:
        dist.all_reduce(number, group=self._group)
        return number

    def release_gathered_weights(self) -> None:
        assert isinstance(self._root, FSDPModule)
        self._root.reshard()

    def gather(self, tensor: Tensor) -> Tensor:
        return tensor.full_tensor() if isinstance(tensor, DTensor) else tensor

    def shard(self, whole: Sliceable, like: Tensor) -> Tensor:
        assert isinstance(like, DTensor)
        part = getattr(whole, _OWN_ROWS, None)
        if part is None:
            part = self._own_rows(whole, like.shape, like.dtype)
        return DTensor.from_local(part, like.device_mesh, like.placements, shape=like.shape, stride=like.stride())

    def _keep_own_rows(self, weight: nn.Parameter) -> nn.Parameter:
        empty = nn.Parameter(placeholder(weight.shape, weight.dtype), weight.requires_grad)
        setattr(empty, _OWN_ROWS, self._own_rows(weight.detach(), weight.shape, weight.dtype))
        return empty

    def _own_rows(self, whole: Sliceable, shape: torch.Size, dtype: torch.dtype) -> Tensor:
        """FSDP splits the first dimension as torch.chunk does, so the last ranks may get fewer rows, or none."""
        rows_per_rank = math.ceil(shape[0] / self._world.size)
        start = self._world.rank * rows_per_rank
        if start >= shape[0]:
            return torch.empty(0, *shape[1:], dtype=dtype, device=self.compute.device)
        rows = whole[start : min(start + rows_per_rank, shape[0])]
        return rows.to(self.compute.device, copy=True, memory_format=torch.contiguous_format)

    def _move_to_device(self, frozen: bool) -> None:
        self._group = self._world.group([list(range(self._world.size))])
        mesh = DeviceMesh.from_group(self._group, self.compute.device.type)
        # Weights are gathered in the compute dtype. With autocast alone, the cast of every weight would be kept for the
        # backward pass.
        precision = MixedPrecisionPolicy(
            param_dtype=self.compute.dtype, reduce_dtype=torch.float32, cast_forward_inputs=False
        )
        empty = {name: weight for name, weight in self.model.named_parameters() if weight.is_meta}
        for layer in reversed(transformer_layers(self.model)):
            fully_shard(layer, mesh=mesh, mp_policy=precision)
        self._root = _FSDPRoot(self.model, self._forward_pass)
        fully_shard(self._root, mesh=mesh, mp_policy=precision)
        shards = {f"model.{name}": self.shard(weight, self.model.get_parameter(name)) for name, weight in empty.items()}
        self._root.load_state_dict(shards, strict=False, assign=True)

    def _run(self, rows: Sequence[Row], tally: RoutingTally | None) -> Tensor:
        outputs = self._root(rows, tally)
        if not torch.is_grad_enabled():
            self.release_gathered_weights()
        return outputs


class ShardedBackend(HFBackend):
    _runner_class = ShardedModelRunner

    @contextmanager
    def _prepare_generation(self) -> Iterator[GenerationModel]:
        runner = self._runner
        if runner.adapters and runner.compute.dtype != torch.float32:
            # Merged into a bf16 weight, a small update would be rounded away.
            weights = runner.adapters.base_weights(runner.gather)
            updates = runner.adapters.updates(runner.gather)
        else:
            weights = self.named_weights()
            updates = {}
        with self._replica.loaded_with(chain(weights, runner.model.named_buffers()), updates) as model:
            yield model

    @cached_property
    def _replica(self) -> GenerationReplica:
        return GenerationReplica(self._spec, self.world)
