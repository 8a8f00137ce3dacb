"""What a back end gives the built-in generation engine: a model to decode with."""

from collections.abc import Callable, Sequence
from typing import Protocol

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


class GenerationModel(Protocol):
    """One rank's copy of the policy, or with tensor parallelism its part of a copy. A copy is called a replica."""

    def decoder(self, rows: int, length: int, max_rows: int | None) -> Decoder:
        """A decoder for `rows` sequences of up to `length` tokens. Without `max_rows`, memory limits the batch size."""

    def sample_on_first_rank(self, sample: Callable[[], Tensor], rows: int) -> Tensor:
        """Call `sample` on this replica's first rank, which alone has logits. All get its float64 result, [2, rows]."""
