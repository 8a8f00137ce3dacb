"""Sets a model up on this rank's device, and runs this rank's micro-batches through it."""

from collections.abc import Sequence

import torch
from torch import Tensor, nn
from transformers import PreTrainedModel
from transformers.pytorch_utils import Conv1D

from aligner.backends.hf.activation_checkpointing import checkpoint_layers
from aligner.backends.hf.cpu import gradient_buffers, kernels, lean_layers, matmul
from aligner.backends.hf.forward_pass import ForwardPass, is_pooled
from aligner.backends.hf.loading import load_model
from aligner.backends.hf.lora import Adapters
from aligner.backends.hf.mixture_layers import install_mixture_layers
from aligner.backends.hf.model_classes import empty_model
from aligner.backends.hf.optimizer import Sliceable
from aligner.backends.hf.packing import packed_attention
from aligner.backends.hf.placed_loading import Place
from aligner.backends.interfaces import Row
from aligner.backends.micro_batches import as_many_as_other_ranks, paired_micro_batches, rows_of
from aligner.backends.pack_routing import RoutingTally
from aligner.backends.spec import ModelSpec
from aligner.distributed.world import World
from aligner.models.architectures import mixture_of


class ModelRunner:
    """Holds the whole model on one device. `ShardedModelRunner` overrides the methods that differ under FSDP."""

    def __init__(self, spec: ModelSpec, world: World) -> None:
        self._world = world
        self.compute = world.compute
        self.micro_batch_tokens = spec.micro_batch_tokens or self.compute.micro_batch_tokens
        attention = packed_attention(spec.files)
        self.packed = attention is not None
        self.mixture = mixture_of(spec.files.config)

        training = spec.training
        trains_all_weights = training is not None and training.lora is None
        # FSDP gathers every weight in the compute dtype. On one rank, a model that trains rounds only under autocast.
        rounds_under_autocast = training is None and spec.rounds_as_in_training and world.size == 1
        dtype = torch.float32 if trains_all_weights or rounds_under_autocast else self.compute.dtype
        # ForwardPass tries such a classifier out on the host, and needs all of it there.
        is_tried_out = not self.packed and is_pooled(empty_model(spec.files), spec.files)
        self.model = load_model(spec.files, dtype, attention, place=None if is_tried_out else self.place)
        if rounds_under_autocast:
            _round_linear_weights(self.model, self.compute.dtype)
        self.model.requires_grad_(trains_all_weights)
        install_mixture_layers(self.model, freeze_router=training is not None and training.freeze_router)
        self.adapters: Adapters | None = None
        if training and training.lora:
            self.adapters = Adapters(self.model, spec.files, training.lora, training.seed)

        cpu_kernels = kernels.available_on(self.compute)
        if cpu_kernels:
            lean_layers.install(self.model, self.packed)
        self._forward_pass = ForwardPass(self.model, spec, packed=self.packed, cpu_kernels=cpu_kernels)
        if training and training.checkpoint_activations:
            checkpoint_layers(self.model)
        self._move_to_device(frozen=training is None)

    def micro_batches(self, rows: Sequence[Row], max_rows: int | None) -> list[list[int]]:
        """Collective. The micro-batches of this rank's `rows`, as indices into them."""
        return as_many_as_other_ranks(self._forward_pass.plan(rows, self.micro_batch_tokens, max_rows), self._world)

    def paired_micro_batches(self, rows: Sequence[Row], max_pairs: int | None) -> list[list[int]]:
        """The same, with rows 2i and 2i + 1 side by side."""
        return as_many_as_other_ranks(paired_micro_batches(rows, self.micro_batch_tokens, max_pairs), self._world)

    def forward(self, rows: Sequence[Row], members: Sequence[int], tally: RoutingTally | None = None) -> Tensor:
        """The outputs [N, C] of the micro-batch `members`."""
        return self._run(rows_of(rows, members), tally)

    # What differs under FSDP

    @property
    def place(self) -> Place | None:
        """What becomes of each weight as it is read."""
        device = self.compute.device
        return None if device.type == "cpu" else lambda weight: nn.Parameter(weight.to(device), weight.requires_grad)

    def sum_over_ranks(self, number: Tensor) -> Tensor:
        return number

    def release_gathered_weights(self) -> None:
        """FSDP keeps the weights outside the layers whole until a backward pass, which can gather them again."""

    def gather(self, tensor: Tensor) -> Tensor:
        """Collective. The whole of a tensor that may be sharded."""
        return tensor

    def shard(self, whole: Sliceable, like: Tensor) -> Tensor:
        """A copy of this rank's part of `whole`, laid out as the parameter `like` is."""
        return whole[...].to(like.device, copy=True)

    def _move_to_device(self, frozen: bool) -> None:
        self.model.to(self.compute.device)
        if not frozen:
            # On CPU the weights are still mapped from their file, which may be deleted or replaced during the run.
            for parameter in self.model.parameters():
                parameter.data = parameter.data.clone()
        if kernels.available_on(self.compute):
            gradient_buffers.install(self.model)
            if self.compute.dtype == torch.float32:
                matmul.speed_up_layers(self.model, frozen=frozen)

    def _run(self, rows: Sequence[Row], tally: RoutingTally | None) -> Tensor:
        return self._forward_pass(rows, tally)


def _round_linear_weights(model: PreTrainedModel, dtype: torch.dtype) -> None:
    """Autocast would round these at every use, so this halves their memory and changes no output.

    Only the plain linear layers of attention and MLPs qualify. Others, such as routers, may be used in float32.
    """
    for name, module in model.named_modules():
        parent = type(model.get_submodule(name.rpartition(".")[0])).__name__
        is_in_block = parent.endswith(("Attention", "MLP"))
        if type(module) in (nn.Linear, Conv1D) and is_in_block:
            module.to(dtype)
