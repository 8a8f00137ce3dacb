# distilgpt2 learns to continue the opening of a review in a positive way. It takes a few minutes on two CPU cores.

defaults:
  - ppo
  - _self_

run_dir: runs/sentiment

reward:
  rm_model_file: distilbert/distilbert-base-uncased-finetuned-sst-2-english
  model:
    regression:
      attribute_weights: [-0.5, 0.5]  # labels are negative and positive, so P(positive) = sigmoid(2 * reward)

critic:
  pretrained_checkpoint:
    restore_from_path: distilbert/distilgpt2
  model:
    optim:
      lr: 1.0e-4
      sched: {name: Constant, warmup_steps: 0}

actor:
  pretrained_checkpoint:
    restore_from_path: distilbert/distilgpt2
  exp_manager:
    ignore_failures: [truncation]  # the task is to write the next twelve tokens
  trainer:
    ppo:
      max_epochs: 10
      max_steps: 18
      critic_warmup_steps: 1
      val_check_interval: 9
      save_interval: 0  # a checkpoint is 2 GB, and the run is short
      initial_policy_kl_penalty: 0.35
      gae_lambda: 1.0
      use_absolute_kl: false
      train_on_unfinished: true  # the task is to write the next few words, so nearly every response is truncated
  model:
    global_batch_size: 32
    ppo:
      num_rollout_samples: 32
      num_val_samples: 64
      # These updates are large, so with buffered rollouts 0.2 would clip away most of the stale ones' gradient.
      ratio_eps: 1.0
      length_params: {max_length: 12}
    optim:
      lr: 1.7e-4
      sched: {warmup_steps: 0, min_lr: 4.0e-5}
    data:
      data_prefix:
        train: ["${examples:data/review_openings_train.jsonl}"]
        validation: ["${examples:data/review_openings_validation.jsonl}"]
