"""Optimizer steps on a transformers model: gradient accumulation, clipping, and rolling steps back."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import torch
from torch import Tensor

from aligner.backends.device_outputs import DeviceOutputs
from aligner.backends.hf.model_runner import ModelRunner
from aligner.backends.hf.optimizer import NamedOptimizer, local_shard
from aligner.backends.interfaces import Loss, Row, StepResult, check_finite, same_rows
from aligner.backends.named_tensors import host_copy, open_optimizer, placeholder, write_optimizer
from aligner.backends.pack_routing import RoutingTally, read_counts, sum_tallies
from aligner.backends.spec import TrainingSpec
from aligner.distributed.world import World


@dataclass(frozen=True)
class _Forward:
    rows: list[Row]
    outputs: Tensor  # with their autograd graph, which holds the activations
    tally: RoutingTally


class ModelTrainer:
    def __init__(self, runner: ModelRunner, training: TrainingSpec, world: World) -> None:
        self.optimizer = NamedOptimizer(runner.model, training)
        self._runner = runner
        self._training = training
        self._world = world
        self._precomputed: _Forward | None = None
        self._snapshot: dict[str, Tensor] = {}

    def precompute_first_forward(self, rows: Sequence[Row]) -> dict[int, np.ndarray]:
        self.drop_precomputed_forward()
        members = self._micro_batches(rows)[0]
        forward = self._forward(rows, members)
        self._runner.release_gathered_weights()
        self._precomputed = forward
        own_outputs = DeviceOutputs(rows)
        own_outputs.add(forward.outputs, members)
        return own_outputs.read()

    def drop_precomputed_forward(self) -> None:
        self._precomputed = None

    def step(self, rows: Sequence[Row], loss: Loss, lr_factor: float) -> StepResult:
        try:
            own_loss, own_outputs, tallies = self._accumulate_gradients(rows, loss)
            gradients = self.optimizer.local_gradients()
            own_squared_norm = torch.nn.utils.get_total_norm(gradients).double().square().to(own_loss.device)
            own_counts = sum_tallies(tallies, self._runner.mixture, own_loss.device)
            totals = self._runner.sum_over_ranks(torch.cat([own_squared_norm[None], own_loss[None], own_counts]))
            outputs, (squared_norm, total_loss, *counts) = own_outputs.read_with(totals)
            grad_norm = math.sqrt(squared_norm)
            check_finite(total_loss, grad_norm)
            max_norm = self._training.gradient_clip
            if max_norm and grad_norm > max_norm:
                # torch's clip_grads_with_norm_ would compute the factor as a tensor, which rounds differently.
                torch._foreach_mul_(gradients, max_norm / (grad_norm + 1e-6))
            self.optimizer.step(lr_factor)
        finally:
            self.optimizer.zero_grad()
        routing = read_counts(counts, self._runner.mixture)
        return StepResult(total_loss, grad_norm, [outputs[i] for i in range(len(rows))], routing)

    def snapshot(self) -> None:
        self._snapshot = host_copy(self._local_tensors())

    def end_snapshot(self, roll_back: bool) -> None:
        if roll_back:
            self.drop_precomputed_forward()
            self.optimizer.drop_state_not_in(self._snapshot)  # a parameter has no state until its first step
            for name, tensor in self._local_tensors().items():
                tensor.copy_(self._snapshot[name])
        self._snapshot = {}

    def save_optimizer(self, folder: Path) -> None:
        self.optimizer.move_state_to_parameters()  # shards are gathered on the device
        state = self.optimizer.state()
        gathered = ((name, self._runner.gather(tensor)) for name, tensor in state.items())
        placeholders = {name: placeholder(tensor.shape, tensor.dtype) for name, tensor in state.items()}
        write_optimizer(gathered, placeholders, folder, self._world)

    def load_optimizer(self, folder: Path | None) -> None:
        """Without a folder, the optimizer starts afresh."""
        self.optimizer.load(open_optimizer(folder) if folder else {}, self._runner.shard)

    def _accumulate_gradients(
        self, rows: Sequence[Row], loss: Loss
    ) -> tuple[Tensor, DeviceOutputs, list[RoutingTally]]:
        """Returns this rank's share of the loss, the outputs of its rows, and how they were routed."""
        own_loss = torch.zeros((), dtype=torch.float64, device=self._runner.compute.device)
        own_outputs = DeviceOutputs(rows)
        tallies = []
        for members in self._micro_batches(rows):
            forward = self._forward(rows, members)
            outputs = forward.outputs
            tallies.append(forward.tally)
            with torch.enable_grad():
                # A filler adds nothing to the gradients, but the other ranks wait for its backward pass.
                micro_batch_loss = loss(outputs, members) if members else 0 * outputs.sum()
                (micro_batch_loss * self._world.size).backward()  # FSDP takes the mean over ranks, not the sum
            own_loss += micro_batch_loss.detach()
            own_outputs.add(outputs, members)
            # On a CPU, the graph's nodes lie between the freed activations, and would keep those gaps from merging.
            del forward, outputs, micro_batch_loss
        return own_loss, own_outputs, tallies

    def _micro_batches(self, rows: Sequence[Row]) -> list[list[int]]:
        if self._training.pairs:
            return self._runner.paired_micro_batches(rows, self._training.micro_batch_rows)
        return self._runner.micro_batches(rows, self._training.micro_batch_rows)

    def _forward(self, rows: Sequence[Row], members: Sequence[int]) -> _Forward:
        """Reuses the precomputed forward pass if that ran on the same rows on every rank, and drops it in any case."""
        precomputed = self._precomputed
        self.drop_precomputed_forward()
        if precomputed:
            matches = same_rows(precomputed.rows, [rows[i] for i in members])
            if all(self._world.all_gather_dicts({self._world.rank: matches}).values()):
                return precomputed
        del precomputed  # frees its activations before new ones are made
        tally = RoutingTally.of(self._training, self._runner.mixture, ranks_averaged=self._world.size)
        with torch.enable_grad(), self._runner.compute.autocast():
            # In torch 2.13 all threads share autocast's cache, and any that leaves autocast clears it. A weight that is
            # used twice would be cast once or twice as the reference's timing has it, and its gradient would round
            # differently. Leaving the block restores this setting.
            torch.set_autocast_cache_enabled(False)
            return _Forward([rows[i] for i in members], self._runner.forward(rows, members, tally), tally)

    def _local_tensors(self) -> dict[str, Tensor]:
        """This rank's shards of everything that a step changes. They are views, not copies."""
        tensors = self.optimizer.parameters | self.optimizer.state()
        return {name: local_shard(tensor.detach()) for name, tensor in tensors.items()}
