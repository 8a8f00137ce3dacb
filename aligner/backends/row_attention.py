"""Attention within each of the rows that lie end to end in a pack."""

import inspect
from collections.abc import Sequence
from functools import cached_property
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import scaled_dot_product_attention

from aligner.backends import cpu_attention
from aligner.to_device import to_device

_LARGEST_FLASH_HEAD = 256


def fits_flash_attention(query: Tensor) -> bool:
    """FlashAttention serves all rows in one call. It has no kernel for CPUs, float32 or GPUs before Ampere."""
    if query.is_cpu or query.dtype != torch.bfloat16:
        return False
    head_size = query.shape[-1]
    is_recent = not query.is_cuda or torch.cuda.get_device_capability(query.device) >= (8, 0)
    return is_recent and head_size % 8 == 0 and head_size <= _LARGEST_FLASH_HEAD


class RowAttention:
    """If a causal row has fewer queries than keys, the queries belong to its last positions. Every row has a query."""

    def __init__(
        self, query_lengths: Sequence[int], key_lengths: Sequence[int], causal: bool, device: torch.device
    ) -> None:
        self._query_lengths = list(query_lengths)
        self._key_lengths = list(key_lengths)
        self._causal = causal
        self._device = device

    def __call__(self, query: Tensor, key: Tensor, value: Tensor, scale: float | None) -> Tensor:
        """From the query [1, heads, T, D], and the key and value [1, kv heads, S, D], to [1, T, heads, D]."""
        if fits_flash_attention(query):
            return self._in_one_call(query, key, value, scale)
        if not query.is_cpu:  # with fewer key heads, a GPU would use the kernel whose memory is quadratic in length
            group = query.shape[1] // key.shape[1]
            key = key.repeat_interleave(group, dim=1)
            value = value.repeat_interleave(group, dim=1)
        queries = query.split(self._query_lengths, dim=2)
        keys = key.split(self._key_lengths, dim=2)
        values = value.split(self._key_lengths, dim=2)
        outputs = [self._in_one_row(*row, scale).transpose(1, 2) for row in zip(queries, keys, values, strict=True)]
        return torch.cat(outputs, dim=1)

    def _in_one_row(self, query: Tensor, key: Tensor, value: Tensor, scale: float | None) -> Tensor:
        query_length = query.shape[2]
        key_length = key.shape[2]
        if self._causal and query.is_cpu and cpu_attention.is_faster(query_length, key_length):
            return cpu_attention.causal_attention(query, key, value, scale)
        mask = None
        if query_length != key_length:
            mask = query.new_ones(query_length, key_length, dtype=torch.bool).tril(key_length - query_length)
        return scaled_dot_product_attention(
            query,
            key,
            value,
            attn_mask=mask,
            is_causal=self._causal and mask is None,
            scale=scale,
            enable_gqa=query.shape[1] != key.shape[1],
        )

    def _in_one_call(self, query: Tensor, key: Tensor, value: Tensor, scale: float | None) -> Tensor:
        from torch.nn.attention.varlen import varlen_attn  # at the top, it would delay every start on a CPU

        query_starts, key_starts = self._starts
        # The kernel always takes fewer key heads than query heads. Later versions of torch ask for this flag first.
        has_flag = "enable_gqa" in inspect.signature(varlen_attn).parameters
        grouped: dict[str, Any] = {"enable_gqa": True} if has_flag else {}
        output = varlen_attn(
            query[0].transpose(0, 1).contiguous(),
            key[0].transpose(0, 1).contiguous(),
            value[0].transpose(0, 1).contiguous(),
            query_starts,
            key_starts,
            max(self._query_lengths),
            max(self._key_lengths),
            scale=scale,
            window_size=(-1, 0) if self._causal else (-1, -1),  # FlashAttention aligns a row's last query and last key
            **grouped,
        )
        assert isinstance(output, Tensor)
        return output[None]

    @cached_property
    def _starts(self) -> list[Tensor]:
        """Where each row's queries start, and where its keys do. Both end with their total."""
        return [
            to_device(np.cumsum([0, *lengths]), self._device, torch.int32)
            for lengths in (self._query_lengths, self._key_lengths)
        ]
