"""What the actor asks of a generation engine. Another engine can take its weights from `Backend.named_weights`."""

from collections.abc import Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass
from typing import Protocol

import numpy as np


@dataclass(frozen=True, eq=False)
class Request:
    prompt: np.ndarray
    key: tuple[int, ...]  # all of the response's randomness comes from this


@dataclass(frozen=True, eq=False)
class Completion:
    tokens: np.ndarray  # as sampled, with the token that ended it
    logprobs: np.ndarray  # under softmax(logits / temperature), whatever else shaped the sampling
    finished: bool


class Generator(Protocol):
    def generate(self, requests: Sequence[Request], rows_at_once: int | None) -> list[Completion]:
        """One completion per request, in their order."""


class Engine(Protocol):
    def generating(self) -> AbstractContextManager[Generator]:
        """Generation mode, on the policy's current weights. The policy is back in training mode after the block."""
