"""One micro-batch on one rank: the tokens that go in and, on the last stage, the outputs that `Row` describes.

Shapes: T of this rank's tokens, H hidden channels, N positions that are read, C outputs per position.
"""

import math
from functools import partial

import numpy as np
import torch
import torch.distributed as dist
from megatron.core import tensor_parallel
from megatron.core.process_groups_config import ProcessGroupCollection
from torch import Tensor

from aligner.backends.chunks import in_chunks
from aligner.backends.interfaces import Row
from aligner.backends.megatron.groups import zigzag_spans
from aligner.backends.megatron.layers import PackParams
from aligner.backends.megatron.model import MegatronModel
from aligner.backends.pack_routing import PackRouting, RoutingTally
from aligner.backends.packed_rows import PackAttention, PackedRows
from aligner.backends.spec import ModelSpec
from aligner.models.architectures import mixture_of
from aligner.to_device import to_device


class PackedMicroBatch:
    """This context-parallel rank's tokens of some packed rows."""

    def __init__(
        self, rows: list[Row], spec: ModelSpec, groups: ProcessGroupCollection, device: torch.device, trains: bool
    ) -> None:
        self.rows = rows
        self._spec = spec
        self._groups = groups
        pack = PackedRows([row.tokens for row in rows], _length_multiple(spec), [row.routed_experts for row in rows])
        spans = [zigzag_spans(len(pack.tokens), spec.layout.context, rank) for rank in range(spec.layout.context)]
        by_rank = np.stack([np.concatenate([np.arange(s.start, s.stop) for s in own]) for own in spans])
        own_indices = by_rank[groups.cp.rank()]
        self.tokens = to_device(pack.tokens[own_indices], device, torch.int64)
        self.positions = to_device(pack.positions[own_indices], device)
        places = by_rank.flatten().argsort()  # of each of the pack's tokens, when the ranks' tokens are joined
        mixture = mixture_of(spec.files.config)
        self.tally = RoutingTally.of(spec.training, mixture) if trains and spec.training else None
        routing = None
        if mixture:  # it has sequence parallelism, so each tensor-parallel rank routes a part of the tokens
            routed_indices = np.split(own_indices, spec.layout.tensor)[groups.tp.rank()]
            routing = PackRouting(rows, pack, device, self.tally, routed_indices, groups.tp_cp)
        self.params = PackParams(PackAttention(pack, device, spans[groups.cp.rank()], places), routing)

        ranks, places_in_rank = np.divmod(places[pack.indices_from([row.first for row in rows])], len(own_indices))
        own_outputs = np.flatnonzero(ranks == groups.cp.rank())
        self._num_outputs = len(ranks)
        self._own_outputs = to_device(own_outputs, device)  # which of the N outputs this rank computes
        self._read_at = to_device(places_in_rank[own_outputs], device)  # and from which of its tokens
        if spec.files.purpose == "policy":
            targets = np.concatenate([np.asarray(row.targets) for row in rows])
            self._targets = to_device(targets[own_outputs], device, torch.int64)

    def hidden_shape(self, hidden_size: int) -> list[int]:
        """Of what one pipeline stage sends to the next."""
        layout = self._spec.layout
        return [len(self.tokens) // (layout.tensor if layout.sequence_parallel else 1), 1, hidden_size]

    def outputs(self, model: MegatronModel, hidden: Tensor) -> Tensor:
        """Collective. From this rank's hidden states [T, 1, H] to all the outputs [N, C], in order."""
        is_policy = self._spec.files.purpose == "policy"
        if self._spec.layout.sequence_parallel:
            # Each tensor-parallel rank has a part of an LM head, so the gradients are summed over the ranks. Under a
            # reward or value head, every rank has the whole gradient already.
            hidden = tensor_parallel.gather_from_sequence_parallel_region(
                hidden, tensor_parallel_output_grad=is_policy, group=self._groups.tp
            )
        hidden = hidden.squeeze(1).index_select(0, self._read_at)
        if is_policy:
            local_outputs = self._policy_outputs(model, hidden, self._targets)
        else:
            local_outputs = torch.nn.functional.linear(hidden.float(), model.output_layer.weight.float())
        outputs = local_outputs.new_zeros(self._num_outputs, local_outputs.shape[1])
        outputs = outputs.index_copy(0, self._own_outputs, local_outputs)
        # The context-parallel ranks combine their outputs by a sum whose backward pass is the identity. With a true
        # gather, each gradient would be counted once for every rank's loss.
        return tensor_parallel.reduce_from_tensor_model_parallel_region(outputs, group=self._groups.cp)

    def _policy_outputs(self, model: MegatronModel, hidden: Tensor, targets: Tensor) -> Tensor:
        """Collective. `hidden` has one row for each of this rank's positions that is read."""
        if not self._spec.layout.sequence_parallel:
            # This sums the gradients over the tensor-parallel ranks. Its gradient must be contiguous: otherwise
            # megatron-core 0.16 sums a copy and returns the original.
            hidden = tensor_parallel.copy_to_tensor_model_parallel_region(hidden, group=self._groups.tp)
        if model.share_embeddings_and_output_weights:
            weight = model.shared_embedding_or_output_weight()
        else:
            weight = model.output_layer.weight
        return in_chunks(partial(self._logprob_and_entropy, weight), hidden, targets, len(weight))

    def _logprob_and_entropy(self, weight: Tensor, hidden: Tensor, targets: Tensor) -> Tensor:
        """Collective. `weight` is this rank's part of the vocabulary. The ranks exchange sums, and never logits."""
        first_token = self._groups.tp.rank() * len(weight)
        logits = self._shifted_logits(weight, hidden, first_token)
        exp_logits = logits.exp()
        target_logit = _pick_or_zero(logits, targets - first_token)
        if self._spec.entropy_gradient:
            weighted_sum = (exp_logits * logits).sum(-1)
        else:
            weighted_sum = (exp_logits.detach() * logits.detach()).sum(-1)
        local_sums = torch.stack([target_logit, exp_logits.sum(-1), weighted_sum])
        target_logit, exp_sum, weighted_sum = tensor_parallel.reduce_from_tensor_model_parallel_region(
            local_sums, group=self._groups.tp
        )
        entropy = exp_sum.log() - weighted_sum / exp_sum
        logprob = target_logit - exp_sum.log()
        return torch.stack([logprob, entropy if self._spec.entropy_gradient else entropy.detach()], dim=1)

    def _shifted_logits(self, weight: Tensor, hidden: Tensor, first_token: int) -> Tensor:
        """Collective. This rank's logits in float32, less the largest logit of the whole vocabulary."""
        logits = torch.nn.functional.linear(hidden, weight)
        logits = logits[:, : self._spec.files.vocab_size - first_token]  # without the vocabulary's padding
        logits = logits.float() / self._spec.temperature
        max_logit = logits.detach().amax(-1, keepdim=True)
        if self._groups.tp.size() > 1:  # on one rank, two threads may be here at once, which NCCL does not allow
            dist.all_reduce(max_logit, dist.ReduceOp.MAX, group=self._groups.tp)
        return logits - max_logit


def _length_multiple(spec: ModelSpec) -> int:
    multiple = 1
    if spec.layout.context > 1:
        multiple *= 2 * spec.layout.context  # each rank takes two chunks
    if spec.layout.sequence_parallel:
        multiple *= spec.layout.tensor
    return math.lcm(multiple, spec.width_multiple)


def _pick_or_zero(logits: Tensor, columns: Tensor) -> Tensor:
    """Each row's logit in the given column. It is 0 if the column is out of range, as that token is another rank's."""
    in_range = (columns >= 0) & (columns < logits.shape[1])
    return logits.gather(1, (columns * in_range)[:, None])[:, 0] * in_range
