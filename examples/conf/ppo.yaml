# All the roles on this machine: aligner run OVERRIDES
# A server whose port is left at its default gets a free port, and the actor is given that address.

defaults:
  - inference_rm@reward
  - gpt_ppo_critic@critic
  - vllm_generator@generator
  - gpt_ppo_actor@actor
  - _self_

run_dir: runs/ppo
max_restarts: 3  # how many times each role is restarted after being killed

reward:
  exp_manager:
    explicit_log_dir: ${run_dir}/reward
  trainer:
    stall_seconds: ${actor.trainer.stall_seconds}

critic:
  exp_manager:
    explicit_log_dir: ${run_dir}/critic
    accept_changes: ${actor.exp_manager.accept_changes}
    resume_from_checkpoint: ${actor.exp_manager.resume_from_checkpoint}
    resume_from_step: ${actor.exp_manager.resume_from_step}
  trainer:
    stall_seconds: ${actor.trainer.stall_seconds}
    deterministic: ${actor.trainer.deterministic}
    ppo:
      max_steps: null  # the critic's learning-rate schedule spans the actor's run
  model:
    global_batch_size: ${actor.model.global_batch_size}
    micro_batch_size: ${actor.model.micro_batch_size}

generator:  # started with actor.model.ppo.generation.engine=vllm
  pretrained_checkpoint:
    restore_from_path: ${actor.pretrained_checkpoint.restore_from_path}
  weight_transfer: ${actor.model.ppo.generation.weight_transfer}
  max_restarts: ${max_restarts}
  exp_manager:
    explicit_log_dir: ${run_dir}/generator
  trainer:
    accelerator: ${actor.trainer.accelerator}
    precision: ${actor.trainer.precision}
    stall_seconds: ${actor.trainer.stall_seconds}
  model:
    encoder_seq_length: ${actor.model.encoder_seq_length}

actor:
  exp_manager:
    explicit_log_dir: ${run_dir}/actor
  remote_critic_rm:
    reward_model:
      ip: null  # the address of a reward server that is already running; null starts one for this run
