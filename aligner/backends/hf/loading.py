"""Loads a transformers model for its purpose, and refuses one that would start with random weights."""

import tempfile
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from pathlib import Path

import torch
from transformers import PreTrainedModel

from aligner.backends.hf.adapter_merge import check_adapters_fit, merge_adapters
from aligner.backends.hf.model_classes import config_for, empty_model, model_class, own_attention
from aligner.backends.hf.placed_loading import Place, placing_weights
from aligner.errors import UserError, first_line
from aligner.models.model_files import ModelFiles
from aligner.models.peft_folder import ADAPTER_CONFIG

# transformers expands these weights on a CPU, and keeps them quantized on a recent GPU, where they could not train.
_DEQUANTIZED_METHODS = ("fp8", "mxfp4")


def load_model(
    files: ModelFiles, dtype: torch.dtype, attention: str | None, source: str | None = None, place: Place | None = None
) -> PreTrainedModel:
    """Load the checkpoint in `source`, or by default the weights in `files`, with their peft adapters merged in.

    The model stays in evaluation mode even while it trains, which turns off every kind of dropout. `place` is not used
    if there are adapters to merge, as peft needs the whole model.
    """
    is_initial = source is None
    if is_initial:
        check_adapters_fit(files)
    merges = is_initial and bool(files.adapters)
    with placing_weights(place, empty_model(files)) if place and not merges else nullcontext():
        model, missing = _from_pretrained(files, dtype, attention, source)
    # A critic that starts from a language model gets a new value head, which is all zeros.
    zero_head = files.purpose == "critic" and not files.is_classifier and is_initial
    if zero_head:
        missing = [name for name in missing if not name.startswith("score.")]
    if is_initial:
        missing = [name for name in missing if not any(name in adapter.shapes for adapter in files.adapters)]
    if missing:
        raise UserError(
            f"{files.origin} has no weights for {', '.join(missing[:3])}, which would be random. Give a whole model."
        )
    if files.purpose == "critic" and not has_token_head(model):
        raise UserError(f"{files.origin} has no linear head named score, so it cannot be a critic. Give another model.")
    if is_initial:
        merge_adapters(model, files)
    if zero_head:
        for parameter in model.score.parameters():
            torch.nn.init.zeros_(parameter)
    return model.eval()


def unmerged_weights(files: ModelFiles, dtype: torch.dtype) -> Iterator[tuple[str, torch.Tensor]]:
    """The weights of a folder that holds a model and an adapter, as transformers names them with that attached."""
    built_class = model_class(files)
    model = built_class.from_pretrained(files.source, config=config_for(built_class, files.config), dtype=dtype)
    return model.named_parameters()


def has_token_head(model: PreTrainedModel) -> bool:
    """Whether the model has a linear head, which can give an output at every position."""
    return isinstance(getattr(model, "score", None), torch.nn.Linear)


def _from_pretrained(
    files: ModelFiles, dtype: torch.dtype, attention: str | None, source: str | None
) -> tuple[PreTrainedModel, list[str]]:
    """The model, and the names of the weights that were not found."""
    built_class = model_class(files)
    config = config_for(built_class, files.config if source else files.base_config or files.config)
    if files.purpose != "policy":
        config.num_labels = files.num_attributes
    quantization = getattr(config, "quantization_config", None)
    if isinstance(quantization, dict) and quantization.get("quant_method") in _DEQUANTIZED_METHODS:
        quantization["dequantize"] = True
    try:
        with _without_adapter(source or files.source) as weights:
            model, loading_info = built_class.from_pretrained(
                weights,
                config=config,
                dtype=dtype,
                attn_implementation=attention or own_attention(config),
                key_mapping=getattr(built_class, "stored_names", None),
                output_loading_info=True,
                use_kernels=False,  # kernels from the Hub need a network, and may not be deterministic
            )
    except torch.OutOfMemoryError:
        raise
    except Exception as error:  # the Hub client, safetensors and each model raise their own kinds of exception
        raise UserError(f"{files.origin}: cannot load its weights ({first_line(error)}). Check its files.") from None
    return model, sorted(loading_info["missing_keys"])


@contextmanager
def _without_adapter(source: str) -> Iterator[str]:
    """transformers attaches an adapter that lies beside the weights, and then reports none of them as missing."""
    if not Path(source, ADAPTER_CONFIG).exists():
        yield source
        return
    with tempfile.TemporaryDirectory() as links:
        for path in Path(source).iterdir():
            if path.name != ADAPTER_CONFIG:
                Path(links, path.name).symlink_to(path.absolute())
        yield links
