# The reward server: aligner serve-reward rm_model_file=MODEL

rm_model_file: null  # a sequence classifier: a folder, or a name on the Hugging Face Hub

# module:name or file.py:name, called as name(prompts, responses, rows) for a list of floats.
# With a reward model too, the reward is the model's plus weight times the function's.
reward_function: null
reward_function_kwargs: {}  # further keyword arguments of the call
reward_function_weight: 1.0
reward_function_timeout_seconds: 60  # for one call, which scores one request

trainer:
  accelerator: auto  # cpu or gpu; auto takes a GPU if there is one
  precision: auto  # 32 or bf16; auto is bf16 on a GPU that has it, and 32 elsewhere
  num_nodes: 1  # more need srun, mpirun or torchrun, which may also set both counts
  devices: 1  # ranks on each node: GPUs, or CPU processes
  device_ids: null  # the GPUs to use, as [0,1]
  threads: null  # CPU threads for all its ranks on a node: every core, or a fair share under `aligner run`

inference:
  host: 127.0.0.1  # auto is this node's address. Before you bind any but loopback, set ALIGNER_TOKEN
  port: 5555  # 0 takes a free one. Host and port are written to address.json in the log folder
  model_name: reward_model
  inference_micro_batch_size: ${..model.forward_micro_batch_size}  # preferred batch size, or a list of them
  max_queue_delay_microseconds: 2000  # how long a request waits for others to join it
  strip_sequence_length_to_multiple: null  # a model that needs padding gets widths that are multiples of this
  max_request_rows: 65536
  max_request_tokens: 67108864  # rows times width, or the bytes of all texts
  log_interval_seconds: 60  # between lines of statistics

exp_manager:
  explicit_log_dir: runs/reward  # holds Triton's own log

model:
  backend: auto  # hf (FSDP2 on several ranks) or megatron; auto is megatron if one of the next three is above 1
  tensor_model_parallel_size: 1
  pipeline_model_parallel_size: 1
  context_parallel_size: 1  # the ranks that these three leave are data parallel
  sequence_parallel: false  # with tensor parallelism, also cut the activations between the layers
  encoder_seq_length: null  # the longest row; null is the model's context
  forward_micro_batch_size: null  # most rows in a pass; null fills it to max_tokens_per_pass
  max_tokens_per_pass: null  # null is 2048 on CPU and 8192 on a GPU
  seed: 1234
  reward_standardization:  # (reward - mean) / std
    enable: false
    mean: null  # null for both takes those that `aligner train-reward` stored in the model
    std: null
  regression:  # a model with several labels has that many attributes
    num_attributes: null  # if set, it is checked against the model
    merge_attributes: null  # one reward instead of one per attribute; null merges if there are attribute_weights
    attribute_weights: null  # one per attribute; null merges by the mean
