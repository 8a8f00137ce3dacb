"""megatron-core's GPTModel, configured to compute what a Hugging Face model computes."""

import importlib.util
import math

import torch
from megatron.core.dist_checkpointing.mapping import ShardedStateDict
from megatron.core.distributed import finalize_model_grads
from megatron.core.models.gpt import GPTModel, gpt_layer_specs
from megatron.core.process_groups_config import ProcessGroupCollection
from megatron.core.transformer import ModuleSpec, TransformerConfig
from megatron.core.transformer.transformer_block import TransformerBlockSubmodules
from megatron.core.utils import make_tp_sharded_tensor_for_checkpoint
from torch import Tensor, nn
from transformers import PreTrainedConfig

from aligner.backends.experts import pass_hook_to_router
from aligner.backends.megatron.layers import PackedCoreAttention, PackParams, ReplicatedHead, SequenceParallelRMSNorm
from aligner.backends.megatron.mixture_layers import use_own_layers
from aligner.backends.spec import ModelSpec
from aligner.distributed.device import ComputeDevice
from aligner.models.architectures import architecture_of, head_size, mixture_of
from aligner.models.mixtures import Mixture


class MegatronModel(GPTModel):
    def forward(self, tokens: Tensor, positions: Tensor, pack: PackParams) -> Tensor:
        """From a pack's tokens and their positions, both [T], to this stage's hidden states [T, 1, H].

        GPTModel's own method ignores positions. It also applies the head at every one, and not only where it is read.
        """
        hidden = self.embedding(tokens[None], position_ids=None) if self.pre_process else None
        if hidden is not None and torch.is_grad_enabled() and not hidden.requires_grad:
            hidden = hidden.requires_grad_()  # with LoRA, the backward pass would skip a stage, or a recomputed layer
        angles = torch.outer(positions.float(), self.rotary_pos_emb.inv_freq)
        rope = torch.cat([angles, angles], dim=-1)[:, None, None]
        return self.decoder(hidden, attention_mask=None, rotary_pos_emb=rope, packed_seq_params=pack)

    def tie_embeddings_and_output_weights_state_dict(
        self, state: ShardedStateDict, output_key: str, embedding_key: str, metadata: object = None
    ) -> None:
        """The same as GPTModel's method, except that that one reads the global data-parallel group, which is unset."""
        if self.post_process and not self.pre_process:
            groups = self.pg_collection
            state[output_key] = make_tp_sharded_tensor_for_checkpoint(
                tensor=self.shared_embedding_or_output_weight(),
                key=embedding_key,
                replica_id=(1, 0, groups.dp_cp.rank()),
                allow_shape_mismatch=True,
                tp_group=groups.tp,
                dp_cp_group=groups.dp_cp,
            )


def build_model(spec: ModelSpec, compute: ComputeDevice, groups: ProcessGroupCollection) -> MegatronModel:
    """Collective. This rank's part of the model, with its weights not yet set. None of them trains yet."""
    files = spec.files
    layout = spec.layout
    is_policy = files.purpose == "policy"
    config = _transformer_config(spec, compute)
    padded_vocab_size = math.ceil(files.vocab_size / layout.tensor) * layout.tensor  # the added rows are never read
    model = MegatronModel(
        config,
        _block_spec(spec, config, compute, groups.pp.rank()),
        vocab_size=padded_vocab_size,
        max_sequence_length=files.context_length,
        pre_process=groups.pp.rank() == 0,
        post_process=groups.pp.rank() == layout.pipeline - 1,
        share_embeddings_and_output_weights=is_policy and files.config.tie_word_embeddings,
        position_embedding_type="rope",
        pg_collection=groups,
    )
    # The frequencies come from transformers: megatron-core hard-codes three of the four constants of Llama 3's scaling.
    model.rotary_pos_emb.inv_freq = _rope_frequencies(files.config).to(compute.device)
    if mixture_of(files.config):
        for layer in model.decoder.layers:
            pass_hook_to_router(layer, lambda kwargs: kwargs["packed_seq_params"].routing)
    if model.post_process and not is_policy:
        model.output_layer = ReplicatedHead(config.hidden_size, files.num_attributes, compute.dtype, groups)
    return model.to(compute.device).requires_grad_(False)


def _rope_frequencies(config: PreTrainedConfig) -> Tensor:
    """From the architecture's own class, such as Glm4MoeRotaryEmbedding, which rotates only a part of each head."""
    modeling = importlib.import_module(f"transformers.models.{config.model_type}.modeling_{config.model_type}")
    rope_class = getattr(modeling, type(config).__name__.replace("Config", "RotaryEmbedding"))
    return rope_class(config).inv_freq.clone()


def _transformer_config(spec: ModelSpec, compute: ComputeDevice) -> TransformerConfig:
    hf_config = spec.files.config
    layout = spec.layout
    recompute = {}
    if spec.training and spec.training.checkpoint_activations:
        recompute = {"recompute_granularity": "full", "recompute_method": "uniform", "recompute_num_layers": 1}
    return TransformerConfig(
        num_layers=hf_config.num_hidden_layers,
        hidden_size=hf_config.hidden_size,
        ffn_hidden_size=hf_config.intermediate_size,
        num_attention_heads=hf_config.num_attention_heads,
        num_query_groups=hf_config.num_key_value_heads,
        kv_channels=head_size(hf_config),
        normalization="RMSNorm",
        layernorm_epsilon=hf_config.rms_norm_eps,
        gated_linear_unit=True,
        activation_func=nn.functional.silu,
        add_bias_linear=False,
        add_qkv_bias=architecture_of(hf_config).qkv_bias,
        qk_layernorm=architecture_of(hf_config).qk_norm,
        hidden_dropout=0.0,
        attention_dropout=0.0,
        perform_initialization=False,
        use_cpu_initialization=compute.device.type == "cpu",
        bf16=compute.dtype == torch.bfloat16,
        params_dtype=compute.dtype,
        pipeline_dtype=compute.dtype,
        tensor_model_parallel_size=layout.tensor,
        pipeline_model_parallel_size=layout.pipeline,
        context_parallel_size=layout.context,
        sequence_parallel=layout.sequence_parallel,
        variable_seq_lengths=True,
        batch_p2p_sync=False,  # the host would wait for the GPU at every exchange between stages
        moe_token_dispatcher_type="alltoall",  # variable_seq_lengths demands it, even of a dense model
        calculate_per_token_loss=True,  # gradients are then summed, not averaged, over micro-batches and ranks
        finalize_model_grads_func=_finalize_gradients if spec.training else None,
        **recompute,
        **_expert_settings(mixture_of(hf_config), layout.expert),
    )


def _expert_settings(mixture: Mixture | None, expert_ranks: int) -> dict[str, object]:
    """No capacity is set, so no token is dropped."""
    if mixture is None:
        return {}
    return {
        "num_moe_experts": mixture.experts,
        "moe_router_topk": mixture.choices,
        "moe_router_pre_softmax": True,  # only its checks read this, which refuse one choice without it
        "moe_ffn_hidden_size": mixture.width,
        "moe_shared_expert_intermediate_size": mixture.shared_width or None,
        "expert_model_parallel_size": expert_ranks,
        "expert_tensor_parallel_size": 1,
    }


def _finalize_gradients(chunks: list[nn.Module], token_count: Tensor | None, **options: object) -> None:
    """Given the count, megatron-core would read it from the device and divide by it. The loss is a mean already."""
    finalize_model_grads(chunks, None, **options)


def _block_spec(
    spec: ModelSpec, config: TransformerConfig, compute: ComputeDevice, stage: int
) -> TransformerBlockSubmodules:
    """Transformer Engine's linear layers and norms where they can run, and otherwise megatron-core's local ones."""
    has_adapters = spec.training and spec.training.lora  # they need the output of a norm that it would fuse away
    can_run = compute.device.type == "cuda" and config.bf16 and importlib.util.find_spec("transformer_engine")
    build_layer = _local_layer
    final_norm = SequenceParallelRMSNorm
    if can_run and not has_adapters:
        from megatron.core.extensions.transformer_engine import TENorm

        build_layer = _transformer_engine_layer
        final_norm = TENorm
    mixture = mixture_of(spec.files.config)
    layers_per_stage = config.num_layers // config.pipeline_model_parallel_size
    layers = []
    for index in range(stage * layers_per_stage, (stage + 1) * layers_per_stage):
        experts = mixture.experts if mixture and index in mixture.layers else None
        layer = build_layer(config, experts)
        layer.submodules.self_attention.submodules.core_attention = PackedCoreAttention
        if mixture and experts:
            use_own_layers(layer.submodules.mlp, mixture, index)
        layers.append(layer)
    return TransformerBlockSubmodules(layers, layer_norm=final_norm)


def _transformer_engine_layer(config: TransformerConfig, experts: int | None) -> ModuleSpec:
    return gpt_layer_specs.get_gpt_layer_with_transformer_engine_spec(experts, qk_layernorm=config.qk_layernorm)


def _local_layer(config: TransformerConfig, experts: int | None) -> ModuleSpec:
    layer = gpt_layer_specs.get_gpt_layer_local_spec(experts, normalization="RMSNorm")
    layer.submodules.input_layernorm = SequenceParallelRMSNorm
    layer.submodules.pre_mlp_layernorm = SequenceParallelRMSNorm
    if config.qk_layernorm:
        layer.submodules.self_attention.submodules.q_layernorm = SequenceParallelRMSNorm
        layer.submodules.self_attention.submodules.k_layernorm = SequenceParallelRMSNorm
    return layer
