"""What the config of a mixture of experts says about its experts and its routers. architectures.py lists the models."""

from dataclasses import dataclass

import numpy as np
from transformers import PreTrainedConfig


@dataclass(frozen=True)
class ExpertGroups:
    """A token's experts all come from its `chosen` best groups. A group counts as the sum of its two best experts."""

    count: int
    chosen: int


@dataclass(frozen=True)
class Mixture:
    experts: int  # in each layer that has any
    choices: int  # the experts that a token goes to
    width: int  # of one expert's MLP
    layers: tuple[int, ...]  # those that have experts. The others have a dense MLP
    normalizes: bool  # whether the weights of a token's experts sum to 1, before `scale`
    scale: float = 1.0
    shared_width: int = 0  # of the MLP that every token goes through as well
    # With groups, the scores are sigmoids, and a fixed bias takes part in the choice. Without, they are a softmax.
    groups: ExpertGroups | None = None
    # The names on disk of a layer's MLP, and of an expert's gate, up and down projections.
    stored_block: str = "mlp"
    stored_projections: tuple[str, str, str] = ("gate_proj", "up_proj", "down_proj")

    def compact(self, experts: np.ndarray) -> np.ndarray:
        """From [tokens, layers, choices] to a rollout's `routed_experts`. Sorted, equal choices compare as equal."""
        small = experts.astype(np.min_scalar_type(self.experts - 1))
        return np.sort(small, axis=-1).reshape(len(experts), len(self.layers) * self.choices)


def qwen3_mixture(config: PreTrainedConfig) -> Mixture:
    step = config.decoder_sparse_step
    layers = [i for i in range(step - 1, config.num_hidden_layers, step) if i not in config.mlp_only_layers]
    return Mixture(
        experts=config.num_experts,
        choices=config.num_experts_per_tok,
        width=config.moe_intermediate_size,
        layers=tuple(layers) if config.num_experts else (),
        normalizes=config.norm_topk_prob,
    )


def mixtral_mixture(config: PreTrainedConfig) -> Mixture:
    return Mixture(
        experts=config.num_local_experts,
        choices=config.num_experts_per_tok,
        width=config.intermediate_size,
        layers=tuple(range(config.num_hidden_layers)),
        normalizes=True,
        stored_block="block_sparse_moe",
        stored_projections=("w1", "w3", "w2"),
    )


def glm4_mixture(config: PreTrainedConfig) -> Mixture:
    return Mixture(
        experts=config.n_routed_experts,
        choices=config.num_experts_per_tok,
        width=config.moe_intermediate_size,
        layers=tuple(range(config.first_k_dense_replace, config.num_hidden_layers)),
        normalizes=config.norm_topk_prob,
        scale=config.routed_scaling_factor,
        shared_width=config.moe_intermediate_size * config.n_shared_experts,
        groups=ExpertGroups(config.n_group, config.topk_group),
    )
