"""TRL's own PPOTrainer on a workload. It runs in TRL's environment, and writes each step's seconds and tokens."""

import argparse
import json
import tempfile
import time
from itertools import pairwise
from pathlib import Path
from typing import Any

import torch
import workload
from datasets import Dataset
from transformers import AutoModelForCausalLM, AutoModelForSequenceClassification, AutoTokenizer, TrainerCallback
from trl.experimental.ppo import PPOConfig, PPOTrainer


class Clock(TrainerCallback):
    def __init__(self) -> None:
        self.times: list[float] = []

    def on_train_begin(self, *_: Any, **__: Any) -> None:
        self.times.append(time.perf_counter())

    def on_step_end(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        self.times.append(time.perf_counter())
        control.should_save = False


def count_responses(policy: Any, end: int) -> list[int]:
    """The list gains the response tokens of each call of `generate`, up to and with each row's `end`."""
    counts: list[int] = []
    generate = policy.generate

    def counted(**options: Any) -> Any:
        output = generate(**options)
        ends = (output.sequences[:, options["input_ids"].shape[1] :] == end).long()
        counts.append(int((ends.cumsum(1) - ends == 0).sum()))
        return output

    policy.generate = counted
    return counts


def main() -> None:
    parser = argparse.ArgumentParser()
    parser.add_argument("folder", type=Path, help="holds reward/ and prompts.jsonl")
    parser.add_argument("workload", choices=workload.WORKLOADS)
    parser.add_argument("--steps", type=int, required=True)
    parser.add_argument("--micro-batch", type=int, required=True)
    arguments = parser.parse_args()
    # TRL masks by token id, so its pad must not be EOS.
    tokenizer = AutoTokenizer.from_pretrained(workload.MODEL, padding_side="left", pad_token="<|endoftext|>")
    work = workload.WORKLOADS[arguments.workload]
    records = [json.loads(line) for line in (arguments.folder / "prompts.jsonl").read_text().splitlines()]
    prompts = [workload.tokens_of(record, tokenizer) for record in records for _ in range(work.samples)]
    batch = dict(tokenizer.pad({"input_ids": prompts}, return_tensors="pt"))
    # Longer than the run: on a dataloader's last batch, accelerate steps after every micro-batch.
    rows = Dataset.from_dict({"row": list(range(workload.ROLLOUTS * (arguments.steps + 2)))})
    policy, reference = (AutoModelForCausalLM.from_pretrained(workload.MODEL, dtype=torch.float32) for _ in range(2))
    critic, reward = (AutoModelForSequenceClassification.from_pretrained(arguments.folder / "reward") for _ in range(2))
    clock, tokens = Clock(), count_responses(policy, tokenizer.eos_token_id if work.chat else -1)
    with tempfile.TemporaryDirectory() as scratch:
        config = PPOConfig(
            output_dir=scratch,
            use_cpu=True,
            bf16=False,
            gradient_checkpointing=False,
            per_device_train_batch_size=arguments.micro_batch,
            gradient_accumulation_steps=workload.ROLLOUTS // arguments.micro_batch,
            local_rollout_forward_batch_size=workload.ROLLOUTS,
            num_mini_batches=1,
            num_ppo_epochs=1,
            total_episodes=workload.ROLLOUTS * arguments.steps,
            response_length=work.new_tokens,
            temperature=1.0,
            stop_token="eos",
            learning_rate=workload.LEARNING_RATE,
            num_sample_generations=0,
            report_to="none",
            save_strategy="no",
            disable_tqdm=True,
        )
        models = {"model": policy, "ref_model": reference, "reward_model": reward, "value_model": critic}
        data = {"train_dataset": rows, "eval_dataset": rows, "data_collator": lambda _: dict(batch)}
        PPOTrainer(args=config, processing_class=tokenizer, callbacks=[clock], **models, **data).train()
    seconds = [end - start for start, end in pairwise(clock.times)]
    assert len(tokens) == len(seconds)
    (arguments.folder / "trl.json").write_text(json.dumps({"seconds": seconds, "response_tokens": tokens}))


if __name__ == "__main__":
    main()
