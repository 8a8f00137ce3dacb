"""Runs TRL's PPOTrainer on a workload, in TRL's environment, and writes each step's seconds and tokens to trl.json."""

import argparse
import json
import tempfile
import time
from itertools import pairwise
from pathlib import Path

import torch
import workload
from datasets import Dataset
from transformers import (
    AutoModelForCausalLM,
    AutoModelForSequenceClassification,
    AutoTokenizer,
    PreTrainedModel,
    TrainerCallback,
    TrainerControl,
)
from transformers.generation import GenerateDecoderOnlyOutput
from trl.experimental.ppo import PPOConfig, PPOTrainer

WORKLOADS = workload.WORKLOADS | workload.GPU_WORKLOADS


class StepClock(TrainerCallback):
    def __init__(self) -> None:
        self.times: list[float] = []

    def on_train_begin(self, *_: object, **__: object) -> None:
        self.times.append(time.perf_counter())

    def on_step_end(self, args: object, state: object, control: TrainerControl, **_: object) -> None:
        self.times.append(time.perf_counter())
        control.should_save = False


def count_response_tokens(policy: PreTrainedModel, eos: int) -> list[int]:
    """Return a list to which each later `policy.generate` call appends its number of response tokens.

    A response counts up to and including its first `eos`.
    """
    counts: list[int] = []
    generate = policy.generate

    def generate_and_count(*, input_ids: torch.Tensor, **options: object) -> GenerateDecoderOnlyOutput:
        output = generate(input_ids=input_ids, **options)
        is_eos = (output.sequences[:, input_ids.shape[1] :] == eos).long()
        counts.append(int((is_eos.cumsum(1) - is_eos == 0).sum()))
        return output

    policy.generate = generate_and_count
    return counts


def ppo_config(output_dir: str, work: workload.Workload, steps: int, micro_batch: int) -> PPOConfig:
    return PPOConfig(
        output_dir=output_dir,
        use_cpu=not work.on_gpu,
        bf16=work.on_gpu,
        gradient_checkpointing=False,
        per_device_train_batch_size=micro_batch,
        gradient_accumulation_steps=work.rollouts // micro_batch,
        local_rollout_forward_batch_size=work.rollouts,
        num_mini_batches=1,
        num_ppo_epochs=1,
        total_episodes=work.rollouts * steps,
        response_length=work.new_tokens,
        temperature=1.0,
        stop_token="eos",
        learning_rate=workload.LEARNING_RATE,
        num_sample_generations=0,
        report_to="none",
        save_strategy="no",
        disable_tqdm=True,
    )


def run_trl(
    folder: Path, model: str, work: workload.Workload, steps: int, micro_batch: int
) -> tuple[list[float], list[int]]:
    """Each step's seconds, and each step's response tokens."""
    # TRL masks by token id, so its pad token must not be EOS.
    tokenizer = AutoTokenizer.from_pretrained(model, padding_side="left", pad_token="<|endoftext|>")
    records = [json.loads(line) for line in (folder / "prompts.jsonl").read_text().splitlines()]
    prompts = [workload.tokens_of(record, tokenizer) for record in records for _ in range(work.samples_per_prompt)]
    batch = dict(tokenizer.pad({"input_ids": prompts}, return_tensors="pt"))
    # The dataset is longer than the run, because on a dataloader's last batch accelerate steps after every micro-batch.
    dataset = Dataset.from_dict({"row": list(range(work.rollouts * (steps + 2)))})
    policy = AutoModelForCausalLM.from_pretrained(model, dtype=torch.float32)
    clock = StepClock()
    response_tokens = count_response_tokens(policy, eos=tokenizer.eos_token_id if work.chat else -1)
    with tempfile.TemporaryDirectory() as scratch:
        trainer = PPOTrainer(
            model=policy,
            ref_model=AutoModelForCausalLM.from_pretrained(model, dtype=torch.float32),
            value_model=AutoModelForSequenceClassification.from_pretrained(folder / "reward"),
            reward_model=AutoModelForSequenceClassification.from_pretrained(folder / "reward"),
            args=ppo_config(scratch, work, steps, micro_batch),
            processing_class=tokenizer,
            callbacks=[clock],
            train_dataset=dataset,
            eval_dataset=dataset,
            data_collator=lambda _: dict(batch),  # every step gets the same prompts
        )
        trainer.train()
    return [end - start for start, end in pairwise(clock.times)], response_tokens


def main() -> None:
    parser = argparse.ArgumentParser()
    parser.add_argument("folder", type=Path, help="holds reward/ and prompts.jsonl")
    parser.add_argument("workload", choices=WORKLOADS)
    parser.add_argument("--model", required=True)
    parser.add_argument("--steps", type=int, required=True)
    parser.add_argument("--micro-batch", type=int, required=True)
    arguments = parser.parse_args()
    work = WORKLOADS[arguments.workload]
    seconds, tokens = run_trl(arguments.folder, arguments.model, work, arguments.steps, arguments.micro_batch)
    assert len(tokens) == len(seconds)
    (arguments.folder / "trl.json").write_text(json.dumps({"seconds": seconds, "response_tokens": tokens}))


if __name__ == "__main__":
    main()
