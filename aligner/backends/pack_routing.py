"""The routing of one packed micro-batch: it replays the rows' experts, counts the load, and adds the balancing loss.

Shapes: T tokens that this rank routes, R rows, E experts, K choices for each token.
"""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
import torch.distributed as dist
from torch import Tensor

from aligner.backends.interfaces import RoutingCounts, Row
from aligner.backends.packed_rows import PackedRows
from aligner.backends.spec import TrainingSpec
from aligner.models.mixtures import Mixture
from aligner.to_device import to_device

_SCALARS = 3  # a layer's counts are each expert's load, and then the scalars of `RoutingCounts`


class RoutingTally:
    """What one training micro-batch adds to `RoutingCounts`. It stays on the device."""

    def __init__(self, balancing_weight: float) -> None:
        """`balancing_weight` is that of each layer's loss."""
        self.balancing_weight = balancing_weight
        self.by_layer: dict[int, Tensor] = {}  # a layer that is recomputed replaces its own entry

    @classmethod
    def of(cls, training: TrainingSpec, mixture: Mixture | None, ranks_averaged: int = 1) -> "RoutingTally":
        """The balancing loss is a mean over the layers. FSDP also takes the gradients' mean over `ranks_averaged`."""
        return cls(training.balancing_weight * ranks_averaged / len(mixture.layers) if mixture else 0.0)


def sum_tallies(tallies: Sequence[RoutingTally], mixture: Mixture | None, device: torch.device) -> Tensor:
    """This rank's counts, in one vector. It is empty for a dense model."""
    shape = (len(mixture.layers), mixture.experts + _SCALARS) if mixture else (0, 0)
    total = torch.zeros(shape, dtype=torch.float64, device=device)
    for tally in tallies:
        for layer, counts in tally.by_layer.items():
            total[layer] += counts
    return total.flatten()


def read_counts(values: Sequence[float], mixture: Mixture | None) -> RoutingCounts | None:
    """From the sum of that vector over the ranks. A mixture that is not packed has no counts."""
    if mixture is None or not any(values):
        return None
    by_layer = np.reshape(values, (len(mixture.layers), -1))
    replayed, differing, balancing_loss = by_layer[:, -_SCALARS:].sum(axis=0).tolist()
    return RoutingCounts(by_layer[:, :-_SCALARS], replayed, differing, balancing_loss / len(by_layer))


class PackRouting:
    """A `RoutingHook`. A token of a shared prefix counts once for each of its rows, so packing changes no number."""

    def __init__(
        self,
        rows: Sequence[Row],
        pack: PackedRows,
        device: torch.device,
        tally: RoutingTally | None,
        own_indices: np.ndarray | slice = slice(None),
        group: dist.ProcessGroup | None = None,
    ) -> None:
        """This rank routes the pack's tokens at `own_indices`, and the other ranks of `group` route the rest."""
        self._tally = tally
        self._group = group
        given = _given_experts(rows, pack)
        self._given = None if given is None else to_device(given[own_indices], device)
        if tally:
            members = np.zeros((len(rows), len(pack.tokens)), bool)
            for i, row in enumerate(rows):
                members[i, pack.indices[i]] = row.batch_share > 0
            self._members = to_device(members[:, own_indices], device).float()  # [R, T]
            self._row_weights = to_device([r.batch_share / len(r.tokens) ** 2 for r in rows], device, torch.float32)

    def __call__(self, layer: int, scores: Tensor, own_choice: Tensor) -> tuple[Tensor, Tensor]:
        """Collective over `group`, if there is a balancing loss."""
        experts = own_choice
        is_given = torch.zeros_like(own_choice[:, 0], dtype=torch.bool)
        if self._given is not None:
            given = self._given[:, layer].long()
            is_given = given[:, 0] >= 0
            experts = torch.where(is_given[:, None], given, own_choice)
        if self._tally is None:
            return scores, experts

        is_used = torch.zeros_like(scores).scatter_(1, experts, 1)  # [T, E]
        differs = (is_used.gather(1, own_choice) == 0).any(-1)
        load_by_row = self._members @ is_used
        copies = self._members.sum(0)
        loss = scores.new_zeros(())
        if self._tally.balancing_weight:
            loss = self._balancing_loss(scores, load_by_row, experts.shape[1])
            scores = _WithLoss.apply(scores, loss * self._tally.balancing_weight)
        scalars = torch.stack([copies @ is_given.float(), copies @ differs.float(), loss.detach()])
        self._tally.by_layer[layer] = torch.cat([load_by_row.sum(0), scalars])
        return scores, experts

    def _balancing_loss(self, scores: Tensor, load_by_row: Tensor, choices: int) -> Tensor:
        """This rank's part of DeepSeek-V3's sequence-wise loss, which is 1 for each layer that is balanced.

        A loss over each micro-batch would depend on the layout, and on which rows happen to be packed together.
        """
        if self._group is not None and self._group.size() > 1:
            load_by_row = load_by_row.clone()
            dist.all_reduce(load_by_row, group=self._group)
        probabilities = self._members @ (scores / scores.sum(-1, keepdim=True))
        return self._row_weights @ (load_by_row * probabilities).sum(-1) * (scores.shape[1] / choices)


class _WithLoss(torch.autograd.Function):
    """Returns the scores. The backward pass through them also runs from `loss`, on whichever pipeline stage it is."""

    @staticmethod
    def forward(context: Any, scores: Tensor, loss: Tensor) -> Tensor:
        return scores.view_as(scores)

    @staticmethod
    def backward(context: Any, gradient: Tensor) -> tuple[Tensor, Tensor]:
        return gradient, gradient.new_ones(())


def _given_experts(rows: Sequence[Row], pack: PackedRows) -> np.ndarray | None:
    """[pack's tokens, layers, K], with -1 where the router is to choose. None if no row has any."""
    given = None
    for row, indices in zip(rows, pack.indices, strict=False):  # the pack may end with a row of padding
        if row.routed_experts is not None:
            if given is None:
                given = np.full((len(pack.tokens), *row.routed_experts.shape[1:]), -1, np.int16)
            given[indices] = row.routed_experts
    return given
