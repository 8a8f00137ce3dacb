"""Measures what `steps_ahead` gains when the reward is slow, and prints the table in docs/performance.md.

python benchmarks/running_ahead.py [--vllm PROGRAM]

It first times a step whose reward takes no time. The reward then waits that long, or twice as long, in every call.
"""

import argparse
import tempfile
import time
from collections.abc import Sequence
from pathlib import Path

from measuring import silence_transformers, time_aligner, write_jsonl
from workload import ROLLOUTS, Workload

MODEL = "distilbert/distilgpt2"
WORKLOAD = Workload(shortest_prompt=16, longest_prompt=32, new_tokens=16, samples_per_prompt=4)
TIMED_STEPS = 12
CASES = [(1, 1), (2, 2)]  # the reward's time as a multiple of the rest of a step, and steps_ahead
# Without running ahead, the reference's pass already overlaps with the reward.
KL_TERMS = {
    "No": ["actor.trainer.ppo.initial_policy_kl_penalty=0", "actor.model.ppo.reference.enabled=false"],
    "Yes": [],
}


def slow_reward(prompts: list[str], responses: list[str], rows: list[object], seconds: float) -> list[float]:
    """Waits as a judge behind an API would, and uses no core meanwhile."""
    time.sleep(seconds)
    return [float(len(response)) for response in responses]


def seconds_per_step(folder: Path, reward_seconds: float, steps_ahead: int, overrides: Sequence[str]) -> float:
    """The first steps fill the pipeline, and the last ones generate nothing, so only those in between are timed."""
    groups = ROLLOUTS // WORKLOAD.samples_per_prompt
    settings = [
        "reward.rm_model_file=null",
        f"reward.reward_function={__file__}:slow_reward",
        f"reward.reward_function_kwargs.seconds={reward_seconds:.3f}",
        f"reward.reward_function_workers={groups * (steps_ahead + 1)}",  # one for each group that can be under way
        "actor.trainer.ppo.advantage_estimator=grpo",
        f"actor.model.ppo.buffer.steps_ahead={steps_ahead}",
        *overrides,
    ]
    steps = 1 + TIMED_STEPS + steps_ahead
    return time_aligner(folder, WORKLOAD, steps, settings, model=MODEL, cool_down=steps_ahead).seconds


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--vllm", metavar="PROGRAM", help="generate with this vLLM, and not the built-in engine")
    arguments = parser.parse_args()
    silence_transformers()
    from transformers import AutoTokenizer

    engine = [f"generator.command='{arguments.vllm}'", "actor.model.ppo.generation.engine=vllm"]
    with tempfile.TemporaryDirectory() as scratch:
        folder = Path(scratch)
        write_jsonl(folder / "prompts.jsonl", WORKLOAD.records(AutoTokenizer.from_pretrained(MODEL), 1))
        print("| Reference | Rest of a step | Reward | `steps_ahead` | Step at 0 | Step ahead | Speed-up |")
        for has_reference, kl_term in KL_TERMS.items():
            overrides = [*kl_term, *(engine if arguments.vllm else [])]
            rest = seconds_per_step(folder, 0, 0, overrides)
            for multiple, steps_ahead in CASES:
                reward = multiple * rest
                before, after = (seconds_per_step(folder, reward, ahead, overrides) for ahead in (0, steps_ahead))
                print(
                    f"| {has_reference} | {rest:.2f} s | {reward:.2f} s | {steps_ahead} | {before:.2f} s "
                    f"| {after:.2f} s | {before / after:.2f} |",
                    flush=True,
                )


if __name__ == "__main__":
    main()
