"""Checks, from a model's config alone, that it can be split over ranks in the way that a layout asks."""

import importlib.util
from dataclasses import replace

from aligner.config.layout import Layout, divisors
from aligner.errors import UserError
from aligner.models.architectures import ARCHITECTURES, architecture_of, mixture_of
from aligner.models.model_files import ModelFiles

_STATIC_ROPE_TYPES = ("default", "linear", "llama3")  # their frequencies do not depend on the sequence's length


def check_layout(files: ModelFiles, layout: Layout) -> None:
    config = files.config
    if layout.backend == "megatron":
        if importlib.util.find_spec("megatron") is None:
            raise UserError("The megatron back end needs megatron-core. Install aligner's extra: 'aligner[megatron]'.")
        _check_architecture(
            files, feature="The megatron back end", remedy="Use model.backend=hf, which is data parallel with FSDP2."
        )
        if files.adapters:
            raise UserError(
                f"The megatron back end cannot take {files.origin}: it is a peft adapter. Use model.backend=hf, or "
                "merge it and give the result: with `aligner export` if it is a run's checkpoint, and otherwise with "
                "peft's merge_and_unload()."
            )
        _check_tensor_size(files, "model.tensor_model_parallel_size", layout.tensor, splits_experts=False)
        _check_expert_size(files, layout.expert)
        if config.num_hidden_layers % layout.pipeline:
            raise UserError(
                f"model.pipeline_model_parallel_size={layout.pipeline} does not divide the {config.num_hidden_layers} "
                f"layers of {files.source}. These would: {divisors(config.num_hidden_layers)}."
            )
    if layout.generation_tensor > 1:
        key = "model.ppo.generation_tensor_parallel_size"
        _check_architecture(files, feature=key, remedy="Set it to 1.")
        _check_tensor_size(files, key, layout.generation_tensor, splits_experts=True)


def layout_for(files: ModelFiles, layout: Layout) -> Layout:
    """The layout that this model runs in. A dense policy and a teacher with experts, say, are given the same one."""
    if mixture_of(files.config) is None:
        return replace(layout, expert=1)
    # The experts are not split by tensor parallelism, so its ranks bring them different tokens.
    return replace(layout, sequence_parallel=layout.tensor > 1)


def _check_architecture(files: ModelFiles, feature: str, remedy: str) -> None:
    config = files.config
    window = getattr(config, "sliding_window", None)
    architecture = architecture_of(config)
    has_output_bias = getattr(config, "attention_bias", False) and not architecture.qkv_bias
    if not architecture.megatron:
        supported = [name for name, row in ARCHITECTURES.items() if row.megatron]
        problem = f"it is a {config.model_type}, and not one of {', '.join(supported)}"
    elif getattr(config, "quantization_config", None):
        problem = "it is quantized"
        remedy = "Give the model that it was made from."
    elif config.rope_parameters["rope_type"] not in _STATIC_ROPE_TYPES:
        problem = f"it has {config.rope_parameters['rope_type']} RoPE scaling"
    elif config.hidden_act != "silu" or has_output_bias or getattr(config, "mlp_bias", False):
        problem = "it has another activation than SiLU, or biases on its output projections"
    elif window and window < files.context_length:
        problem = "it has a sliding window"
        remedy = f"Set model.encoder_seq_length={window}, within which it has no effect."
    else:
        return
    raise UserError(f"{feature} cannot take {files.origin}: {problem}. {remedy}")


def _check_expert_size(files: ModelFiles, size: int) -> None:
    mixture = mixture_of(files.config)
    if mixture and mixture.experts % size:
        raise UserError(
            f"model.expert_model_parallel_size={size} does not divide the {mixture.experts} experts of {files.source}. "
            f"These would: {divisors(mixture.experts)}."
        )


def _check_tensor_size(files: ModelFiles, key: str, size: int, splits_experts: bool) -> None:
    heads = files.config.num_key_value_heads
    widths = [files.config.intermediate_size]
    if mixture := mixture_of(files.config):
        widths += [mixture.shared_width, mixture.width * splits_experts]
    width = next((width for width in widths if width % size), widths[0])
    if heads % size or width % size:
        raise UserError(
            f"{key}={size} does not divide the {heads} key heads and the MLP width {width} of {files.source}. "
            f"These would: {divisors(heads, *widths)}."
        )
