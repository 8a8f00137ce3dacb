"""From a head's attributes to rewards or values."""

from dataclasses import dataclass

from torch import Tensor

from aligner.config.schema import ScoringModel
from aligner.errors import UserError


@dataclass(frozen=True)
class Readout:
    attributes: int
    weights: tuple[float, ...] | None  # None leaves the attributes apart
    mean: float
    std: float

    @classmethod
    def of(cls, model: ScoringModel, attributes: int) -> "Readout":
        regression, scaling = model.regression, model.reward_standardization
        weights = regression.attribute_weights
        if regression.num_attributes not in (None, attributes):
            raise UserError(
                f"model.regression.num_attributes={regression.num_attributes}: the model has {attributes}. Unset it."
            )
        if weights is not None and len(weights) != attributes:
            raise UserError(
                f"model.regression.attribute_weights={weights}: give {attributes}, one per label of the model."
            )
        merge = weights is not None if regression.merge_attributes is None else regression.merge_attributes
        merged = tuple(weights or [1 / attributes] * attributes) if merge else None
        if scaling.enable and scaling.mean is not None and scaling.std is not None:
            return cls(attributes, merged, scaling.mean, scaling.std)
        return cls(attributes, merged, 0.0, 1.0)

    @property
    def width(self) -> int:
        return self.attributes if self.weights is None else 1

    def __call__(self, attributes: Tensor) -> Tensor:
        """[N, attributes] to [N, width]."""
        if self.weights is not None:
            attributes = (attributes * attributes.new_tensor(self.weights)).sum(-1, keepdim=True)
        return (attributes - self.mean) / self.std
