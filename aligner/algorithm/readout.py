"""Turns a head's outputs, its attributes, into rewards or values: it merges them, then standardizes the result."""

from collections.abc import Mapping
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np
from torch import Tensor

from aligner.config.server_sections import RegressionConfig, ScoringModelConfig, StandardizationConfig
from aligner.errors import UserError
from aligner.to_device import to_device


@dataclass(frozen=True)
class HeadReadout:
    """The fields' names and values are part of a digest that runs store, so changing either breaks their resume."""

    attributes: int
    weights: tuple[float, ...] | None  # of the attributes in their merged sum; None keeps them separate
    mean: float | list[float]  # a list has one entry for each separate attribute
    std: float | list[float]

    @classmethod
    def of(cls, model: ScoringModelConfig, attributes: int, metadata: Mapping[str, Any]) -> "HeadReadout":
        """The model's `metadata` may hold the attributes' mean and covariance, and a bias that its head cannot hold."""
        weights = _merge_weights(model.regression, attributes)
        mixing = np.array(weights) if weights else np.eye(attributes)  # maps the attributes to the results
        mean, std = _mean_and_std(model.reward_standardization, mixing, metadata)
        if "score_bias" in metadata:  # adding the bias is the same as subtracting it from the mean
            mean = (np.array(mean) - mixing @ metadata["score_bias"]).tolist()
        return cls(attributes, weights, mean, std)

    @property
    def width(self) -> int:
        return self.attributes if self.weights is None else 1

    def __call__(self, attributes: Tensor) -> Tensor:
        """From [N, attributes] to [N, width]."""
        constant = partial(to_device, device=attributes.device, dtype=attributes.dtype)
        if self.weights is not None:
            attributes = (attributes * constant(self.weights)).sum(-1, keepdim=True)
        return (attributes - constant(self.mean)) / constant(self.std)


def _merge_weights(regression: RegressionConfig, attributes: int) -> tuple[float, ...] | None:
    """By default the attributes are merged only if weights are given. Merging without weights takes their mean."""
    weights = regression.attribute_weights
    if regression.num_attributes not in (None, attributes):
        raise UserError(
            f"model.regression.num_attributes={regression.num_attributes}: the model has {attributes}. Unset it."
        )
    if weights is not None and len(weights) != attributes:
        raise UserError(f"model.regression.attribute_weights={weights}: give {attributes}, one per label of the model.")
    merge = regression.merge_attributes
    if merge is None:
        merge = weights is not None
    if not merge:
        return None
    return tuple(weights or [1 / attributes] * attributes)


def _mean_and_std(
    standardization: StandardizationConfig, mixing: np.ndarray, metadata: Mapping[str, Any]
) -> tuple[float | list[float], float | list[float]]:
    """The config's values if it has them, or else those that follow from the statistics stored with the model."""
    if not standardization.enable:
        return 0.0, 1.0
    if standardization.mean is not None:
        assert standardization.std is not None  # the config requires both or neither
        return standardization.mean, standardization.std
    if "covariance" in metadata:
        variance = ((mixing @ metadata["covariance"]) * mixing).sum(-1)
        if (variance > 0).all():
            return (mixing @ metadata["mean"]).tolist(), np.sqrt(variance).tolist()
    raise UserError("model.reward_standardization: the model stores no mean and std to use. Set both.")
