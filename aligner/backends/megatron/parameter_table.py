"""Which Hugging Face weights each megatron-core parameter is made of, as transformers names them in memory.

To add an architecture's weights, give it a flag in models/architectures.py, pass that flag to megatron-core in
model.py, and add a `ParameterMapping` for each new parameter here. `qkv_bias` and `qk_norm` are examples.
"""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace

from transformers import PreTrainedConfig

from aligner.models.architectures import architecture_of, head_size, mixture_of
from aligner.models.mixtures import Mixture
from aligner.models.model_files import ModelFiles

SCORE_WEIGHT = "score.weight"  # a reward or value head
ROUTER_WEIGHT = "mlp.gate.weight"
ROUTER_BIAS = "mlp.gate.e_score_correction_bias"  # it never trains, and transformers has it as a buffer


@dataclass(frozen=True)
class ParameterMapping:
    """One megatron-core parameter, and the Hugging Face weights that are concatenated along dimension 0 to make it."""

    name: str  # megatron-core's, within the parameter's pipeline stage
    hf_shapes: Mapping[str, tuple[int, ...]]  # by Hugging Face name, in the order of concatenation
    shard_dim: int | None = None  # the dimension that tensor parallelism splits; None if every rank has all of it
    interleave: int = 1  # how many times the weights alternate within a shard: Q, K and V do so once per key head
    transformer_engine_name: str | None = None  # if it differs: those layers fuse a norm into the next linear layer
    stage: int = 0
    by_expert: bool = False  # `shard_dim` counts experts, and is split by expert parallelism instead
    float32: bool = False  # whatever the compute dtype is

    def holds(self, suffix: str) -> bool:
        return any(name.endswith(suffix) for name in self.hf_shapes)


def parameter_mappings(files: ModelFiles, tensor_size: int, num_stages: int) -> Iterator[ParameterMapping]:
    """The parameters of all pipeline stages."""
    config = files.config
    hidden = config.hidden_size
    embeddings = ParameterMapping(
        "embedding.word_embeddings.weight", {"model.embed_tokens.weight": (files.vocab_size, hidden)}, shard_dim=0
    )
    yield embeddings

    mixture = mixture_of(config)
    layers_per_stage = config.num_hidden_layers // num_stages
    for layer in range(config.num_hidden_layers):
        in_mlp = _mixture_mappings(mixture, hidden) if mixture and layer in mixture.layers else _dense_mappings(config)
        for mapping in (*_attention_mappings(config, tensor_size), *in_mlp):
            yield _in_layer(mapping, layer, layers_per_stage)

    last = num_stages - 1
    yield ParameterMapping("decoder.final_layernorm.weight", {"model.norm.weight": (hidden,)}, stage=last)
    head = "output_layer.weight"
    if files.purpose != "policy":
        yield ParameterMapping(head, {SCORE_WEIGHT: (files.num_attributes, hidden)}, stage=last)
    elif not config.tie_word_embeddings:
        yield ParameterMapping(head, {"lm_head.weight": (files.vocab_size, hidden)}, shard_dim=0, stage=last)
    elif num_stages > 1:  # the last stage has its own copy of tied embeddings
        yield replace(embeddings, name=head, stage=last)


def _attention_mappings(config: PreTrainedConfig, tensor_size: int) -> Iterator[ParameterMapping]:
    """The names are relative to a layer."""
    hidden = config.hidden_size
    head_dim = head_size(config)
    query_size = config.num_attention_heads * head_dim
    key_size = config.num_key_value_heads * head_dim
    key_heads_per_rank = config.num_key_value_heads // tensor_size
    yield ParameterMapping(
        "input_layernorm.weight",
        {"input_layernorm.weight": (hidden,)},
        transformer_engine_name="self_attention.linear_qkv.layer_norm_weight",
    )
    yield ParameterMapping(
        "self_attention.linear_qkv.weight",
        {
            "self_attn.q_proj.weight": (query_size, hidden),
            "self_attn.k_proj.weight": (key_size, hidden),
            "self_attn.v_proj.weight": (key_size, hidden),
        },
        shard_dim=0,
        interleave=key_heads_per_rank,
    )
    if architecture_of(config).qkv_bias:
        yield ParameterMapping(
            "self_attention.linear_qkv.bias",
            {
                "self_attn.q_proj.bias": (query_size,),
                "self_attn.k_proj.bias": (key_size,),
                "self_attn.v_proj.bias": (key_size,),
            },
            shard_dim=0,
            interleave=key_heads_per_rank,
        )
    if architecture_of(config).qk_norm:
        yield ParameterMapping("self_attention.q_layernorm.weight", {"self_attn.q_norm.weight": (head_dim,)})
        yield ParameterMapping("self_attention.k_layernorm.weight", {"self_attn.k_norm.weight": (head_dim,)})
    yield ParameterMapping(
        "self_attention.linear_proj.weight", {"self_attn.o_proj.weight": (hidden, query_size)}, shard_dim=1
    )


def _dense_mappings(config: PreTrainedConfig) -> Iterator[ParameterMapping]:
    """The names are relative to a layer."""
    yield ParameterMapping(
        "pre_mlp_layernorm.weight",
        {"post_attention_layernorm.weight": (config.hidden_size,)},
        transformer_engine_name="mlp.linear_fc1.layer_norm_weight",
    )
    yield from _mlp_mappings("mlp", config.hidden_size, config.intermediate_size)


def _mixture_mappings(mixture: Mixture, hidden: int) -> Iterator[ParameterMapping]:
    """The names are relative to a layer. stored_model.py converts the experts from and to their form on disk."""
    yield ParameterMapping("pre_mlp_layernorm.weight", {"post_attention_layernorm.weight": (hidden,)})
    yield ParameterMapping("mlp.router.weight", {ROUTER_WEIGHT: (mixture.experts, hidden)})
    if mixture.groups:
        yield ParameterMapping("mlp.router.bias", {ROUTER_BIAS: (mixture.experts,)}, float32=True)
    shapes = {"mlp.experts.gate_up_proj": (2 * mixture.width, hidden), "mlp.experts.down_proj": (hidden, mixture.width)}
    for name, shape in shapes.items():
        yield ParameterMapping(name, {name: (mixture.experts, *shape)}, shard_dim=0, by_expert=True)
    if mixture.shared_width:
        yield from _mlp_mappings("mlp.shared_experts", hidden, mixture.shared_width)


def _mlp_mappings(mlp: str, hidden: int, width: int) -> Iterator[ParameterMapping]:
    gate_and_up = {f"{mlp}.gate_proj.weight": (width, hidden), f"{mlp}.up_proj.weight": (width, hidden)}
    yield ParameterMapping(f"{mlp}.linear_fc1.weight", gate_and_up, shard_dim=0)
    yield ParameterMapping(f"{mlp}.linear_fc2.weight", {f"{mlp}.down_proj.weight": (hidden, width)}, shard_dim=1)


def _in_layer(mapping: ParameterMapping, layer: int, layers_per_stage: int) -> ParameterMapping:
    """Give a layer's mapping its full names and its stage. megatron-core numbers each stage's layers from 0."""
    stage, index_in_stage = divmod(layer, layers_per_stage)
    prefix = f"decoder.layers.{index_in_stage}."
    return replace(
        mapping,
        name=prefix + mapping.name,
        hf_shapes={f"model.layers.{layer}.{name}": shape for name, shape in mapping.hf_shapes.items()},
        transformer_engine_name=prefix + mapping.transformer_engine_name if mapping.transformer_engine_name else None,
        stage=stage,
    )
