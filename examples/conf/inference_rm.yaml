# The reward server: aligner serve-reward rm_model_file=MODEL

# The reward is the weighted sum of the reward model's score and of each function's result. See docs/rewards.md.
rm_model_file: null  # a sequence classifier, as a folder or a Hugging Face Hub name
rm_model_weight: 1.0

# Functions by name, such as {correct: {function: "file.py:name", weight: 1.0, kwargs: {}}}. A function is module:name
# or file.py:name, in our form, TRL's or verl's, and may be async. An entry may also set its own workers and batch_size.
reward_functions: {}

# The short form, for one function.
reward_function: null
reward_function_kwargs: {}  # extra keyword arguments for the function
reward_function_weight: 1.0

reward_function_workers: 1  # processes for each function
reward_function_batch_size: null  # most rows in a call; null shares a request among the workers, keeping groups whole
reward_function_timeout_seconds: 60  # timeout for one call
reward_function_retries: 5  # how often a failed call is tried again, after waits of 1, 2, 4, ... (at most 60) seconds

trainer:
  accelerator: auto  # cpu or gpu; auto uses a GPU if there is one
  precision: auto  # 32 or bf16; auto is bf16 on a GPU that supports it, otherwise 32
  num_nodes: 1  # more than 1 needs srun, mpirun or torchrun, which can also set num_nodes and devices for you
  devices: 1  # ranks per node: GPUs, or CPU processes
  device_ids: null  # the GPUs to use, such as [0,1]
  threads: null  # total CPU threads of the role's ranks on a node; null is every core, or a share under `aligner run`
  stall_seconds: 120  # a process that gives no sign of life for this long is treated as killed

inference:
  host: 127.0.0.1  # auto is this node's address. Set ALIGNER_TOKEN before you listen on anything but loopback
  port: 5555  # 0 picks a free port. Host and port are written to address.json in explicit_log_dir
  model_name: reward_model
  inference_micro_batch_size: ${..model.forward_micro_batch_size}  # preferred batch size, or a list of them
  max_queue_delay_microseconds: 2000  # how long a request waits to be batched with others
  strip_sequence_length_to_multiple: null  # if the model needs padding, pad to a multiple of this length
  max_request_rows: 65536
  max_request_tokens: 67108864  # sequences times padded length, or the total bytes of a request's texts
  log_interval_seconds: 60  # how often to log request statistics

exp_manager:
  explicit_log_dir: runs/reward  # Triton's own log is written here

model:
  backend: auto  # hf (FSDP2 on several ranks) or megatron; auto is megatron if any parallel size below is above 1
  tensor_model_parallel_size: 1
  pipeline_model_parallel_size: 1
  context_parallel_size: 1  # the data-parallel size is the number of ranks divided by these three sizes
  expert_model_parallel_size: 1  # how many of a pipeline stage's ranks share out a mixture's experts
  sequence_parallel: false  # with tensor parallelism, also split the activations along the sequence
  encoder_seq_length: null  # maximum tokens in a sequence; null is the model's context length
  forward_micro_batch_size: null  # maximum sequences in a micro-batch; null fills it up to max_tokens_per_pass
  max_tokens_per_pass: null  # maximum tokens in a micro-batch; null is 1024 on CPU and 8192 on a GPU
  seed: 1234
  # Whether the model reads a prompt and its response as a pair of texts, as OpenAssistant's DeBERTa does. null does so
  # for an encoder with one unnamed label, no chat template and no problem_type in its config.
  pair_input: null
  reward_standardization:  # (reward - mean) / std
    enable: false
    mean: null  # if mean and std are both null, those that `aligner train-reward` stored in the model are used
    std: null
  regression:  # for a model with several labels, each of which is one attribute
    num_attributes: null  # if set, it is checked against the model
    merge_attributes: null  # return one reward instead of one per attribute; null does so if attribute_weights is set
    attribute_weights: null  # one weight per attribute; null takes the mean of the attributes
