"""Turns a scoring request into the rows that give a reward model's score, as transformers would give it."""

from __future__ import annotations

from dataclasses import replace
from typing import TYPE_CHECKING

import numpy as np

from aligner.backends.interfaces import Row
from aligner.models.pairs import encode_pair, encode_short_pair, reads_pairs
from aligner.serving.model_inputs import check_text, model_input, prompts_and_responses, refuses_overlong
from aligner.serving.protocol import ScoringOptions, Tensors
from aligner.serving.request_checks import BadRequest, check_ids, too_long_error

if TYPE_CHECKING:
    from aligner.models.model_files import ModelFiles


def reward_rows(request: Tensors, files: ModelFiles, options: ScoringOptions) -> tuple[list[Row], list[int]]:
    """The rows, and the length of each before any truncation. A row's reward is read at its last token."""
    is_one_text = "tokens" in request or "sentences" in request
    if not is_one_text and reads_pairs(files):
        return _pair_rows(request, files, options)
    ids, counts = model_input(request, files, options, files.ending)
    return [_row(tokens, files) for tokens in ids], counts


def _row(tokens: np.ndarray, files: ModelFiles) -> Row:
    """transformers reads a decoder's score at the last token that is not its pad token, even if that is its EOS too.

    A model that aligner trained, or converted from NeMo-Aligner, was trained at the very last token.
    """
    length = len(tokens)
    if files.is_decoder and not files.metadata:
        pad_id = getattr(files.config.get_text_config(), "pad_token_id", None)
        length = int(np.flatnonzero(tokens != pad_id).max(initial=0)) + 1
    return Row(tokens[:length], first=length - 1, trailing_pads=len(tokens) - length)


def _pair_rows(request: Tensors, files: ModelFiles, options: ScoringOptions) -> tuple[list[Row], list[int]]:
    name = "messages" if "messages" in request else "responses"
    limit = files.context_length
    rows = []
    counts = []
    for i, (prompt, response) in enumerate(zip(*prompts_and_responses(request, name), strict=True)):
        check_text(name, i, prompt + response, files, refuses_overlong(options))
        pair = encode_pair(files.tokenizer, prompt, response)
        counts.append(len(pair.tokens))
        if len(pair.tokens) == 0:
            raise BadRequest(f"{name} row {i}: the text has no tokens")
        if len(pair.tokens) > limit and not refuses_overlong(options):
            pair = encode_short_pair(files.tokenizer, prompt, response, limit, options.overlong == "keep_end")
        if len(pair.tokens) > limit:
            raise too_long_error(name, i, f"{counts[-1]} tokens", limit)
        row = _row(pair.tokens, files)
        rows.append(row if files.is_decoder else replace(row, token_types=pair.token_types))
    check_ids(name, [row.tokens for row in rows], files.vocab_size)
    return rows, counts
