"""Decoders for the models that cannot be packed. They use transformers' own attention."""

import inspect
import logging
from collections.abc import Sequence
from itertools import takewhile

import numpy as np
import torch
from torch import Tensor
from torch.utils.hooks import RemovableHandle
from transformers import Cache, PreTrainedModel

from aligner.backends.decoder import Decoder
from aligner.backends.hf.longrope import RowwiseRope
from aligner.models.length_effects import counts_left_padding

log = logging.getLogger(__name__)
_CACHE_NAMES = ("cache", "past_key_values", "cache_params")  # transformers 5.17 has only the last two
_PROBE_LENGTH = 6  # the width that the batch of `_probe_logits` reaches


class PaddedDecoder:
    """Uses transformers' own cache, with prompts padded on the left. A batch runs to its end before the next starts."""

    def __init__(self, model: PreTrainedModel, slots: int, length: int) -> None:
        """No row will have more than `length` tokens."""
        self._model = model
        self._slots = slots
        self._rope = RowwiseRope(model, length)
        self._may_pad = not counts_left_padding(model.config, length)
        arguments = inspect.signature(model.forward).parameters
        self._takes_position_ids = "position_ids" in arguments
        self._cache_name = next((name for name in _CACHE_NAMES if name in arguments), _CACHE_NAMES[0])
        self._cache: Cache = None
        self._mask = torch.empty(0, 0)  # [running rows, width], with 0 for padding
        self._rows: list[list[int]] = []  # the tokens of each running row

    def count_that_fit(self, prompts: Sequence[np.ndarray]) -> int:
        if self._rows:
            return 0
        candidates = prompts[: self._slots]
        if self._may_pad:
            return len(candidates)
        return len(list(takewhile(lambda prompt: len(prompt) == len(prompts[0]), candidates)))

    def step(self, tokens: Sequence[int], prompts: Sequence[np.ndarray]) -> Tensor:
        for row, token in zip(self._rows, tokens, strict=True):
            row.append(token)
        self._rows += [prompt.tolist() for prompt in prompts]
        lengths = [len(row) for row in self._rows]
        # A row's cache is of no use once its RoPE factors have changed, so the batch is then prefilled again.
        if prompts or any(self._rope.switches_at(length) for length in lengths):
            input_ids = self._start_batch()
        else:
            input_ids = torch.tensor(tokens, device=self._model.device)[:, None]
            self._mask = torch.nn.functional.pad(self._mask, (0, 1), value=1)
        inputs = {"input_ids": input_ids, "attention_mask": self._mask}
        if self._takes_position_ids:
            positions = (self._mask.cumsum(1) - 1).clamp(min=0)
            inputs["position_ids"] = positions[:, -input_ids.shape[1] :]
        with _last_position_only(self._model), self._rope.for_lengths(lengths):
            outputs = self._model(**inputs, **{self._cache_name: self._cache}, use_cache=True)
        self._cache = getattr(outputs, self._cache_name)
        return outputs.logits[:, -1].float()

    def keep_rows(self, rows: Sequence[int]) -> None:
        index = torch.tensor(rows, dtype=torch.int64, device=self._model.device)
        self._mask = self._mask[index]
        self._rows = [self._rows[i] for i in rows]
        if rows:
            self._cache.reorder_cache(index)

    def _start_batch(self) -> Tensor:
        """Resets the mask and the cache, and returns the padded rows."""
        device = self._model.device
        width = max(len(row) for row in self._rows)
        padded = np.stack([np.pad(row, (width - len(row), 0)) for row in self._rows])
        mask = [[0] * (width - len(row)) + [1] * len(row) for row in self._rows]
        self._mask = torch.tensor(mask, device=device)
        self._cache = None
        return torch.as_tensor(padded, device=device)


class UncachedDecoder:
    """Runs each whole row through the model again for every token. That is slow, but correct for any causal model."""

    def __init__(self, model: PreTrainedModel, slots: int) -> None:
        self._model = model
        self._slots = slots
        self._rows: list[list[int]] = []

    def count_that_fit(self, prompts: Sequence[np.ndarray]) -> int:
        return min(self._slots - len(self._rows), len(prompts))

    def step(self, tokens: Sequence[int], prompts: Sequence[np.ndarray]) -> Tensor:
        self._rows = [[*row, token] for row, token in zip(self._rows, tokens, strict=True)]
        self._rows += [prompt.tolist() for prompt in prompts]
        with _last_position_only(self._model):
            return torch.cat([self._next_logits(row) for row in self._rows]).float()

    def keep_rows(self, rows: Sequence[int]) -> None:
        self._rows = [self._rows[i] for i in rows]

    def _next_logits(self, row: list[int]) -> Tensor:
        input_ids = torch.tensor([row], device=self._model.device)
        return self._model(input_ids=input_ids, use_cache=False).logits[:, -1]


def padded_decoding_works(model: PreTrainedModel, dtype: torch.dtype) -> bool:
    """Whether this model's logits are unaffected by left padding, by the cache, and by dropping a row from it."""
    expected = _probe_logits(UncachedDecoder(model, slots=2))
    relative_tolerance = 1e-3 if dtype == torch.float32 else 5e-2
    tolerance = relative_tolerance * float(expected.abs().max())
    try:
        if torch.allclose(_probe_logits(PaddedDecoder(model, slots=2, length=_PROBE_LENGTH)), expected, atol=tolerance):
            return True
    except Exception:  # each architecture's cache fails in its own way
        log.debug("The cache failed", exc_info=True)
    log.warning("%s cannot be decoded with a cache in batches, so generation is slow.", type(model).__name__)
    return False


def _probe_logits(decoder: Decoder) -> Tensor:
    """Start a long and a short prompt, drop the long one, and add two tokens to the short one."""
    decoder.step(tokens=[], prompts=[np.array([3, 4, 5, 6]), np.array([7])])
    decoder.keep_rows([1])
    decoder.step(tokens=[4], prompts=[])
    return decoder.step(tokens=[5], prompts=[])


def _last_position_only(model: PreTrainedModel) -> RemovableHandle:
    """Inside this block, the LM head gets only each row's last position. Not every model takes `logits_to_keep`."""
    return model.get_output_embeddings().register_forward_pre_hook(lambda _, inputs: (inputs[0][:, -1:],))
