# A tiny Llama learns to play higher or lower, from random weights, with GRPO. For PPO with a critic, add
# actor.trainer.ppo.advantage_estimator=gae. First write the policy:
#   python examples/environments/guessing.py runs/guessing-policy

defaults:
  - ppo
  - _self_

run_dir: runs/guessing

critic:
  pretrained_checkpoint:
    restore_from_path: ${actor.pretrained_checkpoint.restore_from_path}
  model:
    optim:
      lr: 1.0e-3
      sched: {name: Constant, warmup_steps: 0}

actor:
  pretrained_checkpoint:
    restore_from_path: runs/guessing-policy
  environment:
    factory: ${examples:environments/guessing.py}:Guess
    workers: 1
    use_threads: false  # a move takes microseconds, so threads would only add to it
  trainer:
    ppo:
      advantage_estimator: grpo
      max_epochs: 300  # each step plays 16 games for each of the 7 numbers
      val_check_interval: 300
      save_interval: 0
      initial_policy_kl_penalty: 0
  model:
    global_batch_size: 112
    ppo:
      num_rollout_samples: 112
      num_rollouts_per_prompt: 16
      entropy_bonus: 0.02
      # Log-probs ignore min_length. With turns of one token, its ban on EOS would bias every gradient.
      length_params: {min_length: 0, max_length: 1}
      reference: {enabled: false}
    optim:
      lr: 1.0e-3
      weight_decay: 0
      sched: {name: Constant, warmup_steps: 0}
    data:
      data_prefix:
        train: ["${examples:data/guessing.jsonl}"]
        validation: ["${examples:data/guessing.jsonl}"]
