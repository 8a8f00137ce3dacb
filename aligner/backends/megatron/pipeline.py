"""Runs a replica's rows through megatron-core's pipeline schedule."""

from collections import deque
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial

import numpy as np
import torch
from megatron.core.pipeline_parallel import get_forward_backward_func
from megatron.core.pipeline_parallel.p2p_communication import P2PCommunicator
from megatron.core.process_groups_config import ProcessGroupCollection
from megatron.core.transformer import TransformerConfig
from torch import Tensor, nn

from aligner.backends.device_outputs import DeviceOutputs
from aligner.backends.interfaces import Loss, Row, same_rows
from aligner.backends.megatron.model import MegatronModel
from aligner.backends.megatron.outputs import PackedMicroBatch
from aligner.backends.micro_batches import as_many_as_other_ranks, packed_micro_batches, paired_micro_batches, rows_of
from aligner.backends.pack_routing import RoutingTally
from aligner.backends.spec import ModelSpec
from aligner.distributed.world import World, broadcast

_LossReport = tuple[Tensor, Tensor, dict[str, Tensor]]  # as the schedule wants it: loss, token count and metrics


@dataclass(frozen=True)
class StagePass:
    """One micro-batch's forward pass through this stage, with its autograd graph."""

    batch: PackedMicroBatch
    received: Tensor | None  # from the stage before
    result: Tensor  # the hidden states or, on the last stage, the outputs


@dataclass(frozen=True)
class PipelineResult:
    """All are still on the device. On any stage but the last, there are no outputs and the loss is 0."""

    outputs: DeviceOutputs
    loss: Tensor
    tallies: list[RoutingTally]


class PipelineRunner:
    def __init__(self, spec: ModelSpec, world: World, groups: ProcessGroupCollection, model: MegatronModel) -> None:
        self.wait_for_weights: Callable[[], None] = lambda: None  # for a model whose weights are gathered as it runs
        self._spec = spec
        self._world = world
        self._compute = world.compute
        self._groups = groups
        self._model = model
        self._precomputed: StagePass | None = None

    def micro_batches(self, rows: Sequence[Row], max_rows: int | None, pairs: bool) -> list[list[int]]:
        """Collective. The row indices of each micro-batch. With `pairs`, `max_rows` counts pairs."""
        layout = self._spec.layout
        max_tokens = (self._spec.micro_batch_tokens or self._compute.micro_batch_tokens) * layout.context
        if max_rows is None and layout.pipeline > 1:  # two micro-batches per stage keep every stage busy
            count = len(rows) // 2 if pairs else len(rows)
            max_rows = max(1, count // (2 * layout.pipeline))
        if pairs:
            own = paired_micro_batches(rows, max_tokens, max_rows)
        else:
            routings = [row.routed_experts for row in rows]
            own = packed_micro_batches([row.tokens for row in rows], max_tokens, max_rows, routings=routings)
        return as_many_as_other_ranks(own, self._world) if self._replicas_exchange_tokens else own

    def forward(self, rows: Sequence[Row], micro_batches: list[list[int]]) -> dict[int, np.ndarray]:
        """Collective. Returns the outputs by row index."""
        result = self._run_schedule(rows, micro_batches, self._model, self._stage_pass, loss=None, trains=False)
        return self.from_last_stage(result.outputs.read())

    def precompute(self, rows: Sequence[Row], members: list[int]) -> dict[int, np.ndarray]:
        """Collective. The same for one micro-batch, whose graph is kept for `forward_backward`."""
        self.drop_precomputed()

        def keep_pass(batch: PackedMicroBatch) -> StagePass:
            self._precomputed = self._stage_pass(batch)
            return self._precomputed

        result = self._run_schedule(rows, [members], self._model, keep_pass, loss=None, trains=True)
        return self.from_last_stage(result.outputs.read())

    def drop_precomputed(self) -> None:
        self._precomputed = None

    def forward_backward(
        self, rows: Sequence[Row], micro_batches: list[list[int]], loss: Loss, ddp: nn.Module
    ) -> PipelineResult:
        """Collective. The gradients are summed over all replicas."""
        first_rows = rows_of(rows, micro_batches[0])
        fits = self._precomputed is not None and same_rows(self._precomputed.batch.rows, first_rows)
        if self._replicas_exchange_tokens:  # all reuse their pass, or none does
            fits = all(self._world.all_gather_dicts({self._world.rank: fits}).values())
        if not fits:
            self.drop_precomputed()
        return self._run_schedule(rows, micro_batches, ddp, self._reused_or_new_pass, loss, trains=True)

    def from_last_stage(self, outputs: dict[int, np.ndarray]) -> dict[int, np.ndarray]:
        """Collective. Gives every stage the last one's outputs."""
        return broadcast(outputs, self._groups.pp, source=self._spec.layout.pipeline - 1)

    @property
    def _replicas_exchange_tokens(self) -> bool:
        """If they do, they must run every pass together."""
        return self._spec.layout.expert > 1 and self._spec.layout.data > 1

    def _run_schedule(
        self,
        rows: Sequence[Row],
        micro_batches: list[list[int]],
        module: nn.Module,
        run_stage: Callable[[PackedMicroBatch], StagePass],
        loss: Loss | None,
        trains: bool,
    ) -> PipelineResult:
        device = self._compute.device
        config = self._model.config
        result = PipelineResult(DeviceOutputs(rows), torch.zeros((), dtype=torch.float64, device=device), [])
        batches = [
            PackedMicroBatch(rows_of(rows, members), self._spec, self._groups, device, trains)
            for members in micro_batches
        ]

        def forward_step(queue: Iterator[int], _: nn.Module) -> tuple[Tensor, Callable[[Tensor], _LossReport]]:
            index = next(queue)
            stage_pass = run_stage(batches[index])
            if stage_pass.batch.tally:
                result.tallies.append(stage_pass.batch.tally)
            return stage_pass.result, partial(loss_on_last_stage, micro_batches[index])

        def loss_on_last_stage(members: list[int], outputs: Tensor) -> _LossReport:
            loss_share = outputs.new_zeros(())
            if loss:  # a filler adds nothing to the gradients, but other ranks wait for its backward pass
                loss_share = loss(outputs, members) if members else 0 * outputs.sum()
            result.outputs.add(outputs, members)
            result.loss.add_(loss_share.detach())
            return loss_share, torch.zeros((), dtype=torch.int, device=device), {}

        shapes = [batch.hidden_shape(config.hidden_size) for batch in batches]
        schedule = get_forward_backward_func(pp_size=self._spec.layout.pipeline, vp_size=None)
        schedule(
            forward_step_func=forward_step,
            data_iterator=iter(range(len(batches))),
            model=[module],
            num_microbatches=len(batches),
            seq_length=1,  # this and the next are placeholders, as each micro-batch has its own shape
            micro_batch_size=1,
            forward_only=loss is None,
            p2p_communicator=_KnownShapes(self._groups, config, shapes),
            pg_collection=self._groups,
        )
        return result

    def _stage_pass(self, batch: PackedMicroBatch) -> StagePass:
        hidden = self._model(batch.tokens, batch.positions, batch.params)
        self.wait_for_weights()  # the head's weight is read outside its module, so no hook waits for it
        result = batch.outputs(self._model, hidden) if self._model.post_process else hidden
        return StagePass(batch, self._model.decoder.input_tensor, result)

    def _reused_or_new_pass(self, batch: PackedMicroBatch) -> StagePass:
        precomputed = self._precomputed
        self.drop_precomputed()
        if precomputed is None:
            return self._stage_pass(batch)
        if precomputed.received is not None:
            # The stage before has sent the same states again, and the schedule looks for their gradient on that copy.
            precomputed.received.register_hook(partial(_set_gradient, self._model.decoder.input_tensor))
        return precomputed


class _KnownShapes(P2PCommunicator):
    """Every stage has the rows. megatron-core would send each micro-batch's shape, and read it from the device."""

    def __init__(self, groups: ProcessGroupCollection, config: TransformerConfig, shapes: list[list[int]]) -> None:
        super().__init__(groups.pp, config)
        self._activations = deque(shapes)
        self._gradients = deque(shapes)

    def _communicate_shapes(
        self, send_next: Tensor | None, send_prev: Tensor | None, recv_prev: bool, recv_next: bool
    ) -> tuple[list[int], list[int]]:
        return self._activations.popleft() if recv_prev else [], self._gradients.popleft() if recv_next else []


def _set_gradient(tensor: Tensor, gradient: Tensor) -> None:
    tensor.grad = gradient.contiguous()
