"""Tiny mixtures of experts, and an independent reference for their routing, which imports nothing of aligner's."""

from contextlib import ExitStack, contextmanager
from types import SimpleNamespace

import numpy as np
import torch

from tests.support import tiny

# Between them: a dense first layer, weights that are not normalized, groups, a bias, shared experts and partial RoPE.
MIXTURES = {
    "qwen3_moe": {"vocab_size": 17, "num_hidden_layers": 4, "mlp_only_layers": [0], "num_experts": 8},
    "mixtral": {"num_local_experts": 4},
    "glm4_moe": {
        "vocab_size": 17,
        "num_hidden_layers": 4,
        "first_k_dense_replace": 2,
        "n_routed_experts": 8,
        "num_experts_per_tok": 3,
        "n_group": 4,
        "topk_group": 2,
        "routed_scaling_factor": 1.5,
        "attention_bias": True,
        "use_qk_norm": True,
    },
}


def save_mixture(folder, kind="qwen3_moe", **changes):
    return tiny.save_model(folder, kind, **MIXTURES[kind] | changes)


def save_models(folder, prompts, kind="qwen3_moe", **changes):
    policy = save_mixture(folder / "policy", kind, **changes)
    # transformers has no classifier for GLM.
    reward = save_mixture(folder / "reward", kind.replace("glm4", "qwen3"), labels=1, seed=1, **changes)
    return SimpleNamespace(policy=policy, reward=reward, prompts=prompts)


def dumped_experts(row, model):
    """From a dump's column to [tokens, layers, choices]."""
    return np.reshape(row["routed_experts"], (len(row["tokens"]) - 1, len(routers(model)), -1))


def routers(model):
    return [layer.mlp.gate for layer in model.base_model.layers if hasattr(layer.mlp, "gate")]


def scores_of(router, logits):
    return logits.sigmoid() if hasattr(router, "e_score_correction_bias") else logits.softmax(-1)


@contextmanager
def routed(model, forced=None):
    """Yields a list that gets each layer's scores, and its own experts. `forced` is [tokens, layers, choices]."""
    seen = []

    def hook(router, inputs, output):
        logits, _, own = output
        seen.append((scores_of(router, logits), own))
        if forced is None:
            return None
        experts = torch.tensor(forced[:, routers(model).index(router)].tolist())
        weights = scores_of(router, logits).gather(1, experts)
        if getattr(router, "norm_topk_prob", True):
            weights = weights / weights.sum(-1, keepdim=True)
        return logits, weights * getattr(router, "routed_scaling_factor", 1), experts

    with ExitStack() as hooks:
        for router in routers(model):
            hooks.enter_context(router.register_forward_hook(hook))
        yield seen


def own_experts(model, tokens):
    """[tokens, layers, choices], with each token's experts sorted."""
    with torch.no_grad(), routed(model) as seen:
        model(torch.tensor(list(tokens))[None], use_cache=False)
    return torch.stack([own for _, own in seen], 1).sort().values.numpy()


def forced_logprobs(model, tokens, prompt_length, forced):
    """The response's log-probs, and what `routed` saw. `forced` has no entry for the last token."""
    ids = torch.tensor(list(tokens))
    with routed(model, forced) as seen:
        logits = model(ids[None, :-1], use_cache=False).logits[0, prompt_length - 1 :]
    return logits.log_softmax(-1).gather(1, ids[prompt_length:, None])[:, 0], seen


def balancing_loss(seen, forced):
    """Equations 17 to 20 of DeepSeek-V3's report, for one sequence, as a mean over the layers."""
    losses = []
    for layer, (scores, _) in enumerate(seen):
        tokens, experts = scores.shape
        counts = torch.bincount(torch.tensor(forced[:, layer].tolist()).flatten(), minlength=experts)
        fractions = counts * experts / (forced.shape[2] * tokens)
        losses.append((fractions * (scores / scores.sum(-1, keepdim=True)).mean(0)).sum())
    return torch.stack(losses).mean()
