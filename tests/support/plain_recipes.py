"""Each recipe from its paper's formulas, in plain transformers and autograd. It imports nothing of aligner's.

The constants are written out, so a recipe's file that drifts from its paper fails the comparison too.
"""

import torch

from tests.support import plain

GROUP = 8
_TOLD = ("tokens", "prompt_length", "mask", "reward", "turn_rewards")


def _rewards(sample):
    rewards = plain.earned_by_turns(sample)
    rewards[-1] += sample["reward"] - rewards.sum()
    return rewards


def _sums_to_the_end(numbers):
    return torch.stack([numbers[t:].sum() for t in range(len(numbers))])


class Recipe:
    """It is told which tokens were sampled and their rewards, and nothing else."""

    def __init__(self, name, policy, reference, critic, lr, global_batch, max_length):
        self.name = name
        self.policy = plain.causal(policy)
        self.reference = plain.causal(reference)
        self.critic = plain.classifier(critic)
        self.lr = lr
        self.global_batch = global_batch
        self.max_length = max_length
        self.steps = 0
        self.clipped_tokens = 0

    def step(self, rows):
        self.steps += 1
        samples = [{name: row[name] for name in _TOLD} for row in rows]
        with torch.no_grad():
            for sample in samples:
                sample["old"] = self._logprobs(self.policy, sample)
                sample["ref"] = self._logprobs(self.reference, sample)
            self._add_advantages(samples)
        for start in range(0, len(samples), self.global_batch):
            batch = samples[start : start + self.global_batch]
            if self.name == "vapo":
                self._descend(self.critic, torch.cat([self._value_losses(sample) for sample in batch]).mean())
            if self.name != "vapo" or self.steps > 2:
                self._descend(self.policy, self._loss(batch))
        return samples

    def _add_advantages(self, samples):
        if self.name == "distillation":
            for sample in samples:
                sample["advantages"] = sample["ref"] - sample["old"]
        elif self.name == "reinforce_plus_plus":
            for sample in samples:
                sample["advantages"] = _sums_to_the_end(_rewards(sample) - 0.01 * (sample["old"] - sample["ref"]))
            self._whiten(samples)
        elif self.name == "vapo":
            for sample in samples:
                self._length_adaptive_gae(sample)
            self._whiten(samples)
        else:
            for start in range(0, len(samples), GROUP):
                self._compare(samples[start : start + GROUP])

    def _compare(self, group):
        rewards = torch.tensor([sample["reward"] for sample in group])
        if self.name in ("dapo", "cispo"):
            cache = self.max_length / 5
            rewards += torch.tensor([min(0, (self.max_length - cache - len(s["old"])) / cache) for s in group])
        advantages = rewards - rewards.mean()
        if self.name != "dr_grpo":
            advantages /= rewards.std() + 1e-4
        for sample, advantage in zip(group, advantages, strict=True):
            sample["advantages"] = advantage.expand(len(sample["old"]))

    def _length_adaptive_gae(self, sample):
        values = sample["values"] = self._values(sample)
        deltas = _rewards(sample) + torch.cat([values[1:], torch.zeros(1)]) - values
        lam = max(0, 1 - 1 / (0.05 * len(values)))
        sums = [sum(lam**k * delta for k, delta in enumerate(deltas[t:])) for t in range(len(deltas))]
        sample["advantages"] = torch.stack(sums)

    @staticmethod
    def _whiten(samples):
        everything = torch.cat([sample["advantages"] for sample in samples])
        for sample in samples:
            sample["advantages"] = (sample["advantages"] - everything.mean()) / everything.std(unbiased=False)

    def _loss(self, batch):
        logprobs = [self._logprobs(self.policy, sample) for sample in batch]
        objectives = [self._objective(sample, new) for sample, new in zip(batch, logprobs, strict=True)]
        if self.name in ("grpo", "gspo"):
            return -torch.stack([objective.mean() for objective in objectives]).mean()
        if self.name == "dr_grpo":
            return -torch.cat(objectives).sum() / (len(batch) * self.max_length)
        correct = [new for sample, new in zip(batch, logprobs, strict=True) if sample["reward"] >= 1]
        if self.name == "vapo" and correct:
            return -torch.cat(objectives).mean() - 0.1 * torch.cat(correct).mean()
        return -torch.cat(objectives).mean()

    def _objective(self, sample, new):
        low, high = {"dapo": (0.8, 1.28), "vapo": (0.8, 1.28), "gspo": (0.9997, 1.0004), "cispo": (0, 5)}.get(
            self.name, (0.8, 1.2)
        )
        advantages = sample["advantages"]
        ratio = torch.exp(new - sample["old"])
        if self.name == "gspo":
            ratio = ratio.double().prod().pow(1 / len(ratio)).float().expand(len(ratio))
        self.clipped_tokens += int(((ratio < low) | (ratio > high)).sum())
        if self.name == "cispo":
            return ratio.detach().clip(low, high) * advantages * new
        objective = torch.min(ratio * advantages, ratio.clip(low, high) * advantages)
        if self.name == "dapo":
            objective = torch.where(advantages < 0, torch.max(objective, 10 * advantages), objective)
        if self.name == "grpo":
            inverse = torch.exp(sample["ref"] - new)
            objective = objective - 0.04 * (inverse - inverse.log() - 1)
        return objective

    def _value_losses(self, sample):
        """With a lambda of 1 and no discount, a return is the sum of the rewards that are still to come."""
        returns = _sums_to_the_end(_rewards(sample))
        new = self._values(sample)
        clipped = torch.min(torch.max(new, sample["values"] - 0.2), sample["values"] + 0.2)
        return torch.max((new - returns) ** 2, (clipped - returns) ** 2) / 2

    def _values(self, sample):
        return plain.values(self.critic, sample["tokens"])[sample["prompt_length"] - 1 : -1][plain.sampled(sample)]

    @staticmethod
    def _logprobs(model, sample):
        return plain.logprobs(model, sample["tokens"], sample["prompt_length"])[0][plain.sampled(sample)]

    def _descend(self, model, loss):
        model.zero_grad()
        loss.backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        torch.optim.SGD(model.parameters(), self.lr).step()
