"""How many ranks a role has, and how its model is laid out over them."""

import math
from dataclasses import dataclass

from aligner.config.actor import ActorConfig
from aligner.config.dotted_keys import with_key
from aligner.config.generator import GeneratorConfig
from aligner.config.reward_training import RewardTrainingConfig
from aligner.config.run import ModelRoleConfig, ProgramConfig, RoleConfig
from aligner.errors import UserError


@dataclass(frozen=True)
class Layout:
    """`tensor`, `pipeline`, `context`, `data` and `expert` are the sizes of those kinds of parallelism.

    Expert parallelism takes no ranks of its own. Each `expert` neighbours in a pipeline stage share out its experts.
    """

    backend: str = "hf"
    ranks: int = 1
    tensor: int = 1
    pipeline: int = 1
    context: int = 1
    sequence_parallel: bool = False
    generation_tensor: int = 1
    expert: int = 1

    @property
    def replicas(self) -> list[list[int]]:
        """The ranks of each data-parallel copy of the model. Ranks count tensor, context, data, then pipeline."""
        inner = self.tensor * self.context
        return [[rank for rank in range(self.ranks) if rank // inner % self.data == i] for i in range(self.data)]

    @property
    def generation_replicas(self) -> list[list[int]]:
        size = self.generation_tensor
        return [list(range(first, first + size)) for first in range(0, self.ranks, size)]

    def __str__(self) -> str:
        sizes = {"tensor": self.tensor, "pipeline": self.pipeline, "context": self.context, "data": self.data}
        sizes["expert"] = self.expert
        ways = "".join(f", {size}-way {name} parallel" for name, size in sizes.items() if size > 1)
        unit = "ranks" if self.ranks > 1 else "rank"
        return f"{self.backend} on {self.ranks} {unit}{ways}"

    @property
    def data(self) -> int:
        return self.ranks // (self.tensor * self.pipeline * self.context)

    @property
    def expert_copies(self) -> int:
        """How many ranks hold each expert."""
        return self.ranks // (self.pipeline * self.expert)


def divisors(*numbers: int) -> str:
    """The common divisors of `numbers`, as a list for a message."""
    common = math.gcd(*numbers)
    return ", ".join(str(n) for n in range(1, common + 1) if common % n == 0)


def layout_of(config: ProgramConfig, prefix: str = "") -> Layout:
    """Refuses a layout that is impossible whatever the model. In messages, every key is prefixed with `prefix`."""
    ranks = config.trainer.num_nodes * config.trainer.devices
    if isinstance(config, GeneratorConfig):
        return Layout("vllm", ranks, tensor=config.tensor_parallel_size)
    model = config.model
    sizes = _model_parallel_sizes(config)
    ranks_per_replica = math.prod(sizes)
    if ranks % ranks_per_replica:
        raise UserError(
            f"{prefix}model: tensor, pipeline and context parallel sizes {sizes} take {ranks_per_replica} ranks, and "
            f"there are {ranks}. Set {prefix}trainer.devices={ranks_per_replica}, or a multiple of it."
        )
    expert = model.expert_model_parallel_size
    stage_ranks = ranks // model.pipeline_model_parallel_size
    if stage_ranks % expert:
        raise UserError(
            f"{prefix}model.expert_model_parallel_size={expert} does not divide the number of ranks in a pipeline "
            f"stage, which is {stage_ranks}. These would: {divisors(stage_ranks)}. Or set {prefix}trainer.devices="
            f"{_fewest_ranks(config)}, or a multiple of it."
        )
    backend = _choose_backend(config, prefix, is_model_parallel=ranks_per_replica * expert > 1)
    generation_tensor = _generation_tensor_size(config)
    if ranks % generation_tensor:
        raise UserError(
            f"{prefix}model.ppo.generation_tensor_parallel_size={generation_tensor} does not divide {ranks} ranks. "
            f"These would: {divisors(ranks)}."
        )
    return Layout(
        backend=backend,
        ranks=ranks,
        tensor=model.tensor_model_parallel_size,
        pipeline=model.pipeline_model_parallel_size,
        context=model.context_parallel_size,
        sequence_parallel=model.sequence_parallel and model.tensor_model_parallel_size > 1,
        generation_tensor=generation_tensor,
        expert=expert,
    )


def with_fewest_ranks(config: RoleConfig) -> RoleConfig:
    """If the user chose no devices, give the role as many as its parallel sizes need."""
    trainer = config.trainer
    if (
        isinstance(config, GeneratorConfig)
        or trainer.num_nodes > 1
        or trainer.devices > 1
        or trainer.device_ids is not None
    ):
        return config
    return with_key(config, "trainer.devices", _fewest_ranks(config))


def _fewest_ranks(config: ModelRoleConfig | RewardTrainingConfig) -> int:
    for_experts = config.model.pipeline_model_parallel_size * config.model.expert_model_parallel_size
    return math.lcm(math.prod(_model_parallel_sizes(config)), for_experts, _generation_tensor_size(config))


def _choose_backend(config: ModelRoleConfig | RewardTrainingConfig, prefix: str, is_model_parallel: bool) -> str:
    backend = config.model.backend
    if backend == "auto":
        backend = "megatron" if is_model_parallel else "hf"
    if backend == "hf" and is_model_parallel:
        raise UserError(f"{prefix}model.backend=hf is data parallel only. Set it to megatron, or the sizes to 1.")
    return backend


def _model_parallel_sizes(config: ModelRoleConfig | RewardTrainingConfig) -> tuple[int, int, int]:
    model = config.model
    return model.tensor_model_parallel_size, model.pipeline_model_parallel_size, model.context_parallel_size


def _generation_tensor_size(config: ProgramConfig) -> int:
    return config.model.ppo.generation_tensor_parallel_size if isinstance(config, ActorConfig) else 1
