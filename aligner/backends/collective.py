"""A model as a program on rank 0 sees it, however many ranks it is spread over."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from operator import methodcaller
from pathlib import Path
from typing import Generic, TypeVar

import numpy as np
import torch
from torch import Tensor

from aligner.backends.interfaces import Loss, RankBackend, Row, StepResult
from aligner.backends.named_tensors import help_to_gather
from aligner.backends.shares import BatchShares
from aligner.backends.spec import ModelSpec
from aligner.distributed.ranks import RankHandle, Ranks
from aligner.errors import AlignerError
from aligner.models.architectures import mixture_of

T = TypeVar("T")


class CollectiveBackend:
    """Implements ScoringBackend, TrainingBackend and WeightsBackend by sending each collective call to every rank."""

    def __init__(self, ranks: Ranks, handle: RankHandle[RankBackend], spec: ModelSpec) -> None:
        self.layout = spec.layout
        self.mixture = mixture_of(spec.files.config)
        self._pairs = spec.training is not None and spec.training.pairs
        self._ranks = ranks
        self._handle = handle

    @property
    def num_ranks(self) -> int:
        return self._ranks.world.size

    @property
    def local(self) -> RankBackend:
        """This rank's part. On several ranks, calling a collective method on it directly would hang."""
        return self._ranks.local_object(self._handle)

    def on_every_rank(self, function: Callable[[RankBackend], T]) -> T:
        """Call `function` on each rank with that rank's part, and return rank 0's result. It is sent as a pickle."""
        return self._ranks.call_on_every_rank(function, self._handle)

    def on_replicas(self, functions: Sequence[Callable[[RankBackend], T]], replicas: list[list[int]]) -> list[T]:
        """Send each function only to the ranks of its replica, and call it there. Returns each replica's result."""
        return self.on_every_rank(_ReplicaCalls(replicas, functions))

    def score(self, rows: Sequence[Row]) -> list[np.ndarray]:
        return self._score("score", rows)

    def score_without_adapters(self, rows: Sequence[Row]) -> list[np.ndarray]:
        return self._score("score_without_adapters", rows)

    def digest(self) -> str:
        return self.on_every_rank(methodcaller("digest"))

    def forward_count(self) -> int:
        return self.local.forward_count()

    def precompute_first_forward(self, rows: Sequence[Row]) -> dict[int, np.ndarray]:
        shares = BatchShares(rows, self.layout.data, self._pairs)
        calls = [methodcaller("precompute_first_forward", own) for own in shares.rows]
        return shares.joined(self.on_replicas(calls, self.layout.replicas))

    def train_step(self, rows: Sequence[Row], loss: Loss, lr_factor: float) -> StepResult:
        shares = BatchShares(rows, self.layout.data, self._pairs)
        calls = [
            methodcaller("train_step", own_rows, own_loss, lr_factor)
            for own_rows, own_loss in zip(shares.rows, shares.losses(loss), strict=True)
        ]
        results: list[StepResult] = self.on_replicas(calls, self.layout.replicas)
        return replace(results[0], outputs=shares.in_order(result.outputs for result in results))

    def snapshot(self) -> None:
        self.on_every_rank(methodcaller("snapshot"))

    def end_snapshot(self, roll_back: bool) -> None:
        self.on_every_rank(methodcaller("end_snapshot", roll_back))

    def offload_optimizer(self) -> None:
        self.on_every_rank(methodcaller("offload_optimizer"))

    def release_device_memory(self) -> None:
        """Leave as much of the GPUs as possible to another process, until the next step."""
        self.on_every_rank(_release_device_memory)

    def stream_weights(self, receive: Callable[[Iterator[tuple[str, Tensor]]], None]) -> None:
        """Call `receive` here with `stored_weights`, while the other ranks help to gather them."""
        if error := self.on_every_rank(_WeightStream(receive)):
            raise error

    def export(self, folder: Path) -> None:
        self.on_every_rank(methodcaller("export", folder))

    def save_weights(self, folder: Path) -> None:
        self.on_every_rank(methodcaller("save_weights", folder))

    def save_optimizer(self, folder: Path) -> None:
        self.on_every_rank(methodcaller("save_optimizer", folder))

    def load(self, weights: Path | None, optimizer: Path | None) -> None:
        self.on_every_rank(methodcaller("load", weights, optimizer))

    def checkpoint_bytes(self, with_optimizer: bool) -> int:
        return self.local.checkpoint_bytes(with_optimizer)

    def close(self) -> None:
        self._ranks.drop_on_every_rank(self._handle)

    def _score(self, method: str, rows: Sequence[Row]) -> list[np.ndarray]:
        if not rows:
            return []
        shares = BatchShares(rows, self.layout.data)
        calls = [methodcaller(method, own) for own in shares.rows]
        return shares.in_order(self.on_replicas(calls, self.layout.replicas))


@dataclass(frozen=True)
class _ReplicaCalls(Generic[T]):
    replicas: list[list[int]]
    functions: Sequence[Callable[[RankBackend], T]] = ()

    def __call__(self, backend: RankBackend) -> list[T]:
        function = backend.world.scatter(self.functions, self.replicas)
        return backend.world.gather(function(backend), self.replicas)

    def __reduce__(self) -> tuple[type, tuple[list[list[int]]]]:
        return _ReplicaCalls, (self.replicas,)  # the other ranks get it without `functions`


@dataclass(frozen=True)
class _WeightStream:
    receive: Callable[[Iterator[tuple[str, Tensor]]], None] | None = None

    def __call__(self, backend: RankBackend) -> Exception | None:
        """An error of `receive` is returned, once the ranks are done. Raised here, it would end them all."""
        weights = backend.stored_weights()
        failure = None
        try:
            if self.receive:
                self.receive(weights)
        except (AlignerError, OSError) as error:
            failure = error
        help_to_gather(weights)
        return failure

    def __reduce__(self) -> tuple[type, tuple[()]]:
        return _WeightStream, ()  # the other ranks get it without `receive`


def _release_device_memory(backend: RankBackend) -> None:
    backend.offload_optimizer()
    torch.cuda.empty_cache()
