# The critic server: aligner serve-critic pretrained_checkpoint.restore_from_path=MODEL

pretrained_checkpoint:
  # A decoder reward model, whose head is kept, or a causal LM, which gets a zero head. It needs the policy's tokenizer.
  restore_from_path: null

trainer:
  accelerator: auto  # cpu or gpu; auto takes a GPU if there is one
  precision: auto  # 32, or bf16 compute on float32 weights; auto is bf16 on a GPU that has it, and 32 elsewhere
  num_nodes: 1  # more need srun, mpirun or torchrun, which may also set both counts
  devices: 1  # ranks on each node: GPUs, or CPU processes
  device_ids: null  # the GPUs to use, as [0,1]
  threads: null  # CPU threads for all its ranks on a node: every core, or a fair share under `aligner run`
  ppo:
    host: 127.0.0.1  # auto is this node's address. Before you bind any but loopback, set ALIGNER_TOKEN
    port: 5556  # 0 takes a free one. Host and port are written to address.json in the log folder
    combine_rm_and_critic_server: false  # also give rewards, from a frozen copy of the first weights
    max_steps: 10000  # optimizer steps that the learning-rate schedule spans; null or -1 spans the actor's run
    gradient_clip_val: 1.0  # largest gradient norm; 0 or null for none
    # A request of several optimizer steps starts by copying weights and optimizer to host memory, so that a failure
    # can be undone. If false there is no copy, and such a failure takes the critic back to its last checkpoint.
    undo_failed_updates: true
    shutdown_seconds: 600  # after SIGTERM or Ctrl-C, how long a live actor may take to save
    inference_micro_batch_size: ${...model.forward_micro_batch_size}  # preferred batch size, or a list of them
    max_queue_delay_microseconds: 2000  # how long a request waits for others to join it
    strip_sequence_length_to_multiple: null  # a model that needs padding gets widths that are multiples of this
    max_request_rows: 65536
    max_request_tokens: 67108864  # rows times width, or the bytes of all texts
    log_interval_seconds: 60  # between lines of statistics

exp_manager:
  explicit_log_dir: runs/critic
  resume_if_exists: true  # carry on with the run in that folder; false refuses a folder that holds one
  accept_changes: false  # let a resume change the learning rate, the loss's settings and the like

model:
  backend: auto  # hf (FSDP2 on several ranks) or megatron; auto is megatron if one of the next three is above 1
  tensor_model_parallel_size: 1
  pipeline_model_parallel_size: 1
  context_parallel_size: 1  # the ranks that these three leave are data parallel
  sequence_parallel: false  # with tensor parallelism, also cut the activations between the layers
  encoder_seq_length: null  # the longest row; null is the model's context
  global_batch_size: 64  # rows in an optimizer step
  micro_batch_size: null  # most rows in a training pass; null fills it to max_tokens_per_pass
  forward_micro_batch_size: ${.micro_batch_size}  # the same for inference
  max_tokens_per_pass: null  # null is 2048 on CPU and 8192 on a GPU
  activations_checkpoint_granularity: null  # full or selective: both recompute each layer in the backward pass
  offload_adam_states: false  # keep a GPU's optimizer state in host memory between updates
  loss_clip_val: 0.2  # how far a value may move from its old one before the loss is clipped; 0 for no clipping
  seed: 1234
  reward_standardization:  # (x - mean) / std, on values and rewards, in training too
    enable: false
    mean: null  # null for both takes those that `aligner train-reward` stored in the model
    std: null
  regression:  # a model with several labels has that many attributes
    num_attributes: null  # if set, it is checked against the model
    merge_attributes: true
    attribute_weights: null  # one per attribute; null merges by the mean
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
    lr: 9.0e-6
    head_lr: null  # the value head's; null is lr for a reward model's head, and 20 times lr for a zero head
    weight_decay: 0.1  # on matrices, not on biases and norms
    betas: [0.9, 0.98]
    eps: 1.0e-8
    sched:
      name: CosineAnnealing  # or WarmupAnnealing (linear), or Constant
      warmup_steps: 10
      constant_steps: 0  # optimizer steps at min_lr at the end
      min_lr: null  # null is a tenth of lr
