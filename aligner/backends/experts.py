"""The router and the experts of a mixture. Both back ends and the built-in engine compute them with this code.

Shapes: T tokens, H hidden channels, E experts, K choices for each token, F channels inside an expert.
"""

from collections.abc import Callable
from contextvars import ContextVar
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.functional import grouped_mm, linear, silu

from aligner.models.mixtures import ExpertGroups, Mixture

# Sees every routing of one forward pass, and may change it. It takes the index of the layer among those with experts,
# the scores [T, E] and the router's choice [T, K]. It returns the scores and the experts to use.
RoutingHook = Callable[[int, Tensor, Tensor], tuple[Tensor, Tensor]]
_HOOK: ContextVar[RoutingHook | None] = ContextVar("routing hook", default=None)
_GROUPED_ALIGNMENT = 16  # grouped_mm takes only matrices whose rows have a multiple of this many bytes


def pass_hook_to_router(layer: nn.Module, find_hook: Callable[[dict[str, Any]], RoutingHook | None]) -> None:
    """`find_hook` takes the hook from a transformer layer's keyword arguments, which do not reach its router.

    This happens inside the layer's forward method, so it happens again when the backward pass recomputes the layer.
    """
    forward = layer.forward

    def forward_with_hook(*args: Any, **kwargs: Any) -> Any:
        before = _HOOK.set(find_hook(kwargs))
        try:
            return forward(*args, **kwargs)
        finally:
            _HOOK.reset(before)

    layer.forward = forward_with_hook


def route(mixture: Mixture, layer: int, hidden: Tensor, weight: Tensor, bias: Tensor | None) -> tuple[Tensor, Tensor]:
    """From [T, H] to each token's weights and experts, both [T, K]. In bf16, many scores would tie, so it is float32.

    The weights always come from the router's own scores, so it gets its gradient even where the experts are given.
    """
    with torch.autocast(hidden.device.type, enabled=False):
        logits = linear(hidden.float(), weight.float())
        scores = logits.sigmoid() if mixture.groups else logits.softmax(-1)
        ranking = scores.detach()
        if mixture.groups:
            assert bias is not None
            ranking = _within_best_groups(ranking + bias, mixture.groups)
        experts = ranking.topk(mixture.choices).indices
        if hook := _HOOK.get():
            scores, experts = hook(mixture.layers.index(layer), scores, experts)
        weights = scores.gather(1, experts)
        if mixture.normalizes:
            weights = weights / (weights.sum(-1, keepdim=True) + 1e-20)
        return weights * mixture.scale, experts


def apply_experts(hidden: Tensor, ends: Tensor, weights: Tensor, gate_up: Tensor, down: Tensor) -> Tensor:
    """The weighted outputs [N, H] for N inputs that are sorted by expert. `ends` [E] says where each expert's end.

    `gate_up` is [E, 2F, H], and `down` is [E, H, F]. An expert with no input gets a gradient of zeros.
    """
    gate, up = _grouped_linear(hidden.to(gate_up.dtype), gate_up, ends).chunk(2, dim=-1)
    weighted = silu(gate) * up * weights[:, None]
    return _grouped_linear(weighted.to(down.dtype), down, ends)


def _grouped_linear(inputs: Tensor, weight: Tensor, ends: Tensor) -> Tensor:
    # On a rank that got no token, plain products give the gradient of zeros whatever the device's kernel would do.
    if len(inputs) and all(size * weight.itemsize % _GROUPED_ALIGNMENT == 0 for size in weight.shape[1:]):
        return grouped_mm(inputs, weight.transpose(1, 2), offs=ends.to(inputs.device, torch.int32))
    parts = inputs.tensor_split(ends[:-1].tolist())
    return torch.cat([linear(part, matrix) for part, matrix in zip(parts, weight.unbind(), strict=True)])


def _within_best_groups(ranking: Tensor, groups: ExpertGroups) -> Tensor:
    by_group = ranking.unflatten(1, (groups.count, -1))
    best = by_group.topk(2).values.sum(-1).topk(groups.chosen).indices
    is_chosen = torch.zeros_like(by_group[:, :, 0], dtype=torch.bool).scatter(1, best, True)
    return by_group.masked_fill(~is_chosen[:, :, None], -torch.inf).flatten(1)
