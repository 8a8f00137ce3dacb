"""A model's parameter counts and dimensions, worked out from its config alone."""

from dataclasses import dataclass

from transformers import PreTrainedConfig

from aligner.backends.hf.lora_targets import target_layers
from aligner.backends.hf.model_classes import empty_model, other_modalities
from aligner.config.actor import ActorConfig
from aligner.config.critic import CriticConfig
from aligner.config.run import RoleConfig
from aligner.models.architectures import key_width, layer_configs, mixture_of
from aligner.models.model_files import ModelFiles


@dataclass(frozen=True)
class ParameterCounts:
    total: int  # without LoRA's adapters
    trainable: int  # with LoRA, those of the adapters; never those of a vision tower or the like
    saved: int  # in a checkpoint's weights
    largest: int  # in one weight
    in_experts: int  # those that expert parallelism can share out

    @classmethod
    def of(cls, config: RoleConfig, files: ModelFiles) -> "ParameterCounts":
        model = empty_model(files)
        total = sum(parameter.numel() for parameter in model.parameters())
        largest = max(parameter.numel() for parameter in model.parameters())
        stacks = [weight for name, weight in model.named_parameters() if ".mlp.experts." in name]
        in_experts = sum(weight.numel() for weight in stacks) if mixture_of(files.config) else 0
        lora = config.model.peft.lora if isinstance(config, ActorConfig | CriticConfig) else None
        if lora is None:
            not_text = other_modalities(model)
            text = sum(weight.numel() for name, weight in model.named_parameters() if not name.startswith(not_text))
            return cls(total, trainable=text, saved=total, largest=largest, in_experts=in_experts)
        # The adapter of an [out, in] weight is a pair of matrices, [out, rank] and [rank, in].
        shapes = [model.get_submodule(name).weight.shape for name in target_layers(model, lora)]
        adapters = sum(lora.adapter_dim * sum(shape) for shape in shapes)
        return cls(total, trainable=adapters, saved=adapters, largest=largest, in_experts=in_experts)


@dataclass(frozen=True)
class ModelDimensions:
    """Where layers differ, a width is their mean."""

    layers: int
    width: int
    mlp_width: int
    key_width: int  # key heads times head size; 0 for a model without attention
    vocab_size: int

    @classmethod
    def of(cls, files: ModelFiles) -> "ModelDimensions":
        layers = layer_configs(files.config)
        mlp_widths = [_mlp_width(layer) for layer in layers]
        if mixture := mixture_of(files.config):
            # A token is copied for each of its experts, and those copies weigh about as much as a wider expert.
            for index in mixture.layers:
                mlp_widths[index] = mixture.choices * (mixture.width + layers[0].hidden_size) + mixture.shared_width
        return cls(
            layers=len(layers),
            width=layers[0].hidden_size,
            mlp_width=sum(mlp_widths) // len(layers),
            key_width=sum(key_width(layer) for layer in layers) // len(layers),
            vocab_size=files.vocab_size,
        )


def _mlp_width(layer: PreTrainedConfig) -> int:
    width = getattr(layer, "intermediate_size", None) or 4 * layer.hidden_size
    return max(width) if isinstance(width, list) else width  # Gemma 3n lists one for each layer
