"""Samples one response on a replica, by the same rules as the built-in engine.

The generator divides the logits by the temperature inside the model (aligner/generator/plugin/), and requests have a
temperature of 1. So vLLM's raw log-probs are the policy's: tempered, and before top-k, top-p, penalties and masks.
Validation may draw at another temperature, and its requests then have the ratio of the two.
"""

import base64
import io
from collections import deque
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from aligner.config.actor import RolloutConfig, SamplingConfig
from aligner.errors import NonFinite
from aligner.generation.engine_api import Completion, GenerationRequest
from aligner.generation.stopping import StopRule
from aligner.generation.vllm.replica import Replica, ReplicaDown
from aligner.models.architectures import mixture_of
from aligner.models.mixtures import Mixture
from aligner.models.model_files import ModelFiles

_MAX_BANNED_TOKENS = 1024  # vLLM's limit on a request's logit_bias
_BANNED = -1e9


@dataclass(frozen=True)
class VllmSampler:
    ppo: RolloutConfig
    stop: StopRule
    max_length: int
    spare_tokens: range  # many LM heads have rows that belong to no token
    drawing: SamplingConfig | None = None  # draws the tokens in place of the run's settings
    recorded: Mixture | None = None  # the policy's experts, if completions are to say which ones sampled them

    @classmethod
    def of(cls, ppo: RolloutConfig, policy: ModelFiles, stop: StopRule, max_length: int) -> "VllmSampler":
        recorded = mixture_of(policy.config) if ppo.replay_routing else None
        return cls(ppo, stop, max_length, range(policy.tokenizer.size, policy.vocab_size), recorded=recorded)

    def drawing_with(self, sampling: SamplingConfig | None) -> "VllmSampler":
        return replace(self, drawing=sampling)

    async def sample(self, replica: Replica, request: GenerationRequest) -> Completion:
        """Our own rule says where the response ends, and vLLM's stop strings only save work.

        vLLM overlooks them before min_length, and decodes in its own way. If it stops too early, it is asked to go on.
        """
        tokens: list[int] = request.prompt.tolist()
        logprobs: list[float] = []
        banned = deque(self.spare_tokens[:_MAX_BANNED_TOKENS], _MAX_BANNED_TOKENS)
        seeds = np.random.default_rng(request.seed)
        max_length = request.limit(self.max_length)
        routing = _Routing(self.recorded, request.routed_tokens)
        while True:
            parameters = self._parameters(len(logprobs), max_length, int(seeds.integers(2**63)), banned)
            choice = await _generate(replica, tokens, parameters | routing.parameters_after(len(tokens)))
            routing.add(choice)
            for token, entry in zip(choice["token_ids"], choice["logprobs"]["content"], strict=True):
                if token in self.spare_tokens:  # there are more of them than a request can ban
                    banned.append(token)
                    break
                tokens.append(token)
                logprobs.append(entry["logprob"])
                reason = self.stop.finish_reason(tokens, len(request.prompt))
                if reason or len(logprobs) == max_length:
                    response = np.array(tokens[len(request.prompt) :], np.int64)
                    experts = routing.within(len(tokens))
                    return Completion(response, np.array(logprobs, np.float32), reason or "length", experts)

    def _parameters(self, length_so_far: int, max_length: int, seed: int, banned: deque[int]) -> dict[str, object]:
        sampling = self.drawing or self.ppo.sampling_params
        return {
            "seed": seed,
            "temperature": 0.0 if sampling.use_greedy else sampling.temperature / self.ppo.sampling_params.temperature,
            "top_k": sampling.top_k,
            "top_p": sampling.top_p or 1.0,
            "repetition_penalty": sampling.repetition_penalty,
            "logit_bias": dict.fromkeys(banned, _BANNED) or None,
            "max_tokens": max_length - length_so_far,
            "min_tokens": min(max(0, self.ppo.length_params.min_length - length_so_far), max_length - length_so_far),
            "ignore_eos": True,
            "stop_token_ids": [token for token in self.stop.end_tokens if token < self.spare_tokens.stop],
            "stop": sampling.end_strings,
            "detokenize": bool(sampling.end_strings),
            "skip_special_tokens": False,
            "spaces_between_special_tokens": False,
            "logprobs": 0,
        }


class _Routing:
    """Joins the experts that vLLM reports in the replies for one response. With no `mixture`, it does nothing."""

    def __init__(self, mixture: Mixture | None, first: int) -> None:
        self._mixture = mixture
        self._first = first
        self._experts: np.ndarray | None = None

    def within(self, length: int) -> np.ndarray | None:
        """For a sequence of `length` tokens. Its last token has no experts, and vLLM may have gone on beyond it."""
        return None if self._experts is None else self._experts[: length - 1 - self._first]

    def parameters_after(self, length: int) -> dict[str, object]:
        """For a request whose prompt has `length` tokens."""
        self._experts = self.within(length)
        known = 0 if self._experts is None else len(self._experts)
        return {"routed_experts_prompt_start": self._first + known} if self._mixture else {}

    def add(self, choice: dict[str, Any]) -> None:
        if self._mixture:
            by_layer = np.load(io.BytesIO(base64.b64decode(choice["routed_experts"])))  # with the dense layers too
            new = self._mixture.compact(by_layer[:, self._mixture.layers])
            self._experts = new if self._experts is None else np.concatenate([self._experts, new])


async def _generate(replica: Replica, prompt: list[int], parameters: dict[str, object]) -> dict[str, Any]:
    """The sampled tokens with their log-probs, once the reply has proved which weights sampled them."""
    label = replica.label
    body = {"model": replica.model, "token_ids": prompt, "sampling_params": parameters}
    (choice,) = (await replica.call("/inference/v1/generate", body))["choices"]
    if choice["finish_reason"] not in ("stop", "length") or not choice["token_ids"]:
        raise ReplicaDown(f"A request ended with {choice['finish_reason']!r} on {replica}.")
    labels = {span["version"] for span in choice["weight_versions"] or ()}
    if labels != {label}:
        raise ReplicaDown(f"Other weights than {label} sampled on {replica}: {', '.join(sorted(labels)) or 'unnamed'}.")
    sampled: list[dict[str, Any]] = choice["logprobs"]["content"]
    if any(entry["rank"] is None for entry in sampled):  # that is how vLLM reports a NaN
        raise NonFinite("The policy's logits are not finite. Lower model.optim.lr, or check its weights.")
    return choice
