# Reward-model training:
#   aligner train-reward pretrained_checkpoint.restore_from_path=MODEL model.data.data_prefix.train=FILE

pretrained_checkpoint:
  # A causal LM, which gets a new zero-initialised head, or a decoder reward model, whose head is kept.
  restore_from_path: null

trainer:
  accelerator: auto  # cpu or gpu; auto uses a GPU if there is one
  precision: auto  # 32, or bf16 (mixed, with float32 weights); auto is bf16 on a GPU that supports it, otherwise 32
  num_nodes: 1  # more than 1 needs srun, mpirun or torchrun, which can also set num_nodes and devices for you
  devices: 1  # ranks per node: GPUs, or CPU processes
  device_ids: null  # the GPUs to use, such as [0,1]
  threads: null  # total CPU threads of all ranks on a node; null is every core
  stall_seconds: 120  # a process that gives no sign of life for this long is treated as killed
  deterministic: true  # if false, GPUs may use faster kernels whose rounding differs from run to run
  max_time: null  # "DD:HH:MM:SS": this long after the launch, finish the step, save a checkpoint and exit
  rm:
    max_epochs: 1
    max_steps: -1  # stop after this many steps, unless max_epochs comes first; -1 for no limit
    val_check_interval: 100  # validate every N steps and at the end; 0 disables validation
    limit_val_batches: 1.0  # up to 1: the fraction of validation data to use; above 1: a number of global batches
    save_interval: 100  # save a checkpoint every N steps and at the end, and keep the newest two; 0 disables saving
    gradient_clip_val: 1.0  # maximum gradient norm; 0 or null disables clipping

exp_manager:
  explicit_log_dir: runs/reward_model  # the trained model is saved as model/ in this folder
  resume_if_exists: true  # resume the run in that folder; if false, an existing run there is an error
  accept_changes: false  # allow a resume with a changed learning rate and similar settings
  max_time_per_run: null  # the same as trainer.max_time
  full_disk_seconds: 300  # how long a write waits for space on a full disk, before the run stops
  create_checkpoint_callback: true  # false disables all checkpoints
  create_wandb_logger: false  # also send the metrics to Weights & Biases; needs the `wandb` extra
  wandb_logger_kwargs: {}  # passed to wandb.init, such as {project: rlhf, name: first, mode: offline}

model:
  reward_model_type: binary_ranking  # Bradley-Terry on pairs; or regression on labelled texts
  regression:
    num_attributes: null  # if set, it is checked against the labels
    loss_mask_val: -100  # a label with this value counts as missing
  backend: auto  # hf (FSDP2 on several ranks) or megatron; auto is megatron if any parallel size below is above 1
  tensor_model_parallel_size: 1
  pipeline_model_parallel_size: 1
  context_parallel_size: 1  # the data-parallel size is the number of ranks divided by these three sizes
  expert_model_parallel_size: 1  # how many of a pipeline stage's ranks share out a mixture's experts
  sequence_parallel: false  # with tensor parallelism, also split the activations along the sequence
  encoder_seq_length: null  # longer samples are skipped; null is the model's context length
  global_batch_size: 64  # pairs, or labelled texts, per step
  micro_batch_size: null  # maximum pairs or labelled texts in a micro-batch; null fills it up to max_tokens_per_pass
  forward_micro_batch_size: ${.micro_batch_size}  # maximum texts in a validation micro-batch
  max_tokens_per_pass: null  # maximum tokens in a micro-batch; null is 1024 on CPU and 8192 on a GPU
  activations_checkpoint_granularity: null  # full or selective; both recompute each layer in the backward pass
  freeze_moe_router: false  # keep the routers of a mixture of experts as they are
  moe_aux_loss_coeff: 0  # the weight of the loss that balances a mixture's experts within each sequence
  seed: 1234
  optim:
    name: adamw  # or sgd, without momentum; all of NeMo's names for Adam select fused AdamW
    lr: 9.0e-6
    head_lr: null  # for the score head; null is lr for a reward model's head, and 20 times lr for a new head
    weight_decay: 0.1  # applies to matrices, not to biases and norms
    betas: [0.9, 0.98]
    eps: 1.0e-8
    sched:  # the learning-rate schedule, which spans all steps of the run
      name: CosineAnnealing  # or WarmupAnnealing (linear), or Constant
      warmup_steps: 10
      constant_steps: 0  # the last N steps stay at min_lr
      min_lr: null  # null is a tenth of lr
  data:
    data_prefix:  # files or folders: JSON Lines, JSON, Parquet, CSV or TSV
      train: null
      validation: null  # null holds out a tenth of the prompts, up to 1000, with all their samples
    prompt_key: null  # the column of prompts, or of whole texts; null detects it
    label_key: label  # for regression: the column with a number, or a list of them
    # Whether to put plain text into the chat template, as a user message.
    apply_chat_template: null  # null does so for question and instruction columns, but not for `text` and `prompt`
    chat_template: null  # a Jinja file to use in place of the model's chat template, or the name of one that it has
    chat_template_kwargs: {}  # the template's arguments, such as {enable_thinking: false}; a record may override them
