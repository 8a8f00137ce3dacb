"""Has a transformers model route its tokens, and apply its experts, with backends/experts.py."""

from functools import partial

import torch
from torch import Tensor, nn
from transformers import PreTrainedModel

from aligner.backends.experts import apply_experts, pass_hook_to_router, route
from aligner.models.architectures import mixture_of
from aligner.models.mixtures import Mixture


def install_mixture_layers(model: PreTrainedModel, freeze_router: bool = False) -> None:
    """The modules keep their classes and weights. A model that is not a mixture of the table stays as it is."""
    if mixture := mixture_of(model.config):
        model.config.output_router_logits = False  # fine-tuning often leaves it on, and `_route` gives no logits
        for index in mixture.layers:
            layer = model.base_model.layers[index]
            pass_hook_to_router(layer, lambda kwargs: kwargs.get("aligner_routing"))
            layer.mlp.gate.forward = partial(_route, mixture, index, layer.mlp.gate)
            layer.mlp.experts.forward = partial(_mix, layer.mlp.experts)
            if freeze_router:
                layer.mlp.gate.requires_grad_(False)


def _route(mixture: Mixture, layer: int, gate: nn.Module, hidden: Tensor) -> tuple[None, Tensor, Tensor]:
    """The first result stands for the logits, which only transformers' own balancing loss reads."""
    bias = getattr(gate, "e_score_correction_bias", None)
    return None, *route(mixture, layer, hidden.flatten(0, -2), gate.get_parameter("weight"), bias)


def _mix(module: nn.Module, hidden: Tensor, experts: Tensor, weights: Tensor) -> Tensor:
    """From [T, H] to [T, H]. On a CPU, transformers' own version sums a token's gradients in no fixed order."""
    gate_up = module.get_parameter("gate_up_proj")
    down = module.get_parameter("down_proj")
    sorted_experts, order = experts.flatten().sort(stable=True)
    ends = torch.searchsorted(sorted_experts, torch.arange(len(down), device=down.device), right=True)
    inputs = hidden.index_select(0, order // experts.shape[1])
    outputs = apply_experts(inputs, ends, weights.flatten().index_select(0, order), gate_up, down)
    return outputs.index_select(0, order.argsort()).unflatten(0, experts.shape).sum(1).to(hidden.dtype)
