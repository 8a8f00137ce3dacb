# The critic server: aligner serve-critic pretrained_checkpoint.restore_from_path=MODEL

pretrained_checkpoint:
  # A decoder reward model, whose head is kept, or a causal LM, which gets a new zero-initialised value head.
  # It must have the policy's tokenizer.
  restore_from_path: null

trainer:
  accelerator: auto  # cpu or gpu; auto uses a GPU if there is one
  precision: auto  # 32, or bf16 (mixed, with float32 weights); auto is bf16 on a GPU that supports it, otherwise 32
  num_nodes: 1  # more than 1 needs srun, mpirun or torchrun, which can also set num_nodes and devices for you
  devices: 1  # ranks per node: GPUs, or CPU processes
  device_ids: null  # the GPUs to use, such as [0,1]
  threads: null  # total CPU threads of the role's ranks on a node; null is every core, or a share under `aligner run`
  stall_seconds: 120  # a process that gives no sign of life for this long is treated as killed
  deterministic: true  # if false, GPUs may use faster kernels whose rounding differs from run to run
  ppo:
    host: 127.0.0.1  # auto is this node's address. Set ALIGNER_TOKEN before you listen on anything but loopback
    port: 5556  # 0 picks a free port. Host and port are written to address.json in explicit_log_dir
    combine_rm_and_critic_server: false  # also serve rewards, from a frozen copy of the initial weights
    max_steps: 10000  # length of the learning-rate schedule in optimizer steps; null or -1 spans the actor's run
    gradient_clip_val: 1.0  # maximum gradient norm; 0 or null disables clipping
    # Before a request with several optimizer steps, copy the weights and optimizer state to host memory, so that a
    # failure can be undone. If false, no copy is made, and such a failure rolls the critic back to its last checkpoint.
    undo_failed_updates: null  # null is true on a CPU, and false on GPUs, where the copy would fill a node's memory
    shutdown_seconds: 600  # after SIGTERM or Ctrl-C, how long to wait for the actor to save a checkpoint
    inference_micro_batch_size: ${...model.forward_micro_batch_size}  # preferred batch size, or a list of them
    max_queue_delay_microseconds: 2000  # how long a request waits to be batched with others
    strip_sequence_length_to_multiple: null  # if the model needs padding, pad to a multiple of this length
    max_request_rows: 65536
    max_request_tokens: 67108864  # sequences times padded length, or the total bytes of a request's texts
    log_interval_seconds: 60  # how often to log request statistics

exp_manager:
  explicit_log_dir: runs/critic
  resume_if_exists: true  # resume the run in that folder; if false, an existing run there is an error
  accept_changes: false  # allow a resume with a changed learning rate, loss settings and so on (docs/recovery.md)
  resume_from_checkpoint: null  # for a branch: the same two values as the actor's (docs/experiments.md)
  resume_from_step: null

model:
  backend: auto  # hf (FSDP2 on several ranks) or megatron; auto is megatron if any parallel size below is above 1
  tensor_model_parallel_size: 1
  pipeline_model_parallel_size: 1
  context_parallel_size: 1  # the data-parallel size is the number of ranks divided by these three sizes
  expert_model_parallel_size: 1  # how many of a pipeline stage's ranks share out a mixture's experts
  sequence_parallel: false  # with tensor parallelism, also split the activations along the sequence
  encoder_seq_length: null  # maximum tokens in a sequence; null is the model's context length
  global_batch_size: 64  # sequences per optimizer step
  micro_batch_size: null  # maximum sequences in a training micro-batch; null fills it up to max_tokens_per_pass
  forward_micro_batch_size: ${.micro_batch_size}  # maximum sequences in an inference micro-batch
  max_tokens_per_pass: null  # maximum tokens in a micro-batch; null is 1024 on CPU and 8192 on a GPU
  activations_checkpoint_granularity: null  # full or selective; both recompute each layer in the backward pass
  freeze_moe_router: false  # keep the routers of a mixture of experts as they are
  moe_aux_loss_coeff: 0  # the weight of the loss that balances a mixture's experts within each sequence
  offload_adam_states: false  # on a GPU, move the optimizer state to host memory between updates
  loss_clip_val: 0.2  # value clip range: how far a value may move from its old value; 0 disables clipping
  seed: 1234
  reward_standardization:  # (x - mean) / std, applied to values and rewards, in training too
    enable: false
    mean: null  # if mean and std are both null, those that `aligner train-reward` stored in the model are used
    std: null
  regression:  # for a model with several labels, each of which is one attribute
    num_attributes: null  # if set, it is checked against the model
    merge_attributes: true
    attribute_weights: null  # one weight per attribute; null takes the mean of the attributes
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
    lr: 9.0e-6
    head_lr: null  # for the value head; null is lr for a reward model's head, and 20 times lr for a new head
    weight_decay: 0.1  # applies to matrices, not to biases and norms
    betas: [0.9, 0.98]
    eps: 1.0e-8
    sched:
      name: CosineAnnealing  # or WarmupAnnealing (linear), or Constant
      warmup_steps: 10
      constant_steps: 0  # the last N optimizer steps stay at min_lr
      min_lr: null  # null is a tenth of lr
