"""Keeps the micro-batches' outputs on their device, since every read from a GPU waits for all of its work."""

from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from aligner.backends.interfaces import Row


class DeviceOutputs:
    def __init__(self, rows: Sequence[Row]) -> None:
        self._rows = rows
        self._members: list[int] = []
        self._outputs: list[Tensor] = []

    def add(self, outputs: Tensor, members: Sequence[int]) -> None:
        """The outputs [N, C] of the micro-batch `members`. An empty one ran on a filler row, and is left out."""
        if members:
            self._members += members
            self._outputs.append(outputs.detach())

    def read(self) -> dict[int, np.ndarray]:
        """Each row's outputs by its index, in one read."""
        return self._by_row(torch.cat(self._outputs).cpu().numpy()) if self._outputs else {}

    def read_with(self, numbers: Tensor) -> tuple[dict[int, np.ndarray], list[float]]:
        """The same, and the values of this tensor, all in one read."""
        flat = torch.cat([tensor.flatten().double() for tensor in (numbers, *self._outputs)]).cpu().numpy()
        count = numbers.numel()
        values = flat[:count].tolist()
        if not self._outputs:
            return {}, values
        return self._by_row(flat[count:].astype(np.float32).reshape(-1, self._outputs[0].shape[1])), values

    def _by_row(self, outputs: np.ndarray) -> dict[int, np.ndarray]:
        ends = np.cumsum([self._rows[i].num_outputs for i in self._members])
        return dict(zip(self._members, np.split(outputs, ends[:-1]), strict=True))
