"""How many ranks a role has, and how its model is laid out over them."""

import math
import os
from dataclasses import dataclass

from aligner.config.schema import ActorConfig, CriticConfig, RewardConfig
from aligner.errors import UserError


@dataclass(frozen=True)
class Layout:
    backend: str = "hf"
    ranks: int = 1
    tensor: int = 1
    pipeline: int = 1
    context: int = 1
    sequence_parallel: bool = False
    generation_tensor: int = 1

    @property
    def data(self) -> int:
        return self.ranks // (self.tensor * self.pipeline * self.context)


def launched_ranks() -> int | None:
    """The number of ranks, if a launcher such as torchrun started this process as one of them."""
    return int(os.environ["WORLD_SIZE"]) if "RANK" in os.environ and "WORLD_SIZE" in os.environ else None


def divisors(*numbers: int) -> str:
    common = math.gcd(*numbers)
    return ", ".join(str(n) for n in range(1, common + 1) if common % n == 0)


def layout_of(config: RewardConfig | CriticConfig | ActorConfig, prefix: str = "") -> Layout:
    """Refuses a layout that is impossible whatever the model."""
    machine, model, launched = config.trainer, config.model, launched_ranks()
    asked = machine.num_nodes * machine.devices
    if launched is None and machine.num_nodes > 1:
        raise UserError(
            f"{prefix}trainer.num_nodes={machine.num_nodes} needs a launcher. Start the role with torchrun."
        )
    if launched is not None and asked not in (1, launched):
        raise UserError(
            f"trainer.num_nodes and trainer.devices make {asked} ranks, but {launched} were started. Match them."
        )
    ranks = launched or asked
    sizes = model.tensor_model_parallel_size, model.pipeline_model_parallel_size, model.context_parallel_size
    split = math.prod(sizes)
    if ranks % split:
        raise UserError(
            f"{prefix}model: tensor, pipeline and context parallel sizes {sizes} take {split} ranks, and there are "
            f"{ranks}. Set {prefix}trainer.devices={split}, or a multiple of it."
        )
    backend = ("megatron" if split > 1 else "hf") if model.backend == "auto" else model.backend
    if backend == "hf" and split > 1:
        raise UserError(f"{prefix}model.backend=hf is data parallel only. Set it to megatron, or the sizes to 1.")
    generation = config.model.ppo.generation_tensor_parallel_size if isinstance(config, ActorConfig) else 1
    if ranks % generation:
        raise UserError(
            f"{prefix}model.ppo.generation_tensor_parallel_size={generation} does not divide {ranks} ranks. "
            f"These would: {divisors(ranks)}."
        )
    return Layout(backend, ranks, *sizes, model.sequence_parallel and sizes[0] > 1, generation)
