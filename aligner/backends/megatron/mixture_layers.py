"""The router and the experts inside megatron-core's MoELayer, whose dispatcher sends the tokens between the ranks.

megatron-core's own router picks groups of experts by another rule than GLM's, and its own experts need Transformer
Engine to run in one matrix product. Shapes: T tokens on this rank, H hidden channels, E experts.
"""

from functools import partial

import torch
from megatron.core.transformer import ModuleSpec, TransformerConfig
from torch import Tensor, nn

from aligner.backends.experts import apply_experts, route
from aligner.models.mixtures import Mixture


def use_own_layers(moe_layer: ModuleSpec | partial[nn.Module], mixture: Mixture, layer: int) -> None:
    """`moe_layer` describes an MoELayer. That is a ModuleSpec in megatron-core 0.16, and a partial in 0.21."""
    submodules = moe_layer.keywords["submodules"] if isinstance(moe_layer, partial) else moe_layer.submodules
    submodules.router = partial(Router, mixture, layer)
    submodules.experts = LocalExperts


class Router(nn.Module):
    def __init__(self, mixture: Mixture, layer: int, config: TransformerConfig, **_: object) -> None:
        super().__init__()
        self._mixture = mixture
        self._layer = layer
        self.weight = nn.Parameter(torch.empty(mixture.experts, config.hidden_size, dtype=config.params_dtype))
        vars(self.weight)["sequence_parallel"] = config.sequence_parallel  # its gradient is then summed over the ranks
        self.bias = nn.Parameter(torch.empty(mixture.experts, dtype=torch.float32)) if mixture.groups else None

    def set_layer_number(self, layer_number: int) -> None:
        """MoELayer calls this with a number of its own."""

    def forward(self, hidden: Tensor, *_: object, **__: object) -> tuple[Tensor, Tensor]:
        """From [T, 1, H] to each expert's weight, and whether it is used. Both are [T, E]."""
        weights, experts = route(self._mixture, self._layer, hidden.flatten(0, 1), self.weight, self.bias)
        zeros = weights.new_zeros(len(weights), self._mixture.experts)
        return zeros.scatter(1, experts, weights), zeros.bool().scatter(1, experts, True)


class LocalExperts(nn.Module):
    """This rank's experts. Their weights are stacked as transformers stacks them in memory."""

    def __init__(self, count: int, config: TransformerConfig, **_: object) -> None:
        super().__init__()
        hidden = config.hidden_size
        width = config.moe_ffn_hidden_size
        device = "cpu" if config.use_cpu_initialization else "cuda"
        empty = partial(torch.empty, dtype=config.params_dtype, device=device)
        self.gate_up_proj = nn.Parameter(empty(count, 2 * width, hidden))
        self.down_proj = nn.Parameter(empty(count, hidden, width))
        for weight in self.parameters():
            vars(weight)["allreduce"] = False  # its gradient is summed over the ranks that hold the same experts

    def forward(self, hidden: Tensor, tokens_per_expert: Tensor, weights: Tensor, **_: object) -> tuple[Tensor, None]:
        """The tokens come sorted by expert. The second result stands for a bias."""
        return apply_experts(hidden, tokens_per_expert.cumsum(0), weights, self.gate_up_proj, self.down_proj), None
