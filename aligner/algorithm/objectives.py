"""The critic's and reward models' losses in the form that a back end takes, which is `Loss` in backends/interfaces.py.

Each object holds the data of a whole global batch. Called on a micro-batch, it returns those rows' share of the global
batch's mean, so the sum does not depend on how the rows are divided among micro-batches and ranks.
"""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from aligner.algorithm.losses import ranking_loss, regression_loss, value_loss
from aligner.algorithm.readout import HeadReadout
from aligner.to_device import to_device


def to_tensor(arrays: Sequence[np.ndarray], device: torch.device) -> Tensor:
    """The arrays end to end, in float32."""
    return to_device(np.concatenate(arrays), device, torch.float32)


@dataclass(frozen=True, eq=False)
class ValueLoss:
    old_values: list[np.ndarray]
    returns: list[np.ndarray]
    masks: list[np.ndarray]
    clip: float
    readout: HeadReadout
    global_tokens: int | None = None  # of the whole batch, if these rows are a part of it

    def __call__(self, outputs: Tensor, rows: Sequence[int]) -> Tensor:
        old_values = to_tensor([self.old_values[i] for i in rows], outputs.device)
        returns = to_tensor([self.returns[i] for i in rows], outputs.device)
        mask = to_tensor([self.masks[i] for i in rows], outputs.device)
        values = self.readout(outputs)[:, 0]
        losses = value_loss(values, old_values, returns, self.clip) * mask
        return losses.sum() / self._tokens

    def for_rows(self, rows: Sequence[int]) -> "ValueLoss":
        columns = ([column[i] for i in rows] for column in (self.old_values, self.returns, self.masks))
        old_values, returns, masks = columns
        return ValueLoss(old_values, returns, masks, self.clip, self.readout, self._tokens)

    @property
    def _tokens(self) -> int:
        return self.global_tokens or sum(int(np.count_nonzero(row)) for row in self.masks)


@dataclass(frozen=True)
class RankingLoss:
    pairs: int  # in the global batch

    def __call__(self, outputs: Tensor, rows: Sequence[int]) -> Tensor:
        """A micro-batch holds whole pairs, each with the chosen text first."""
        return ranking_loss(chosen=outputs[0::2], rejected=outputs[1::2]).sum() / self.pairs

    def for_rows(self, rows: Sequence[int]) -> "RankingLoss":
        return self


@dataclass(frozen=True, eq=False)
class RegressionLoss:
    labels: np.ndarray  # [rows, attributes], NaN where one is missing
    global_labels: int | None = None  # of the whole batch, if these rows are a part of it

    def __call__(self, outputs: Tensor, rows: Sequence[int]) -> Tensor:
        losses = regression_loss(outputs, to_device(self.labels[list(rows)], outputs.device, outputs.dtype))
        return losses.sum() / self._label_count

    def for_rows(self, rows: Sequence[int]) -> "RegressionLoss":
        return RegressionLoss(self.labels[list(rows)], self._label_count)

    @property
    def _label_count(self) -> int:
        return self.global_labels or int(np.count_nonzero(~np.isnan(self.labels)))
