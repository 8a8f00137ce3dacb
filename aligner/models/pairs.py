"""Classifiers that read a prompt and its response as a pair of texts, such as OpenAssistant's DeBERTa."""

from __future__ import annotations

from dataclasses import dataclass
from typing import TYPE_CHECKING

import numpy as np

from aligner.models.tokenizer import Tokenizer

if TYPE_CHECKING:
    from aligner.models.model_files import ModelFiles


@dataclass(frozen=True, eq=False)
class EncodedPair:
    tokens: np.ndarray
    token_types: np.ndarray | None  # None if the tokenizer gives the model none


def reads_pairs(files: ModelFiles) -> bool:
    """`model.pair_input`, or by default whether this is a cross-encoder: an encoder that ranks, with a single score.

    A model's files do not say what it was trained on. But a classifier of single texts, as of sentiment, has several
    labels, names its one label, or was fitted as a regression. A model with a chat template reads conversations.
    """
    if files.pair_input is not None:
        return files.pair_input
    config = files.config
    ranks = config.id2label == {0: "LABEL_0"} and getattr(config, "problem_type", None) is None
    return ranks and not files.is_decoder and files.tokenizer.template is None and _marks_pairs(files.tokenizer)


def encode_pair(tokenizer: Tokenizer, prompt: str, response: str, **truncation: object) -> EncodedPair:
    encoded = tokenizer.hf(prompt, response, return_attention_mask=False, verbose=False, **truncation)
    token_types = np.array(encoded["token_type_ids"], np.int64) if "token_type_ids" in encoded else None
    return EncodedPair(np.array(encoded["input_ids"], np.int64), token_types)


def encode_short_pair(tokenizer: Tokenizer, prompt: str, response: str, length: int, keep_end: bool) -> EncodedPair:
    """Tokens are taken from the longer text until the pair fits, so the model reads some of both, and every marker."""
    side = tokenizer.hf.truncation_side
    tokenizer.hf.truncation_side = "left" if keep_end else "right"
    try:
        return encode_pair(tokenizer, prompt, response, truncation="longest_first", max_length=length)
    finally:
        tokenizer.hf.truncation_side = side


def _marks_pairs(tokenizer: Tokenizer) -> bool:
    """Whether the model could tell where the second text starts."""
    token_types = encode_pair(tokenizer, "a", "a").token_types
    if token_types is not None and token_types.any():
        return True
    return tokenizer.hf.num_special_tokens_to_add(pair=True) > tokenizer.hf.num_special_tokens_to_add(pair=False)
