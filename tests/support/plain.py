"""The independent reference: one unpadded row at a time through plain transformers. It imports nothing of aligner's."""

import torch
from transformers import AutoModelForCausalLM, AutoModelForSequenceClassification


def causal(folder):
    return AutoModelForCausalLM.from_pretrained(folder, attn_implementation="eager").eval()


def classifier(folder):
    return AutoModelForSequenceClassification.from_pretrained(folder, attn_implementation="eager").eval()


def logprobs(model, tokens, prompt_length, temperature=1.0):
    """The response's log-probs and entropies."""
    ids = torch.as_tensor(tokens)
    logits = model(ids[None], use_cache=False).logits[0, prompt_length - 1 : -1]
    policy = torch.distributions.Categorical(logits=logits / temperature)
    return policy.log_prob(ids[prompt_length:]), policy.entropy()


def reward(model, tokens):
    return model(torch.as_tensor(tokens)[None]).logits[0]


def values(model, tokens):
    return model.score(model.base_model(torch.as_tensor(tokens)[None]).last_hidden_state)[0, :, 0]


def sampled(sample):
    return torch.as_tensor(sample.get("mask", [True] * (len(sample["tokens"]) - sample["prompt_length"])))


def earned_by_turns(sample):
    """For each sampled token. A turn's reward is on the token before an observation, or on the last of all."""
    mask = sampled(sample)
    earned = torch.zeros(len(mask))
    if sample.get("turn_rewards"):
        earned[mask & ~torch.cat([mask[1:], torch.tensor([False])])] = torch.tensor(sample["turn_rewards"])
    return earned[mask]


class PPO:
    """PPO as the rules in docs/algorithm.md state it. It is told which tokens were sampled, and nothing else."""

    def __init__(self, policy, reward_model, make_optimizer, temperature, kl_penalty, entropy_bonus, global_batch):
        self.policy = causal(policy)
        self.reference = causal(policy)
        self.critic = classifier(reward_model)
        self.reward_model = classifier(reward_model)
        self.optimizers = make_optimizer(self.policy), make_optimizer(self.critic)
        self.temperature = temperature
        self.kl_penalty = kl_penalty
        self.entropy_bonus = entropy_bonus
        self.global_batch = global_batch

    def step(self, samples):
        """`samples` are dicts of tokens, prompt_length and finished. What is computed for each is added to it.

        An episode also has a mask, and turn_rewards. What is computed for it covers only the sampled tokens.
        """
        with torch.no_grad():
            for sample in samples:
                self._estimate(sample)
            everything = torch.cat([sample["advantages"] for sample in samples])
            for sample in samples:
                centred = sample["advantages"] - everything.mean()
                sample["advantages"] = centred / (everything.var(unbiased=False) + 1e-8).sqrt()
        for start in range(0, len(samples), self.global_batch):
            batch = samples[start : start + self.global_batch]
            self._descend(self.policy, self.optimizers[0], [self._actor_losses(s) for s in batch if s["finished"]])
            self._descend(self.critic, self.optimizers[1], [self._critic_losses(s) for s in batch])

    def _estimate(self, sample):
        tokens = sample["tokens"]
        start = sample["prompt_length"]
        mask = sample["mask"] = sampled(sample)
        sample["logprobs"] = logprobs(self.policy, tokens, start, self.temperature)[0][mask]
        sample["ref_logprobs"] = logprobs(self.reference, tokens, start, self.temperature)[0][mask]
        sample["reward"] = reward(self.reward_model, tokens)[0]
        sample["values"] = values(self.critic, tokens)[start - 1 : -1][mask]
        rewards = -self.kl_penalty * (sample["logprobs"] - sample["ref_logprobs"]).abs()
        rewards[-1] += sample["reward"]
        rewards += earned_by_turns(sample)
        sample["reward"] = sample["reward"] + earned_by_turns(sample).sum()
        deltas = rewards + torch.cat([sample["values"][1:], torch.zeros(1)]) - sample["values"]
        sums = [sum(0.95**k * delta for k, delta in enumerate(deltas[t:])) for t in range(len(deltas))]
        sample["advantages"] = torch.stack(sums)
        sample["returns"] = sample["advantages"] + sample["values"]

    def _actor_losses(self, sample):
        new, entropy = logprobs(self.policy, sample["tokens"], sample["prompt_length"], self.temperature)
        ratio = torch.exp(new[sample["mask"]] - sample["logprobs"])
        objective = torch.min(sample["advantages"] * ratio, sample["advantages"] * ratio.clip(0.8, 1.2))
        return -objective - self.entropy_bonus * entropy[sample["mask"]]

    def _critic_losses(self, sample):
        new = values(self.critic, sample["tokens"])[sample["prompt_length"] - 1 : -1][sample["mask"]]
        old = sample["values"]
        clipped = torch.min(torch.max(new, old - 0.2), old + 0.2)
        return torch.max((new - sample["returns"]) ** 2, (clipped - sample["returns"]) ** 2) / 2

    @staticmethod
    def _descend(model, optimizer, losses):
        if losses:
            optimizer.zero_grad()
            torch.cat(losses).mean().backward()
            torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
            optimizer.step()
