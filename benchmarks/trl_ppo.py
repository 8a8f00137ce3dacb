"""Runs TRL's PPOTrainer on a workload."""

import tempfile

import torch
import workload
from datasets import Dataset
from transformers import AutoModelForCausalLM, AutoModelForSequenceClassification, AutoTokenizer, PreTrainedModel
from transformers.generation import GenerateDecoderOnlyOutput
from trl.experimental.ppo import PPOConfig, PPOTrainer
from trl_peer import PeerRun, StepClock, main


def count_response_tokens(policy: PreTrainedModel, eos: int) -> list[list[int]]:
    """Return a list to which each later `policy.generate` call appends the lengths of its responses.

    A response counts up to and including its first `eos`.
    """
    counts: list[list[int]] = []
    generate = policy.generate

    def generate_and_count(*, input_ids: torch.Tensor, **options: object) -> GenerateDecoderOnlyOutput:
        output = generate(input_ids=input_ids, **options)
        is_eos = (output.sequences[:, input_ids.shape[1] :] == eos).long()
        counts.append((is_eos.cumsum(1) - is_eos == 0).sum(1).tolist())
        return output

    policy.generate = generate_and_count
    return counts


def ppo_config(output_dir: str, run: PeerRun) -> PPOConfig:
    work = run.work
    return PPOConfig(
        output_dir=output_dir,
        use_cpu=not work.on_gpu,
        bf16=work.bf16,
        gradient_checkpointing=False,
        per_device_train_batch_size=run.micro_batch,
        gradient_accumulation_steps=work.rollouts // run.micro_batch,
        local_rollout_forward_batch_size=work.rollouts,
        num_mini_batches=1,
        num_ppo_epochs=1,
        total_episodes=work.rollouts * run.steps,
        seed=run.seed,
        response_length=work.new_tokens,
        temperature=1.0,
        stop_token="eos",
        learning_rate=workload.LEARNING_RATE,
        num_sample_generations=0,
        report_to="none",
        save_strategy="no",
        disable_tqdm=True,
    )


def train(run: PeerRun, clock: StepClock) -> list[list[int]]:
    work = run.work
    # TRL masks by token id, so its pad token must not be EOS.
    tokenizer = AutoTokenizer.from_pretrained(run.model, padding_side="left", pad_token="<|endoftext|>")
    records = run.records()
    prompts = [workload.tokens_of(record, tokenizer) for record in records for _ in range(work.samples_per_prompt)]
    batch = dict(tokenizer.pad({"input_ids": prompts}, return_tensors="pt"))
    # The dataset is longer than the run, because on a dataloader's last batch accelerate steps after every micro-batch.
    dataset = Dataset.from_dict({"row": list(range(work.rollouts * (run.steps + 2)))})
    policy = AutoModelForCausalLM.from_pretrained(run.model, dtype=torch.float32)
    response_tokens = count_response_tokens(policy, eos=tokenizer.eos_token_id if work.may_end else -1)
    with tempfile.TemporaryDirectory() as scratch:
        trainer = PPOTrainer(
            model=policy,
            ref_model=AutoModelForCausalLM.from_pretrained(run.model, dtype=torch.float32),
            value_model=AutoModelForSequenceClassification.from_pretrained(run.folder / "reward"),
            reward_model=AutoModelForSequenceClassification.from_pretrained(run.folder / "reward"),
            args=ppo_config(scratch, run),
            processing_class=tokenizer,
            callbacks=[clock],
            train_dataset=dataset,
            eval_dataset=dataset,
            data_collator=lambda _: dict(batch),  # every step gets the same prompts
        )
        trainer.train()
    return response_tokens


if __name__ == "__main__":
    main(train)
