# The generator, which runs vLLM for an actor: aligner serve-generator pretrained_checkpoint.restore_from_path=MODEL
# See docs/vllm.md.

pretrained_checkpoint:
  restore_from_path: null  # the model that the actor starts from. The actor sends its weights before each generation

command: vllm  # vLLM's program, in an environment of its own. A list may start it in a container
args: []  # further flags for `vllm serve`, such as ["--max-num-seqs=512"]
tensor_parallel_size: 1  # the GPUs of one replica. A node runs trainer.devices / tensor_parallel_size replicas
lora_rank: null  # the largest LoRA adapter that an actor may send. null is the actor's under `aligner run`, otherwise 0
return_routing: false  # give each token's experts, for an actor with replay_routing. `aligner run` sets it for one
weight_transfer: files  # nccl also lets an actor send its weights from GPU to GPU
shares_gpus: null  # if true, vLLM sleeps while the actor trains. null is true if `aligner run` shares its GPUs
max_restarts: 3  # how many times each replica is restarted after it dies, freezes or fails a reload
startup_seconds: 3600  # a replica that does not answer this long after its start is treated as frozen
shutdown_seconds: 600  # after a signal to stop, how long the requests under way may take

trainer:
  accelerator: auto  # cpu or gpu; auto uses a GPU if there is one
  precision: auto  # 32 or bf16; auto is bf16 on a GPU that supports it, otherwise 32
  num_nodes: 1  # more than 1 needs srun, with one task on each node
  devices: 1  # per node: GPUs, or CPU processes
  device_ids: null  # the GPUs to use, such as [0,1]
  threads: null  # total CPU threads of the replicas on a node; null is every core, or a share under `aligner run`
  stall_seconds: 120  # a process that gives no sign of life for this long is treated as killed

inference:
  host: 127.0.0.1  # auto is this node's address. Anything but loopback needs ALIGNER_TOKEN
  port: 0  # the first replica's; the others follow it. 0 picks free ports, which are written to address.json

exp_manager:
  explicit_log_dir: runs/generator  # address.json and vLLM's own logs are written here

model:
  encoder_seq_length: null  # maximum tokens of prompt plus response; null is as many as the model and the cache allow
