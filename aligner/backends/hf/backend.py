"""The Backend protocol on a transformers model, on one rank. `sharded.py` overrides what differs on several."""

import math
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.utils.checkpoint import checkpoint
from transformers.modeling_layers import GradientCheckpointingLayer

from aligner.backends.hf.decoding import HFInferenceModel
from aligner.backends.hf.loading import load_model
from aligner.backends.hf.network import Network
from aligner.backends.hf.optimizer import NamedOptimizer, local
from aligner.backends.hf.packing import packed_attention
from aligner.backends.passes import per_row, shares
from aligner.backends.protocol import InferenceModel, Loss, ModelSpec, Row, StepResult, check_finite
from aligner.backends.weights import as_os_error, host_copy, open_tensors, weights_digest, write_tensors
from aligner.backends.world import World
from aligner.errors import UserError


class HFBackend:
    def __init__(self, spec: ModelSpec, world: World) -> None:
        self._spec, self._world, self._compute = spec, world, world.compute
        self._tokens_per_pass = spec.tokens_per_pass or self._compute.tokens_per_pass
        attention = packed_attention(spec.files)
        self._model = load_model(spec.files, torch.float32 if spec.training else self._compute.dtype, attention)
        self._model.requires_grad_(spec.training is not None)
        self._network = Network(self._model, spec, packed=attention is not None)
        self._inference = HFInferenceModel(self._model, self._compute, attention is not None, self._tokens_per_pass)
        self._passes = 0
        self._kept: dict[str, Tensor] = {}
        if spec.training and spec.training.checkpoint_activations:
            _checkpoint_layers(self._model)
        self._place()
        if spec.training:
            self._optimizer = NamedOptimizer(self._model, spec.training)

    def score(self, rows: Sequence[Row]) -> list[np.ndarray]:
        results: dict[int, np.ndarray] = {}
        with torch.no_grad(), self._compute.autocast():
            for members in self._own_passes(rows, self._spec.rows_per_pass):
                results |= per_row(self._forward([rows[i] for i in members or [0]]), rows, members)
                self._passes += 1
        results = self._world.merged(results)
        return [results[i] for i in range(len(rows))]

    def passes(self) -> int:
        return self._passes

    def train_step(self, rows: Sequence[Row], loss: Loss, lr_factor: float) -> StepResult:
        training = self._spec.training
        assert training is not None
        results: dict[int, np.ndarray] = {}
        total = torch.zeros((), dtype=torch.float64, device=self._compute.device)
        try:
            for members in self._own_passes(rows, training.rows_per_pass):
                with torch.enable_grad():
                    with self._compute.autocast():
                        outputs = self._forward([rows[i] for i in members or [0]])
                    share = loss(outputs, members) if members else 0 * outputs.sum()
                    (share * self._world.size).backward()  # FSDP takes the mean over ranks
                total += share.detach()
                results |= per_row(outputs, rows, members)
            gradients = [local(p.grad) for p in self._optimizer.parameters.values() if p.grad is not None]
            norm = math.sqrt(self._sum_over_ranks(torch.nn.utils.get_total_norm(gradients).double().square()))
            total = self._sum_over_ranks(total)
            check_finite(total.item(), norm)
            if training.gradient_clip and norm > training.gradient_clip:
                torch._foreach_mul_(gradients, training.gradient_clip / (norm + 1e-6))
            self._optimizer.step(lr_factor)
        finally:
            self._optimizer.zero_grad()
        results = self._world.merged(results)
        return StepResult(total.item(), norm, [results[i] for i in range(len(rows))])

    def snapshot(self) -> None:
        self._kept = host_copy(self._local_state())

    def end_snapshot(self, roll_back: bool) -> None:
        if roll_back:
            self._optimizer.forget(lambda key: key not in self._kept)
            for name, tensor in self._local_state().items():
                tensor.copy_(self._kept[name])
        self._kept = {}

    def offload_optimizer(self) -> None:
        if self._spec.training and self._spec.training.offload_optimizer:
            self._optimizer.move("cpu")

    def inference_model(self) -> AbstractContextManager[InferenceModel]:
        return self._lend()

    def named_weights(self) -> Iterator[tuple[str, Tensor]]:
        return self._model.named_parameters()

    def digest(self) -> str:
        return weights_digest(self.named_weights())

    def export(self, folder: Path) -> None:
        self._save_pretrained(folder, None)

    def save_optimizer(self, folder: Path) -> None:
        self._optimizer.move(None)
        whole = ((name, self._whole(tensor)) for name, tensor in self._optimizer.state().items())
        write_tensors(whole, folder, "optimizer", writes=self._world.rank == 0)
        self.offload_optimizer()

    def checkpoint_bytes(self, with_optimizer: bool) -> int:
        copies = 1 + with_optimizer * self._optimizer.state_copies
        return copies * 4 * sum(parameter.numel() for parameter in self._optimizer.parameters.values())

    @torch.no_grad()
    def load(self, weights: Path | None, optimizer: Path | None) -> None:
        # Through from_pretrained, which knows how each architecture's weights are named and fused on disk.
        saved = load_model(self._spec.files, torch.float32, None, str(weights) if weights else None)
        for name, weight in saved.named_parameters():
            parameter = self._optimizer.parameters[name]
            local(parameter).copy_(local(self._own_part(weight, parameter)))
        self._optimizer.load(
            open_tensors(optimizer.glob("optimizer*.safetensors") if optimizer else ()), self._own_part
        )

    def _own_passes(self, rows: Sequence[Row], max_rows: int | None) -> list[list[int]]:
        """Every rank makes as many passes as the busiest. An empty one runs on a filler row that counts for nothing."""
        plans = []
        for share in shares([len(row.tokens) for row in rows], self._world.size):
            passes = self._network.plan([rows[i] for i in share], self._tokens_per_pass, max_rows)
            plans.append([[share[i] for i in members] for members in passes])
        own = plans[self._world.rank]
        return own + [[]] * (max(map(len, plans)) - len(own))

    @contextmanager
    def _lend(self) -> Iterator[InferenceModel]:
        self.offload_optimizer()
        # One autocast block for all of generation, so that each weight is cast to bf16 once.
        with torch.no_grad(), self._compute.autocast():
            yield self._inference

    def _local_state(self) -> dict[str, Tensor]:
        return {name: local(t.detach()) for name, t in (self._optimizer.parameters | self._optimizer.state()).items()}

    def _save_pretrained(self, folder: Path, weights: dict[str, Tensor] | None) -> None:
        with as_os_error():
            self._model.save_pretrained(folder, state_dict=weights)
            self._spec.files.tokenizer.hf.save_pretrained(folder)

    def _place(self) -> None:
        self._model.to(self._compute.device)
        for parameter in self._model.parameters() if self._spec.training else ():
            parameter.data = parameter.data.clone()  # off the mapped file, which may be deleted or replaced

    def _forward(self, rows: Sequence[Row]) -> Tensor:
        return self._network(rows)

    def _sum_over_ranks(self, number: Tensor) -> Tensor:
        return number

    def _whole(self, tensor: Tensor) -> Tensor:
        return tensor

    def _own_part(self, whole: Any, like: Tensor) -> Tensor:
        """This rank's part of `whole`, a tensor or a lazy slice, laid out as the parameter `like` is."""
        return whole[...].to(like.device, copy=True)


def _checkpoint_layers(model: Any) -> None:
    """transformers' own switch works only in training mode, which would turn dropout on."""

    def run(forward: Callable[..., Any], *args: Any, **options: Any) -> Any:
        if not torch.is_grad_enabled():
            return forward(*args, **options)
        return checkpoint(partial(forward, **options), *args, use_reentrant=False)

    layers = [module for module in model.modules() if isinstance(module, GradientCheckpointingLayer)]
    if not layers:
        raise UserError(
            f"model.activations_checkpoint_granularity: {type(model).__name__} does not support it. Unset it."
        )
    for layer in layers:
        layer.forward = partial(run, layer.forward)
