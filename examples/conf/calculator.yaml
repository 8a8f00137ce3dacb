# SmolLM2-135M-Instruct learns to call a calculator, with GRPO. The reward is 1 if the final number is right.

defaults:
  - ppo
  - _self_

run_dir: runs/calculator

reward:
  reward_function: aligner.rewards:final_number
  reward_function_kwargs: {column: answer}

actor:
  pretrained_checkpoint:
    restore_from_path: HuggingFaceTB/SmolLM2-135M-Instruct
  environment:
    tools: ["${examples:environments/calculator.py}:calculator"]
    max_turns: 2
  trainer:
    ppo:
      advantage_estimator: grpo
      max_steps: 8
      val_check_interval: 8
      save_interval: 0
      initial_policy_kl_penalty: 0
  model:
    encoder_seq_length: 400
    global_batch_size: 32
    ppo:
      num_rollout_samples: 32
      num_rollouts_per_prompt: 8
      num_val_samples: 64
      length_params: {max_length: 36}
      sampling_params: {temperature: 0.8}
      reference: {enabled: false}
    optim:
      lr: 2.0e-5
      sched: {name: Constant, warmup_steps: 0}
    data:
      chat_template: ${examples:environments/calculator.jinja}
      data_prefix:
        train: ["${examples:data/large_arithmetic.jsonl}"]
