"""Builds what a server says about itself: its model, its limits, and the digests that identify its scores."""

from __future__ import annotations

from dataclasses import asdict, replace
from typing import TYPE_CHECKING

from aligner.config.server_sections import ServerConfig
from aligner.digests import digest
from aligner.serving.protocol import ModelDescription, ServedFunction, ServerDescription
from aligner.serving.served_model import Scorers, describe_model
from aligner.workers.function_sum import FunctionSum
from aligner.workers.identity_parts import MODEL_WEIGHT_PART
from aligner.workers.reward_function import RewardFunction

if TYPE_CHECKING:
    from aligner.models.model_files import ModelFiles

_SAMPLE_TEXT = "A b."  # its ids show how a tokenizer splits text, and which special tokens it adds


def describe_server(limits: ServerConfig, scorers: Scorers) -> ServerDescription:
    """Runs store the digests and compare them on resume, so what goes into one must never change."""
    model = scorers.reward_model or scorers.value_model
    model_description = None
    identity = {}
    if model:
        model_description = describe_model(model.files)
        identity["weights"] = (scorers.value_model or model).backend.digest()
        if model.files.adapters and not scorers.value_model:  # the digest of the weights may not cover this
            identity["adapter"] = digest([adapter.scale for adapter in model.files.adapters])
        identity["tokenizer"] = _tokenizer_digest(model.files, model_description)
        identity["standardization"] = digest(asdict(model.readout))
        if model_description.reads_pairs or not model_description.is_decoder:
            identity["pair_input"] = digest(model_description.reads_pairs)
    if scorers.reward_functions:
        identity |= scorers.reward_functions.identity
    if scorers.model_weight != 1:
        identity[MODEL_WEIGHT_PART] = digest(scorers.model_weight)
    description = ServerDescription(
        model=model_description,
        reward_width=_reward_width(scorers),
        has_function=scorers.reward_functions is not None,
        max_request_rows=limits.max_request_rows,
        max_request_tokens=limits.max_request_tokens,
        identity=identity,
    )
    return _with_functions(description, scorers.reward_functions) if scorers.reward_functions else description


def _with_functions(description: ServerDescription, functions: FunctionSum) -> ServerDescription:
    served = tuple(_served_function(function) for function in functions.functions)
    first_shipped = next((function for function in served if function.shipped_function), served[0])
    return replace(
        description,
        function_seconds=max(function.max_seconds for function in functions.functions),
        function_row_seconds=max(function.max_row_seconds for function in functions.functions),
        functions=served,
        function_workers=max(function.config.workers for function in functions.functions),
        shipped_function=first_shipped.shipped_function,
        shipped_function_kwargs=first_shipped.shipped_function_kwargs,
    )


def _served_function(function: RewardFunction) -> ServedFunction:
    config = function.config
    if function.is_shipped:
        return ServedFunction(config.key, function.form, config.function, config.kwargs)
    return ServedFunction(config.key, function.form)


def _tokenizer_digest(files: ModelFiles, model: ModelDescription) -> str:
    sample_ids = files.tokenizer.encode_samples([_SAMPLE_TEXT], templated=False)
    parts: list[object] = [asdict(files.tokenizer.vocabulary), model.template, sample_ids]
    if files.ending:
        parts.append(asdict(files.ending))
    return digest(parts)


def _reward_width(scorers: Scorers) -> int:
    if scorers.reward_model:
        return scorers.reward_model.readout.width
    return 1 if scorers.reward_functions else 0
