"""A response whose advantages are all 0 has no backward pass, and the update and its metrics stay the same."""

import numpy as np
import pytest
import torch

from aligner.actor import policy
from aligner.algorithm.policy_losses import BUILT_IN_LOSSES
from aligner.algorithm.schedule import RunPlan
from aligner.config.actor import ActorConfig
from aligner.config.load import load_config
from aligner.rollouts.rollout import Rollout
from tests.support import backends

TOKENS = [[1, 3, 4, 5, 2], [1, 3, 6, 2], [1, 7, 8, 9, 10, 2], [1, 7, 11, 2]]
SOME = [[0, 0, 0], [0, -1], [1, 1, 1, 1], [0, 0]]
NONE = [[0] * len(own) for own in SOME]


def rollouts(advantages):
    batch = []
    for i, tokens in enumerate(TOKENS):
        logprobs = np.full(len(tokens) - 2, -2.7, np.float32)
        columns = {"advantages": np.float32(advantages[i]), "ref_logprobs": logprobs, "reward": 1.0}
        batch.append(Rollout(i, "", "", np.array(tokens), 2, True, 0, logprobs, **columns))
    return batch


def two_steps(models, settings):
    """The weights, the metrics, and how many rows each optimizer step ran backward."""
    settings = ["model.optim={lr:0.01,eps:1e-3,weight_decay:0.1}", *settings]
    config = load_config(ActorConfig, settings)
    backend = backends.collective_policy(models.policy, *settings)
    counts = []
    train_step = backend.train_step
    backend.train_step = lambda rows, *others: counts.append(len(rows)) or train_step(rows, *others)
    plan = RunPlan(8, 4, 1, 0)
    trainer = policy.PolicyTrainer(backend, config, plan, BUILT_IN_LOSSES[config.model.ppo.policy_loss], max_length=5)
    metrics = [trainer.train(step, rollouts(advantages), plan) for step, advantages in enumerate((SOME, NONE), 1)]
    return dict(backend.local.named_weights()), metrics, counts


@pytest.mark.parametrize(
    "setting",
    [
        "loss_aggregation=token_mean",
        "loss_aggregation=sequence_mean",
        "loss_aggregation=constant",
        "policy_loss=gspo",
        "policy_loss=cispo",
        "dual_clip=2",
        "decoupled=true",
    ],
)
def test_skipped_rows_count_in_every_mean_and_adam_steps_when_all_are_skipped(models, monkeypatch, setting):
    weights, metrics, counts = two_steps(models, [f"model.ppo.{setting}"])
    monkeypatch.setattr(policy, "only_advantages_train", lambda config: False)
    plain_weights, plain_metrics, plain_counts = two_steps(models, [f"model.ppo.{setting}"])
    assert (counts, plain_counts) == ([2, 1], [4, 4])
    torch.testing.assert_close(weights, plain_weights, atol=1e-6, rtol=0)
    assert metrics == [pytest.approx(row, abs=1e-5) for row in plain_metrics]


@pytest.mark.parametrize("term", ["kl_loss_coef", "entropy_bonus", "positive_lm_coef"])
def test_no_row_is_skipped_if_another_term_gives_it_a_gradient(models, term):
    assert two_steps(models, [f"model.ppo.{term}=0.1"])[2] == [4, 4]
