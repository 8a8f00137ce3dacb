"""Runs a batch through megatron-core's pipeline schedule, and gives every rank all of the results."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from functools import partial

import numpy as np
import torch
from megatron.core.distributed import DistributedDataParallel
from megatron.core.pipeline_parallel import get_forward_backward_func
from megatron.core.pipeline_parallel.p2p_communication import P2PCommunicator
from megatron.core.process_groups_config import ProcessGroupCollection
from torch import Tensor, nn

from aligner.backends.device_outputs import DeviceOutputs
from aligner.backends.interfaces import Loss, Row
from aligner.backends.megatron.model import MegatronModel
from aligner.backends.megatron.outputs import PaddedMicroBatch
from aligner.backends.micro_batches import (
    balance_over_ranks,
    padded_micro_batches,
    paired_micro_batches,
)
from aligner.backends.spec import ModelSpec
from aligner.distributed.world import World, broadcast

_LossReport = tuple[Tensor, Tensor, dict[str, Tensor]]  # as the schedule wants it: loss, token count and metrics


@dataclass
class PipelineResult:
    outputs: dict[int, np.ndarray] = field(default_factory=dict)  # by row index
    loss: float = 0.0

    def in_row_order(self) -> list[np.ndarray]:
        """Only for a result that has every row of the batch."""
        return [self.outputs[i] for i in range(len(self.outputs))]


@dataclass(frozen=True)
class PipelineRunner:
    """A *replica* is one data-parallel copy of the model, spread over tensor, pipeline and context-parallel ranks."""

    spec: ModelSpec
    world: World
    groups: ProcessGroupCollection
    model: MegatronModel

    def local_micro_batches(self, rows: Sequence[Row], max_rows: int | None, pairs: bool) -> list[list[int]]:
        """The row indices of each micro-batch of this rank's replica. With `pairs`, `max_rows` counts pairs.

        A replica with no rows gets one empty micro-batch, because it must still take part in the collectives.
        """
        layout = self.spec.layout
        replica = self.groups.dp.rank()
        max_tokens = (self.spec.micro_batch_tokens or self.world.compute.micro_batch_tokens) * layout.context
        local_rows = balance_over_ranks([len(row.tokens) for row in rows], layout.data)[replica]
        if max_rows is None and layout.pipeline > 1:  # two micro-batches per stage keep every stage busy
            count = len(local_rows) // 2 if pairs else len(local_rows)
            max_rows = max(1, count // (2 * layout.pipeline))
        if pairs:
            micro_batches = paired_micro_batches(rows, layout.data, max_tokens, max_rows)[replica]
        else:
            local_indices = padded_micro_batches([rows[i].tokens for i in local_rows], max_tokens, max_rows)
            micro_batches = [[local_rows[i] for i in members] for members in local_indices]
        return micro_batches or [[]]

    def forward(self, rows: Sequence[Row], micro_batches: list[list[int]]) -> PipelineResult:
        """Collective. Every rank gets every row's outputs."""
        return self._gather(self._run_schedule(rows, micro_batches, self.model, loss=None))

    def forward_backward(
        self, rows: Sequence[Row], micro_batches: list[list[int]], loss: Loss, ddp: DistributedDataParallel
    ) -> PipelineResult:
        """Collective. Every rank also gets the whole loss, and the gradients are summed over all replicas."""
        return self._gather(self._run_schedule(rows, micro_batches, ddp, loss))

    def _run_schedule(
        self, rows: Sequence[Row], micro_batches: list[list[int]], module: nn.Module, loss: Loss | None
    ) -> PipelineResult:
        """Collective. Returns this replica's results on its last stage, and an empty result on the other stages."""
        own_outputs = DeviceOutputs(rows)
        own_loss = torch.zeros((), dtype=torch.float64, device=self.world.compute.device)

        def forward_step(
            queue: Iterator[list[int]], stage: nn.Module
        ) -> tuple[Tensor, Callable[[Tensor], _LossReport]]:
            members = next(queue)
            # An empty micro-batch runs on a filler row, which adds nothing to the outputs or the loss.
            batch_rows = [rows[i] for i in members] if members else [rows[0]]
            batch = PaddedMicroBatch(batch_rows, self.spec, self.groups, self.world.compute.device)
            hidden = stage(batch.tokens, position_ids=None, attention_mask=None)
            return hidden, partial(loss_on_last_stage, batch, members)

        def loss_on_last_stage(batch: PaddedMicroBatch, members: list[int], hidden: Tensor) -> _LossReport:
            outputs = batch.outputs(self.model, hidden)
            loss_share = loss(outputs, members) if loss and members else 0 * outputs.sum()
            own_outputs.add(outputs, members)
            own_loss.add_(loss_share.detach())
            # A count of 0 tokens keeps megatron-core from dividing: the loss is a share of the mean already.
            token_count = torch.zeros((), dtype=torch.int, device=loss_share.device)
            return loss_share, token_count, {}

        schedule = get_forward_backward_func(pp_size=self.spec.layout.pipeline, vp_size=None)
        schedule(
            forward_step_func=forward_step,
            data_iterator=iter(micro_batches),
            model=[module],
            num_microbatches=len(micro_batches),
            seq_length=1,  # this and the next are placeholders: stages exchange each micro-batch's shape as it runs
            micro_batch_size=1,
            forward_only=loss is None,
            p2p_communicator=P2PCommunicator(self.groups.pp, self.model.config),
            pg_collection=self.groups,
        )
        outputs, (total_loss,) = own_outputs.read_with(own_loss)
        return PipelineResult(outputs, total_loss)

    def _gather(self, local: PipelineResult) -> PipelineResult:
        """Collective. The last stages exchange their results, then send them to every stage, the middle ones too."""
        by_replica: dict[int, PipelineResult] = {}
        if self.model.post_process:
            by_replica = self.world.all_gather_dicts({self.groups.dp.rank(): local}, self.groups.dp)
        by_replica = broadcast(by_replica, self.groups.pp, source=self.spec.layout.pipeline - 1)
        return PipelineResult(
            outputs={i: output for result in by_replica.values() for i, output in result.outputs.items()},
            loss=sum(result.loss for result in by_replica.values()),
        )
