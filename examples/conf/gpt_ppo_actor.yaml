# The actor: aligner train-actor pretrained_checkpoint.restore_from_path=MODEL 'model.data.data_prefix={train:[FILE]}'

pretrained_checkpoint:
  restore_from_path: null  # a causal LM: a folder, or a name on the Hugging Face Hub. It is the reference too

trainer:
  accelerator: auto  # cpu or gpu; auto takes a GPU if there is one
  precision: auto  # 32, or bf16 compute on float32 weights; auto is bf16 on a GPU that has it, and 32 elsewhere
  num_nodes: 1  # more need srun, mpirun or torchrun, which may also set both counts
  devices: 1  # ranks on each node: GPUs, or CPU processes
  device_ids: null  # the GPUs to use, as [0,1]
  threads: null  # CPU threads for all its ranks on a node: every core, or a fair share under `aligner run`
  generation_threads: ${.threads}  # the same while generating, when the servers are idle; null is every core
  deterministic: true  # false lets a shared reward server merge our requests with others, so timing can change bits
  max_time: null  # "DD:HH:MM:SS": save and pause after the step in which a launch reaches this age
  profile: false  # true traces a launch's second step into profile/, for Perfetto; or give the steps, as [3,40]
  ppo:
    advantage_estimator: gae  # rloo and grpo compare the rollouts of a prompt, and need no critic
    max_epochs: 1  # passes over the prompts
    max_steps: -1  # stop after this many steps, if the epochs last that long
    critic_warmup_steps: 0  # the first steps train only the critic
    num_inner_epochs: 1  # passes over a step's rollouts, for actor and critic
    val_check_interval: 10  # validate at the start, at the end and every so many steps; 0 for never
    save_interval: 10  # checkpoint every so many steps and at the end; 0 for neither
    gradient_clip_val: 1.0  # largest gradient norm; 0 or null for none
    initial_policy_kl_penalty: 0.01  # weight of each token's log-ratio to the reference, taken from its reward
    use_absolute_kl: true  # penalise the log-ratio's absolute value
    discount_factor: 1.0
    gae_lambda: 0.95
    normalize_advantages: ${equal:${.advantage_estimator},gae}  # over all the step's response tokens
    train_on_unfinished: false  # whether responses that max_length cut off train the actor; they train the critic
    replay_from: null  # a rollouts/ folder to train from, with no generation, validation or reward server

remote_critic_rm:
  combine_rm_and_critic_server: null  # take rewards from the critic; null does so if the critic is a combined one
  pad_to_length: null  # pad requests to this width; the servers have no need of it
  startup_seconds: 300  # how long to wait for the servers to be ready
  outage_seconds: 300  # how long to keep trying a server that has gone away
  request_seconds: 3600  # how long a server may work on one request
  reward_model:
    name: reward_model
    ip: localhost
    port: 5555
    overlong: keep_end  # or keep_start: what is scored of a text that is too long for the reward model
  critic:
    name:
      train: critic_train
      infer: critic_infer
      save: critic_save
    ip: localhost
    port: 5556

exp_manager:
  explicit_log_dir: runs/actor
  resume_if_exists: true  # carry on with the run in that folder; false refuses a folder that holds one
  accept_changes: false  # let a resume change the learning rate, the loss's settings and the like
  max_time_per_run: null  # the same as trainer.max_time
  create_checkpoint_callback: true  # false writes no checkpoint at all
  checkpoint_callback_params:
    save_top_k: 1  # besides the newest two checkpoints, keep the weights with the best val/reward; -1 for all
    train_time_interval: null  # "DD:HH:MM:SS": also checkpoint whenever this much time has passed
  create_wandb_logger: false  # also send the metrics to Weights & Biases; it needs the extra `wandb`
  wandb_logger_kwargs: {}  # for wandb.init, such as {project: rlhf, name: first, mode: offline}
  keep_dumps: null  # delete the dumps of all but this many recent steps, except those that recovery needs

model:
  backend: auto  # hf (FSDP2 on several ranks) or megatron; auto is megatron if one of the next three is above 1
  tensor_model_parallel_size: 1
  pipeline_model_parallel_size: 1
  context_parallel_size: 1  # the ranks that these three leave are data parallel
  sequence_parallel: false  # with tensor parallelism, also cut the activations between the layers
  encoder_seq_length: null  # most tokens in prompt and response; null is the model's context
  global_batch_size: 64  # rollouts in an optimizer step
  micro_batch_size: null  # most rows in a training pass; null fills it to max_tokens_per_pass
  max_tokens_per_pass: null  # null is 2048 on CPU and 8192 on a GPU
  activations_checkpoint_granularity: null  # full or selective: both recompute each layer in the backward pass
  seed: 1234
  ppo:
    num_rollout_samples: 512  # rollouts in a step
    num_rollouts_per_prompt: 1
    rollout_micro_batch_size: null  # rows decoded together; null takes as many as the cache has room for
    forward_micro_batch_size: ${.rollout_micro_batch_size}  # most rows in a pass of the reference
    num_val_samples: ${.num_rollout_samples}  # validation uses this many prompts, from the top of its files
    val_rollout_micro_batch_size: ${.rollout_micro_batch_size}
    offload_adam_states: true  # keep a GPU's optimizer state in host memory while generating
    generation_tensor_parallel_size: 1  # ranks that share one copy of the model for generation
    # Take the old log-probs from the trainer, and weight each token's loss by trainer's / generator's probability.
    recompute_logprobs: null  # null does so where they differ: in bf16, and on the megatron back end
    importance_weight_cap: 2.0  # the most that such a weight can be
    entropy_bonus: 0.0
    ratio_eps: 0.2  # the probability ratio is clipped to 1 +- this
    buffer:
      generate_samples: ${..num_rollout_samples}  # rollouts made at a time; the surplus serves the next steps
      max_staleness: null  # most steps between generating and training; null is the least that generate_samples needs
    sampling_params:
      use_greedy: false
      temperature: 1.0  # part of the policy: it applies to log-probs, the reference and entropy too
      top_k: 0  # 0 for no limit
      top_p: 1.0  # 0 or 1 for no limit
      repetition_penalty: 1.0  # on tokens of the prompt and the response so far
      add_BOS: null  # start prompts with one BOS; null does as the tokenizer or chat template does
      end_strings: []  # a response ends at the first of these, or at EOS
    length_params:  # in new tokens
      max_length: null  # null is half of encoder_seq_length
      min_length: 1  # no end token is sampled before this many others
  peft:
    peft_scheme: none  # or lora, on the hf back end: the model is frozen, and low-rank adapters train
    lora_tuning:
      # attention_qkv, attention_dense, mlp_fc1, mlp_fc2, attention, mlp, all, or a layer's own name such as q_proj
      target_modules: [attention_qkv]
      adapter_dim: 32
      alpha: null  # an adapter is scaled by alpha / adapter_dim; null is adapter_dim
      layer_selection: null  # the layers that get adapters, from 1; null is all
  optim:
    name: adamw  # NeMo's names for Adam all mean fused AdamW; sgd has no momentum
    lr: 9.0e-7
    weight_decay: 0.1  # on matrices, not on biases and norms
    betas: [0.9, 0.98]
    eps: 1.0e-8
    sched:  # spans the run's optimizer steps
      name: CosineAnnealing  # or WarmupAnnealing (linear), or Constant
      warmup_steps: 10
      constant_steps: 0  # optimizer steps at min_lr at the end
      min_lr: null  # null is a tenth of lr
  data:
    data_prefix:  # files or folders: JSON Lines, JSON, Parquet, CSV or TSV
      train: null
      validation: null  # null holds a tenth of the training prompts out, up to num_val_samples
    prompt_key: null  # the column of prompts, as name or outer.inner; null finds it
    # Whether plain text becomes a user's turn in the chat template.
    apply_chat_template: null  # null leaves `text` and `prompt` as they stand, and wraps questions and instructions
