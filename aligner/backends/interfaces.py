"""What a back end provides, split by what its callers need: scoring, training, weights and generation.

A method marked *collective* communicates between ranks, so every rank must call it. Programs run on rank 0 alone, so
they hold a `CollectiveBackend` (collective.py), which makes each such call on every rank for them.

A *replica* is one data-parallel copy of the model: a rank under FSDP, or on Megatron the tensor-, pipeline- and
context-parallel ranks that work on the same rows. `CollectiveBackend` takes a whole batch. One rank's back end takes
only its replica's rows, of which there is at least one, and returns their outputs.
"""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager
from dataclasses import dataclass, replace
from pathlib import Path
from typing import TYPE_CHECKING, Protocol

import numpy as np

from aligner.errors import NonFinite

if TYPE_CHECKING:
    from torch import Tensor

    from aligner.backends.decoder import GenerationModel
    from aligner.distributed.world import World


@dataclass(frozen=True, eq=False)
class Row:
    """One sequence, with no padding. The model's outputs are read at every position from `first` to the last.

    At each of those n positions, a policy gives [log-prob of the target, entropy], and a model with a head gives its
    attributes. An encoder gives one output for the whole row, so its `first` is the last position.
    """

    tokens: np.ndarray
    first: int
    targets: np.ndarray | None = None  # [n], for a policy
    token_types: np.ndarray | None = None  # for a classifier of pairs: which of its two texts each token is from
    trailing_pads: int = 0  # pad tokens that were cut from the end, because a reward model reads the token before them
    routed_experts: np.ndarray | None = None  # [tokens, layers, choices], for a mixture that is to use these experts
    batch_share: float = 1.0  # its weight in the balancing loss. A filler has 0, and counts in no expert's load

    @property
    def sequence_length(self) -> int:
        """The length of the whole sequence. A policy's ends with its last target, which is not among `tokens`."""
        last_target = 0 if self.targets is None else 1
        return len(self.tokens) + last_target + self.trailing_pads

    @property
    def num_outputs(self) -> int:
        return len(self.tokens) - self.first

    def same_as(self, other: Row) -> bool:
        same_targets = np.array_equal(np.asarray(self.targets), np.asarray(other.targets))
        same_tokens = self.first == other.first and np.array_equal(self.tokens, other.tokens)
        same_experts = np.array_equal(np.asarray(self.routed_experts), np.asarray(other.routed_experts))
        return same_tokens and same_targets and same_experts and self.batch_share == other.batch_share

    def as_filler(self) -> Row:
        """For a rank that has nothing to compute, and must take part in the collectives."""
        return replace(self, batch_share=0.0)


def same_rows(first: Sequence[Row], second: Sequence[Row]) -> bool:
    return len(first) == len(second) and all(a.same_as(b) for a, b in zip(first, second, strict=True))


class Loss(Protocol):
    def __call__(self, outputs: Tensor, rows: Sequence[int]) -> Tensor:
        """One micro-batch's share of the global batch's loss.

        `rows` are the micro-batch's indices among this loss's rows. `outputs` [N, C] holds their outputs in that order.
        """

    def for_rows(self, rows: Sequence[int]) -> Loss:
        """A loss that holds only these rows' data, numbered from 0, and gives shares of the same global batch."""


@dataclass(frozen=True, eq=False)
class RoutingCounts:
    """How a mixture of experts routed a global batch."""

    load: np.ndarray  # [layers, experts]: the tokens that each expert got
    replayed: float  # the tokens whose experts were given, summed over the layers
    differing: float  # those of them for which the router would have chosen another expert
    balancing_loss: float  # without its weight. It is 0 if that is 0


@dataclass(frozen=True)
class StepResult:
    loss: float  # of the global batch
    grad_norm: float  # before clipping
    outputs: list[np.ndarray]  # per row, [n, C], from the weights before the step
    routing: RoutingCounts | None = None


class ScoringBackend(Protocol):
    """For callers that only run the model forward: the reference, a reward model, and a critic that gives values."""

    def score(self, rows: Sequence[Row]) -> list[np.ndarray]:
        """Collective. Each row's outputs, float32 [n, C], with no gradient."""

    def score_without_adapters(self, rows: Sequence[Row]) -> list[np.ndarray]:
        """Collective. The same with LoRA's adapters turned off. Only for a model that has adapters."""

    def digest(self) -> str:
        """Collective. Identifies the weights that give these scores. It is the same under every layout."""

    def forward_count(self) -> int:
        """How many micro-batches this rank has scored."""


class TrainingBackend(Protocol):
    """For callers that take optimizer steps."""

    def precompute_first_forward(self, rows: Sequence[Row]) -> dict[int, np.ndarray]:
        """Collective. Run the first micro-batch of `train_step(rows, ...)` forward, before its loss is known.

        Returns that micro-batch's outputs by row index. `train_step` then reuses the pass, and gives exactly the result
        that it would have given without it.
        """

    def train_step(self, rows: Sequence[Row], loss: Loss, lr_factor: float) -> StepResult:
        """Collective. One optimizer step. A NaN or infinite loss or gradient raises NonFinite, and changes nothing."""

    def snapshot(self) -> None:
        """Collective. Copy the weights and the optimizer's state to host memory."""

    def end_snapshot(self, roll_back: bool) -> None:
        """Collective. Free that copy. With `roll_back`, restore the weights and the optimizer from it first."""

    def offload_optimizer(self) -> None:
        """Collective. Move the optimizer's state to host memory until the next step, if the config asks for that."""


class WeightsBackend(Protocol):
    """For callers that save, export and restore a model."""

    def export(self, folder: Path) -> None:
        """Collective. Write a Hugging Face folder, with the tokenizer."""

    def save_weights(self, folder: Path) -> None:
        """Collective. Write the weights that train: the same files as `export`, or with LoRA only the adapters."""

    def save_optimizer(self, folder: Path) -> None:
        """Collective. Write the optimizer's state."""

    def load(self, weights: Path | None, optimizer: Path | None) -> None:
        """Collective. Read what those two wrote. None stands for the initial weights, or for a new optimizer."""

    def checkpoint_bytes(self, with_optimizer: bool) -> int:
        """About how much disk a checkpoint takes."""


class GenerationBackend(Protocol):
    """For generation engines. These results cannot be sent between ranks, so an engine runs its code on every rank."""

    def generation_model(self) -> AbstractContextManager[GenerationModel]:
        """Collective. A model for decoding, which has the current weights until the block ends."""

    def named_weights(self) -> Iterator[tuple[str, Tensor]]:
        """Collective. Every weight in turn, gathered from its shards, under its Hugging Face name."""

    def stored_weights(self) -> Iterator[tuple[str, Tensor]]:
        """Collective. On rank 0, the same as the files of an export would hold them: named and fused as on disk."""


class RankBackend(ScoringBackend, TrainingBackend, WeightsBackend, GenerationBackend, Protocol):
    """One rank's part of a model. This is what hf/ and megatron/ implement."""

    world: World


@contextmanager
def roll_back_on_error(backend: TrainingBackend) -> Iterator[None]:
    """If the block raises, the weights and the optimizer go back to what they were before it."""
    backend.snapshot()
    try:
        yield
    except Exception:
        backend.end_snapshot(roll_back=True)
        raise
    backend.end_snapshot(roll_back=False)


def check_finite(loss: float, grad_norm: float) -> None:
    if not (math.isfinite(loss) and math.isfinite(grad_norm)):
        raise NonFinite(f"the loss is {loss} and the gradient's norm is {grad_norm}", on_every_rank=True)
