"""The one table of what each architecture supports. A test holds the list in docs/configuration.md to it.

A causal LM that has no row here still trains: on the hf back end, in padded micro-batches, with transformers' layers.
"""

from collections.abc import Callable
from dataclasses import dataclass, field, replace
from typing import Literal

from transformers import PreTrainedConfig

from aligner.models.mixtures import Mixture, glm4_mixture, mixtral_mixture, qwen3_mixture

_LLAMA_OUTPUTS = ("o_proj", "down_proj")
_COMMON_OUTPUTS = (*_LLAMA_OUTPUTS, "out_proj", "c_proj", "dense", "dense_4h_to_h", "fc2", "fc_out")


@dataclass(frozen=True)
class Architecture:
    # Whether sequences can be packed into one row with no padding, and with which kind of attention.
    #   causal: tokens interact only through plain causal attention, and the LM head is one linear layer.
    #   bidirectional: an encoder whose classifier reads the first token.
    packing: Literal["causal", "bidirectional"] | None = None
    # On CPU, the RMSNorms and gated MLPs are replaced by kernels that keep fewer activations for the backward pass.
    lean_layers: bool = False
    # On CPU, each layer decodes through fused projections. This needs a layer that is built like Llama's or Qwen3's,
    # so the lean layers replace its attention block too.
    fast_decoding: bool = False
    # The megatron back end can train it, and generation can split it over tensor-parallel ranks.
    megatron: bool = False
    # The last linear layers of attention and of the MLP, which are the LoRA targets `attention_dense` and `mlp_fc2`.
    # The other linear layers of those two blocks are `attention_qkv` and `mlp_fc1`.
    lora_output_layers: tuple[str, ...] = _COMMON_OUTPUTS
    # How its attention differs from Llama's, for the megatron back end.
    qkv_bias: bool = False
    qk_norm: bool = False
    # The flags above that differ from model to model, each with the key of the config that sets it.
    flags_in_config: dict[str, str] = field(default_factory=dict)
    # Reads a mixture of experts from its config. Such a model has expert parallelism and routing replay.
    mixture: Callable[[PreTrainedConfig], Mixture] | None = None
    # Its files may have further layers, for multi-token prediction. They do not train, and an export keeps them.
    prediction_layers: bool = False


_LLAMA_LIKE = Architecture(packing="causal", lora_output_layers=_LLAMA_OUTPUTS)
_LLAMA = replace(_LLAMA_LIKE, lean_layers=True, fast_decoding=True, megatron=True)
_MIXTURE = replace(_LLAMA_LIKE, megatron=True)
_ENCODER = Architecture(packing="bidirectional")

# By the `model_type` in a model's config.json. The tests compare every row with transformers' own forward pass.
ARCHITECTURES = {
    "llama": _LLAMA,
    "mistral": _LLAMA,
    "qwen2": replace(_LLAMA, qkv_bias=True),
    "qwen3": replace(_LLAMA, qk_norm=True),
    "qwen3_moe": replace(_MIXTURE, mixture=qwen3_mixture, qk_norm=True),
    "mixtral": replace(_MIXTURE, mixture=mixtral_mixture),
    "glm4_moe": replace(
        _MIXTURE,
        mixture=glm4_mixture,
        flags_in_config={"qkv_bias": "attention_bias", "qk_norm": "use_qk_norm"},
        prediction_layers=True,
    ),
    "smollm3": replace(_LLAMA_LIKE, lean_layers=True),
    "gemma": _LLAMA_LIKE,
    "olmo2": _LLAMA_LIKE,
    "gpt2": Architecture(packing="causal", lora_output_layers=("c_proj",)),
    "gpt_neox": Architecture(packing="causal", lora_output_layers=("dense", "dense_4h_to_h")),
    "bert": _ENCODER,
    "distilbert": _ENCODER,
    "electra": _ENCODER,
    "roberta": _ENCODER,
    "xlm-roberta": _ENCODER,
}

# Models that transformers lists as language models, but that cannot be run as a causal LM on text alone.
NOT_TEXT_MODELS = {
    **dict.fromkeys(
        ("blip", "blip-2", "instructblip", "instructblipvideo", "kosmos-2", "idefics", "pi0", "pi05"),
        "needs an image with every prompt",
    ),
    **dict.fromkeys(("kyutai_speech_to_text", "voxtral_realtime"), "needs audio with every prompt"),
    **dict.fromkeys(("paligemma", "diffusion_gemma", "cpmant", "xlnet"), "lets tokens attend to later ones"),
    **dict.fromkeys(("gemma4_assistant", "gemma4_unified_assistant"), "only drafts tokens for another model"),
    **dict.fromkeys(("qwen2_5_omni", "qwen3_omni_moe"), "is several models in one"),
    "nemotron_h_omni": "does not expose its LM head",
    "prophetnet": "predicts several tokens at each position",
    "shieldgemma2": "classifies images",
}

# Linear layers that LoRA leaves out, by the class of the module that holds them. That module multiplies by the layer's
# weight without calling the layer, so an adapter would be ignored. peft refuses a Mamba's out_proj for that reason.
LAYERS_WITHOUT_LORA = {
    "MambaMixer": ("dt_proj", "out_proj"),
    "FalconMambaMixer": ("dt_proj", "out_proj"),
    "Mamba2Mixer": ("out_proj",),
    "FalconH1Mixer": ("out_proj",),
    "NemotronHMamba2Mixer": ("out_proj",),
    "JambaMambaMixer": ("dt_proj",),
    "LongcatFlashTopkRouter": ("classifier",),
}
# Subclasses of Linear that compute something else, such as a router that also chooses its experts.
CLASSES_WITHOUT_LORA = ("Llama4Router", "PhimoeTopKRouter", "DeepseekV4GroupedLinear")


def architecture_of(config: PreTrainedConfig) -> Architecture:
    row = ARCHITECTURES.get(config.model_type, Architecture())
    return replace(row, **{flag: getattr(config, key) for flag, key in row.flags_in_config.items()})


def mixture_of(config: PreTrainedConfig) -> Mixture | None:
    """None for a dense model, and for a mixture of experts that has no row in the table."""
    read = architecture_of(config).mixture
    mixture = read(config) if read else None
    return mixture if mixture and mixture.layers else None


def layer_configs(config: PreTrainedConfig) -> list[PreTrainedConfig]:
    """The config of each layer of the text model. Some models, such as Gemma 4, give sizes only layer by layer."""
    return list(config.get_text_config().per_layer_config)


def key_width(layer: PreTrainedConfig) -> int:
    """The size of a token's keys in one layer, or 0 without attention."""
    key_heads = getattr(layer, "num_key_value_heads", None) or getattr(layer, "num_attention_heads", 0)
    return key_heads * head_size(layer) if key_heads else 0


def head_size(config: PreTrainedConfig) -> int:
    return getattr(config, "head_dim", None) or config.hidden_size // config.num_attention_heads
