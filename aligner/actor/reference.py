"""The model that the KL is measured against: the initial policy, or another model such as a teacher."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace

import numpy as np

from aligner.actor.model_specs import reference_spec
from aligner.actor.policy_rows import policy_row, sampled_logprobs
from aligner.backends.factory import create_backend
from aligner.backends.interfaces import Row, ScoringBackend
from aligner.config.actor import ActorConfig
from aligner.context import RoleContext
from aligner.models.model_files import ModelFiles
from aligner.rollouts.rollout import Rollout
from aligner.storage.run_directory import RunDirectory


@dataclass(frozen=True)
class ReferenceModel:
    score: Callable[[Sequence[Row]], list[np.ndarray]]

    def add_logprobs(self, rollouts: Sequence[Rollout]) -> list[Rollout]:
        outputs = self.score([policy_row(rollout) for rollout in rollouts])
        return [
            replace(rollout, ref_logprobs=sampled_logprobs(output, rollout))
            for rollout, output in zip(rollouts, outputs, strict=True)
        ]


def load_reference(
    config: ActorConfig, files: ModelFiles, policy: ScoringBackend, context: RoleContext, run: RunDirectory
) -> ReferenceModel | None:
    """`files` are the reference's. They are the policy's own, unless the config names another model."""
    settings = config.model.ppo.reference
    if not config.has_reference:
        return None
    if settings.restore_from_path is None and config.model.peft.lora:
        return ReferenceModel(policy.score_without_adapters)  # so no second model is loaded
    backend = create_backend(reference_spec(config, files), context.ranks)
    if settings.restore_from_path is not None:
        run.add_inputs({"other reference": backend.digest()})
    return ReferenceModel(backend.score)
