"""Continuous batching with our own KV cache, for the models that can be packed."""

from collections.abc import Sequence
from functools import cached_property, partial
from itertools import chain
from typing import TypeAlias, cast

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import scaled_dot_product_attention
from transformers import PreTrainedModel

from aligner.backends.decoder import RowCache
from aligner.backends.hf.cpu.cache_attention import CacheAttention, new_cache
from aligner.backends.hf.packing import packed_forward
from aligner.backends.micro_batches import shared_prefix
from aligner.backends.packed_rows import PackAttention, PackedRows
from aligner.backends.row_attention import RowAttention
from aligner.models.architectures import mixture_of
from aligner.to_device import to_device

_CACHED_TOKENS_PER_NEW = 8  # one layer's copies of this many tokens' keys and values weigh about one's activations
_LayerCache: TypeAlias = tuple[Tensor, Tensor]  # the keys and the values, each [slots, kv heads, length, D]


class _RunningRows:
    """The rows that are already in the cache, during one step. Each of them has one new token."""

    def __init__(self, lengths: np.ndarray, prompts: np.ndarray, device: torch.device) -> None:
        """`prompts` is [rows, 2]: a number that rows with the same prompt share, and that prompt's length."""
        self.count = len(lengths)
        self._lengths = lengths
        self._prompts = prompts
        self._slots = torch.arange(self.count, device=device)
        self._positions = to_device(lengths, device)
        self._cpu_attention: CacheAttention | None = None

    def attend(self, cache: _LayerCache, query: Tensor, key: Tensor, value: Tensor, scale: float | None) -> Tensor:
        """Store the new keys and values, and attend to the cache."""
        keys, values = cache
        if query.is_cpu:
            attention = self._on_cpu(keys, query.shape[1])
            attention.store(keys, key)
            attention.store(values, value)
            return attention(query, keys, values, scale)
        places = (self._slots, slice(None), self._positions)
        keys[places] = key[0].transpose(0, 1)
        values[places] = value[0].transpose(0, 1)
        by_row = query[0].transpose(0, 1)  # [rows, heads, D]
        # The query heads that share a key head take the place of the sequence dimension: [rows, kv heads, group, D].
        grouped_query = by_row.unflatten(1, (key.shape[1], -1))
        used = (slice(self.count), slice(None), slice(self._mask.shape[-1]))
        output = scaled_dot_product_attention(grouped_query, keys[used], values[used], self._mask, scale=scale)
        return output.flatten(1, 2)[None]

    @cached_property
    def _mask(self) -> Tensor:
        """[rows, 1, 1, width]"""
        positions = torch.arange(int(self._lengths.max()) + 1, device=self._positions.device)
        return (positions <= self._positions[:, None])[:, None, None]

    def _on_cpu(self, keys: Tensor, heads: int) -> CacheAttention:
        if self._cpu_attention is None:
            numbers, prompt_lengths = self._prompts.T
            _, first_rows, groups = np.unique(numbers, return_index=True, return_inverse=True)
            self._cpu_attention = CacheAttention(keys, heads, self._lengths + 1, first_rows[groups], prompt_lengths)
        return self._cpu_attention

    def store_routing(self, stored: Tensor, chosen: Tensor) -> None:
        stored[self._slots, self._positions] = chosen


class _JoiningRows:
    """The prompts that join during one step. They take the slots from `first_slot` on."""

    def __init__(self, pack: PackedRows, first_slot: int, device: torch.device) -> None:
        self.tokens = pack.tokens
        self.positions = pack.positions
        self.last_indices = np.array([indices[-1] for indices in pack.indices])  # of each row, in `tokens`
        self._attention = PackAttention(pack, device)
        lengths = [len(indices) for indices in pack.indices]
        slots = np.repeat(first_slot + np.arange(len(lengths)), lengths)
        positions = np.concatenate([np.arange(length) for length in lengths])
        places = to_device(np.stack([slots, positions, np.concatenate(pack.indices)]), device)
        self._slots, self._positions, self._in_pack = places

    def attend(
        self, layer: int, cache: _LayerCache, query: Tensor, key: Tensor, value: Tensor, scale: float | None
    ) -> Tensor:
        """Store the prompts' keys and values, and attend within each prompt."""
        keys, values = cache
        keys[self._slots, :, self._positions] = key[0].transpose(0, 1)[self._in_pack]
        values[self._slots, :, self._positions] = value[0].transpose(0, 1)[self._in_pack]
        return self._attention(0, query, key, value, scale)

    def store_routing(self, stored: Tensor, chosen: Tensor) -> None:
        stored[self._slots, self._positions] = chosen[self._in_pack]


class _ResumingRows:
    """Like `_JoiningRows`, for prompts that bring the cache of their first tokens."""

    def __init__(
        self, prompts: Sequence[np.ndarray], caches: Sequence[RowCache], first_slot: int, device: torch.device
    ) -> None:
        self._caches = caches
        lengths = np.array([len(prompt) for prompt in prompts])
        cached = np.array([len(cache.tokens) for cache in caches])
        slots = np.repeat(first_slot + np.arange(len(prompts)), lengths)
        positions = np.concatenate([np.arange(length) for length in lengths])
        is_new = positions >= np.repeat(cached, lengths)
        self.tokens = np.concatenate(prompts)[is_new]
        self.positions = positions[is_new]
        self.last_indices = np.cumsum(lengths - cached) - 1
        places = np.stack([slots, positions])
        self._all, self._old, self._new = (
            to_device(p, device) for p in (places, places[:, ~is_new], places[:, is_new])
        )
        self._attention = RowAttention((lengths - cached).tolist(), lengths.tolist(), causal=True, device=device)

    def attend(
        self, layer: int, cache: _LayerCache, query: Tensor, key: Tensor, value: Tensor, scale: float | None
    ) -> Tensor:
        brought = torch.cat([row.layers[layer] for row in self._caches], dim=2)
        whole_rows = []
        for stored, old, new in zip(cache, brought, (key[0], value[0]), strict=True):  # the keys, then the values
            stored[self._old[0], :, self._old[1]] = old.transpose(0, 1)
            stored[self._new[0], :, self._new[1]] = new.transpose(0, 1)
            whole_rows.append(stored[self._all[0], :, self._all[1]].transpose(0, 1)[None])
        return self._attention(query, whole_rows[0], whole_rows[1], scale)

    def store_routing(self, stored: Tensor, chosen: Tensor) -> None:
        stored[self._old[0], self._old[1]] = torch.cat([cast(Tensor, row.routing) for row in self._caches])
        stored[self._new[0], self._new[1]] = chosen


class PackedDecoder:
    """A preallocated cache with a slot for each row.

    Each step is one packed forward pass: the next token of every running row, followed by the new prompts.
    """

    def __init__(
        self, model: PreTrainedModel, slots: int, length: int, micro_batch_tokens: int, records_routing: bool = False
    ) -> None:
        self._model = model
        self._slots = slots
        self._max_length = length
        self._micro_batch_tokens = micro_batch_tokens
        self._cache: dict[int, _LayerCache] = {}
        self._lengths = np.empty(0, np.int64)  # how many tokens each running row has in the cache
        self._prompts = np.empty((0, 2), np.int64)  # see `_RunningRows`
        self._prompt_numbers: dict[bytes, int] = {}
        self._routing: Tensor | None = None  # the experts of the tokens in the cache, [slots, length, layers, choices]
        if records_routing and (mixture := mixture_of(model.config)):
            shape = (slots, length, len(mixture.layers), mixture.choices)
            self._routing = torch.zeros(shape, dtype=torch.int16, device=model.device)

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

    def count_that_can_resume(self, prompts: Sequence[np.ndarray], caches: Sequence[RowCache]) -> int:
        """Attention copies each row's whole cache, so the cached tokens count too, at a fraction of their number."""
        free = self._slots - len(self._lengths)
        costs = [
            len(prompt) - len(cache.tokens) + len(cache.tokens) / _CACHED_TOKENS_PER_NEW
            for prompt, cache in zip(prompts[:free], caches[:free], strict=True)
        ]
        return min(len(costs), max(1, int((np.cumsum(costs) <= self._micro_batch_tokens).sum())))

    def step(self, tokens: Sequence[int], prompts: Sequence[np.ndarray]) -> Tensor:
        joining = _JoiningRows(PackedRows(prompts), len(self._lengths), self._model.device) if prompts else None
        return self._step(tokens, prompts, joining)

    def resume(self, tokens: Sequence[int], prompts: Sequence[np.ndarray], caches: Sequence[RowCache]) -> Tensor:
        return self._step(tokens, prompts, _ResumingRows(prompts, caches, len(self._lengths), self._model.device))

    def cache_of(self, row: int, tokens: np.ndarray) -> RowCache:
        assert len(tokens) == self._lengths[row]
        own = (row, slice(None), slice(len(tokens)))
        layers = {layer: torch.stack([keys[own], values[own]]) for layer, (keys, values) in self._cache.items()}
        return RowCache(tokens, layers, None if self._routing is None else self._routing[row, : len(tokens)].clone())

    def routing_of(self, row: int, first: int) -> np.ndarray:
        assert self._routing is not None
        return self._routing[row, first : self._lengths[row]].to("cpu", copy=True).numpy()

    def _step(
        self, tokens: Sequence[int], prompts: Sequence[np.ndarray], joining: _JoiningRows | _ResumingRows | None
    ) -> Tensor:
        device = self._model.device
        running = _RunningRows(self._lengths, self._prompts, device)
        input_ids = np.array(tokens, np.int64)
        positions = self._lengths
        last_indices = np.arange(running.count)  # where each row's last token is in `input_ids`
        if joining:
            input_ids = np.append(input_ids, joining.tokens)
            positions = np.append(positions, joining.positions)
            last_indices = np.append(last_indices, running.count + joining.last_indices)
        choices: list[Tensor] = []  # of each layer, [T, choices]
        record = None if self._routing is None else partial(_record_choice, choices)
        hidden = packed_forward(self._model, input_ids, positions, partial(self._attend, running, joining), record)
        if self._routing is not None:
            chosen = torch.stack(choices, dim=1).to(self._routing.dtype)
            running.store_routing(self._routing, chosen[: running.count])
            if joining:
                joining.store_routing(self._routing, chosen[running.count :])
        self._lengths = np.array([*(self._lengths + 1), *map(len, prompts)], np.int64)
        for prompt in prompts:
            number = self._prompt_numbers.setdefault(prompt.tobytes(), len(self._prompt_numbers))
            self._prompts = np.append(self._prompts, [[number, len(prompt)]], axis=0)
        lm_head = self._model.get_output_embeddings()
        return lm_head(hidden[to_device(last_indices, device)] if joining else hidden).float()

    def keep_rows(self, rows: Sequence[int]) -> None:
        new_slots = [slot for slot, row in enumerate(rows) if slot != row]
        if new_slots:
            old_slots = [rows[slot] for slot in new_slots]
            width = int(self._lengths[old_slots].max())
            for states in chain.from_iterable(self._cache.values()):
                states[new_slots, :, :width] = states[old_slots, :, :width]
            if self._routing is not None:
                self._routing[new_slots, :width] = self._routing[old_slots, :width]
        self._lengths = self._lengths[list(rows)]
        self._prompts = self._prompts[list(rows)]

    def _attend(
        self,
        running: _RunningRows,
        joining: _JoiningRows | _ResumingRows | None,
        layer: int,
        query: Tensor,
        key: Tensor,
        value: Tensor,
        scale: float | None,
    ) -> Tensor:
        """The running rows' tokens come first in the inputs."""
        if layer not in self._cache:
            shape = (self._slots, key.shape[1], self._max_length, key.shape[3])
            self._cache[layer] = new_cache(*shape) if key.is_cpu else (key.new_zeros(shape), value.new_zeros(shape))
        cache = self._cache[layer]
        if value.dtype != cache[1].dtype:  # on a CPU, the cache is always in float32
            output = self._attend(running, joining, layer, query.float(), key.float(), value.float(), scale)
            return output.to(value.dtype)
        if not joining:
            return running.attend(cache, query, key, value, scale)
        own = slice(running.count, None)
        joined = joining.attend(layer, cache, query[:, :, own], key[:, :, own], value[:, :, own], scale)
        if not running.count:
            return joined
        own = slice(running.count)
        return torch.cat([running.attend(cache, query[:, :, own], key[:, :, own], value[:, :, own], scale), joined], 1)


def _record_choice(choices: list[Tensor], layer: int, scores: Tensor, experts: Tensor) -> tuple[Tensor, Tensor]:
    choices.append(experts)
    return scores, experts
