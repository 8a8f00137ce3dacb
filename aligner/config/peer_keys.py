"""The tables of verl's, TRL's and peft's keys and values, with what to use here. None of them is accepted.

A pattern matches the end of a dotted key, so `kl_coef` covers `algorithm.kl_ctrl.kl_coef` and `trainer.ppo.kl_coef`.
It may have a `*`. The first row that matches is used. A key that has the same name and meaning here needs no row.

In a text, `{key}` is one of our keys, which `CommandKeys.fill` spells for the user's command.
"""

from dataclasses import dataclass
from fnmatch import fnmatchcase


@dataclass(frozen=True)
class Equivalent:
    """Keys for something that we have under another name."""

    patterns: str  # separated by spaces
    advice: str
    roles: tuple[str, ...] | None = None  # None means every role


@dataclass(frozen=True)
class NoEquivalent:
    """Keys for something that we lack, or that needs no setting here."""

    patterns: str
    reason: str


PeerKeyRule = Equivalent | NoEquivalent

_NO_KL_IN_REWARD = (
    "KL in the reward is separate, and on by default: {trainer.ppo.initial_policy_kl_penalty}=0 turns it off."
)
_COUNTS_ROLLOUTS = "It counts rollouts, and verl's counts prompts: multiply by rollout.n."
_MODEL = "{pretrained_checkpoint.restore_from_path|rm_model_file}"
_LORA = "{model.peft.peft_scheme}=lora"
_RECIPES = "recipe=NAME sets a published algorithm's keys together"

# Sections whose keys have the same names as others, but another subject. They must come first.
_OTHER_SUBJECTS: list[PeerKeyRule] = [
    Equivalent("val_kwargs.n num_generations_eval", "Use {model.ppo.validation.samples_per_prompt}."),
    Equivalent("val_kwargs.do_sample", "Use {model.ppo.validation.sampling_params.use_greedy}, which is its opposite."),
    Equivalent("val_kwargs.temperature", "Use {model.ppo.validation.sampling_params.temperature}."),
    Equivalent("val_kwargs.top_k", "Use {model.ppo.validation.sampling_params.top_k}."),
    Equivalent("val_kwargs.top_p", "Use {model.ppo.validation.sampling_params.top_p}."),
    Equivalent("val_only", "Use `aligner eval`, or {trainer.ppo.validate_only}."),
    Equivalent("metric_for_best_model", "Use {exp_manager.checkpoint_callback_params.monitor}."),
    Equivalent("greater_is_better", "Use {exp_manager.checkpoint_callback_params.mode}."),
    Equivalent("ref.model.path teacher_model_name_or_path", "Use {model.ppo.reference.restore_from_path}."),
    Equivalent("ref.log_prob_micro_batch_size*", "Use {model.ppo.forward_micro_batch_size}."),
    NoEquivalent("ref.*", "The reference model has no layout or memory settings of its own."),
    NoEquivalent("reward_model.rollout.*", "A reward model runs on the reward server, with no generation engine."),
    Equivalent("max_assistant_turns max_user_turns max_tool_calling_iterations", "Use {environment.max_turns}."),
    Equivalent("max_tool_response_length", "Use {environment.max_observation_tokens}."),
    Equivalent("rollout.agent.num_workers", "Use {environment.workers}."),
    Equivalent("multi_turn.* rollout.agent.*", "Use {environment.tools} or {environment.factory}."),
    Equivalent("global_profiler.* profiler.*", "Use {trainer.profile}, which writes a Perfetto trace."),
    Equivalent(
        "bypass_mode rollout_correction.loss_type",
        "Use {model.ppo.recompute_logprobs}: false takes the old log-probs from the generator.",
    ),
    NoEquivalent("rollout.trace.* rollout.prometheus.*", "Rollouts are not sent to tracing services."),
    Equivalent("recompute_granularity", "Use {model.activations_checkpoint_granularity}."),
    NoEquivalent(
        "override_transformer_config.* override_optimizer_config.* override_config.* model_init_kwargs* "
        "engine_kwargs.* generation_kwargs*",
        "No options are passed through to other libraries.",
    ),
]

_LOSSES: list[PeerKeyRule] = [
    Equivalent(
        "use_kl_loss kl_loss_coef",
        "Use {model.ppo.kl_loss_coef}: above 0, it puts KL in the loss. " + _NO_KL_IN_REWARD,
    ),
    Equivalent("optim.beta optim.beta1 optim.beta2 adam_beta1 adam_beta2", "Use {model.optim.betas}, a list of two."),
    Equivalent(
        "beta",
        "For GRPOConfig's KL in the loss, use {model.ppo.kl_loss_coef}. For RLOOConfig's KL in the reward, use "
        "{trainer.ppo.initial_policy_kl_penalty}, which is on by default.",
    ),
    Equivalent("kl_loss_type", "Use {model.ppo.kl_estimator}: kl is k1, mse is k2, and low_var_kl is k3."),
    Equivalent(
        "kl_estimator",
        "For KL in the loss, use {model.ppo.kl_estimator}. PPOConfig's is for KL in the reward: k1 is "
        "{trainer.ppo.use_absolute_kl}=false, and there is no k3.",
    ),
    NoEquivalent("use_bias_correction_kl", "KL in the loss is never weighted by the ratio, as with false in TRL."),
    Equivalent("optim.epsilon adam_epsilon", "Use {model.optim.eps}."),
    Equivalent(
        "epsilon epsilon_low clip_ratio clip_ratio_low cliprange clip_range eps_clip", "Use {model.ppo.ratio_eps}."
    ),
    Equivalent("clip_ratio_high", "Use {model.ppo.ratio_eps_high}."),
    Equivalent(
        "epsilon_high",
        "Use {model.ppo.ratio_eps_high}. Under CISPO, TRL's value is the cap itself and there is no lower clip: "
        "subtract 1, and set {model.ppo.ratio_eps}=1.",
    ),
    Equivalent("clip_ratio_c delta", "Use {model.ppo.dual_clip}. It is off by default, and verl's is 3."),
    Equivalent("loss_mode", "Use {model.ppo.policy_loss}: vanilla is ppo, and gspo and cispo keep their names."),
    Equivalent(
        "loss_type",
        "Use {model.ppo.loss_aggregation}: grpo is sequence_mean, dapo and bnpo are token_mean, and dr_grpo is "
        "constant. For cispo, use {model.ppo.policy_loss}. " + _RECIPES + ".",
    ),
    Equivalent(
        "loss_agg_mode",
        "Use {model.ppo.loss_aggregation}: token-mean is token_mean, seq-mean-token-mean is sequence_mean, and "
        "Dr. GRPO's is constant.",
    ),
    Equivalent(
        "loss_scale_factor",
        "Use {model.ppo.loss_aggregation}=constant, which divides by the number of responses times "
        "{model.ppo.length_params.max_length}.",
    ),
    Equivalent("importance_sampling_level", "Use {model.ppo.policy_loss}: token is ppo, and sequence is gspo."),
    Equivalent("entropy_coeff entropy_coef ent_coef", "Use {model.ppo.entropy_bonus}."),
    Equivalent(
        "rollout_is vllm_importance_sampling_correction vllm_importance_sampling_mode calculate_log_probs",
        "Use {model.ppo.recompute_logprobs} to turn importance weights on, and {model.ppo.importance_correction} to "
        "truncate or mask them. They are per token, never per sequence.",
    ),
    Equivalent(
        "rollout_is_threshold tis_imp_ratio_cap vllm_importance_sampling_cap vllm_importance_sampling_clip_max",
        "Use {model.ppo.importance_weight_cap}.",
    ),
    Equivalent("cliprange_value", "Use {critic:model.loss_clip_val}."),
    NoEquivalent("vf_coef", "The critic has its own model and optimizer, so its loss has no weight."),
    NoEquivalent(
        "sapo_temperature_* vespo_* tau_pos tau_neg clip_cov_* kl_cov_ratio ppo_kl_coef top_entropy_quantile "
        "off_policy_mask_threshold vllm_importance_sampling_clip_min rollout_rs* rollout_is_batch_normalize "
        "use_adaptive_entropy entropy_coef_* entropy_target center_rewards_coefficient",
        "No built-in loss has this option.",
    ),
    NoEquivalent("sync_ref_model ref_model_mixup_alpha ref_model_sync_steps", "The reference model never changes."),
]

_ADVANTAGES: list[PeerKeyRule] = [
    Equivalent("adv_estimator", "Use {trainer.ppo.advantage_estimator}. " + _RECIPES + "."),
    Equivalent(
        "recipe", "Give recipe=NAME on the command line, or list `recipe: NAME` under your config file's defaults."
    ),
    Equivalent("algorithm algo", "Use recipe=NAME, such as recipe=grpo or recipe=dapo."),
    Equivalent(
        "use_kl_in_reward",
        "Use {trainer.ppo.initial_policy_kl_penalty}: 0 turns KL in the reward off. It is on by default.",
    ),
    Equivalent(
        "kl_coef init_kl_coef",
        "Use {trainer.ppo.initial_policy_kl_penalty}, which is KL in the reward. For a signed log-ratio, as in verl "
        "and TRL, set {trainer.ppo.use_absolute_kl}=false. KL in the loss is {model.ppo.kl_loss_coef}.",
    ),
    Equivalent(
        "kl_penalty",
        "Use {trainer.ppo.use_absolute_kl}: kl is false, and abs is true. The reward has no other estimator. The "
        "coefficient is {trainer.ppo.initial_policy_kl_penalty}.",
    ),
    Equivalent(
        "target_kl",
        "Use {trainer.ppo.kl_target}, which adapts the KL penalty and never stops an update early. It is the KL of a "
        "whole response, and verl's is per token: multiply by a response's length.",
    ),
    Equivalent("kl_ctrl.type adap_kl_ctrl", "Use {trainer.ppo.kl_target}: a value makes the KL penalty adaptive."),
    Equivalent("horizon", "Use {trainer.ppo.kl_horizon}."),
    Equivalent("gamma", "Use {trainer.ppo.discount_factor}."),
    Equivalent("lam lambda", "Use {trainer.ppo.gae_lambda}."),
    Equivalent("norm_adv_by_std_in_grpo", "Use {trainer.ppo.scale_group_advantages}."),
    Equivalent(
        "scale_rewards",
        "Use {trainer.ppo.scale_group_advantages}: group is true, and none is false. There is no batch.",
    ),
    Equivalent("critic_warmup", "Use {trainer.ppo.critic_warmup_steps}."),
    Equivalent(
        "mask_truncated_completions",
        "Use {trainer.ppo.train_on_unfinished}, with the opposite value. By default, truncated responses are masked.",
    ),
    Equivalent("missing_eos_penalty", "Use {trainer.ppo.unfinished_penalty}."),
    Equivalent("reward_clip_range", "Use {trainer.ppo.reward_clip}: one number, which clips to plus or minus that."),
    Equivalent(
        "overlong_buffer*.penalty_factor overlong_penalty_factor",
        "Use {trainer.ppo.overlong_penalty}.",
    ),
    Equivalent(
        "overlong_buffer*.enable overlong_buffer*.len overlong_buffer_len soft_punish_cache",
        "Use {trainer.ppo.overlong_buffer}: a number of tokens turns the penalty on.",
    ),
    Equivalent("max_num_gen_batches", "Use {trainer.ppo.dynamic_sampling_max_batches}."),
    Equivalent(
        "filter_groups filter_groups.*",
        "Use {trainer.ppo.dynamic_sampling}, which always compares the total reward before shaping.",
    ),
    NoEquivalent("use_pf_ppo pf_ppo.* multi_objective_aggregation", "No built-in estimator has this option."),
]

_BATCHES: list[PeerKeyRule] = [
    Equivalent("train_batch_size batch_size", "Use {model.global_batch_size}.", roles=("rm", "critic")),
    Equivalent(
        "batch_size",
        "Use {model.forward_micro_batch_size} for a model, or {reward_function_batch_size} for a function.",
        roles=("reward",),
    ),
    Equivalent("train_batch_size", "Use {model.ppo.num_rollout_samples}. " + _COUNTS_ROLLOUTS),
    Equivalent("gen_batch_size", "Use {trainer.ppo.dynamic_sampling}, which generates until the batch is full."),
    Equivalent("ppo_mini_batch_size", "Use {model.global_batch_size}. " + _COUNTS_ROLLOUTS),
    Equivalent("generation_batch_size", "Use {model.ppo.num_rollout_samples}."),
    Equivalent(
        "batch_size mini_batch_size num_mini_batches steps_per_generation",
        "Use {model.ppo.num_rollout_samples} for the rollouts of a step, and {model.global_batch_size} for those of "
        "each optimizer step in it.",
    ),
    Equivalent("n num_generations n_samples_per_prompt rloo_k group_size", "Use {model.ppo.num_rollouts_per_prompt}."),
    Equivalent(
        "per_device_train_batch_size gradient_accumulation_steps",
        "Use {model.global_batch_size}, which is per_device_train_batch_size times gradient_accumulation_steps times "
        "the number of devices. {model.micro_batch_size} only limits memory.",
    ),
    NoEquivalent("rollout.log_prob_*", "The old log-probs are computed in the training micro-batches."),
    Equivalent(
        "ppo_micro_batch_size* micro_batch_size_per_gpu",
        "Use {model.micro_batch_size|model.forward_micro_batch_size}, which is per GPU.",
    ),
    Equivalent(
        "per_device_eval_batch_size forward_micro_batch_size_per_gpu local_rollout_forward_batch_size",
        "Use {model.ppo.forward_micro_batch_size|model.forward_micro_batch_size}.",
    ),
    Equivalent(
        "use_dynamic_bsz *max_token_len_per_gpu",
        "Use {model.max_tokens_per_pass}. Micro-batches are filled up to that many tokens by default.",
    ),
    Equivalent("max_num_seqs", "Use {model.ppo.rollout_micro_batch_size}."),
    Equivalent("val_batch_size", "Use {model.ppo.val_rollout_micro_batch_size}."),
    Equivalent("val_max_samples", "Use {model.ppo.num_val_samples}."),
    Equivalent("ppo_epochs num_ppo_epochs num_iterations", "Use {trainer.ppo.num_inner_epochs}."),
    Equivalent("total_epochs num_train_epochs", "Use {trainer.ppo.max_epochs|trainer.rm.max_epochs}."),
    Equivalent("total_training_steps", "Use {actor:trainer.ppo.max_steps|trainer.rm.max_steps}."),
    Equivalent(
        "max_steps",
        "Use {trainer.ppo.max_steps}. It counts batches of rollouts, and TRL's counts optimizer steps.",
        roles=("actor",),
    ),
    Equivalent("total_episodes", "Use {actor:trainer.ppo.max_steps}: divide by {model.ppo.num_rollout_samples}."),
]

_OPTIMIZER: list[PeerKeyRule] = [
    Equivalent(
        "learning_rate lr",
        "Use {model.optim.lr}. By default it warms up, then follows a cosine: see {model.optim.sched.name}.",
    ),
    Equivalent(
        "lr_scheduler_type warmup_style lr_decay_style",
        "Use {model.optim.sched.name}: Constant, CosineAnnealing, or WarmupAnnealing for linear. To decay to 0, set "
        "{model.optim.sched.min_lr}=0.",
    ),
    Equivalent(
        "lr_warmup_steps",
        "Use {model.optim.sched.warmup_steps}. It counts optimizer steps, and verl's counts batches of rollouts.",
    ),
    Equivalent(
        "lr_warmup_steps_ratio warmup_ratio",
        "Use {model.optim.sched.warmup_steps}, which is a number of optimizer steps and not a share.",
    ),
    Equivalent("min_lr_ratio", "Use {model.optim.sched.min_lr}, which is a learning rate and not a share."),
    Equivalent(
        "max_grad_norm grad_clip clip_grad", "Use {trainer.ppo.gradient_clip_val|trainer.rm.gradient_clip_val}."
    ),
    Equivalent("optim optimizer", "Use {model.optim.name}: adamw or sgd."),
]

_GENERATION_AND_DATA: list[PeerKeyRule] = [
    Equivalent(
        "max_response_length max_completion_length response_length max_new_tokens max_resp_len",
        "Use {model.ppo.length_params.max_length}.",
    ),
    Equivalent("min_new_tokens", "Use {model.ppo.length_params.min_length}."),
    Equivalent(
        "max_prompt_length prompt_length",
        "Use {model.encoder_seq_length}, which limits the prompt plus the response: add the two.",
    ),
    Equivalent("max_model_len vllm_max_model_length max_seq_length", "Use {model.encoder_seq_length}."),
    Equivalent("max_length", "Use {model.encoder_seq_length}.", roles=("rm", "critic", "reward")),
    Equivalent(
        "max_length",
        "Use {model.ppo.length_params.max_length} for the response, or {model.encoder_seq_length} for the prompt plus "
        "the response.",
    ),
    NoEquivalent("filter_overlong_prompts* truncation", "A prompt that is too long is always skipped, never cut."),
    Equivalent("do_sample", "Use {model.ppo.sampling_params.use_greedy}, with the opposite value."),
    Equivalent("top_k", "Use {model.ppo.sampling_params.top_k}. For no limit it is 0, and not -1."),
    Equivalent("stop stop_strings stop_token stop_token_id", "Use {model.ppo.sampling_params.end_strings}, as text."),
    NoEquivalent("min_p ignore_eos", "Sampling has no such option."),
    Equivalent(
        "rollout.tensor_model_parallel_size vllm_tensor_parallel_size",
        "Use {generator:tensor_parallel_size} with vLLM, or {model.ppo.generation_tensor_parallel_size} without it.",
    ),
    Equivalent("use_vllm rollout.name", "Use {model.ppo.generation.engine}, which is builtin or vllm."),
    Equivalent("vllm_server_base_url vllm_server_host vllm_server_port", "Use {model.ppo.generation.urls}."),
    Equivalent("vllm_mode vllm_enable_sleep_mode free_cache_engine hybrid_engine", "Use {generator:shares_gpus}."),
    Equivalent("rollout.dtype", "Use {generator:trainer.precision}."),
    Equivalent("rollout.data_parallel_size vllm_data_parallel_size", "Use {generator:trainer.devices}."),
    Equivalent("staleness_threshold max_async_level", "Use {model.ppo.buffer.steps_ahead}."),
    Equivalent(
        "gpu_memory_utilization vllm_gpu_memory_utilization",
        "Give vLLM's own flag in {generator:args}. On GPUs that it shares with the actor, that flag sets no size: give "
        "--kv-cache-memory-bytes.",
    ),
    Equivalent(
        "vllm_* rollout.*_parallel_size enforce_eager enable_chunked_prefill enable_prefix_caching "
        "max_num_batched_tokens",
        "Give vLLM's own flag in {generator:args}.",
    ),
    NoEquivalent(
        "rollout.mode load_format layered_summon multi_stage_wake_up cache_implementation use_transformers_*",
        "The generation engine sets that itself.",
    ),
    Equivalent("train_files train_dataset dataset_name", "Use {model.data.data_prefix.train}."),
    Equivalent("val_files eval_dataset", "Use {model.data.data_prefix.validation}."),
    Equivalent("apply_chat_template_kwargs*", "Use {model.data.chat_template_kwargs}."),
    Equivalent("chat_template_path custom_chat_template", "Use {model.data.chat_template}, with a Jinja file."),
    NoEquivalent("train_max_samples", "Every training prompt is used."),
    NoEquivalent(
        "actor_rollout_ref.actor.shuffle critic.shuffle",
        "The first PPO epoch takes a step's rollouts in order, and later ones shuffle them.",
    ),
    NoEquivalent("shuffle shuffle_dataset", "The training data is always shuffled."),
    Equivalent("data_seed", "Use {model.seed}, which orders the data too."),
    NoEquivalent("dataloader_num_workers dataset_num_proc", "There are no data-loading workers."),
    NoEquivalent("return_raw_chat remove_unused_columns", "A reward function always gets the whole record."),
    NoEquivalent("image_key video_key", "Prompts are text only."),
]

_MODELS_AND_REWARDS: list[PeerKeyRule] = [
    Equivalent("reward_model_path reward_model.enable", "Use {rm_model_file}."),
    Equivalent("model model.path model_name_or_path sft_model_path", f"Use {_MODEL}."),
    Equivalent("custom_reward_function.reward_kwargs*", "Use {reward_function_kwargs}."),
    Equivalent("custom_reward_function*", "Use {reward_function}=FILE.py:NAME. A function of verl's runs unchanged."),
    Equivalent(
        "reward_funcs reward_weights",
        "Use {reward_functions}, which gives each name a function and a weight. A function of TRL's runs unchanged.",
    ),
    Equivalent("reward_model.num_workers", "Use {reward_function_workers}."),
    NoEquivalent("reward_fn_key", "No column chooses a scorer. A function of verl's gets the column data_source."),
    NoEquivalent("reward_processing_classes", "A reward model uses the tokenizer in its own folder."),
    NoEquivalent("reward_manager* use_reward_loop launch_reward_fn_async", "There are no reward managers."),
    Equivalent("use_peft peft_config", f"Use {_LORA}."),
    Equivalent("lora_rank lora_r r lora.rank", "Use {model.peft.lora_tuning.adapter_dim}, with " + _LORA + "."),
    Equivalent("lora_alpha lora.alpha", "Use {model.peft.lora_tuning.alpha}."),
    Equivalent(
        "lora_target_modules target_modules", "Use {model.peft.lora_tuning.target_modules}: all-linear is [all]."
    ),
    Equivalent("layers_to_transform", "Use {model.peft.lora_tuning.layer_selection}. It counts from 1, and not 0."),
    NoEquivalent("lora_dropout lora.dropout disable_dropout", "Dropout is always off."),
    NoEquivalent(
        "use_rslora use_dora *modules_to_save *target_parameters *task_type exclude_modules",
        "LoRA has no such option.",
    ),
    NoEquivalent("lora_adapter_path", "Training starts from new adapters, so merge that one into the model first."),
    NoEquivalent("load_in_4bit load_in_8bit bnb_* use_bnb_nested_quant", "Quantized models cannot be trained."),
    NoEquivalent("trust_remote_code", "A model's own code is never run."),
]

_HARDWARE: list[PeerKeyRule] = [
    Equivalent("n_gpus_per_node num_processes", "Use {trainer.devices}. Each role has its own."),
    Equivalent("nnodes", "Use {trainer.num_nodes}. Each role has its own."),
    Equivalent("device use_cpu", "Use {trainer.accelerator} for cpu or gpu, and {trainer.devices} for how many."),
    Equivalent("bf16 fp16 dtype torch_dtype model_dtype", "Use {trainer.precision}: 32 or bf16. There is no fp16."),
    Equivalent("strategy fsdp deepspeed", "Use {model.backend}: hf (FSDP2) or megatron. There is no DeepSpeed."),
    Equivalent(
        "gradient_checkpointing enable_gradient_checkpointing activation_checkpointing",
        "Use {model.activations_checkpoint_granularity}: full for true, and null for false.",
    ),
    Equivalent("ulysses_sequence_parallel_size", "Use {model.context_parallel_size}, on the megatron back end."),
    Equivalent("optimizer_offload", "Use {model.ppo.offload_adam_states|model.offload_adam_states}."),
    NoEquivalent(
        "param_offload grad_offload *activation_offload* offload_policy",
        "Only the optimizer's state can be offloaded.",
    ),
    Equivalent("expert_parallel_size", "Use {model.expert_model_parallel_size}, on the megatron back end."),
    Equivalent("router_replay enable_rollout_routing_replay", "Use {model.ppo.replay_routing}."),
    Equivalent("router_aux_loss_coef", "Use {model.moe_aux_loss_coeff}."),
    NoEquivalent(
        "expert_tensor_parallel_size virtual_pipeline_model_parallel_size fsdp_size",
        "There is no such parallel layout.",
    ),
    NoEquivalent(
        "use_remove_padding use_fused_kernels use_liger* *torch_compile attn_implementation balance_batch "
        "pad_to_multiple_of entropy_checkpointing entropy_from_logits_with_chunking",
        "Packing and kernels are chosen automatically.",
    ),
    NoEquivalent(
        "use_mbridge vanilla_mbridge use_dist_checkpointing dist_checkpointing_path use_shm",
        "Both back ends read Hugging Face models directly.",
    ),
    NoEquivalent("ray_kwargs.* ray_init.* use_legacy_worker_impl", "There is no Ray."),
]

_OUTPUTS: list[PeerKeyRule] = [
    Equivalent("output_dir default_local_dir run_dir", "Use {run_dir|exp_manager.explicit_log_dir}."),
    Equivalent(
        "save_freq save_steps save_strategy",
        "Use {trainer.ppo.save_interval|trainer.rm.save_interval}, in steps. 0 turns it off.",
    ),
    Equivalent(
        "test_freq eval_steps eval_strategy",
        "Use {trainer.ppo.val_check_interval|trainer.rm.val_check_interval}, in steps. 0 turns it off.",
    ),
    NoEquivalent("val_before_train eval_on_start", "With validation on, the actor always validates at the start."),
    Equivalent(
        "save_total_limit max_actor_ckpt_to_keep",
        "The newest two checkpoints are always kept. {exp_manager.checkpoint_callback_params.save_top_k} also keeps "
        "the weights of the best steps.",
        roles=("actor",),
    ),
    NoEquivalent("save_total_limit max_*ckpt_to_keep", "The newest two checkpoints are always kept."),
    Equivalent(
        "resume_mode resume_from_path resume_from_checkpoint",
        "Give the earlier run's {run_dir|exp_manager.explicit_log_dir}. A run resumes from there by default. "
        "To start a new run from it, use {actor:exp_manager.resume_from_checkpoint}.",
    ),
    Equivalent(
        "logger report_to",
        "Use {exp_manager.create_wandb_logger}=true for wandb. The console and the metrics file are always on.",
    ),
    Equivalent(
        "project_name experiment_name run_name",
        "Use {exp_manager.wandb_logger_kwargs}, whose project and name go to wandb.",
    ),
    NoEquivalent(
        "logging_steps log_completions num_completions_to_print log_val_generations rollout_data_dir "
        "validation_data_dir overlong_buffer*.log",
        "Every step's metrics and rollouts are saved in the run's folder.",
    ),
    NoEquivalent("push_to_hub hub_model_id default_hdfs_dir", "Models are saved only in the run's folder."),
]

KEY_RULES = [
    *_OTHER_SUBJECTS,
    *_LOSSES,
    *_ADVANTAGES,
    *_BATCHES,
    *_OPTIMIZER,
    *_GENERATION_AND_DATA,
    *_MODELS_AND_REWARDS,
    *_HARDWARE,
    *_OUTPUTS,
]


@dataclass(frozen=True)
class PeerValue:
    """Values that one of our keys refuses, and that mean something in verl, TRL or OpenRLHF."""

    key: str
    values: str  # separated by spaces, in lower case
    advice: str


_ESTIMATOR = "trainer.ppo.advantage_estimator"
_LOSS = "model.ppo.policy_loss"
_AGGREGATION = "model.ppo.loss_aggregation"

VALUE_RULES = [
    PeerValue(_ESTIMATOR, "reinforce++ reinforce reinforce_pp reinforce-plus-plus", "Use reinforce_plus_plus."),
    PeerValue(_ESTIMATOR, "ppo", "Use gae."),
    PeerValue(_ESTIMATOR, "group_norm grpo_vectorized", "Use grpo."),
    PeerValue(_ESTIMATOR, "rloo_vectorized", "Use rloo."),
    PeerValue(
        _ESTIMATOR,
        "dr_grpo drgrpo dr.grpo",
        "Use grpo with {trainer.ppo.scale_group_advantages}=false, or recipe=dr_grpo for its loss too.",
    ),
    PeerValue(
        _ESTIMATOR,
        "reinforce_plus_plus_baseline reinforce_baseline",
        "Use grpo with {trainer.ppo.scale_group_advantages}=false and {trainer.ppo.normalize_advantages}=true.",
    ),
    *(PeerValue(_ESTIMATOR, name, f"Use recipe={name}.") for name in ("dapo", "gspo", "cispo", "vapo", "distillation")),
    PeerValue(_LOSS, "vanilla ppo_clip clip", "Use ppo."),
    PeerValue(_LOSS, "grpo", "Use ppo with {model.ppo.loss_aggregation}=sequence_mean, or all of recipe=grpo."),
    PeerValue(_LOSS, "dapo bnpo", "Use ppo with {model.ppo.loss_aggregation}=token_mean, or all of recipe=dapo."),
    PeerValue(_LOSS, "dr_grpo", "Use ppo with {model.ppo.loss_aggregation}=constant, or all of recipe=dr_grpo."),
    PeerValue(_LOSS, "vapo", "Use recipe=vapo."),
    PeerValue(_AGGREGATION, "token-mean token dapo bnpo", "Use token_mean."),
    PeerValue(_AGGREGATION, "seq-mean-token-mean sequence-mean seq_mean sequence grpo", "Use sequence_mean."),
    PeerValue(_AGGREGATION, "dr_grpo", "Use constant."),
    PeerValue(
        _AGGREGATION,
        "seq-mean-token-sum seq-mean-token-sum-norm",
        "Use constant. It differs by a fixed factor: it divides by the number of responses times "
        "{model.ppo.length_params.max_length}.",
    ),
    PeerValue("model.ppo.kl_estimator", "kl", "Use k1."),
    PeerValue("model.ppo.kl_estimator", "mse", "Use k2."),
    PeerValue("model.ppo.kl_estimator", "low_var_kl", "Use k3."),
    PeerValue("model.ppo.importance_correction", "token token_truncate tis", "Use truncate."),
    PeerValue("model.ppo.importance_correction", "token_mask", "Use mask."),
    PeerValue("model.ppo.sampling_params.top_k", "-1", "Use 0 for no limit."),
    PeerValue("trainer.ppo.scale_group_advantages", "group", "Use true."),
    PeerValue("trainer.ppo.scale_group_advantages", "none", "Use false."),
    PeerValue("trainer.ppo.save_interval", "-1", "Use 0 to turn it off."),
    PeerValue("trainer.ppo.val_check_interval", "-1", "Use 0 to turn it off."),
    PeerValue("trainer.precision", "bfloat16", "Use bf16."),
    PeerValue("trainer.precision", "fp32 float32", "Use 32."),
    PeerValue("model.backend", "fsdp fsdp2", "Use hf, which is FSDP2 on several ranks."),
    PeerValue("model.optim.name", "adamw_torch adamw_torch_fused", "Use adamw."),
    PeerValue("model.optim.sched.name", "cosine", "Use CosineAnnealing."),
    PeerValue("model.optim.sched.name", "linear", "Use WarmupAnnealing."),
    PeerValue("model.optim.sched.name", "constant_with_warmup", "Use Constant, with {model.optim.sched.warmup_steps}."),
    PeerValue("model.peft.lora_tuning.target_modules", "all-linear", "Use [all]."),
]


def find_peer_key_rule(role: str, key: str) -> PeerKeyRule | None:
    for rule in KEY_RULES:
        if isinstance(rule, Equivalent) and rule.roles is not None and role not in rule.roles:
            continue
        if any(fnmatchcase(f".{key}", f"*.{pattern}") for pattern in rule.patterns.split()):
            return rule
    return None


def find_peer_value(key: str, value: object) -> PeerValue | None:
    """`key` has no role's prefix."""
    if value is None:  # as text, it would match "none"
        return None
    return next((rule for rule in VALUE_RULES if rule.key == key and str(value).lower() in rule.values.split()), None)
