"""Runs TRL's GRPOTrainer on a workload, with no KL term and so no reference model."""

import tempfile

import workload
from datasets import Dataset
from trl import GRPOConfig, GRPOTrainer
from trl_peer import PeerRun, StepClock, main


def grpo_config(output_dir: str, run: PeerRun) -> GRPOConfig:
    work = run.work
    return GRPOConfig(
        output_dir=output_dir,
        use_cpu=True,
        bf16=work.bf16,
        model_init_kwargs={"dtype": "float32"},  # in bf16 too, or the updates would be rounded away
        gradient_checkpointing=False,
        per_device_train_batch_size=run.micro_batch,
        gradient_accumulation_steps=work.rollouts // run.micro_batch,
        num_generations=work.samples_per_prompt,
        beta=0.0,
        max_completion_length=work.new_tokens,
        generation_kwargs={"min_new_tokens": work.fewest_new_tokens},
        shuffle_dataset=False,
        max_steps=run.steps,
        seed=run.seed,
        learning_rate=workload.LEARNING_RATE,
        report_to="none",
        save_strategy="no",
        disable_tqdm=True,
    )


def train(run: PeerRun, clock: StepClock) -> list[list[int]]:
    lengths = []

    def reward(completions: list[list[dict[str, str]]], completion_ids: list[list[int]], **_: object) -> list[float]:
        lengths.append([len(ids) for ids in completion_ids])
        return workload.length_reward([], [messages[0]["content"] for messages in completions], [])

    data = Dataset.from_list([{"prompt": record["messages"]} for record in run.records()] * run.steps)
    with tempfile.TemporaryDirectory() as scratch:
        GRPOTrainer(run.model, reward, grpo_config(scratch, run), data, callbacks=[clock]).train()
    return lengths


if __name__ == "__main__":
    main(train)
