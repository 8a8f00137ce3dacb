"""Checks that each replica suits the run, and decides what the actor must send to them."""

import logging
from collections.abc import Mapping
from dataclasses import dataclass

from aligner.config.actor import ActorConfig
from aligner.errors import UserError
from aligner.generation.vllm.description import check_same_architecture, model_location
from aligner.generation.vllm.replica import Replica, ReplicaFacts
from aligner.models.model_files import ModelFiles

log = logging.getLogger(__name__)


@dataclass
class GeneratorFit:
    config: ActorConfig
    policy: ModelFiles
    max_rollout_tokens: int
    sends_adapter: bool = False  # rather than whole weights
    dtype: str | None = None  # the replicas'

    def check(self, replica: Replica, facts: ReplicaFacts) -> None:
        """Called whenever a replica joins, as it may have been started again with other settings."""
        description = facts.description
        check_same_architecture(description.architecture, self.policy, f"The model of {replica}")
        if facts.max_length < self.max_rollout_tokens:
            raise UserError(
                f"A prompt with its response may have {self.max_rollout_tokens} tokens, and {replica} takes "
                f"{facts.max_length}. Raise the generator's model.encoder_seq_length, or give its cache more memory."
            )
        if self.config.model.ppo.generation.weight_transfer == "nccl" and not description.takes_nccl:
            raise UserError(f"model.ppo.generation.weight_transfer=nccl: start {replica} with weight_transfer=nccl.")
        if self.config.model.ppo.replay_routing and not description.returns_routing:
            raise UserError(f"model.ppo.replay_routing=true: start {replica} with return_routing=true.")
        self.dtype = self.dtype or description.dtype
        if description.dtype != self.dtype:
            raise UserError(f"Another replica than {replica} runs in {self.dtype}. Give all one trainer.precision.")
        if self.sends_adapter and (reason := self._why_no_adapter(facts)):
            raise UserError(f"The actor sends only its adapter, which {replica} cannot use: {reason}.")

    def choose_what_to_send(self, replicas: Mapping[Replica, ReplicaFacts]) -> None:
        if not self.config.model.peft.lora:
            return
        for replica, facts in replicas.items():
            if reason := self._why_no_adapter(facts):
                log.warning("Whole merged weights, and not only the adapter, go to %s: %s.", replica, reason)
                if facts.description.dtype == "bfloat16":
                    log.warning("In bf16, merging rounds small updates away. Watch the sampler's gap in the report.")
                return
        self.sends_adapter = True

    def _why_no_adapter(self, facts: ReplicaFacts) -> str | None:
        rank = self.config.model.peft.lora_tuning.adapter_dim
        if facts.description.lora_rank < rank:
            return facts.description.why_no_adapters or f"it was not started with lora_rank={rank}"
        if self.policy.adapters:
            return "the policy's model has a peft adapter of its own"
        if facts.description.model != model_location(self.policy):
            return f"it was started on {facts.description.model}, and the policy on {model_location(self.policy)}"
        return "an earlier run has replaced its weights, which only a restart undoes" if facts.base_replaced else None
