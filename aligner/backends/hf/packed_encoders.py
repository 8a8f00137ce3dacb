"""Scores packed rows with an encoder of the BERT family, whose classifier reads each row's first token."""

from collections.abc import Sequence

import numpy as np
from torch import Tensor, nn
from transformers import PreTrainedConfig, PreTrainedModel

from aligner.backends.interfaces import Row
from aligner.backends.row_attention import RowAttention
from aligner.to_device import to_device


def packed_classify(model: PreTrainedModel, rows: Sequence[Row]) -> Tensor:
    """The classifier's logits, [B, labels]."""
    lengths = [len(row.tokens) for row in rows]
    row_starts = to_device(np.cumsum([0, *lengths[:-1]]), model.device)
    attention = RowAttention(lengths, lengths, causal=False, device=model.device)

    def attend(layer: int, query: Tensor, key: Tensor, value: Tensor, scale: float | None) -> Tensor:
        return attention(query, key, value, scale)

    def keep_first_tokens(last_layer: nn.Module, inputs: tuple[Tensor, ...], hidden: Tensor) -> Tensor:
        """From [1, T, H] to [B, 1, H], which the classifier takes for a batch of B rows with one token each."""
        return hidden[0, row_starts, None]

    with _last_layer(model).register_forward_hook(keep_first_tokens):
        return model(**_packed_inputs(model, rows), aligner_attend=attend).logits


def token_types_of(row: Row) -> np.ndarray:
    """Every token of a single text has type 0."""
    return np.zeros(len(row.tokens), np.int64) if row.token_types is None else row.token_types


def _packed_inputs(model: PreTrainedModel, rows: Sequence[Row]) -> dict[str, Tensor]:
    arrays = {
        "input_ids": np.concatenate([row.tokens for row in rows]),
        "position_ids": np.concatenate([_position_ids(model.config, row.tokens) for row in rows]),
    }
    if not _is_distilbert(model.config):
        arrays["token_type_ids"] = np.concatenate([token_types_of(row) for row in rows])
    return {name: to_device(array, model.device)[None] for name, array in arrays.items()}


def _position_ids(config: PreTrainedConfig, row: np.ndarray) -> np.ndarray:
    if not _is_roberta(config):
        return np.arange(len(row))
    is_counted = row != config.pad_token_id
    return is_counted.cumsum() * is_counted + config.pad_token_id


def _last_layer(model: PreTrainedModel) -> nn.Module:
    encoder = model.base_model.transformer if _is_distilbert(model.config) else model.base_model.encoder
    return encoder.layer[-1]


def _is_roberta(config: PreTrainedConfig) -> bool:
    """RoBERTa and XLM-RoBERTa count positions from their pad id plus 1, and do not count pad tokens."""
    return "roberta" in config.model_type


def _is_distilbert(config: PreTrainedConfig) -> bool:
    """DistilBERT has no token types, and calls its encoder `transformer`."""
    return config.model_type == "distilbert"
