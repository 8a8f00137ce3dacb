"""Continuous batching with our own KV cache, for the models that can be packed."""

from collections.abc import Callable, Sequence
from functools import partial

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import scaled_dot_product_attention
from transformers import PreTrainedModel

from aligner.backends.hf.cpu import kernels
from aligner.backends.hf.packing import packed_forward
from aligner.backends.micro_batches import shared_prefix
from aligner.backends.packed_rows import PackAttention, PackedRows
from aligner.to_device import to_device


class _RunningRows:
    """The rows that are already in the cache, during one step. Each of them has one new token."""

    def __init__(self, lengths: np.ndarray, device: torch.device, dtype: torch.dtype) -> None:
        self.count = len(lengths)
        self._slots = torch.arange(self.count, device=device)
        self._positions = to_device(lengths, device)
        self._width = int(lengths.max(initial=0)) + 1
        visible = torch.arange(self._width, device=device) <= self._positions[:, None]
        self._mask = visible[:, None, None]  # [rows, 1, 1, width]
        self._attention: Callable[..., Tensor] = scaled_dot_product_attention
        if device.type == "cpu" and not torch.is_autocast_enabled("cpu") and dtype == torch.float32:
            self._attention = kernels.attend_to_cache

    def attend(self, cache: Tensor, query: Tensor, key: Tensor, value: Tensor, scale: float | None) -> Tensor:
        """Store the new keys and values, and attend to the cache. These rows' tokens come first in the inputs."""
        count = self.count
        keys, values = cache
        keys[self._slots, :, self._positions] = key[0, :, :count].transpose(0, 1)
        values[self._slots, :, self._positions] = value[0, :, :count].transpose(0, 1)
        # The query heads that share a key head take the place of the sequence dimension: [rows, kv heads, group, D].
        grouped_query = query[0, :, :count].transpose(0, 1).unflatten(1, (key.shape[1], -1))
        used_keys = keys[:count, :, : self._width]
        used_values = values[:count, :, : self._width]
        output = self._attention(grouped_query, used_keys, used_values, self._mask, scale=scale)
        return output.flatten(1, 2)[None]


class _JoiningRows:
    """The prompts that join during one step. They take the slots from `first_slot` on."""

    def __init__(self, pack: PackedRows, first_slot: int, device: torch.device) -> None:
        self._attention = PackAttention(pack, device)
        lengths = [len(indices) for indices in pack.indices]
        slots = np.repeat(first_slot + np.arange(len(lengths)), lengths)
        positions = np.concatenate([np.arange(length) for length in lengths])
        places = to_device(np.stack([slots, positions, np.concatenate(pack.indices)]), device)
        self._slots, self._positions, self._in_pack = places

    def attend(self, cache: Tensor, query: Tensor, key: Tensor, value: Tensor, scale: float | None) -> Tensor:
        """Store the prompts' keys and values, and attend within each prompt."""
        keys, values = cache
        keys[self._slots, :, self._positions] = key[0].transpose(0, 1)[self._in_pack]
        values[self._slots, :, self._positions] = value[0].transpose(0, 1)[self._in_pack]
        return self._attention(0, query, key, value, scale)


class PackedDecoder:
    """A preallocated cache with a slot for each row.

    Each step is one packed forward pass: the next token of every running row, followed by the new prompts.
    """

    def __init__(self, model: PreTrainedModel, slots: int, length: int, micro_batch_tokens: int) -> None:
        self._model = model
        self._slots = slots
        self._max_length = length
        self._micro_batch_tokens = micro_batch_tokens
        self._cache: dict[int, Tensor] = {}  # each layer's keys and values, [2, slots, kv heads, length, D]
        self._lengths = np.empty(0, np.int64)  # how many tokens each running row has in the cache

    def count_that_fit(self, prompts: Sequence[np.ndarray]) -> int:
        """The free slots and the token limit both apply, but the first prompt may exceed the token limit."""
        candidates = prompts[: self._slots - len(self._lengths)]
        new_tokens = 0
        for i, prompt in enumerate(candidates):
            new_tokens += len(prompt)
            if i > 0:
                new_tokens -= shared_prefix(candidates[i - 1], prompt)
                if new_tokens > self._micro_batch_tokens:
                    return i
        return len(candidates)

    def step(self, tokens: Sequence[int], prompts: Sequence[np.ndarray]) -> Tensor:
        device = self._model.device
        running = _RunningRows(self._lengths, device, self._model.dtype)
        input_ids = np.array(tokens, np.int64)
        positions = self._lengths
        last_indices = np.arange(running.count)  # where each row's last token is in `input_ids`
        joining = None
        if prompts:
            pack = PackedRows(prompts)
            joining = _JoiningRows(pack, running.count, device)
            input_ids = np.append(input_ids, pack.tokens)
            positions = np.append(positions, pack.positions)
            last_indices = np.append(last_indices, [running.count + indices[-1] for indices in pack.indices])
        hidden = packed_forward(self._model, input_ids, positions, partial(self._attend, running, joining))
        self._lengths = np.array([*(self._lengths + 1), *map(len, prompts)], np.int64)
        lm_head = self._model.get_output_embeddings()
        return lm_head(hidden[to_device(last_indices, device)]).float()

    def keep_rows(self, rows: Sequence[int]) -> None:
        new_slots = [slot for slot, row in enumerate(rows) if slot != row]
        if new_slots:
            old_slots = [rows[slot] for slot in new_slots]
            width = int(self._lengths[old_slots].max())
            for cache in self._cache.values():
                cache[:, new_slots, :, :width] = cache[:, old_slots, :, :width]
        self._lengths = self._lengths[list(rows)]

    def _attend(
        self,
        running: _RunningRows,
        joining: _JoiningRows | None,
        layer: int,
        query: Tensor,
        key: Tensor,
        value: Tensor,
        scale: float | None,
    ) -> Tensor:
        if layer not in self._cache:
            self._cache[layer] = value.new_zeros(2, self._slots, key.shape[1], self._max_length, key.shape[3])
        cache = self._cache[layer]
        outputs = []
        if running.count:
            outputs.append(running.attend(cache, query, key, value, scale))
        if joining:
            start = running.count
            outputs.append(joining.attend(cache, query[:, :, start:], key[:, :, start:], value[:, :, start:], scale))
        return torch.cat(outputs, dim=1) if len(outputs) > 1 else outputs[0]
