"""A layout's process groups. They are passed to everything that needs one; megatron-core's global ones stay unset."""

import torch
from megatron.core import parallel_state, tensor_parallel
from megatron.core.process_groups_config import ProcessGroupCollection

from aligner.config.layout import Layout
from aligner.distributed.world import World

# The axes of the grid of ranks. Tensor-parallel ranks communicate the most, so they are neighbours.
_PIPELINE = 0
_DATA = 1
_CONTEXT = 2
_TENSOR = 3
_EXPERT = 2  # in the experts' grid, after the first two


def build_groups(layout: Layout, world: World) -> ProcessGroupCollection:
    """Collective. Every rank must create the same groups in the same order."""
    grid = torch.arange(world.size).view(layout.pipeline, layout.data, layout.context, layout.tensor)
    tensor_group = world.group(_ranks_along(grid, _TENSOR))
    model_group = world.group(_ranks_along(grid, _PIPELINE, _TENSOR))
    data_and_context_group = world.group(_ranks_along(grid, _DATA, _CONTEXT))
    _set_required_globals(tensor_group.rank())
    pipelines = _ranks_along(grid, _PIPELINE)
    first_and_last_stages = [sorted({stages[0], stages[-1]}) for stages in pipelines]
    # The experts have a grid of their own over the same ranks. Tensor parallelism does not split an expert.
    expert_grid = grid.view(layout.pipeline, layout.expert_copies, layout.expert)
    expert_group = world.group(_ranks_along(expert_grid, _EXPERT))
    return ProcessGroupCollection(
        tp=tensor_group,
        cp=world.group(_ranks_along(grid, _CONTEXT)),
        dp=world.group(_ranks_along(grid, _DATA)),
        pp=world.group(pipelines),
        mp=model_group,
        dp_cp=data_and_context_group,
        embd=world.group(first_and_last_stages),  # for tied embeddings; None on a middle stage
        pos_embd=None,
        tp_cp=world.group(_ranks_along(grid, _CONTEXT, _TENSOR)),
        ep=expert_group,
        expt_tp=world.group([[rank] for rank in range(world.size)]),
        tp_ep=expert_group,
        expt_dp=world.group(_ranks_along(expert_grid, _DATA)),
        tp_ep_pp=world.group(_ranks_along(expert_grid, _PIPELINE, _EXPERT)),
        intra_dist_opt=world.group([list(range(world.size))]),
    )


def zigzag_spans(length: int, num_ranks: int, rank: int) -> list[range]:
    """The parts of a pack that a context-parallel rank holds.

    The pack is cut into 2 * num_ranks chunks, and rank r takes the r-th from the start and the r-th from the end. Even
    if the pack is one long row, every rank then has the same amount of causal attention to compute.
    """
    if num_ranks == 1:
        return [range(length)]
    size = length // (2 * num_ranks)
    return [range(chunk * size, (chunk + 1) * size) for chunk in (rank, 2 * num_ranks - 1 - rank)]


def _ranks_along(grid: torch.Tensor, *axes: int) -> list[list[int]]:
    """Divide the ranks into groups whose members differ only along these axes."""
    axes_last = grid.movedim(axes, tuple(range(-len(axes), 0)))
    return axes_last.flatten(-len(axes)).flatten(0, -2).tolist()


def _set_required_globals(tensor_rank: int) -> None:
    """megatron-core needs a scratch buffer for sequence parallelism, and random generators for recomputation."""
    if parallel_state._GLOBAL_MEMORY_BUFFER is None:
        parallel_state._set_global_memory_buffer()
    tensor_parallel.model_parallel_cuda_manual_seed(0, tp_rank=tensor_rank, ep_rank=0, etp_rank=0)
