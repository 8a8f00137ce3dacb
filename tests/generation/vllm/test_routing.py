"""vLLM returns the experts of each token, and takes a mixture's weights from Megatron."""

import numpy as np
import pytest

from tests.support import mixtures, plain, runs, tiny, vllm
from tests.support.episodes import factory
from tests.support.judge import Judge
from tests.support.processes import Server

pytestmark = pytest.mark.vllm
REPLAY = "model.ppo.replay_routing=true"


def share_as_in_transformers(model, dumped):
    """vLLM's CPU kernels round differently, so a token whose scores nearly tie may differ."""
    same = [mixtures.dumped_experts(row, model) == mixtures.own_experts(model, row["tokens"][:-1]) for row in dumped]
    return np.concatenate(same).all(-1).mean()


@pytest.mark.parametrize("kind", mixtures.MIXTURES)
def test_prompts_responses_and_episodes_get_their_experts(vllm_models, tmp_path, kind):
    """The prompts share a block of the prefix cache. The LM head's spare rows make some responses take two requests."""
    sizes = vllm.SIZES | {"vocab_size": len(tiny.PIECES) + 1100}
    sizes |= {} if kind == "mixtral" else {"moe_intermediate_size": 32}
    models = mixtures.save_models(tmp_path, vllm_models.prompts, kind, **sizes)
    with (
        Server("reward", tmp_path / "server", *Judge(tmp_path).settings(repeatable=False)) as reward,
        vllm.Generator(models.policy, tmp_path / "generator", "return_routing=true") as generator,
    ):
        common = *vllm.SETTINGS, generator.ready().setting, REPLAY, "trainer.ppo={save_interval:1,val_check_interval:0}"
        keep = runs.keep_policies(actor := tmp_path / "actor", tmp_path / "policies")
        short = "model.ppo.length_params.max_length=4"
        rows = runs.train(models, actor, reward, None, *common, short, "model.backend=megatron", on_step=keep)
        letters = factory("Letters"), "environment.workers=1", "trainer.ppo.max_steps=1"
        runs.train(models, tmp_path / "episodes", reward, None, *common, short, *letters)
    assert 0 < max(row["rollout/sampler_gap"] for row in rows) < 1e-3 and abs(rows[-1]["rollout/kl"]) > 0.01
    assert share_as_in_transformers(plain.causal(tmp_path / "policies/3"), runs.dump(actor, 4)) > 0.999
    assert share_as_in_transformers(plain.causal(models.policy), runs.dump(actor, 4)) < 0.99  # the routing has moved
    episodes = runs.dump(tmp_path / "episodes", 1)
    assert max(row["turns"] for row in episodes) > 1
    assert share_as_in_transformers(plain.causal(models.policy), episodes) > 0.999
