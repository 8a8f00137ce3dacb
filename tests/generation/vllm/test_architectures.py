"""vLLM derives tensors from a model's weights when it starts. A reload must renew them, in every architecture."""

from types import SimpleNamespace

import pytest

from aligner.errors import UserError
from tests.support import runs, tiny, vllm
from tests.support.judge import Judge
from tests.support.processes import Server

pytestmark = pytest.mark.vllm
ARCHITECTURES = {
    "gpt2": {"tie_word_embeddings": True},
    "qwen3": {"tie_word_embeddings": True},
    "qwen3_moe": {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 32},
}
LORA = "model.peft={peft_scheme:lora,lora_tuning:{adapter_dim:4,target_modules:[all]}}", "model.optim.lr=0.02"


@pytest.mark.parametrize("kind", ARCHITECTURES)
def test_the_gap_stays_small_with_an_adapter_and_with_whole_weights(vllm_models, tmp_path, caplog, kind):
    policy = tiny.save_model(tmp_path / kind, kind, vocab_size=len(tiny.PIECES), **vllm.SIZES, **ARCHITECTURES[kind])
    models = SimpleNamespace(policy=policy, prompts=vllm_models.prompts)
    with (
        Server("reward", tmp_path / "reward", *Judge(tmp_path).settings(repeatable=False)) as reward,
        vllm.Generator(policy, tmp_path / "generator", "lora_rank=4") as generator,
    ):
        common = *vllm.SETTINGS, generator.ready().setting, "remote_critic_rm.outage_seconds=10"
        for name, settings in {"lora": LORA, "whole": ()}.items():
            rows = runs.train(models, tmp_path / name, reward, None, *common, *settings)
            vllm.assert_on_schedule(tmp_path / name, steps_ahead=0)
            assert abs(rows[-1]["rollout/kl"]) > 0.05  # the weights have moved
        if kind == "qwen3_moe":
            with pytest.raises(UserError, match="replay_routing=true: start .* with return_routing=true"):
                runs.train(models, tmp_path / "replay", reward, None, *common, "model.ppo.replay_routing=true")
    assert ("Whole merged weights" in caplog.text) == ("vLLM has no LoRA" in caplog.text) == (kind != "qwen3")
