"""Keys that NeMo-Aligner's users know and that are not settings here. A key covers everything under it."""

from typing import Any

_TRAINED: dict[str, tuple[Any, ...]] = {
    "exp_manager.resume_from_checkpoint": (),
    "exp_manager.create_wandb_logger": (False,),
    "exp_manager.wandb_logger_kwargs": (),
    "model.peft.peft_scheme": ("none",),
    "model.peft.lora_tuning": (),
}

# Features that are not built. Each key is refused unless it is null or has one of the listed values, which describe
# what happens anyway.
NOT_BUILT: dict[str, dict[str, tuple[Any, ...]]] = {
    "reward": {},
    "critic": _TRAINED | {"model.use_avg_pool": (False,)},
    "actor": _TRAINED
    | {
        "trainer.ppo.advantage_estimator": ("gae",),
        "model.data.prompt_key": (),
    },
}

# Keys that steer parts of NeMo which do not exist here, and that change no result. They get one notice.
NO_MEANING = (
    "trainer.ppo.trt_llm",
    "model.mcore_gpt",
    "model.megatron_amp_O2",
    "model.reward_model_type",
    "model.activations_checkpoint_method",
    "model.optim.bucket_cap_mb",
    "model.optim.overlap_grad_sync",
    "model.optim.contiguous_grad_buffer",
    "model.data.data_impl",
    "model.data.splits_string",
    "model.data.skip_warmup",
    "model.data.num_workers",
    "model.data.data_prefix.test",
)
# The critic saves and stops when the actor tells it to, so these too mean nothing in its config.
ACTOR_GOVERNS = (
    "trainer.max_time",
    "exp_manager.max_time_per_run",
    "exp_manager.create_checkpoint_callback",
    "exp_manager.checkpoint_callback_params",
)
