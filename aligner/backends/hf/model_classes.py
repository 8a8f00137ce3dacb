"""Chooses the transformers class that runs a model for its purpose, and builds that model without weights."""

import copy

import torch
from transformers import (
    MODEL_FOR_CAUSAL_LM_MAPPING,
    MODEL_FOR_MULTIMODAL_LM_MAPPING,
    MODEL_FOR_SEQUENCE_CLASSIFICATION_MAPPING,
    MODEL_MAPPING,
    GenerationMixin,
    PreTrainedConfig,
    PreTrainedModel,
)
from transformers.conversion_mapping import get_checkpoint_conversion_mapping, register_checkpoint_conversion_mapping
from transformers.modeling_layers import GenericForSequenceClassification

from aligner.errors import UserError
from aligner.models.model_files import ModelFiles


def model_class(files: ModelFiles) -> type[PreTrainedModel]:
    if files.purpose == "policy":
        return _language_model_class(files)
    if type(files.config) in MODEL_FOR_SEQUENCE_CLASSIFICATION_MAPPING:
        return MODEL_FOR_SEQUENCE_CLASSIFICATION_MAPPING[type(files.config)]
    return _build_classifier_class(files)


def config_for(built_class: type[PreTrainedModel], config: PreTrainedConfig) -> PreTrainedConfig:
    """A copy of `config`, or of its text part if the class is only the text model of a multimodal one."""
    config = copy.deepcopy(config)
    text_config = config.get_text_config()
    if text_config is not config and built_class.config_class is type(text_config):
        if getattr(config, "quantization_config", None):
            text_config.quantization_config = config.quantization_config
        config = text_config
    if config.model_type == "rwkv":  # in evaluation mode it would divide some weights in place, and so export them
        config.rescale_every = 0
    return config


def own_attention(config: PreTrainedConfig) -> str | None:
    """The `attn_implementation` of a model that is not packed. None leaves the choice to transformers."""
    # For Gemma 2, transformers 5.17 chooses SDPA, which silently leaves out the cap on attention's scores.
    return "eager" if getattr(config.get_text_config(), "attn_logit_softcapping", None) else None


def empty_model(files: ModelFiles) -> PreTrainedModel:
    """The model on the meta device, where it has no weights and takes no memory."""
    built_class = model_class(files)
    config = config_for(built_class, files.config)
    if files.purpose != "policy":
        config.num_labels = files.num_attributes
    with torch.device("meta"):
        return built_class._from_config(config)


def other_modalities(model: PreTrainedModel) -> tuple[str, ...]:
    """The name prefixes of the parts of a multimodal model that text does not train, such as its vision tower."""
    text_config = model.config.get_text_config()
    if text_config is model.config:
        return ()
    parts = {name: part for name, part in model.named_modules() if isinstance(part, PreTrainedModel)}
    text_models = [f"{name}." for name, part in parts.items() if type(part.config) is type(text_config)]
    others = [f"{name}." for name, part in parts.items() if name and type(part.config) is not type(text_config)]
    return tuple(other for other in others if text_models and not any(text.startswith(other) for text in text_models))


def _language_model_class(files: ModelFiles) -> type[PreTrainedModel]:
    """AutoModelForCausalLM's choice. Otherwise the whole multimodal model, which is then given text alone."""
    kind = type(files.config)
    adapts_whole_model = any("language_model." in name for adapter in files.adapters for name in adapter.shapes)
    if kind in MODEL_FOR_CAUSAL_LM_MAPPING and not (adapts_whole_model and kind in MODEL_FOR_MULTIMODAL_LM_MAPPING):
        return MODEL_FOR_CAUSAL_LM_MAPPING[kind]
    return MODEL_FOR_MULTIMODAL_LM_MAPPING[kind]


def _build_classifier_class(files: ModelFiles) -> type[PreTrainedModel]:
    """transformers has no classifier for this architecture, so build one in the way that it builds the others."""
    config = files.config
    if not files.is_decoder or type(config) not in MODEL_MAPPING:
        raise UserError(f"{files.origin}: transformers cannot put a head on a {config.model_type}. Give another model.")
    language_model = _language_model_class(files)
    parents: tuple[type[PreTrainedModel], ...] = language_model.__mro__
    base = next(parent for parent in parents if parent.__name__.endswith("PreTrainedModel"))
    name = base.__name__.replace("PreTrainedModel", "ForSequenceClassification")
    attributes = {"base_model_prefix": base.base_model_prefix or "model", "__module__": base.__module__}
    if config.get_text_config() is not config and issubclass(MODEL_MAPPING[type(config)], GenerationMixin):
        # Llama 4 has no multimodal model without an LM head, so the classifier is built on its text model.
        attributes["config_class"] = type(config.get_text_config())
        attributes["stored_names"] = {r"^language_model\.model\.": "model."}
    elif conversions := get_checkpoint_conversion_mapping(language_model.__name__):
        # transformers finds some models' names on disk by their class, as it does Qwen2-VL's.
        register_checkpoint_conversion_mapping(name, conversions, overwrite=True)
    return type(name, (GenericForSequenceClassification, base), attributes)
