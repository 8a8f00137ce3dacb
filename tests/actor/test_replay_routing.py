"""Whole runs of a mixture of experts, whose rollouts carry the experts that sampled them."""

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import torch

from aligner.backends.hf.generation_model import HFGenerationModel
from aligner.errors import UserError
from tests.support import mixtures, plain, runs
from tests.support.episodes import factory
from tests.support.processes import Server, aligner

REPLAY = "model.ppo.replay_routing=true"
SGD = "model.optim={name:sgd,lr:0.1,weight_decay:0,sched:{name:Constant,warmup_steps:0}}"
NO_CRITIC = "trainer.ppo={advantage_estimator:reinforce_plus_plus,train_on_unfinished:true,val_check_interval:0}"
STALE = (REPLAY, NO_CRITIC, "model.ppo.buffer.generate_samples=21", "model.global_batch_size=7")


@pytest.fixture(scope="module")
def moe(models, tmp_path_factory):
    return mixtures.save_models(tmp_path_factory.mktemp("moe"), models.prompts, "glm4_moe", vocab_size=16)


def test_two_steps_match_an_independent_ppo(moe, tmp_path):
    """All four models have experts. One optimizer step for each batch keeps plain PPO's routing the sampler's too."""
    critic_settings = *runs.critic_settings(moe), SGD, "trainer.ppo.combine_rm_and_critic_server=true"
    with Server("critic", tmp_path / "critic", *critic_settings, "model.global_batch_size=7") as critic:
        settings = SGD, "trainer.ppo={max_steps:2,initial_policy_kl_penalty:0.3}", "model.global_batch_size=7"
        combined = "remote_critic_rm.combine_rm_and_critic_server=true"
        rows = runs.train(moe, actor := tmp_path / "actor", None, critic, REPLAY, combined, *settings)
    ppo = plain.PPO(moe.policy, moe.reward, lambda model: torch.optim.SGD(model.parameters(), 0.1), 1.0, 0.3, 0, 7)
    for step in (1, 2):
        dumped = runs.dump(actor, step)
        for row in dumped:
            expected = mixtures.own_experts(ppo.policy, row["tokens"][:-1])
            assert np.array_equal(mixtures.dumped_experts(row, ppo.policy), expected)
        ppo.step([{name: row[name] for name in ("tokens", "prompt_length", "finished")} for row in dumped])
        assert rows[step]["actor/routing_mismatch"] == 0 and rows[step]["actor/max_expert_load"] > 1
        assert "actor/balancing_loss" not in rows[step]
    for ours, theirs in (
        (plain.causal(actor / "model"), ppo.policy),
        (plain.classifier(critic.folder / "model"), ppo.critic),
    ):
        print(max((weight - theirs.state_dict()[name]).abs().max() for name, weight in ours.state_dict().items()))
        torch.testing.assert_close(ours.state_dict(), theirs.state_dict(), atol=1e-4, rtol=0)
    assert pq.read_schema(actor / "rollouts/step_000001.parquet").field("routed_experts").type.value_type == pa.uint8()


def test_surplus_resume_and_replay_keep_the_experts_of_older_weights(moe, reward_server, tmp_path, caplog):
    """Steps 2 and 3 train on what the first weights sampled."""

    def train(name, *settings, **options):
        return runs.train(moe, tmp_path / name, reward_server, None, *STALE, *settings, **options)

    policies = tmp_path / "policies"
    rows = train("unbroken", "trainer.ppo.save_interval=1", on_step=runs.keep_policies(tmp_path / "unbroken", policies))
    first = plain.causal(moe.policy)
    later = plain.causal(policies / "2").requires_grad_(False)
    ratios, differs = [], []
    for row in runs.dump(tmp_path / "unbroken", 3):
        experts = mixtures.dumped_experts(row, first)
        assert row["policy_version"] == 0 and np.array_equal(experts, mixtures.own_experts(first, row["tokens"][:-1]))
        logprobs, seen = mixtures.forced_logprobs(later, row["tokens"], row["prompt_length"], experts)
        ratios += (logprobs - torch.tensor(row["logprobs"])).exp().tolist()
        differs += (
            (torch.stack([own for _, own in seen], 1).sort().values.numpy() != experts).any(-1).flatten().tolist()
        )
    assert rows[2]["actor/routing_mismatch"] == pytest.approx(np.mean(differs)) and np.mean(differs) > 0.05
    assert rows[2]["actor/clip_fraction"] == pytest.approx(np.mean(np.abs(np.array(ratios) - 1) > 0.2))

    with pytest.raises(runs.Killed):
        train("killed", on_step=runs.kill_after(5))
    train("killed")
    replay_from = f"trainer.ppo.replay_from={tmp_path}/unbroken/rollouts"
    train("replayed", replay_from)
    expected = runs.weights(tmp_path / "unbroken")
    for name in ("killed", "replayed"):
        torch.testing.assert_close(runs.weights(tmp_path / name), expected, atol=0, rtol=0)
    assert "sampled without replay_routing" not in caplog.text

    rows = train("ignored", replay_from, "model.ppo.replay_routing=false")
    assert "actor/routing_mismatch" not in rows[-1] and "actor/max_expert_load" in rows[-1]
    assert not torch.equal(runs.weights(tmp_path / "ignored")["lm_head.weight"], expected["lm_head.weight"])
    other = mixtures.save_mixture(tmp_path / "other", "mixtral")
    with pytest.raises(UserError, match="those of another model than the policy"):
        train("refused", replay_from, f"pretrained_checkpoint.restore_from_path={other}")


def test_rollouts_with_no_experts_have_no_column_and_their_replay_warns(moe, reward_server, tmp_path, caplog):
    runs.train(moe, tmp_path / "a", reward_server, None, NO_CRITIC, "trainer.ppo.max_steps=1")
    assert "routed_experts" not in runs.dump(tmp_path / "a", 1)[0]
    replay_from = f"trainer.ppo.replay_from={tmp_path}/a/rollouts"
    runs.train(moe, tmp_path / "b", None, None, NO_CRITIC, "trainer.ppo.max_steps=1", REPLAY, replay_from)
    assert "7 of step 1's rollouts were sampled without replay_routing" in caplog.text


@pytest.mark.parametrize("keeps_caches", [True, False])
def test_an_episode_has_the_experts_of_its_observations_too(moe, tmp_path, monkeypatch, keeps_caches):
    if not keeps_caches:
        monkeypatch.setattr(HFGenerationModel, "cache_bytes", 1)
    letters = factory("Letters"), "environment.workers=1", "model.ppo.length_params.max_length=5"
    alone = "remote_critic_rm.reward_model.enabled=false", "trainer.ppo.max_steps=1"
    runs.train(moe, tmp_path, None, None, REPLAY, NO_CRITIC, *letters, *alone)
    model = plain.causal(moe.policy)
    dumped = runs.dump(tmp_path, 1)
    assert max(row["turns"] for row in dumped) > 2
    for row in dumped:
        assert np.array_equal(mixtures.dumped_experts(row, model), mixtures.own_experts(model, row["tokens"][:-1]))


def test_check_refuses_each_setting_on_a_model_that_it_does_not_apply_to(models, tmp_path):
    windowed = mixtures.save_mixture(tmp_path / "windowed", "mixtral", sliding_window=8)
    result = aligner(
        "check",
        *runs.run_settings(models, tmp_path / "run"),
        f"actor.pretrained_checkpoint.restore_from_path={windowed}",
        f"actor.{REPLAY}",
        "critic.model.moe_aux_loss_coeff=0.01",
        "reward.model.expert_model_parallel_size=2",
    )
    assert result.returncode == 2
    assert "model.ppo.replay_routing needs a model that can be packed" in result.stderr
    for key in ("critic: model.moe_aux_loss_coeff", "reward: model.expert_model_parallel_size"):
        assert f"{key} is for a mixture of experts of one of these kinds: qwen3_moe, mixtral, glm4_moe" in result.stderr
