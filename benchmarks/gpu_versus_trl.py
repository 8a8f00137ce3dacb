"""Runs PPO on one GPU with aligner and then with TRL, and prints tokens a second and model FLOP utilization (MFU).

The models have the shape of Qwen2.5-0.5B and random weights, as every response has the full length whatever they are.
With no GPU, a small case runs on the CPU. That only shows that the comparison works.
"""

import argparse
import tempfile
from pathlib import Path

from floor import best_rate, step_flops
from measuring import Result, prepare, silence_transformers, time_aligner
from versus_trl import TrlSettings, time_trl
from workload import GPU_WORKLOADS, MODEL, tokens_of

SHAPES = {
    "gpu": {"num_hidden_layers": 24, "hidden_size": 896, "intermediate_size": 4864, "vocab_size": 151936},
    "small": {"num_hidden_layers": 2, "hidden_size": 224, "intermediate_size": 512, "vocab_size": 49152},
}
_TRL_MICRO_BATCHES = {"gpu": [8, 16], "small": [4]}
_TARGET = 2.0


def save_policy(folder: Path, shape: dict[str, int], tokenizer: str) -> None:
    import torch
    from transformers import AutoModelForCausalLM, AutoTokenizer, Qwen2Config

    loaded = AutoTokenizer.from_pretrained(tokenizer)
    special = {"eos_token_id": loaded.eos_token_id, "pad_token_id": loaded.pad_token_id}
    config = Qwen2Config(**shape, **special, num_attention_heads=14, num_key_value_heads=2, tie_word_embeddings=True)
    torch.manual_seed(0)
    AutoModelForCausalLM.from_config(config).save_pretrained(folder)
    loaded.save_pretrained(folder)


def describe(result: Result, flops: float, peak: float) -> str:
    return f"{result.tokens_per_second:.0f} response tokens/s, MFU {flops / result.seconds / peak:.1%} ({result})"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--trl-python", required=True, help="the interpreter of an environment with TRL")
    parser.add_argument("--steps", type=int, default=3, help="the first is a warm-up, and is not counted")
    parser.add_argument("--peak-tflops", type=float, help="by default, the measured speed of a large matrix product")
    parser.add_argument("--tokenizer", default=MODEL, help="on a machine with no network, a folder that holds this one")
    arguments = parser.parse_args()
    silence_transformers()
    import torch
    from transformers import AutoConfig, AutoTokenizer

    name = "gpu" if torch.cuda.device_count() else "small"
    work = GPU_WORKLOADS[name]
    peak = 1e12 * (arguments.peak_tflops or 0) or best_rate(work)
    print(f"{'One GPU' if work.on_gpu else 'No GPU, so a small case on the CPU'}, at most {peak / 1e12:.2f} TFLOP/s")
    with tempfile.TemporaryDirectory() as scratch:
        folder = Path(scratch)
        policy = str(folder / "policy")
        save_policy(Path(policy), SHAPES[name], arguments.tokenizer)
        prepare(folder, work, policy)
        tokenizer = AutoTokenizer.from_pretrained(policy)
        prompts = [len(tokens_of(record, tokenizer)) for record in work.records(tokenizer)]
        flops = step_flops(AutoConfig.from_pretrained(policy), work, prompts, [work.new_tokens] * work.rollouts)
        ours = time_aligner(folder, work, arguments.steps, model=policy)
        print(f"aligner: {describe(ours, flops, peak)}", flush=True)
        theirs = []
        for size in _TRL_MICRO_BATCHES[name]:
            theirs.append(time_trl(folder, name, TrlSettings(arguments.trl_python, size, arguments.steps), policy))
            print(f"TRL at micro-batch {size}: {describe(theirs[-1], flops, peak)}", flush=True)
    ratio = ours.tokens_per_second / max(result.tokens_per_second for result in theirs)
    print(f"{ratio:.2f} times the response tokens per second of TRL. The target on a GPU is {_TARGET:g}.")


if __name__ == "__main__":
    main()
