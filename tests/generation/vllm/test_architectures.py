"""vLLM derives tensors from a model's weights when it starts. A reload must renew them, in every architecture."""

from types import SimpleNamespace

import pytest

from tests.support import runs, tiny, vllm
from tests.support.judge import Judge
from tests.support.processes import Server

pytestmark = pytest.mark.vllm
ARCHITECTURES = {
    "gpt2": {"tie_word_embeddings": True},
    "qwen3": {"tie_word_embeddings": True},
    "qwen3_moe": {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 32},
}


@pytest.mark.parametrize("kind", ARCHITECTURES)
def test_the_gap_stays_small_while_the_weights_move(vllm_models, tmp_path, kind):
    policy = tiny.save_model(tmp_path / kind, kind, vocab_size=len(tiny.PIECES), **vllm.SIZES, **ARCHITECTURES[kind])
    models = SimpleNamespace(policy=policy, prompts=vllm_models.prompts)
    with (
        Server("reward", tmp_path / "reward", *Judge(tmp_path).settings(repeatable=False)) as reward,
        vllm.Generator(policy, tmp_path / "generator") as generator,
    ):
        rows = runs.train(models, tmp_path / "run", reward, None, *vllm.SETTINGS, generator.ready().setting)
    vllm.assert_on_schedule(tmp_path / "run", steps_ahead=0)
    assert abs(rows[-1]["rollout/kl"]) > 0.05  # the weights have moved
