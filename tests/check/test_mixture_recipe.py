"""The task for Qwen3-30B-A3B, through `aligner check --cluster`. With -s, this prints docs/mixtures.md's figures."""

import re

from transformers import Qwen3MoeConfig

from tests.support import tiny
from tests.support.processes import aligner

SHAPE = {  # as published
    "vocab_size": 151936,
    "hidden_size": 2048,
    "intermediate_size": 6144,
    "num_hidden_layers": 48,
    "num_attention_heads": 32,
    "num_key_value_heads": 4,
    "head_dim": 128,
    "num_experts": 128,
    "num_experts_per_tok": 8,
    "moe_intermediate_size": 768,
    "norm_topk_prob": True,
    "max_position_embeddings": 40960,
}


def test_the_actor_fits_an_80_gb_gpu_only_with_expert_parallelism(tmp_path):
    Qwen3MoeConfig(**SHAPE, architectures=["Qwen3MoeForCausalLM"]).save_pretrained(tmp_path / "model")
    tiny.tokenizer().save_pretrained(tmp_path / "model")
    (tmp_path / "model/model.safetensors").touch()
    prompts = tiny.write_prompts(tmp_path / "p.jsonl", [{"prompt": "e" * 1000, "answer": "1"}] * 4000)
    settings = [
        f"run_dir={tmp_path}/run",
        f"actor.pretrained_checkpoint.restore_from_path={tmp_path}/model",
        f"actor.model.data.data_prefix.train={prompts}",
        "generator.command=/bin/true",
    ]

    def actor_gib(*more):
        result = aligner("check", "--cluster", "--config-name", "qwen3_30b_a3b", *settings, *more)
        print(result.stdout, result.stderr)
        assert "and up to 134.7 GB of dumps" in result.stdout  # all but 9.4 GB are routing: 384 bytes for each token
        return float(re.search(r"on each GPU of the actor: ([\d.]+) GiB", result.stdout)[1])

    assert actor_gib() < 0.9 * 79 < actor_gib("actor.model.expert_model_parallel_size=2")
