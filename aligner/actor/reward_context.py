"""Writes a reward request's `context`: what the server's functions need to know besides the texts and the records."""

import json
from collections.abc import Sequence
from dataclasses import dataclass

from aligner.data.prompts import Prompt
from aligner.rollouts.rollout import Rollout
from aligner.serving.protocol import ServedFunction
from aligner.storage.pending import StepRewards


@dataclass(frozen=True)
class RewardContext:
    functions: Sequence[ServedFunction]
    max_steps: int
    columns: list[str]  # of the whole data; empty unless a function has TRL's form

    def of_rollouts(self, rollouts: Sequence[Rollout], prompts: Sequence[Prompt]) -> list[dict[str, object]]:
        """Token ids and messages are large, so they are sent only if a function takes them."""
        keywords = {keyword for function in self.functions for keyword in function.form.keywords}
        contexts = []
        for rollout, prompt in zip(rollouts, prompts, strict=True):
            context: dict[str, object] = {"finished": bool(rollout.finished), "group": rollout.group}
            if keywords & {"tokens", "completion_ids"}:
                context["tokens"] = rollout.tokens[rollout.prompt_length :].tolist()
            if keywords & {"messages", "prompts", "completions"}:
                context["prompt_messages"] = prompt.messages
                if rollout.is_episode:
                    context["prompt_messages"], context["turn_messages"] = rollout.split_messages() or (None, None)
            contexts.append(context)
        return contexts

    def max_row_size(self, contexts: Sequence[dict[str, object]], rewards: StepRewards) -> int:
        """In bytes. Any row may be the first of its request."""
        return max((len(self.of_request([context], rewards)[0]) for context in contexts), default=0)

    def of_request(self, contexts: Sequence[dict[str, object]], rewards: StepRewards) -> list[str]:
        """As JSON. The first row also holds what applies to all."""
        shared = {"step": rewards.step, "validation": rewards.validation, "max_steps": self.max_steps}
        first = contexts[0] | shared | {"columns": self.columns}
        return [json.dumps(context, separators=(",", ":")) for context in (first, *contexts[1:])]
