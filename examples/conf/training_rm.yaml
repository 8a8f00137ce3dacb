# Reward-model training: aligner train-reward pretrained_checkpoint.restore_from_path=MODEL model.data.data_prefix.train=FILE

pretrained_checkpoint:
  restore_from_path: null  # a causal LM, which gets a zero head, or a decoder reward model, whose head is kept

trainer:
  accelerator: auto  # cpu or gpu; auto takes a GPU if there is one
  precision: auto  # 32, or bf16 compute on float32 weights; auto is bf16 on a GPU that has it, and 32 elsewhere
  num_nodes: 1  # more need srun, mpirun or torchrun, which may also set both counts
  devices: 1  # ranks on each node: GPUs, or CPU processes
  device_ids: null  # the GPUs to use, as [0,1]
  threads: null  # CPU threads for all its ranks on a node; null is every core
  max_time: null  # "DD:HH:MM:SS": save and pause after the step in which a launch reaches this age
  rm:
    max_epochs: 1
    max_steps: -1  # stop after this many steps, if the epochs last that long
    val_check_interval: 100  # validate at the end and every so many steps; 0 for never
    limit_val_batches: 1.0  # a share of the validation data up to 1, or a number of global batches above it
    save_interval: 100  # checkpoint every so many steps and at the end, keeping the newest two; 0 for neither
    gradient_clip_val: 1.0  # largest gradient norm; 0 or null for none

exp_manager:
  explicit_log_dir: runs/reward_model  # the result is model/ in this folder
  resume_if_exists: true  # carry on with the run in that folder; false refuses a folder that holds one
  accept_changes: false  # let a resume change the learning rate and the like
  max_time_per_run: null  # the same as trainer.max_time
  create_checkpoint_callback: true  # false writes no checkpoint at all
  create_wandb_logger: false  # also send the metrics to Weights & Biases; it needs the extra `wandb`
  wandb_logger_kwargs: {}  # for wandb.init, such as {project: rlhf, name: first, mode: offline}

model:
  reward_model_type: binary_ranking  # Bradley-Terry on pairs; or regression on labelled texts
  regression:
    num_attributes: null  # if set, it is checked against the labels
    loss_mask_val: -100  # a label of this value is missing
  backend: auto  # hf (FSDP2 on several ranks) or megatron; auto is megatron if one of the next three is above 1
  tensor_model_parallel_size: 1
  pipeline_model_parallel_size: 1
  context_parallel_size: 1  # the ranks that these three leave are data parallel
  sequence_parallel: false  # with tensor parallelism, also cut the activations between the layers
  encoder_seq_length: null  # longer samples are skipped; null is the model's context
  global_batch_size: 64  # pairs, or labelled texts, in a step
  micro_batch_size: null  # most of those in a training pass; null fills it to max_tokens_per_pass
  forward_micro_batch_size: ${.micro_batch_size}  # most texts in a pass of validation
  max_tokens_per_pass: null  # null is 2048 on CPU and 8192 on a GPU
  activations_checkpoint_granularity: null  # full or selective: both recompute each layer in the backward pass
  seed: 1234
  optim:
    name: adamw  # NeMo's names for Adam all mean fused AdamW; sgd has no momentum
    lr: 9.0e-6
    head_lr: null  # null is lr for a reward model's head, and 20 times lr for a zero head
    weight_decay: 0.1  # on matrices, not on biases and norms
    betas: [0.9, 0.98]
    eps: 1.0e-8
    sched:  # spans the run's steps
      name: CosineAnnealing  # or WarmupAnnealing (linear), or Constant
      warmup_steps: 10
      constant_steps: 0  # steps at min_lr at the end
      min_lr: null  # null is a tenth of lr
  data:
    data_prefix:  # files or folders: JSON Lines, JSON, Parquet, CSV or TSV
      train: null
      validation: null  # null holds a tenth of the prompts out, up to 1000, with all their samples
    prompt_key: null  # the column of prompts, or of whole texts; null finds it
    label_key: label  # for regression: the column with a number, or a list of them
    # Whether plain text becomes a user's turn in the chat template.
    apply_chat_template: null  # null leaves `text` and `prompt` as they stand, and wraps questions and instructions
