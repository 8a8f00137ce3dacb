# The actor: aligner train-actor pretrained_checkpoint.restore_from_path=MODEL 'model.data.data_prefix={train:[FILE]}'

pretrained_checkpoint:
  restore_from_path: null  # a causal LM, as a folder or a Hugging Face Hub name

trainer:
  accelerator: auto  # cpu or gpu; auto uses a GPU if there is one
  precision: auto  # 32, or bf16 (mixed, with float32 weights); auto is bf16 on a GPU that supports it, otherwise 32
  num_nodes: 1  # more than 1 needs srun, mpirun or torchrun, which can also set num_nodes and devices for you
  devices: 1  # ranks per node: GPUs, or CPU processes
  device_ids: null  # the GPUs to use, such as [0,1]
  threads: null  # total CPU threads of the role's ranks on a node; null is every core, or a share under `aligner run`
  generation_threads: ${.threads}  # CPU threads during generation, when the servers are idle; null is every core
  stall_seconds: 120  # a process that gives no sign of life for this long is treated as killed
  # If false, rounding can differ from run to run: GPUs may use faster kernels, and a shared reward server may batch
  # our requests with other clients' requests.
  deterministic: true
  max_time: null  # "DD:HH:MM:SS": this long after the launch, finish the step, save a checkpoint and exit
  profile: false  # true writes a Perfetto trace of a launch's second step to profile/; or list steps, such as [3,40]
  ppo:
    # gae has a critic. rloo and grpo compare the responses to a prompt, and reinforce_plus_plus all those of a step.
    advantage_estimator: gae  # or your own, as file.py:name (docs/algorithm.md)
    advantage_estimator_kwargs: {}  # extra keyword arguments for your own estimator
    estimator_uses_critic: false  # whether your own estimator gets a critic's values
    max_epochs: 1  # epochs over the prompts
    max_steps: -1  # stop after this many steps, unless max_epochs comes first; -1 for no limit
    critic_warmup_steps: 0  # this many steps at the start train only the critic
    num_inner_epochs: 1  # PPO epochs over each step's rollouts, for both actor and critic
    val_check_interval: 10  # validate at the start, every N steps and at the end; 0 disables validation
    save_interval: 10  # save a checkpoint every N steps and at the end; 0 disables both
    gradient_clip_val: 1.0  # maximum gradient norm; 0 or null disables clipping
    initial_policy_kl_penalty: 0.01  # KL coefficient: a token's reward loses this times its log-ratio to the reference
    use_absolute_kl: true  # penalise the absolute value of that log-ratio
    kl_target: null  # adapt the penalty after each step, to bring rollout/kl (the KL per response) to this value
    kl_horizon: 10000  # in rollouts: a step changes the penalty by at most 0.2 * num_rollout_samples / kl_horizon
    discount_factor: 1.0  # for gae and reinforce_plus_plus
    gae_lambda: 0.95
    critic_gae_lambda: ${.gae_lambda}  # the lambda of the returns that the critic learns
    length_adaptive_lambda: null  # if set, the actor's lambda is max(0, 1 - 1 / (this * the response's length))
    scale_group_advantages: true  # false leaves out grpo's division by the group's standard deviation
    # Whiten the advantages over all the step's response tokens.
    normalize_advantages: ${one_of:${.advantage_estimator},gae,reinforce_plus_plus}
    train_on_unfinished: false  # whether truncated responses train the actor; they always train the critic
    # Reward shaping, in this order. The metrics and dumps keep the reward as it was before.
    overlong_buffer: null  # the last tokens before max_length, as a number of tokens or a share below 1
    overlong_penalty: null  # subtracted at max_length, growing linearly over that buffer; null is 1
    unfinished_penalty: null  # subtracted from a truncated response's reward
    reward_clip: null  # clip rewards to +- this
    whiten_rewards: false  # standardize the rewards over the step
    dynamic_sampling: false  # drop each group whose rewards are all equal, and fill the batch from later prompts
    dynamic_sampling_max_batches: 10  # a step scores at most this many times num_rollout_samples to fill its batch
    replay_from: null  # another run's rollouts/ folder to train on, with no generation, validation or reward server
    validate_only: false  # validate the model once, and train nothing; `aligner eval` sets this (docs/evaluation.md)

remote_critic_rm:
  combine_rm_and_critic_server: null  # get rewards from the critic server; null does so if that server is combined
  pad_to_length: null  # pad requests to this length; aligner's servers do not need it
  startup_seconds: 300  # how long to wait for the servers, a generator too, to be ready
  outage_seconds: 300  # how long to keep retrying a server that has gone down
  request_seconds: 3600  # timeout for one request, plus the time that a reward function's tries may take
  reward_model:
    enabled: true  # false trains with no rewards and no reward server, as distillation does
    name: reward_model
    ip: localhost
    port: 5555
    overlong: keep_end  # or keep_start: which part to score if a text is too long for the reward model
  critic:
    name:
      train: critic_train
      infer: critic_infer
      save: critic_save
    ip: localhost
    port: 5556

exp_manager:
  explicit_log_dir: runs/actor
  resume_if_exists: true  # resume the run in that folder; if false, an existing run there is an error
  accept_changes: false  # allow a resume with a changed learning rate, loss settings and so on (docs/recovery.md)
  resume_from_checkpoint: null  # another run's run_dir, from whose state this run starts (docs/experiments.md)
  resume_from_step: null  # that run's step; null is its newest checkpoint, or its last step if it has none
  max_time_per_run: null  # the same as trainer.max_time
  full_disk_seconds: 300  # how long a write waits for space on a full disk, before the run stops
  create_checkpoint_callback: true  # false disables all checkpoints
  checkpoint_callback_params:
    save_top_k: 1  # besides the newest two checkpoints, keep the weights of the k best steps; -1 keeps all
    monitor: null  # the validation metric that says which are best, such as val/pass@4; null is val/reward
    mode: max  # or min
    train_time_interval: null  # "DD:HH:MM:SS": also save a checkpoint whenever this much time has passed
  early_stopping_callback_params:  # set patience, stopping_threshold or both
    patience: null  # end the run after this many validations in a row with no improvement
    min_delta: 0.0  # an improvement must be larger than this
    stopping_threshold: null  # end the run once the metric reaches this value
    monitor: ${..checkpoint_callback_params.monitor}
    mode: null  # max or min; null is the checkpoints' mode for their metric, and max for any other
  ignore_failures: []  # known failures not to warn of, such as [truncation] (docs/report.md)
  create_wandb_logger: false  # also send the metrics to Weights & Biases; needs the `wandb` extra
  wandb_logger_kwargs: {}  # passed to wandb.init, such as {project: rlhf, name: first, mode: offline}
  keep_dumps: null  # keep only the last N steps' rollout dumps, and any that recovery needs; null keeps all

model:
  backend: auto  # hf (FSDP2 on several ranks) or megatron; auto is megatron if any parallel size below is above 1
  tensor_model_parallel_size: 1
  pipeline_model_parallel_size: 1
  context_parallel_size: 1  # the data-parallel size is the number of ranks divided by these three sizes
  expert_model_parallel_size: 1  # how many of a pipeline stage's ranks share out a mixture's experts
  sequence_parallel: false  # with tensor parallelism, also split the activations along the sequence
  encoder_seq_length: null  # maximum tokens of prompt plus response; null is the model's context length
  global_batch_size: 64  # rollouts per optimizer step (the PPO mini-batch)
  micro_batch_size: null  # maximum sequences in a training micro-batch; null fills it up to max_tokens_per_pass
  max_tokens_per_pass: null  # maximum tokens in a micro-batch; null is 1024 on CPU and 8192 on a GPU
  activations_checkpoint_granularity: null  # full or selective; both recompute each layer in the backward pass
  freeze_moe_router: false  # keep the routers of a mixture of experts as they are
  moe_aux_loss_coeff: 0  # the weight of the loss that balances a mixture's experts within each sequence
  seed: 1234
  ppo:
    num_rollout_samples: 512  # rollouts per PPO step
    num_rollouts_per_prompt: 1
    rollout_micro_batch_size: null  # sequences decoded together; null fills the KV cache, or is 256 per vLLM
    forward_micro_batch_size: ${.rollout_micro_batch_size}  # maximum sequences in a reference micro-batch
    # Validation uses the first N prompts of each set, and warns of more.
    num_val_samples: null  # null is num_rollout_samples, or every prompt under `aligner eval`
    validation:
      samples_per_prompt: 1
      pass_threshold: 1.0  # a sample passes if its reward is at least this
      pass_at: null  # the k of val/pass@k, besides 1 and samples_per_prompt; null is every power of two
      sampling_params:  # null is as in training
        use_greedy: null
        temperature: null
        top_k: null
        top_p: null
        repetition_penalty: null
      # A named set's own samples_per_prompt, pass_threshold and sampling_params: {aime: {samples_per_prompt: 32}}
      sets: {}
    val_rollout_micro_batch_size: ${.rollout_micro_batch_size}
    offload_adam_states: true  # on a GPU, move the optimizer state to host memory during generation
    generation_tensor_parallel_size: 1  # how many ranks split one copy of the model during generation
    policy_loss: ppo  # or gspo, cispo, or your own, as file.py:name (docs/algorithm.md)
    policy_loss_kwargs: {}  # extra keyword arguments for your own loss
    ratio_eps: 0.2  # the clip range: the probability ratio is clipped to 1 - ratio_eps .. 1 + ratio_eps_high
    ratio_eps_high: ${.ratio_eps}
    dual_clip: null  # where the advantage A is negative, a token's loss is at most -A times this, such as 3
    kl_loss_coef: 0.0  # KL in the loss: each token's loss gains this times its KL to the reference
    kl_estimator: k3  # of that KL. With d as the log-ratio, k1 is d, k2 is d^2 / 2, and k3 is exp(-d) + d - 1
    # token_mean is the mean over the global batch's tokens. sequence_mean is the mean of each response's mean. constant
    # divides the sum by the number of responses times max_length.
    loss_aggregation: token_mean
    entropy_bonus: 0.0
    positive_lm_coef: 0.0  # adds this times the negative log-likelihood of the responses that count as correct
    positive_lm_threshold: 1.0  # a response counts as correct if its reward is at least this
    reference:
      enabled: true  # false loads no reference model and logs no KL; the KL penalty and kl_loss_coef must be 0
      restore_from_path: null  # another model with the policy's vocabulary, such as a teacher; null is the policy
    replay_routing: false  # train a mixture of experts through the experts that the sampler chose for each token
    # Importance sampling: recompute the old log-probs with the trainer, and weight each token's loss by the trainer's
    # probability divided by the generator's.
    recompute_logprobs: null  # null does so where the two differ: in bf16, and with vLLM, megatron or LongRoPE
    # Take the old log-probs from the weights at the start of the step that trains on them, however stale they are.
    decoupled: ${nonzero:${.buffer.steps_ahead}}
    importance_correction: truncate  # a weight above the cap becomes the cap (truncate) or 0 (mask); none weights by 1
    importance_weight_cap: 2.0
    buffer:
      generate_samples: ${..num_rollout_samples}  # rollouts generated at a time; any surplus goes to later steps
      steps_ahead: 0  # generate and score this many later steps while one trains (docs/running-ahead.md)
      # Maximum steps between generating a rollout and training on it. null is the lowest that the two keys above allow.
      max_staleness: null
    generation:  # see docs/vllm.md
      engine: builtin  # or vllm, for which `aligner run` starts a generator
      urls: null  # generators that are already running, such as ["http://127.0.0.1:8000"]
      weight_transfer: files  # or nccl, from GPU to GPU. A LoRA adapter always goes as a file
      weights_dir: null  # where those files go, which the generators must see too; null is in explicit_log_dir
    sampling_params:
      use_greedy: false
      temperature: 1.0  # also applies to the log-probs, the reference model and the entropy
      top_k: 0  # 0 for no limit
      top_p: 1.0  # 0 or 1 for no limit
      repetition_penalty: 1.0  # applies to tokens of the prompt and of the response so far
      add_BOS: null  # whether prompts start with one BOS; null follows the tokenizer or chat template
      end_strings: []  # stop strings: a response ends at the first of these, or at EOS
    length_params:  # counted in response tokens
      max_length: null  # null is half of encoder_seq_length
      min_length: 1  # no end token is sampled until the response has this many tokens
  peft:
    peft_scheme: none  # or lora, which freezes the model and trains low-rank adapters
    lora_tuning:
      # attention_qkv, attention_dense, mlp_fc1, mlp_fc2, attention, mlp, all, or a layer's own name such as q_proj
      target_modules: [attention_qkv]
      adapter_dim: 32
      alpha: null  # an adapter is scaled by alpha / adapter_dim; null is adapter_dim
      layer_selection: null  # the layers that get adapters, numbered from 1; null is all
  optim:
    name: adamw  # or sgd, without momentum; all of NeMo's names for Adam select fused AdamW
    lr: 9.0e-7
    weight_decay: 0.1  # applies to matrices, not to biases and norms
    betas: [0.9, 0.98]
    eps: 1.0e-8
    sched:  # the learning-rate schedule, which spans all optimizer steps of the run
      name: CosineAnnealing  # or WarmupAnnealing (linear), or Constant
      warmup_steps: 10
      constant_steps: 0  # the last N optimizer steps stay at min_lr
      min_lr: null  # null is a tenth of lr
  data:
    # Files, folders or patterns; a data set, as {path: openai/gsm8k, name: main, split: train}; or any of those by
    # name, as {math: {path: math.jsonl, weight: 3}, code: {path: code/, weight: 1}} (docs/data.md).
    data_prefix:
      train: null
      validation: null  # null holds out a tenth of the training prompts, up to num_val_samples
    prompt_key: null  # the prompt column, as name or outer.inner; null detects it
    # Whether to put plain text into the chat template, as a user message.
    apply_chat_template: null  # null does so for question and instruction columns, but not for `text` and `prompt`
    chat_template: null  # a Jinja file to use in place of the model's chat template, or the name of one that it has
    chat_template_kwargs: {}  # the template's arguments, such as {enable_thinking: false}; a record may override them

environment:  # for episodes of several turns (docs/agents.md). Set one of factory, tools and url
  factory: null  # a class with `reset` and `step`, or a function that makes one, as file.py:name or module:name
  kwargs: {}  # keyword arguments for the factory, or for an OpenEnv server's reset
  tools: null  # functions that the policy may call, such as [tools.py:search,tools.py:calculator]
  url: null  # an OpenEnv server, such as http://127.0.0.1:8000
  action_field: null  # the field of OpenEnv's action that takes a turn's text; null finds it in the server's schema
  observation_field: null  # the field of OpenEnv's observation that the policy sees; null shows every field
  use_record_prompts: true  # false reads no column as a prompt, and leaves the records to the environment
  use_rewards: true  # false ignores the environment's rewards, as distillation does
  max_turns: null  # an episode ends after this many of the policy's turns; null leaves that to encoder_seq_length
  max_observation_tokens: null  # a longer observation is cut to its first N tokens; null for no limit
  max_episodes: null  # episodes under way at once; null for all that a step generates
  workers: 2  # processes that share the episodes
  use_threads: true  # each episode has a thread. If false, a worker makes one call at a time, on its main thread
  timeout_seconds: 120  # for one reset, step or tool call
  retries: 3  # how often an episode is played again after it raised, crashed its worker or timed out
