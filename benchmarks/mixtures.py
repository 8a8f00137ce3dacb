"""Measures a mixture of experts on Megatron: each rank's memory under EP2, and the sampler's gap with routing replay.

    python benchmarks/mixtures.py [VLLM]

The model is a Qwen3-MoE with random weights, and 101M of its 103M parameters are in its experts.
"""

import json
import subprocess
import sys
import tempfile
from pathlib import Path
from statistics import fmean

from measuring import silence_transformers
from rank_memory import peak_gib_of_actor_ranks

LAYOUTS = {
    "one rank": ["actor.model.backend=megatron"],
    "DP2": ["actor.model.backend=megatron", "actor.trainer.devices=2"],
    "EP2": ["actor.model.expert_model_parallel_size=2", "actor.trainer.devices=2"],
}


def write_model(folder: Path) -> None:
    """It takes the self-test's tokenizer and prompts."""
    import torch
    from transformers import AutoModelForCausalLM, AutoTokenizer, Qwen3MoeConfig

    from aligner.selftest.tiny_models import TinyModels

    tiny = TinyModels(folder)
    tiny.write()
    tokenizer = AutoTokenizer.from_pretrained(tiny.policy)
    tokenizer.save_pretrained(folder / "model")
    config = Qwen3MoeConfig(
        vocab_size=len(tokenizer),
        hidden_size=256,
        num_hidden_layers=8,
        num_attention_heads=4,
        num_key_value_heads=2,
        head_dim=64,
        num_experts=64,
        num_experts_per_tok=8,
        moe_intermediate_size=256,
        norm_topk_prob=True,
        max_position_embeddings=128,
        initializer_range=0.06,  # a matrix then keeps its input's size, so the experts matter as much as attention
    )
    torch.manual_seed(0)
    AutoModelForCausalLM.from_config(config).bfloat16().float().save_pretrained(folder / "model")


def run_command(folder: Path, run: Path, rollouts: int, tokens: int) -> list[str]:
    """Two steps of GRPO."""
    settings = [
        f"run_dir={run}",
        f"reward.reward_function={Path(__file__).with_name('rank_memory.py')}:word_count",
        f"actor.pretrained_checkpoint.restore_from_path={folder}/model",
        f"actor.model.data.data_prefix.train={folder}/prompts.jsonl",
        "actor.trainer.ppo={advantage_estimator:grpo,initial_policy_kl_penalty:0,train_on_unfinished:true}",
        "actor.trainer.ppo={max_epochs:9,max_steps:2,val_check_interval:0,save_interval:0}",
        f"actor.model.ppo={{num_rollout_samples:{rollouts},num_rollouts_per_prompt:4,reference:{{enabled:false}}}}",
        f"actor.model.ppo.length_params={{min_length:{tokens},max_length:{tokens}}}",
    ]
    return [sys.executable, "-m", "aligner", "run", *settings]


def print_gap(folder: Path, engine: str, settings: list[str], replay: bool) -> None:
    run = folder / f"{engine}-{replay}"
    in_bf16 = ["actor.trainer.precision=bf16", "generator.trainer.precision=bf16"]
    command = [*run_command(folder, run, rollouts=32, tokens=48), *LAYOUTS["EP2"], *in_bf16, *settings]
    subprocess.run([*command, f"actor.model.ppo.replay_routing={replay}"], stdout=subprocess.DEVNULL, check=True)
    rows = [json.loads(line) for line in (run / "actor/metrics.jsonl").read_text().splitlines()]
    names = ["rollout/sampler_gap", *["actor/routing_mismatch"] * replay]
    means = ", ".join(f"{name} {fmean(row[name] for row in rows):.4f}" for name in names)
    print(f"{engine}, replay_routing={replay}: {means}", flush=True)


def main() -> None:
    silence_transformers()
    engines: dict[str, list[str]] = {"built-in": []}
    if len(sys.argv) > 1:
        engines["vLLM"] = ["actor.model.ppo.generation.engine=vllm", f"generator.command={sys.argv[1]}"]
    with tempfile.TemporaryDirectory() as scratch:
        folder = Path(scratch)
        write_model(folder)
        for name, layout in LAYOUTS.items():
            command = run_command(folder, folder / name.replace(" ", "-"), rollouts=4, tokens=8)
            print(f"{name}: {peak_gib_of_actor_ranks([*command, *layout])} GiB", flush=True)
        for engine, settings in engines.items():
            for replay in (False, True):
                print_gap(folder, engine, settings, replay)


if __name__ == "__main__":
    main()
