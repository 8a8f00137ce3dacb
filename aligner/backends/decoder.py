"""What a back end gives the built-in generation engine: a model to decode with."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Protocol, runtime_checkable

import numpy as np
from torch import Tensor


class Decoder(Protocol):
    """A batch of rows that are being decoded together, with their KV cache."""

    def count_that_fit(self, prompts: Sequence[np.ndarray]) -> int:
        """How many of these waiting prompts, counted from the first, can join the batch at the next step."""

    def step(self, tokens: Sequence[int], prompts: Sequence[np.ndarray]) -> Tensor:
        """Add a token to each running row, then a row for each prompt. Returns every row's next logits, [rows, V]."""

    def keep_rows(self, rows: Sequence[int]) -> None:
        """Continue with only these rows, in this order. A row that keeps its index is not copied."""


@dataclass(frozen=True, eq=False)
class RowCache:
    """The keys and values of one sequence, outside any decoder."""

    tokens: np.ndarray
    layers: dict[int, Tensor]  # each [2, kv heads, tokens, D]
    routing: Tensor | None = None  # [tokens, layers, choices], from a decoder that records it

    @property
    def bytes(self) -> int:
        return sum(layer.nbytes for layer in self.layers.values())


@runtime_checkable
class ResumableDecoder(Decoder, Protocol):
    """A decoder whose rows can leave with their cache, and go on in another decoder. Episodes do that between turns."""

    def cache_of(self, row: int, tokens: np.ndarray) -> RowCache:
        """A copy. `tokens` are those that this running row has been given."""

    def count_that_can_resume(self, prompts: Sequence[np.ndarray], caches: Sequence[RowCache]) -> int:
        """Like `count_that_fit`, for prompts whose starts are in `caches`."""

    def resume(self, tokens: Sequence[int], prompts: Sequence[np.ndarray], caches: Sequence[RowCache]) -> Tensor:
        """Like `step`, but only the tokens after each prompt's cache go through the model."""


@runtime_checkable
class RoutingDecoder(Decoder, Protocol):
    """A decoder that can record which experts each token goes through."""

    def routing_of(self, row: int, first: int) -> np.ndarray:
        """[tokens, layers, choices], for this running row's tokens from position `first` on."""


class GenerationModel(Protocol):
    """One rank's copy of the policy, or with tensor parallelism its part of a copy. A copy is called a replica."""

    @property
    def cache_bytes(self) -> int:
        """The room that a decoder's cache has by default."""

    def decoder(self, rows: int, length: int, max_rows: int | None, records_routing: bool = False) -> Decoder:
        """A decoder for `rows` sequences of up to `length` tokens. Without `max_rows`, memory limits the batch size."""

    def sample_on_first_rank(self, sample: Callable[[], Tensor], rows: int) -> Tensor:
        """Call `sample` on this replica's first rank, which alone has logits. All get its float64 result, [2, rows]."""
