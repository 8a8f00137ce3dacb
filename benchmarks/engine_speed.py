"""Times a GRPO step with long responses on each generation engine, and prints the table in docs/performance.md.

python benchmarks/engine_speed.py VLLM
"""

import argparse
import tempfile
from pathlib import Path

from measuring import GRPO_SETTINGS, silence_transformers, time_aligner, write_jsonl
from workload import MODEL, Workload

WORKLOAD = Workload(shortest_prompt=32, longest_prompt=128, new_tokens=256, samples_per_prompt=4)
STEPS = 3  # the first is not timed


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("vllm", help="the vLLM program")
    arguments = parser.parse_args()
    silence_transformers()
    from transformers import AutoTokenizer

    settings = [*GRPO_SETTINGS, "reward.rm_model_file=null", f"generator.command='{arguments.vllm}'"]
    with tempfile.TemporaryDirectory() as scratch:
        folder = Path(scratch)
        write_jsonl(folder / "prompts.jsonl", WORKLOAD.records(AutoTokenizer.from_pretrained(MODEL), STEPS))
        print("| Engine | Generation | Tokens/s | Weight transfer | Recomputing log-probs | Step | Peak memory |")
        for engine in ("builtin", "vllm"):
            result = time_aligner(folder, WORKLOAD, STEPS, [*settings, f"actor.model.ppo.generation.engine={engine}"])
            generate, transfer, recompute = (
                result.phases.get(name, 0) for name in ("generate", "weight_transfer", "recompute")
            )
            print(
                f"| {engine} | {generate:.1f} s | {result.response_tokens / generate:.0f} | {transfer:.1f} s "
                f"| {recompute:.1f} s | {result.seconds:.1f} s | {result.gib:.1f} GiB |",
                flush=True,
            )


if __name__ == "__main__":
    main()
