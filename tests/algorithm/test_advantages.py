import json
from pathlib import Path

import numpy as np
import pytest

from aligner.algorithm.advantages import gae, normalize, token_rewards

GOLDEN = json.loads((Path(__file__).parents[1] / "fixtures" / "ppo_math.json").read_text())


@pytest.mark.parametrize("case", GOLDEN["gae"])
def test_kl_and_gae_match_nemo_aligner(case):
    for rollout in case["rollouts"]:
        logprobs, ref, values = (np.array(rollout[name]) for name in ("logprobs", "ref_logprobs", "values"))
        rewards = token_rewards(
            rollout["reward"], logprobs, ref, case["initial_policy_kl_penalty"], case["use_absolute_kl"]
        )
        advantages, returns = gae(rewards, values, case["discount_factor"], case["gae_lambda"])
        np.testing.assert_allclose(rewards, rollout["expected_token_rewards"], atol=1e-8)
        np.testing.assert_allclose(advantages, rollout["expected_advantages"], atol=1e-8)
        np.testing.assert_allclose(returns, rollout["expected_returns"], atol=1e-8)


def test_reward_falls_on_the_last_response_token():
    """Pitfall 2."""
    rewards = token_rewards(1.0, np.zeros(3), np.zeros(3), 0.1, True)
    assert gae(rewards, np.zeros(3), 1.0, 0.5)[0].tolist() == [0.25, 0.5, 1.0]


@pytest.mark.parametrize("rows", [[[3.0]], [[0.1] * 7, [0.1] * 3], [[1234.567] * 9]])
def test_one_token_or_equal_advantages_normalise_to_zero(rows):
    """Pitfall 16."""
    np.testing.assert_allclose(np.concatenate(normalize([np.array(row, np.float32) for row in rows])), 0, atol=1e-9)


def test_normalisation_is_over_all_tokens_with_the_biased_variance():
    short, long = normalize([np.array([4.0]), np.zeros(3)])
    np.testing.assert_allclose([*short, *long], [3**0.5] + [-(3**-0.5)] * 3, atol=1e-7)
