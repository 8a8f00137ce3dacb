# UNTESTED: GRPO on Qwen3-30B-A3B with routing replay, on 32 GPUs of 80 GB. docs/mixtures.md calculates its memory.
# The data needs a prompt column, and an answer column for the `math` extra to check:
#   sbatch qwen3_30b_a3b.sbatch generator.command=VLLM actor.model.data.data_prefix.train=FILE

defaults:
  - ppo
  - _self_

run_dir: runs/qwen3_30b_a3b

reward:
  reward_function: aligner.rewards:math_answer
  reward_function_kwargs: {column: answer}
  reward_function_workers: 8

generator:
  trainer: {accelerator: gpu, precision: bf16, num_nodes: 2, devices: 8}
  tensor_parallel_size: 2

actor:
  pretrained_checkpoint:
    restore_from_path: Qwen/Qwen3-30B-A3B
  trainer:
    accelerator: gpu
    precision: bf16
    num_nodes: 2
    devices: 8
    ppo:
      advantage_estimator: grpo
      initial_policy_kl_penalty: 0
      train_on_unfinished: true
  model:
    expert_model_parallel_size: 8  # within a node, where the exchange of tokens is fastest
    activations_checkpoint_granularity: full
    encoder_seq_length: 5120
    global_batch_size: 256
    optim:
      lr: 1.0e-6
      sched: {name: Constant, warmup_steps: 0}
    ppo:
      num_rollout_samples: 512
      num_rollouts_per_prompt: 16
      replay_routing: true
      ratio_eps_high: 0.28
      length_params: {max_length: 4096}
      reference: {enabled: false}
      generation: {engine: vllm}
      buffer: {steps_ahead: 1}
