"""The terms of the memory estimate, each in bytes on a role's busiest rank. docs/sizing.md has them in a table."""

import math
from dataclasses import dataclass

from aligner.backends.chunks import LOGITS_AT_ONCE
from aligner.backends.hf.generation_model import MAX_DECODE_ROWS, cache_row_bytes
from aligner.check.model_size import ModelDimensions, ParameterCounts
from aligner.check.workload import Workload
from aligner.config.actor import ActorConfig
from aligner.config.critic import CriticConfig
from aligner.config.layout import layout_of
from aligner.config.reward import RewardConfig
from aligner.config.run import ModelRoleConfig
from aligner.distributed.device import CPU_CACHE_BYTES, MICRO_BATCH_TOKENS
from aligner.models.model_files import ModelFiles
from aligner.models.parallelism import layout_for

GIB = 2**30
FLOAT32_BYTES = 4
_BF16_BYTES = 2
_LOGITS_COPIES = 4  # the logits, their log-softmax, and a gradient of each


@dataclass(frozen=True)
class TargetDevice:
    kind: str  # cpu or cuda
    memory: float = 80 * GIB  # of a GPU; it limits the KV cache

    @property
    def is_cpu(self) -> bool:
        return self.kind == "cpu"


def optimizer_moments(config: ActorConfig | CriticConfig) -> int:
    """How many float32 numbers the optimizer keeps for each parameter."""
    return 0 if config.model.optim.name == "sgd" else 2


class ModelOnRank:
    """The sizes that scoring, training and generation all start from."""

    def __init__(self, config: ModelRoleConfig, files: ModelFiles, device: TargetDevice) -> None:
        self._files = files
        self.device = device
        self.layout = layout_for(files, layout_of(config))
        self.parameters = ParameterCounts.of(config, files)
        self.dimensions = ModelDimensions.of(files)
        precision = config.trainer.precision
        self.bf16 = "bf16" in precision or (precision == "auto" and not device.is_cpu)
        self.max_micro_batch_tokens = config.model.max_tokens_per_pass or MICRO_BATCH_TOKENS[device.kind]

    @property
    def on_megatron(self) -> bool:
        return self.layout.backend == "megatron"

    @property
    def dtype_bytes(self) -> int:
        """The size of one number in the compute dtype."""
        return _BF16_BYTES if self.bf16 else FLOAT32_BYTES

    @property
    def local_parameters(self) -> float:
        """How many of the model's parameters this rank holds."""
        if not self.on_megatron:
            return self.parameters.total / self.layout.ranks
        # Pipeline stages share out the layers. The first also has the embedding, and the last has the LM head.
        embedding = self.dimensions.vocab_size * self.dimensions.width
        in_layers = (
            self.parameters.total - self.parameters.in_experts - self.embedding_and_head
        ) / self.layout.pipeline
        outside_layers = self.embedding_and_head if self.layout.pipeline == 1 else embedding
        return (in_layers + outside_layers) / self.layout.tensor + self.local_expert_parameters

    @property
    def local_expert_parameters(self) -> float:
        """On Megatron, how many of those belong to experts. Tensor parallelism does not split them."""
        return self.parameters.in_experts / (self.layout.pipeline * self.layout.expert)

    @property
    def embedding_and_head(self) -> int:
        """How many parameters the two have."""
        is_tied = getattr(self._files.config, "tie_word_embeddings", False)
        copies = 2 if self._files.purpose == "policy" and not is_tied else 1
        return copies * self.dimensions.vocab_size * self.dimensions.width

    @property
    def local_weight_bytes(self) -> float:
        """This rank's part of the weights, in the compute dtype."""
        return self.dtype_bytes * self.local_parameters

    @property
    def sequence_shards(self) -> int:
        """Among how many ranks the activations between attention and the MLP are split."""
        return self.layout.tensor if self.layout.sequence_parallel else 1

    @property
    def layer_activation_bytes(self) -> float:
        """One layer's activations for one token. Tensor parallelism splits those inside attention and the MLP."""
        dimensions = self.dimensions
        replicated = 4 * dimensions.width / self.sequence_shards
        split = 3 * dimensions.width + 2 * dimensions.key_width + 4 * dimensions.mlp_width
        return self.dtype_bytes * (replicated + split / self.layout.tensor)


class ScoringMemory:
    """A reward model. It runs no backward pass, so it holds the activations of one layer at a time."""

    def __init__(self, config: RewardConfig, files: ModelFiles, workload: Workload, device: TargetDevice) -> None:
        self._model = ModelOnRank(config, files, device)
        self._workload = workload

    @property
    def weights(self) -> float:
        return self._model.local_weight_bytes

    @property
    def activations(self) -> float:
        step_tokens = self._workload.rollouts_per_step * self._workload.mean_sequence_length
        return min(self._model.max_micro_batch_tokens, step_tokens) * self._model.layer_activation_bytes


class TrainingMemory:
    """The actor or the critic, during an optimizer step."""

    def __init__(
        self, config: ActorConfig | CriticConfig, files: ModelFiles, workload: Workload, device: TargetDevice
    ) -> None:
        self._config = config
        self._model = ModelOnRank(config, files, device)
        self._workload = workload

    @property
    def weights(self) -> float:
        """The hf back end trains float32 weights. Megatron's float32 weights count as optimizer state."""
        if self._config.model.peft.lora:
            return FLOAT32_BYTES * self._held_trainable + self._model.local_weight_bytes
        if self._model.on_megatron:
            return self._model.local_weight_bytes
        return FLOAT32_BYTES * self._model.local_parameters

    @property
    def frozen_copy(self) -> float:
        """The actor's reference copy, which LoRA does not need, or a combined critic's reward model."""
        if isinstance(self._config, ActorConfig):
            reference = self._config.model.ppo.reference
            has_copy = reference.enabled and reference.restore_from_path is None and not self._config.model.peft.lora
            if has_copy and self._model.layout.ranks == 1 and not self._model.on_megatron:
                # It then keeps these in float32, as the policy does.
                unrounded = self._model.embedding_and_head + self._model.parameters.in_experts
                extra_bytes = (FLOAT32_BYTES - self._model.dtype_bytes) * unrounded
                return self._model.local_weight_bytes + extra_bytes
        else:
            has_copy = self._config.trainer.ppo.combine_rm_and_critic_server
        return self._model.local_weight_bytes if has_copy else 0

    @property
    def gradient_buffer(self) -> float:
        """The float32 gradients that are never freed: Megatron's, and those of a single CPU rank."""
        model = self._model
        is_kept = model.on_megatron or (model.device.is_cpu and model.layout.ranks == 1)
        return FLOAT32_BYTES * self._held_trainable if is_kept else 0

    @property
    def gradients(self) -> float:
        """What the hf back end frees after each step: other gradients and, on one rank, autocast's bf16 weights."""
        model = self._model
        if model.on_megatron:
            return 0
        autocast_copies = _BF16_BYTES * self._local_trainable if model.bf16 and model.layout.ranks == 1 else 0
        return FLOAT32_BYTES * self._local_trainable - self.gradient_buffer + autocast_copies

    @property
    def optimizer_state(self) -> float:
        """Adam's moments and, on Megatron in bf16, the float32 weights. Both back ends shard it over all the ranks."""
        has_float32_copy = self._model.on_megatron and self._model.bf16 and not self._config.model.peft.lora
        return self.moments + has_float32_copy * FLOAT32_BYTES * self._local_trainable

    @property
    def moments(self) -> float:
        """The part of the optimizer's state that can be offloaded."""
        return FLOAT32_BYTES * optimizer_moments(self._config) * self._local_trainable

    @property
    def activations(self) -> float:
        """What the layers save for the backward pass."""
        model = self._model
        layers = model.dimensions.layers
        stages = model.layout.pipeline
        if self._config.model.activations_checkpoint_granularity:
            layer_inputs = layers * model.dimensions.width * model.dtype_bytes / model.sequence_shards
            recomputed = 2 * stages * model.layer_activation_bytes  # one layer at a time, with its gradients
            per_token = layer_inputs + recomputed
        else:
            per_token = layers * model.layer_activation_bytes
        # A pipeline stage has only its share of the layers, but up to one micro-batch per stage is in flight.
        share_in_flight = min(1, self._replica_rows / self._micro_batch_rows / stages)
        return self._micro_batch_tokens * per_token * share_in_flight

    @property
    def logits(self) -> float:
        """The policy's float32 logits at the response's positions. They are made a chunk at a time."""
        if not isinstance(self._config, ActorConfig):
            return 0
        positions = self._micro_batch_tokens * self._workload.response_length / self._workload.mean_sequence_length
        count = positions * self._model.dimensions.vocab_size / self._model.layout.tensor
        return _LOGITS_COPIES * FLOAT32_BYTES * min(LOGITS_AT_ONCE, count)

    @property
    def accumulates_gradients(self) -> bool:
        """Whether a replica's share of the global batch takes more than one micro-batch."""
        return self._micro_batch_tokens < self._replica_rows * self._workload.mean_sequence_length

    @property
    def _held_trainable(self) -> float:
        """How many of the parameters on this rank train. On Megatron, tensor parallelism does not split an adapter."""
        model = self._model
        if not model.on_megatron:
            return model.parameters.trainable / model.layout.ranks
        if self._config.model.peft.lora:
            return model.parameters.trainable / model.layout.pipeline
        return model.local_parameters

    @property
    def _local_trainable(self) -> float:
        """How many parameters this rank's optimizer updates. megatron-core shards only Adam."""
        layout = self._model.layout
        if not (self._model.on_megatron and optimizer_moments(self._config)):
            return self._held_trainable
        experts = 0 if self._config.model.peft.lora else self._model.local_expert_parameters
        return (self._held_trainable - experts) / (layout.data * layout.context) + experts / layout.expert_copies

    @property
    def _replica_rows(self) -> int:
        """One data-parallel replica's share of the global batch."""
        global_rows = min(self._config.model.global_batch_size, self._workload.rollouts_per_step)
        return math.ceil(global_rows / self._model.layout.data)

    @property
    def _micro_batch_rows(self) -> int:
        if self._config.model.micro_batch_size:
            return self._config.model.micro_batch_size
        stages = self._model.layout.pipeline
        if stages > 1:  # two micro-batches per stage keep the pipeline busy
            return max(1, self._replica_rows // (2 * stages))
        return self._replica_rows

    @property
    def _micro_batch_tokens(self) -> float:
        """The tokens of the largest micro-batch on this rank. A row is never cut, even if it is over the limit."""
        context_ranks = self._model.layout.context
        rows = min(self._micro_batch_rows, self._replica_rows)
        tokens = rows * self._workload.mean_sequence_length / context_ranks
        longest_row = self._workload.max_sequence_length / context_ranks
        return max(longest_row, min(self._model.max_micro_batch_tokens, tokens))


class GenerationMemory:
    """What the actor adds while it generates."""

    def __init__(self, config: ActorConfig, files: ModelFiles, workload: Workload, device: TargetDevice) -> None:
        self._config = config
        self._model = ModelOnRank(config, files, device)
        self._workload = workload

    @property
    def generation_copy(self) -> float:
        """The copies of the weights that exist only for generation."""
        model = self._model
        copies = 0
        if model.layout.ranks > 1 or model.on_megatron:
            copies += 1  # a replica with a layout of its own
        elif model.bf16 and not self._config.model.peft.lora and not model.device.is_cpu:
            copies += 1  # the training model generates, and autocast keeps its weights in bf16 too
        if model.device.is_cpu:
            copies += 1  # the weights again, rearranged for the CPU's decoding kernels
        in_layers = (model.parameters.total - model.embedding_and_head) / model.layout.generation_tensor
        return copies * model.dtype_bytes * (in_layers + model.embedding_and_head)

    @property
    def kv_cache(self) -> float:
        """Between their turns, episodes keep their caches in a second room of the default size."""
        kept = min(self._default_cache_bytes, self.row_bytes * self.rows_per_replica)
        return self.row_bytes * self.rows_at_once + (kept if self._config.environment.is_set else 0)

    @property
    def _default_cache_bytes(self) -> float:
        device = self._model.device
        return CPU_CACHE_BYTES if device.is_cpu else device.memory / 8

    @property
    def row_bytes(self) -> float:
        """One row's part of the KV cache."""
        model = self._model
        key_width = max(1, model.dimensions.key_width * model.dimensions.layers)
        whole = cache_row_bytes(key_width, self._workload.max_sequence_length, model.device.kind, model.dtype_bytes)
        return whole / model.layout.generation_tensor

    @property
    def rows_per_replica(self) -> int:
        layout = self._model.layout
        return math.ceil(self._config.model.ppo.buffer.generate_samples * layout.generation_tensor / layout.ranks)

    @property
    def rows_at_once(self) -> int:
        by_default = max(1, min(MAX_DECODE_ROWS, int(self._default_cache_bytes // self.row_bytes)))
        return min(self._config.model.ppo.rollout_micro_batch_size or by_default, self.rows_per_replica)
