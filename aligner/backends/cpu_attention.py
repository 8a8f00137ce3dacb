"""Causal attention within one long row on CPU, in float32, a block of queries at a time.

PyTorch's kernel needs a mask where a row has fewer queries than keys, as after a shared prompt. It then skips nothing,
and keeps that mask for the backward pass, so memory grows with the square of the length. It also multiplies with MKL.
"""

from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor

from aligner.backends import cpu_products
from aligner.backends.cpu_products import product, transposed, without_autocast

_QUERIES_AT_ONCE = 256
_MIN_SCORES = 2**14  # a shorter row gains less than its many small operations cost


def is_faster(query_length: int, key_length: int) -> bool:
    is_long = query_length * key_length >= _MIN_SCORES
    return is_long and (query_length < key_length or cpu_products.prefers_onednn())


def causal_attention(query: Tensor, key: Tensor, value: Tensor, scale: float | None) -> Tensor:
    """The query and the result are [1, heads, T, D], for the last T of the keys and values [1, kv heads, S, D]."""
    return _CausalAttention.apply(query, key, value, query.shape[-1] ** -0.5 if scale is None else scale)


class _CausalAttention(torch.autograd.Function):
    """Saves only its inputs. The backward pass recomputes each block's probabilities."""

    @staticmethod
    @without_autocast
    def forward(ctx: Any, query: Tensor, key: Tensor, value: Tensor, scale: float) -> Tensor:
        ctx.save_for_backward(query, key, value)
        ctx.scale = scale
        queries, keys, values = (_by_key_head(states, key) for states in (query, key, value))
        outputs = torch.empty_like(queries)
        for head, rows, probabilities in _blocks(queries, keys * scale, query.shape[2]):
            outputs[head, rows] = product(probabilities, values[head, : probabilities.shape[1]])
        return _laid_out_as(outputs, query)

    @staticmethod
    @without_autocast
    def backward(ctx: Any, grad_output: Tensor) -> tuple[Tensor | None, ...]:
        query, key, value = ctx.saved_tensors
        queries, values, grad_outputs = (_by_key_head(states, key) for states in (query, value, grad_output))
        keys = _by_key_head(key, key) * ctx.scale
        grad_queries = torch.empty_like(queries)
        grad_keys, grad_values = keys.new_zeros(2, *keys.mT.shape)  # each [kv heads, D, S]
        for head, rows, probabilities in _blocks(queries, keys, query.shape[2]):
            seen = slice(probabilities.shape[1])
            grad_values[head, :, seen].add_(product(transposed(grad_outputs[head, rows]), probabilities))
            grad_probabilities = product(grad_outputs[head, rows], values[head, seen].T)
            grad_scores = torch.ops.aten._softmax_backward_data(grad_probabilities, probabilities, -1, torch.float32)
            grad_queries[head, rows] = product(grad_scores, keys[head, seen])
            grad_keys[head, :, seen].add_(product(transposed(queries[head, rows]), grad_scores))
        grad_key = _laid_out_as(grad_keys.mul_(ctx.scale).mT, key)
        return _laid_out_as(grad_queries, query), grad_key, _laid_out_as(grad_values.mT, value), None


def _blocks(queries: Tensor, keys: Tensor, length: int) -> Iterator[tuple[int, slice, Tensor]]:
    """A key head, some rows of its queries, and their probabilities over the keys that the last of them sees."""
    group = queries.shape[1] // length
    prefix = keys.shape[1] - length
    for start in range(0, length, _QUERIES_AT_ONCE):
        count = min(_QUERIES_AT_ONCE, length - start)
        rows = slice(start * group, (start + count) * group)
        future = queries.new_full((count, 1, count), -torch.inf)
        future[:, 0].triu_(1)
        for head in range(len(keys)):
            scores = product(queries[head, rows], keys[head, : prefix + start + count].T)
            scores.view(count, group, -1)[:, :, -count:].add_(future)
            yield head, rows, scores.softmax(-1)


def _by_key_head(states: Tensor, key: Tensor) -> Tensor:
    """From [1, heads, T, D] to float32 [kv heads, T * group, D]. The heads that share a key head lie side by side."""
    return _contiguous(states[0].unflatten(0, (key.shape[1], -1)).transpose(1, 2), torch.float32).flatten(1, 2)


def _laid_out_as(by_key_head: Tensor, states: Tensor) -> Tensor:
    """The inverse of `_by_key_head`. In memory the result is [1, T, heads, D], as the model's layers have it."""
    by_token = _contiguous(by_key_head.unflatten(1, (states.shape[2], -1)).transpose(0, 1), states.dtype)
    return by_token.flatten(1, 2).transpose(0, 1)[None]


def _contiguous(states: Tensor, dtype: torch.dtype) -> Tensor:
    return states.to(dtype, copy=True, memory_format=torch.contiguous_format)
