"""How much memory and disk a role will need, from configs alone. memory.py has the terms that are added up here."""

import math

from aligner.backends.hf.generation_model import MAX_DECODE_ROWS
from aligner.check.memory import (
    FLOAT32_BYTES,
    GIB,
    GenerationMemory,
    ModelOnRank,
    ScoringMemory,
    TargetDevice,
    TrainingMemory,
    optimizer_moments,
)
from aligner.check.model_size import ModelDimensions, ParameterCounts
from aligner.check.workload import Workload
from aligner.config.actor import ActorConfig
from aligner.config.critic import CriticConfig
from aligner.config.dotted_keys import with_key
from aligner.config.generator import CPU_CACHE_BYTES, GeneratorConfig
from aligner.config.layout import layout_of
from aligner.config.reward import RewardConfig
from aligner.config.run import ModelRoleConfig, RoleConfig, runs_a_model
from aligner.models.model_files import ModelFiles
from aligner.storage.checkpoints import RESUMABLE_CHECKPOINTS_KEPT

_PYTHON_BYTES = 0.45 * GIB  # the interpreter with its libraries
_TRITON_BYTES = 0.2 * GIB  # on the host
_VLLM_BYTES = 2.0 * GIB  # on the host: the generator, and a replica's two processes
_CUDA_BYTES = 1.0 * GIB  # its context and workspaces
_CUDA_HOST_BYTES = 1.5 * GIB  # a guess at its libraries and NCCL's buffers, on the host
_TENSORS_IN_TRANSIT = 2  # while a rank loads or saves
_ALLOCATOR_FACTOR = 1.1  # the allocator holds more than the tensors use
_USABLE_SHARE = 0.9  # of a GPU, in advice that rests on this estimate


def rank_bytes(config: RoleConfig, files: ModelFiles | None, workload: Workload, device: TargetDevice) -> float:
    """The peak memory on the device of a role's busiest rank. `files` is None for a role with no model."""
    if isinstance(config, GeneratorConfig):
        return _generator_bytes(config, files, workload, device) if files else 0
    overhead = _process_overhead(config, device)
    if files is None:
        return overhead if device.is_cpu else 0
    return overhead + _ALLOCATOR_FACTOR * peak_tensor_bytes(config, files, workload, device)


def other_reference_bytes(config: ActorConfig, files: ModelFiles, device: TargetDevice) -> float:
    """What a reference that is another model than the policy adds to each of the actor's ranks."""
    without_adapters = with_key(config, "model.peft.peft_scheme", "none")
    return _ALLOCATOR_FACTOR * ModelOnRank(without_adapters, files, device).local_weight_bytes


def peak_tensor_bytes(config: ModelRoleConfig, files: ModelFiles, workload: Workload, device: TargetDevice) -> float:
    if isinstance(config, RewardConfig):
        scoring = ScoringMemory(config, files, workload, device)
        return scoring.weights + scoring.activations

    training = TrainingMemory(config, files, workload, device)
    while_training = _always_held(training) + training.moments + _backward_pass_peak(training)
    if isinstance(config, CriticConfig):
        return while_training
    return max(while_training, _tensor_bytes_while_generating(config, files, workload, device))


def host_bytes_per_node(config: RoleConfig, files: ModelFiles | None, workload: Workload, gpu: TargetDevice) -> float:
    """The peak host memory of a role whose ranks are on GPUs. It leaves out the system's cache of files."""
    ranks = config.trainer.devices
    if isinstance(config, GeneratorConfig):
        return ranks * (_VLLM_BYTES + _CUDA_HOST_BYTES) if files else 0
    triton = 0 if isinstance(config, ActorConfig) else _TRITON_BYTES
    if files is None:
        return triton  # a server that has only functions loads no torch
    return triton + ranks * (_PYTHON_BYTES + _CUDA_HOST_BYTES + peak_host_tensor_bytes(config, files, workload, gpu))


def peak_host_tensor_bytes(config: ModelRoleConfig, files: ModelFiles, workload: Workload, gpu: TargetDevice) -> float:
    """Of one rank on a GPU."""
    model = ModelOnRank(config, files, gpu)
    in_transit = _TENSORS_IN_TRANSIT * FLOAT32_BYTES * model.parameters.largest
    if files.adapters:  # peft merges them into a whole model
        in_transit = FLOAT32_BYTES * model.parameters.total
    if isinstance(config, RewardConfig):
        return in_transit
    training = TrainingMemory(config, files, workload, gpu)
    if isinstance(config, CriticConfig) and config.trainer.ppo.undo_failed_updates:
        snapshot = training.weights + training.optimizer_state
        return snapshot + max(in_transit, training.moments * config.model.offload_adam_states)
    offloads = (config.model.ppo if isinstance(config, ActorConfig) else config.model).offload_adam_states
    return in_transit + training.moments * offloads


def rows_that_could_decode(config: ActorConfig, files: ModelFiles, workload: Workload, gpu: TargetDevice) -> int:
    """How many of a replica's rows the KV cache could hold, if the actor has the whole GPU."""
    generation = GenerationMemory(config, files, workload, gpu)
    without_cache = _tensor_bytes_while_generating(config, files, workload, gpu) - generation.kv_cache
    room = _USABLE_SHARE * (gpu.memory - _CUDA_BYTES) / _ALLOCATOR_FACTOR - without_cache
    return min(generation.rows_per_replica, MAX_DECODE_ROWS, int(room // generation.row_bytes))


def _always_held(training: TrainingMemory) -> float:
    float32_copy = training.optimizer_state - training.moments
    return training.weights + training.gradient_buffer + training.frozen_copy + float32_copy


def _tensor_bytes_while_generating(
    config: ActorConfig, files: ModelFiles, workload: Workload, device: TargetDevice
) -> float:
    training = TrainingMemory(config, files, workload, device)
    generation = GenerationMemory(config, files, workload, device)
    is_offloaded = config.model.ppo.offload_adam_states and not device.is_cpu
    for_generation = 0 if config.uses_vllm else generation.generation_copy + generation.kv_cache
    return _always_held(training) + (0 if is_offloaded else training.moments) + for_generation


def _generator_bytes(config: GeneratorConfig, files: ModelFiles, workload: Workload, device: TargetDevice) -> float:
    """On a GPU, vLLM takes all that it may. This is the least that it needs, with a cache for one sequence."""
    precision = config.trainer.precision
    value_bytes = 2 if "bf16" in precision or (precision == "auto" and not device.is_cpu) else FLOAT32_BYTES
    weights = value_bytes * ParameterCounts.of(config, files).total / config.tensor_parallel_size
    if device.is_cpu:
        return _VLLM_BYTES + weights + CPU_CACHE_BYTES
    dimensions = ModelDimensions.of(files)
    cache = 2 * value_bytes * dimensions.key_width * dimensions.layers * workload.max_sequence_length
    return _CUDA_BYTES + weights + cache / config.tensor_parallel_size


def _backward_pass_peak(training: TrainingMemory) -> float:
    saved = training.activations + training.logits
    if training.accumulates_gradients:
        return training.gradients + saved
    # With one micro-batch, activations are freed as the gradients appear, so the two overlap only in part.
    return max(training.gradients, saved) + training.gradients / 4


def _process_overhead(config: RoleConfig, device: TargetDevice) -> float:
    if not device.is_cpu:
        return _CUDA_BYTES
    if isinstance(config, ActorConfig):
        return _PYTHON_BYTES
    python = _PYTHON_BYTES if runs_a_model(config) else 0
    return python + _TRITON_BYTES / layout_of(config).ranks  # a server's ranks share one Triton


def disk_bytes(config: ActorConfig | CriticConfig, files: ModelFiles, actor: ActorConfig, workload: Workload) -> int:
    """The most that a role's final model and checkpoints take. The actor's settings decide when both roles save."""
    parameters = ParameterCounts.of(config, files)
    final_model = FLOAT32_BYTES * parameters.total
    checkpoint_weights = FLOAT32_BYTES * parameters.saved
    optimizer_state = optimizer_moments(config) * FLOAT32_BYTES * parameters.trainable
    if layout_of(config).backend == "megatron":  # its optimizer stores the float32 weights again
        optimizer_state += checkpoint_weights
    resumable, weights_only = _checkpoints_on_disk(actor, workload.steps)
    checkpoints = resumable * (checkpoint_weights + optimizer_state) + weights_only * checkpoint_weights
    return final_model + checkpoints + _versions_sent_as_files(config) * checkpoint_weights


def _versions_sent_as_files(config: ActorConfig | CriticConfig) -> int:
    """The most versions of the weights that wait for vLLM in the role's folder at one time."""
    if not (isinstance(config, ActorConfig) and config.uses_vllm):
        return 0
    generation = config.model.ppo.generation
    in_own_folder = generation.weight_transfer == "files" and generation.weights_dir is None
    return config.model.ppo.buffer.steps_ahead + 1 if in_own_folder else 0


def _checkpoints_on_disk(actor: ActorConfig, steps: int) -> tuple[int, int]:
    """The most resumable checkpoints that exist at once, and the most that keep only a best step's weights."""
    schedule = actor.trainer.ppo
    if not (schedule.save_interval and actor.exp_manager.create_checkpoint_callback):
        return 0, 0
    saves = math.ceil(steps / schedule.save_interval)
    resumable = min(saves, RESUMABLE_CHECKPOINTS_KEPT + 1)  # the oldest is deleted only once a new one is written

    validations = math.ceil(steps / schedule.val_check_interval) if schedule.val_check_interval else 0
    other_validated_steps = max(0, validations - min(saves, RESUMABLE_CHECKPOINTS_KEPT))
    top_k = actor.exp_manager.checkpoint_callback_params.save_top_k
    weights_only = other_validated_steps if top_k < 0 else min(top_k, other_validated_steps)
    return resumable, weights_only
