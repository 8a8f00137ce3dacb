"""The independent reference: one unpadded row at a time, through plain transformers, in float32 on the CPU."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import torch
from torch import Tensor
from transformers import AutoModelForCausalLM

TEMPERATURE = 0.7
LEARNING_RATE = 1.0  # so large that rounding the new weights to bf16 does not hide the update
RATIO_EPS = 0.2


@dataclass(frozen=True, eq=False)
class PlainSample:
    tokens: np.ndarray
    prompt_length: int
    logprobs: np.ndarray
    old_logprobs: np.ndarray
    advantages: np.ndarray
    routed_experts: np.ndarray | None  # of a mixture, [tokens - 1, layers, choices]


@dataclass(frozen=True)
class PlainStep:
    """One SGD step on PPO's clipped loss, averaged over all the responses' tokens."""

    samples: Sequence[PlainSample]
    weights: dict[str, Tensor]  # before the step
    update: dict[str, Tensor]

    @classmethod
    def take(cls, policy: Path) -> "PlainStep":
        model = AutoModelForCausalLM.from_pretrained(policy, attn_implementation="eager")
        random = np.random.default_rng(0)
        choices: list[Tensor] = []  # of each of a mixture's routers, in the last forward pass
        for name, module in model.named_modules():
            if name.endswith("mlp.gate"):
                module.register_forward_hook(lambda _, inputs, outputs: choices.append(outputs[2]))
        samples = []
        losses = []
        for tokens, prompt_length in _sequences(random, model.config.vocab_size):
            choices.clear()
            ids = torch.as_tensor(tokens)
            logits = model(ids[None], use_cache=False).logits[0, prompt_length - 1 : -1]
            logprobs = (logits / TEMPERATURE).log_softmax(-1).gather(1, ids[prompt_length:, None])[:, 0]
            # Each ratio is far from the clip's edges, so that rounding cannot move a token across one.
            old_logprobs = logprobs.detach() + torch.as_tensor(random.choice([-0.6, 0, 0.6], len(logprobs))).float()
            advantages = torch.as_tensor(random.normal(size=len(logprobs))).float()
            ratio = (logprobs - old_logprobs).exp()
            losses.append(-torch.minimum(advantages * ratio, advantages * ratio.clamp(1 - RATIO_EPS, 1 + RATIO_EPS)))
            new, old, gains = (tensor.detach().numpy() for tensor in (logprobs, old_logprobs, advantages))
            experts = torch.stack(choices, dim=1)[:-1].numpy() if choices else None
            samples.append(PlainSample(tokens, prompt_length, new, old, gains, experts))
        weights = dict(model.named_parameters())
        gradients = torch.autograd.grad(torch.cat(losses).mean(), list(weights.values()))
        update = {name: -LEARNING_RATE * gradient for name, gradient in zip(weights, gradients, strict=True)}
        return cls(samples, {name: weight.detach() for name, weight in weights.items()}, update)


def _sequences(random: np.random.Generator, vocab_size: int) -> list[tuple[np.ndarray, int]]:
    """Three responses of ragged lengths to each of three prompts. Each comes with its prompt's length."""
    sequences = []
    for prompt_length in (1, 7, 150):  # the last is longer than a tile of FlashAttention
        prompt = random.integers(3, vocab_size, prompt_length)
        for _ in range(3):
            response = random.integers(3, vocab_size, random.integers(1, 20))
            sequences.append((np.concatenate([prompt, response]), prompt_length))
    return sequences
