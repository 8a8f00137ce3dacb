import pytest

from aligner.config.actor import ActorConfig
from aligner.config.critic import CriticConfig
from aligner.config.dotted_keys import leaf_keys
from aligner.config.on_resume import OnResume, marked_keys
from aligner.config.reward_training import RewardTrainingConfig

# The keys that a resume does not compare. List a new key here only if it changes no result beyond rounding, only says
# when the run ends or validates, or names a model or data whose digest is compared instead.
FREE_IN_EVERY_ROLE = """
    trainer.accelerator trainer.num_nodes trainer.devices trainer.device_ids trainer.threads trainer.stall_seconds
    pretrained_checkpoint.restore_from_path
    exp_manager.explicit_log_dir exp_manager.resume_if_exists exp_manager.accept_changes
    model.backend model.tensor_model_parallel_size model.pipeline_model_parallel_size model.context_parallel_size
    model.expert_model_parallel_size
    model.sequence_parallel model.encoder_seq_length model.max_tokens_per_pass model.micro_batch_size
    model.activations_checkpoint_granularity
"""
FREE_IN_ACTOR_AND_REWARD_TRAINING = """
    trainer.max_time
    exp_manager.max_time_per_run exp_manager.create_checkpoint_callback exp_manager.full_disk_seconds
    exp_manager.create_wandb_logger exp_manager.wandb_logger_kwargs
    model.data.data_prefix.train model.data.data_prefix.validation model.data.prompt_key model.data.apply_chat_template
    model.data.chat_template model.data.chat_template_kwargs
"""
FREE_IN_ACTOR = """
    trainer.generation_threads trainer.deterministic trainer.profile
    trainer.ppo.max_epochs trainer.ppo.max_steps trainer.ppo.val_check_interval trainer.ppo.save_interval
    trainer.ppo.replay_from model.ppo.reference.restore_from_path
    remote_critic_rm.combine_rm_and_critic_server remote_critic_rm.pad_to_length
    remote_critic_rm.startup_seconds remote_critic_rm.outage_seconds remote_critic_rm.request_seconds
    remote_critic_rm.reward_model.name remote_critic_rm.reward_model.ip remote_critic_rm.reward_model.port
    remote_critic_rm.critic.name.train remote_critic_rm.critic.name.infer remote_critic_rm.critic.name.save
    remote_critic_rm.critic.ip remote_critic_rm.critic.port
    exp_manager.checkpoint_callback_params.save_top_k exp_manager.checkpoint_callback_params.train_time_interval
    exp_manager.checkpoint_callback_params.monitor exp_manager.checkpoint_callback_params.mode
    exp_manager.early_stopping_callback_params.monitor exp_manager.early_stopping_callback_params.mode
    exp_manager.early_stopping_callback_params.patience exp_manager.early_stopping_callback_params.min_delta
    exp_manager.early_stopping_callback_params.stopping_threshold
    exp_manager.keep_dumps exp_manager.ignore_failures exp_manager.resume_from_checkpoint exp_manager.resume_from_step
    model.ppo.rollout_micro_batch_size model.ppo.forward_micro_batch_size
    model.ppo.num_val_samples model.ppo.val_rollout_micro_batch_size
    model.ppo.offload_adam_states model.ppo.generation_tensor_parallel_size model.ppo.buffer.max_staleness
    model.ppo.generation.urls model.ppo.generation.weight_transfer model.ppo.generation.weights_dir
    environment.url environment.max_episodes environment.workers environment.use_threads environment.timeout_seconds
    environment.retries
"""
FREE_IN_CRITIC = """
    trainer.deterministic
    trainer.ppo.host trainer.ppo.port trainer.ppo.inference_micro_batch_size trainer.ppo.max_queue_delay_microseconds
    trainer.ppo.strip_sequence_length_to_multiple trainer.ppo.max_request_rows trainer.ppo.max_request_tokens
    trainer.ppo.log_interval_seconds trainer.ppo.combine_rm_and_critic_server
    trainer.ppo.undo_failed_updates trainer.ppo.shutdown_seconds
    model.forward_micro_batch_size model.offload_adam_states
    exp_manager.resume_from_checkpoint exp_manager.resume_from_step
"""
FREE_IN_REWARD_TRAINING = """
    trainer.deterministic
    trainer.rm.max_epochs trainer.rm.max_steps trainer.rm.val_check_interval trainer.rm.limit_val_batches
    trainer.rm.save_interval
    model.forward_micro_batch_size model.data.label_key
"""
FREE_KEYS = {
    ActorConfig: FREE_IN_EVERY_ROLE + FREE_IN_ACTOR_AND_REWARD_TRAINING + FREE_IN_ACTOR,
    CriticConfig: FREE_IN_EVERY_ROLE + FREE_IN_CRITIC,
    RewardTrainingConfig: FREE_IN_EVERY_ROLE + FREE_IN_ACTOR_AND_REWARD_TRAINING + FREE_IN_REWARD_TRAINING,
}


@pytest.mark.parametrize("kind", FREE_KEYS)
def test_no_key_escapes_the_resume_check_by_oversight(kind):
    unmarked = set(leaf_keys(kind)) - set(marked_keys(kind))
    assert unmarked == set(FREE_KEYS[kind].split()), "Mark a new key as Fixed or Tunable, or list it above as free."


def test_a_sections_mark_covers_its_keys_unless_they_have_their_own():
    marks = marked_keys(ActorConfig)
    assert marks["model.optim.sched.warmup_steps"] is OnResume.TUNABLE
    assert marks["model.optim.name"] is OnResume.FIXED
