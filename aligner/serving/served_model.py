"""The reward and value models that a server scores with."""

from __future__ import annotations

from dataclasses import dataclass
from typing import TYPE_CHECKING

import numpy as np

from aligner.backends.interfaces import Row, ScoringBackend
from aligner.digests import digest
from aligner.models.pairs import reads_pairs
from aligner.serving.protocol import ModelDescription
from aligner.workers.function_sum import FunctionSum

if TYPE_CHECKING:
    from aligner.algorithm.readout import HeadReadout
    from aligner.models.model_files import ModelFiles


@dataclass(frozen=True)
class ServedModel:
    files: ModelFiles
    backend: ScoringBackend
    readout: HeadReadout

    def __call__(self, rows: list[Row]) -> list[np.ndarray]:
        """Each row's rewards or values, [row.num_outputs, readout.width]."""
        return self.read_out(self.backend.score(rows))

    def read_out(self, head_outputs: list[np.ndarray]) -> list[np.ndarray]:
        """Turn each row's attributes, as the back end gives them, into rewards or values."""
        import torch  # a server that has only reward functions does without it

        return [self.readout(torch.from_numpy(attributes)).numpy() for attributes in head_outputs]


@dataclass(frozen=True)
class Scorers:
    """What one server scores with.

    A reward server has a reward model, reward functions, or both. A critic has a value model, and a reward model too
    if it is a combined server.
    """

    reward_model: ServedModel | None = None
    model_weight: float = 1.0  # of the reward model's score
    reward_functions: FunctionSum | None = None
    value_model: ServedModel | None = None

    @property
    def has_parts(self) -> bool:
        """Whether a reward is anything but the reward model's score."""
        return self.reward_functions is not None or self.model_weight != 1


def describe_model(files: ModelFiles) -> ModelDescription:
    return ModelDescription(
        vocabulary=files.tokenizer.vocabulary,
        embeddings=files.vocab_size,
        context=files.context_length,
        is_decoder=files.is_decoder,
        template=digest(files.tokenizer.template) if files.tokenizer.template else None,
        retokenizes=files.ending is not None,
        reads_pairs=reads_pairs(files),
        takes_template_arguments=True,
    )
