"""What every back end provides. Actor, reference, critic and reward model all use this one protocol."""

import math
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Protocol, TypeVar

import numpy as np
from torch import Tensor

from aligner.backends.model_files import ModelFiles
from aligner.config.layout import Layout
from aligner.config.schema import Lora, Optimizer
from aligner.errors import NonFinite

T = TypeVar("T")


@dataclass(frozen=True, eq=False)
class Row:
    """One sequence, with no padding. The model's outputs are read at positions `first` to the last.

    At each of those n positions a policy gives [log-prob of the target, entropy], and a model with a head gives its
    attributes. An encoder gives one output for the whole row, so its `first` is the last position.
    """

    tokens: np.ndarray
    first: int
    targets: np.ndarray | None = None  # [n], for a policy

    @property
    def outputs(self) -> int:
        return len(self.tokens) - self.first

    def same_as(self, other: "Row") -> bool:
        same_targets = np.array_equal(np.asarray(self.targets), np.asarray(other.targets))
        return self.first == other.first and np.array_equal(self.tokens, other.tokens) and same_targets


class Loss(Protocol):
    def __call__(self, outputs: Tensor, rows: Sequence[int]) -> Tensor:
        """These rows' share of the global batch's loss. `outputs` [N, C] holds theirs, one row after another."""


@dataclass(frozen=True)
class StepResult:
    loss: float
    grad_norm: float  # before clipping
    outputs: list[np.ndarray]  # per row, [n, C], from before the step


@dataclass(frozen=True)
class Training:
    optim: Optimizer
    head_lr: float
    gradient_clip: float | None
    rows_per_pass: int | None
    checkpoint_activations: bool
    offload_optimizer: bool
    lora: Lora | None = None
    seed: int = 0  # of the adapters
    pairs: bool = False  # rows 2i and 2i + 1 meet in the loss, so they stay side by side in one pass


@dataclass(frozen=True)
class ModelSpec:
    files: ModelFiles
    layout: Layout
    tokens_per_pass: int | None
    rows_per_pass: int | None  # when scoring
    width_multiple: int = 1  # for models that need padding
    temperature: float = 1.0  # of a policy
    entropy_gradient: bool = False
    training: Training | None = None  # None for a frozen model


class Decoder(Protocol):
    """Rows that are being decoded together, with their cache."""

    def admits(self, prompts: Sequence[np.ndarray]) -> int:
        """How many of these waiting prompts can start at the next step."""

    def step(self, tokens: Sequence[int], prompts: Sequence[np.ndarray]) -> Tensor:
        """Add a token to each row, then a row for each prompt. Returns every row's next logits, [rows, V]."""

    def keep(self, rows: Sequence[int]) -> None:
        """Go on with only these rows, in this order. A row that keeps its index costs nothing."""


class InferenceModel(Protocol):
    replica: int  # which copy of the model this rank has, or has a part of
    replicas: int

    def decoder(self, rows: int, length: int, rows_at_once: int | None) -> Decoder:
        """A decoder for `rows` sequences of up to `length` tokens. With no `rows_at_once`, memory sets the limit."""

    def once(self, sample: Callable[[], T]) -> T:
        """Sample on the one rank of this replica that has logits, and give the result to the others."""

    def collect(self, part: dict[int, T]) -> dict[int, T]:
        """All the replicas' results."""


class Backend(Protocol):
    """On several ranks, all make the same calls with the same arguments, and all get the same results."""

    def score(self, rows: Sequence[Row]) -> list[np.ndarray]:
        """Each row's outputs, float32 [n, C], with no gradient."""

    def score_base(self, rows: Sequence[Row]) -> list[np.ndarray]:
        """The same with the adapters off. Only for a model that has some."""

    def rehearse(self, rows: Sequence[Row]) -> dict[int, np.ndarray]:
        """Make the first pass of `train_step(rows, ...)` before its loss is known, and give those rows' outputs.

        That step then ends with the same bits as it would without. A back end may do nothing, and return no rows.
        """

    def passes(self) -> int:
        """How many forward passes `score` has made."""

    def train_step(self, rows: Sequence[Row], loss: Loss, lr_factor: float) -> StepResult:
        """One optimizer step. Raises NonFinite, with no weight changed, on such a loss or gradient."""

    def snapshot(self) -> None:
        """Copy weights and optimizer to host memory."""

    def end_snapshot(self, roll_back: bool) -> None: ...

    def offload_optimizer(self) -> None:
        """Move the optimizer's state off the device until the next step, if the config asks for that."""

    def inference_model(self) -> AbstractContextManager[InferenceModel]:
        """Lend the current weights for generation."""

    def named_weights(self) -> Iterator[tuple[str, Tensor]]:
        """Every weight, whole, under its Hugging Face name."""

    def digest(self) -> str:
        """Of the weights, whatever the layout."""

    def export(self, folder: Path) -> None:
        """Write a Hugging Face folder, with the tokenizer."""

    def save_weights(self, folder: Path) -> None:
        """Write what training changes: the same as `export`, or only the adapters."""

    def save_optimizer(self, folder: Path) -> None: ...

    def checkpoint_bytes(self, with_optimizer: bool) -> int: ...

    def load(self, weights: Path | None, optimizer: Path | None) -> None:
        """Take what `save_weights` and `save_optimizer` wrote. None is the first weights, or a new optimizer."""


@contextmanager
def undoable(backend: Backend) -> Iterator[None]:
    """If the block raises, weights and optimizer go back to what they were before it."""
    backend.snapshot()
    try:
        yield
    except Exception:
        backend.end_snapshot(True)
        raise
    backend.end_snapshot(False)


def check_finite(loss: float, grad_norm: float) -> None:
    if not (math.isfinite(loss) and math.isfinite(grad_norm)):
        raise NonFinite(f"the loss is {loss} and the gradient's norm is {grad_norm}", on_every_rank=True)
