"""Replaces the sampler's log-probs with the trainer's, where the two round differently, and watches the gap."""

import logging
from collections.abc import Sequence
from dataclasses import dataclass, replace

import torch

from aligner.actor.policy_rows import policy_row, sampled_logprobs
from aligner.actor.timing import PhaseTimer
from aligner.backends.interfaces import ScoringBackend
from aligner.config.actor import ActorConfig
from aligner.config.layout import layout_of
from aligner.models.architectures import mixture_of
from aligner.models.length_effects import rope_switches
from aligner.models.mixtures import Mixture
from aligner.models.model_files import ModelFiles
from aligner.rollouts.rollout import Rollout
from aligner.rollouts.summarize import sampler_gap

log = logging.getLogger(__name__)
# The mean gaps that rounding does not explain. With SmolLM2-135M, vLLM's is 6e-6 in float32, and 0.044 in bf16.
_LARGE_GAP_IN_FLOAT32 = 1e-3
_LARGE_GAP_IN_BF16 = 0.1


@dataclass
class LogprobRecomputer:
    policy: ScoringBackend | None  # None if the sampler's log-probs are kept
    timer: PhaseTimer
    large_gap: float | None = None  # a mean gap above this is warned of
    replayed: Mixture | None = None  # the policy's experts, with replay_routing
    _large_gaps_seen: int = 0

    @classmethod
    def of(
        cls, config: ActorConfig, files: ModelFiles, policy: ScoringBackend, dtype: torch.dtype, timer: PhaseTimer
    ) -> "LogprobRecomputer":
        uses_vllm = config.model.ppo.generation.engine == "vllm"
        is_bf16 = dtype.itemsize < 4
        recompute = config.model.ppo.recompute_logprobs
        if recompute is None:  # by default, only where generation and training differ
            rounds_differently = uses_vllm or is_bf16 or layout_of(config).backend == "megatron"
            # Under LongRoPE, a sequence that grows past the switch changes the log-probs of its earlier tokens too.
            recompute = rounds_differently or bool(rope_switches(files.config, files.context_length))
        large_gap = _LARGE_GAP_IN_BF16 if is_bf16 else _LARGE_GAP_IN_FLOAT32
        replayed = mixture_of(files.config) if config.model.ppo.replay_routing else None
        return cls(policy if recompute else None, timer, large_gap if uses_vllm else None, replayed)

    def __call__(self, rollouts: Sequence[Rollout], policy_version: int) -> list[Rollout]:
        """`policy_version` is the trainer's. Rollouts that earlier weights sampled keep the sampler's log-probs."""
        due = [r for r in rollouts if r.policy_version == policy_version and not len(r.sampler_logprobs)]
        if self.policy is None or not due:
            return list(rollouts)
        with self.timer("recompute"):
            outputs = self.policy.score([policy_row(rollout, self.replayed) for rollout in due])
        recomputed = {
            rollout.id: replace(rollout, logprobs=sampled_logprobs(output, rollout), sampler_logprobs=rollout.logprobs)
            for rollout, output in zip(due, outputs, strict=True)
        }
        self._warn_of_large_gap(sampler_gap(list(recomputed.values())), policy_version)
        return [recomputed.get(rollout.id, rollout) for rollout in rollouts]

    def _warn_of_large_gap(self, gap: float | None, policy_version: int) -> None:
        """The 1st, 2nd, 4th, 8th ... time, so that a long run neither hides it nor drowns in it."""
        if gap is None or self.large_gap is None or gap <= self.large_gap:
            return
        self._large_gaps_seen += 1
        if self._large_gaps_seen.bit_count() == 1:
            log.warning(
                "The sampler's gap is %.2g after step %d, and rounding explains up to %g: vLLM's log-probs differ "
                "from the trainer's by that much per token. Give the generator the actor's trainer.precision, and no "
                "args that change the model, such as quantization. For a mixture of experts, set "
                "model.ppo.replay_routing=true. If the gap stays, vLLM computes this architecture differently: "
                "set model.ppo.generation.engine=builtin.",
                gap,
                policy_version,
                self.large_gap,
            )
