"""AdamW or SGD, with the optimizer's state addressed by the parameters' names."""

from collections.abc import Callable, Container, Mapping
from types import EllipsisType
from typing import Protocol

import torch
from torch import Tensor, nn

from aligner.backends.spec import TrainingSpec


class Sliceable(Protocol):
    """A tensor, or a lazy slice of a safetensors file, which reads only the part that is indexed."""

    def __getitem__(self, index: slice | EllipsisType, /) -> Tensor: ...


def local_shard(tensor: Tensor) -> Tensor:
    """This rank's part of a DTensor, which FSDP has sharded. Any other tensor is returned as it is."""
    return tensor.to_local() if hasattr(tensor, "to_local") else tensor


class NamedOptimizer:
    def __init__(self, model: nn.Module, training: TrainingSpec) -> None:
        self.parameters: dict[str, Tensor] = {name: p for name, p in model.named_parameters() if p.requires_grad}
        groups = _parameter_groups(self.parameters, training)
        optim = training.optim
        self._optimizer: torch.optim.Optimizer
        if optim.name == "sgd":
            self._optimizer = torch.optim.SGD(groups)
            self.moments_per_parameter = 0
        else:
            betas = (optim.betas[0], optim.betas[1])
            self._optimizer = torch.optim.AdamW(groups, betas=betas, eps=optim.eps, fused=True)
            self.moments_per_parameter = 2

    def step(self, lr_factor: float) -> None:
        for group in self._optimizer.param_groups:
            group["lr"] = group["peak_lr"] * lr_factor
        self.move_state_to_parameters()
        self._optimizer.step()

    def zero_grad(self) -> None:
        self._optimizer.zero_grad()

    def local_gradients(self) -> list[Tensor]:
        return [local_shard(parameter.grad) for parameter in self.parameters.values() if parameter.grad is not None]

    def move_state_to_host(self) -> None:
        for state in self._optimizer.state.values():
            _move_state(state, torch.device("cpu"))

    def move_state_to_parameters(self) -> None:
        for parameter, state in self._optimizer.state.items():
            _move_state(state, parameter.device)

    def state(self) -> dict[str, Tensor]:
        """Every tensor of the state, under a key such as `lm_head.weight/exp_avg`. A load keeps their order."""
        tensors = {}
        for name, parameter in self.parameters.items():
            for kind, tensor in sorted(self._optimizer.state.get(parameter, {}).items()):
                tensors[f"{name}/{kind}"] = tensor
        return tensors

    def drop_state_not_in(self, keys: Container[str]) -> None:
        """Drop the state of each parameter that has none among `keys`, which come from an earlier `state()`."""
        for name, parameter in self.parameters.items():
            if f"{name}/step" not in keys:
                self._optimizer.state.pop(parameter, None)

    def load(self, stored: Mapping[str, Sliceable], shard: Callable[[Sliceable, Tensor], Tensor]) -> None:
        """`stored` has the keys that `state()` gives. `shard` reads the part that matches this rank's parameter."""
        self._optimizer.state.clear()
        for key, whole in stored.items():
            name, _, kind = key.rpartition("/")
            parameter = self.parameters[name]
            state = self._optimizer.state[parameter]
            if kind == "step":  # a scalar, which every rank holds
                state[kind] = whole[...].to(parameter.device, copy=True)
            else:
                state[kind] = shard(whole, parameter)


def _parameter_groups(parameters: dict[str, Tensor], training: TrainingSpec) -> list[dict[str, object]]:
    """A value or reward head has its own learning rate. Biases and norms have no weight decay."""
    grouped: dict[tuple[float, float], list[Tensor]] = {}
    for name, parameter in parameters.items():
        lr = training.head_lr if name.startswith("score.") else training.optim.lr
        weight_decay = training.optim.weight_decay if parameter.ndim > 1 else 0.0
        grouped.setdefault((lr, weight_decay), []).append(parameter)
    return [{"params": members, "peak_lr": lr, "weight_decay": decay} for (lr, decay), members in grouped.items()]


def _move_state(state: dict[str, Tensor], device: torch.device) -> None:
    for kind, tensor in state.items():
        if hasattr(tensor, "_local_tensor"):  # a DTensor's own `to` would keep it on its mesh's device
            tensor._local_tensor = tensor._local_tensor.to(device)
        else:
            state[kind] = tensor.to(device)
