"""Checks that vLLM can generate for a policy, and with a generator's settings."""

import importlib.util
import logging

from aligner.config.actor import ActorConfig
from aligner.config.generator import GeneratorConfig
from aligner.config.layout import divisors
from aligner.data.training_prompts import PromptData
from aligner.distributed.device import uses_gpu
from aligner.errors import UserError
from aligner.generation.vllm.description import architecture_of, check_same_architecture
from aligner.models.length_effects import rope_switches
from aligner.models.model_files import ModelFiles

log = logging.getLogger(__name__)
_USE_BUILTIN = "Set model.ppo.generation.engine=builtin"
_SMALLEST_CPU_HEAD = 32


def check_policy_suits_vllm(actor: ActorConfig, policy: ModelFiles) -> None:
    if getattr(policy.config, "quantization_config", None):
        raise UserError(
            f"{policy.origin} is quantized, and vLLM could not load the trained weights into it. {_USE_BUILTIN}, or "
            "give the model that it was made from."
        )
    if actor.model.ppo.generation.weight_transfer == "nccl" and importlib.util.find_spec("nccl") is None:
        raise UserError("model.ppo.generation.weight_transfer=nccl needs nccl4py. Install aligner's extra `nccl`.")
    if switches := rope_switches(policy.config, policy.context_length):
        raise UserError(
            f"{policy.origin} has LongRoPE, whose factors vLLM picks by its own length limit, and the trainer by each "
            f"sequence's length. {_USE_BUILTIN}, or model.encoder_seq_length={switches[0]}."
        )
    if actor.model.ppo.buffer.steps_ahead and not actor.trainer.ppo.val_check_interval:
        log.warning(
            "With steps_ahead, only validation compares vLLM's log-probs with the trainer's, and it is off. Set "
            "trainer.ppo.val_check_interval, or a fault in vLLM's copy of the weights would go unnoticed."
        )


def check_generator_suits_policy(
    generator: GeneratorConfig, files: ModelFiles, policy: ModelFiles, data: PromptData | None
) -> None:
    check_same_architecture(architecture_of(files.base_config or files.config), policy, files.origin)
    limit = generator.model.encoder_seq_length
    if data and limit and limit < data.max_rollout_tokens:
        raise UserError(
            f"model.encoder_seq_length={limit} is less than the {data.max_rollout_tokens} tokens that a prompt with "
            "its response may have. Raise it."
        )


def check_tensor_parallel_size(generator: GeneratorConfig, files: ModelFiles) -> None:
    heads = getattr(files.config.get_text_config(), "num_attention_heads", None)
    if heads and heads % generator.tensor_parallel_size:
        raise UserError(
            f"tensor_parallel_size={generator.tensor_parallel_size} does not divide the {heads} attention heads of "
            f"{files.origin}. These would: {divisors(heads)}."
        )


def check_generator_device(generator: GeneratorConfig, files: ModelFiles) -> None:
    """Only where the generator is to run on this machine."""
    if uses_gpu(generator.trainer):
        return
    if generator.weight_transfer == "nccl":
        raise UserError("weight_transfer=nccl needs GPUs, and the generator would run on the CPU. Set it to files.")
    config = files.config.get_text_config()
    heads = getattr(config, "num_attention_heads", None)
    head_size = getattr(config, "head_dim", None) or (heads and config.hidden_size // heads)
    if head_size and head_size < _SMALLEST_CPU_HEAD:
        raise UserError(
            f"{files.origin} has attention heads of size {head_size}, and on a CPU vLLM needs {_SMALLEST_CPU_HEAD} or "
            "more. Use the built-in engine."
        )
