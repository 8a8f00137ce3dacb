"""The one table of NeMo-Aligner's keys that are not settings here, and what happens if a user gives one.

A key in the table covers every key under it. The first row that matches is used. If a role has a setting of the same
name, the table is not consulted.
"""

from dataclasses import dataclass

from aligner.config.dotted_keys import is_within


@dataclass(frozen=True)
class Ignored:
    """Keys that cannot change a result. Any value is accepted, with a warning."""

    keys: list[str]
    roles: list[str] | None = None  # None means every role


@dataclass(frozen=True)
class Duplicate:
    """Keys that repeat one of our settings. A value is accepted only if it is null or equal to that setting."""

    keys: list[str]
    of: list[str]  # the first of these settings that the role has
    roles: list[str] | None = None


@dataclass(frozen=True)
class Unsupported:
    """Keys for features that we lack. A value is accepted only if it is null or describes what happens anyway."""

    keys: list[str]
    accepted: tuple[object, ...] = ()
    advice: str = ""
    roles: list[str] | None = None


NemoKeyRule = Ignored | Duplicate | Unsupported

TABLE: list[NemoKeyRule] = [
    # Options of Lightning, Apex, Transformer Engine and TensorRT-LLM
    Ignored(
        [
            "trainer.logger",
            "trainer.enable_checkpointing",
            "trainer.use_distributed_sampler",
            "model.mcore_gpt",
            "model.megatron_amp_O2",
            "model.overwrite_base_config",
            "model.use_tp_pp_dp_mapping",
            "model.ub_tp_comm_overlap",
            "model.ub_tp_comm_overlap_cfg",
            "model.force_head_dtype",
            "model.activations_checkpoint_method",
            "model.activations_checkpoint_num_layers",
            "model.optim.bucket_cap_mb",
            "model.optim.overlap_grad_sync",
            "model.optim.contiguous_grad_buffer",
            "model.optim.overlap_param_sync",
            "model.optim.contiguous_param_buffer",
        ]
    ),
    Ignored(
        [
            "trainer.ppo.trt_llm",
            "trainer.ppo.trt_model_dir",
            "trainer.ppo.batch_iterator",
            "trainer.ppo.flask_server",
            "model.ppo.trt_llm",
            "model.enable_nge",
        ],
        roles=["actor"],
    ),
    # Padding, and facts that we read from the model or the data
    Ignored(
        [
            "trainer.ppo.rollout_batch_seq_length",
            "trainer.ppo.pad_sequence_length_to_multiple",
            "trainer.rm.val_random_sampler",
            "model.max_position_embeddings",
            "model.share_embeddings_and_output_weights",
            "model.output_sequence",
            "model.reward_model_type",
            "model.regression.load_rm_head_weights",
            "model.data.data_impl",
            "model.data.splits_string",
            "model.data.skip_warmup",
            "model.data.num_workers",
            "model.data.index_mapping_dir",
            "model.data.data_prefix.test",
        ]
    ),
    Ignored(["model.ppo.sampling_params.all_probs", "model.ppo.sampling_params.compute_logprob"], roles=["actor"]),
    # NeMo-Aligner's documented commands set these, though it does not read them either.
    Ignored(["model.forward_mbs"]),
    Ignored(["model.offload_adam_states", "model.ppo.combine_rm_and_critic_server"], roles=["actor"]),
    # The names and formats of NeMo-Aligner's output files
    Ignored(
        [
            "exp_manager.exp_dir",
            "exp_manager.name",
            "exp_manager.resume_ignore_no_checkpoint",
            "exp_manager.checkpoint_callback_params.always_save_nemo",
            "exp_manager.checkpoint_callback_params.save_nemo_on_train_end",
            "exp_manager.checkpoint_callback_params.filename",
            "exp_manager.checkpoint_callback_params.model_parallel_size",
        ]
    ),
    # A reward server does not train.
    Ignored(["model.global_batch_size", "model.activations_checkpoint_granularity"], roles=["reward"]),
    # A critic saves and stops when the actor asks, and the actor logs its metrics.
    Ignored(
        [
            "trainer.max_time",
            "trainer.max_epochs",
            "exp_manager.max_time_per_run",
            "exp_manager.create_checkpoint_callback",
            "exp_manager.checkpoint_callback_params",
            "exp_manager.create_wandb_logger",
            "exp_manager.wandb_logger_kwargs",
        ],
        roles=["critic"],
    ),
    # Reward training keeps its newest two checkpoints, and trains every attribute.
    Ignored(
        [
            "exp_manager.checkpoint_callback_params",
            "model.regression.merge_attributes",
            "model.regression.attribute_weights",
        ],
        roles=["rm"],
    ),
    # A reward model has no adapters.
    Ignored(["model.peft.lora_tuning"], roles=["reward", "rm"]),
    # NeMo-Aligner has these settings in two places.
    Duplicate(["trainer.max_steps"], of=["trainer.ppo.max_steps", "trainer.rm.max_steps"]),
    Duplicate(["trainer.max_epochs"], of=["trainer.ppo.max_epochs", "trainer.rm.max_epochs"]),
    Duplicate(["trainer.ppo.model_gbs"], of=["model.global_batch_size"], roles=["actor"]),
    Duplicate(["trainer.ppo.model_mbs"], of=["model.micro_batch_size"], roles=["actor"]),
    Duplicate(["model.precision"], of=["trainer.precision"]),
    Duplicate(["model.data.seq_length"], of=["model.encoder_seq_length"]),
    # Any other value of these would change the results.
    Unsupported(["exp_manager.resume_from_checkpoint"], advice="Only an actor and a critic can branch."),
    Unsupported(["exp_manager.checkpoint_callback_params.monitor"], accepted=("val_rewards", "val/reward")),
    Unsupported(["exp_manager.checkpoint_callback_params.mode"], accepted=("max",)),
    Unsupported(
        [
            "model.use_avg_pool",
            "model.data.append_eod",
            "model.data.eod_mask_loss",
            "model.data.reset_position_ids",
            "model.data.reset_attention_mask",
        ],
        accepted=(False,),
    ),
    Unsupported(["model.hidden_dropout", "model.attention_dropout", "model.ffn_dropout"], accepted=(0,)),
    Unsupported(["model.virtual_pipeline_model_parallel_size"]),
    Unsupported(["model.regression.loss_func"], accepted=("regression",), advice="For pairs, use binary_ranking."),
    Unsupported(["trainer.rm.train_random_sampler"], accepted=(True,), roles=["rm"]),
    Unsupported(["model.peft.peft_scheme"], accepted=("none",), advice="LoRA is for the actor and the critic."),
    Unsupported(["model.peft.restore_from_path", "model.peft.restore_from_ckpt"], advice="Merge that adapter first."),
    Unsupported(["model.peft.lora_tuning.adapter_dropout"], accepted=(0,)),
    Unsupported(["model.peft.lora_tuning.column_init_method"], accepted=("xavier",)),
    Unsupported(["model.peft.lora_tuning.row_init_method"], accepted=("zero",)),
    Unsupported(["model.peft.lora_tuning.weight_tying"], accepted=(False,)),
    Unsupported(["model.peft.lora_tuning.position_embedding_strategy"]),
]


def find_nemo_key_rule(role: str, key: str) -> NemoKeyRule | None:
    for rule in TABLE:
        applies_to_role = rule.roles is None or role in rule.roles
        if applies_to_role and any(is_within(key, name) for name in rule.keys):
            return rule
    return None
