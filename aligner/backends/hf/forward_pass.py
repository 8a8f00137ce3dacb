"""The forward pass of one micro-batch: from rows to the outputs that `Row` describes, [N, C]."""

import math
from collections.abc import Callable, Sequence

import numpy as np
import torch
from torch import Tensor
from transformers import PreTrainedModel

from aligner.backends.chunks import in_chunks
from aligner.backends.hf.cpu.lm_head import logprob_and_entropy
from aligner.backends.hf.loading import has_token_head
from aligner.backends.hf.longrope import RowwiseRope
from aligner.backends.hf.packed_encoders import packed_classify, token_types_of
from aligner.backends.hf.packing import packed_forward
from aligner.backends.interfaces import Row
from aligner.backends.micro_batches import packed_micro_batches, padded_micro_batches
from aligner.backends.pack_routing import PackRouting, RoutingTally
from aligner.backends.packed_rows import PackAttention, PackedRows
from aligner.backends.spec import ModelSpec
from aligner.models.architectures import mixture_of
from aligner.models.model_files import ModelFiles
from aligner.to_device import to_device


def is_pooled(model: PreTrainedModel, files: ModelFiles) -> bool:
    """Whether this is a reward model that gives one output for a whole row, through its own classifier."""
    has_output_per_token = files.is_decoder and has_token_head(model)
    return files.purpose == "reward" and not has_output_per_token


class ForwardPass:
    def __init__(self, model: PreTrainedModel, spec: ModelSpec, packed: bool, cpu_kernels: bool) -> None:
        self._model = model
        self._spec = spec
        self._packed = packed
        self._cpu_kernels = cpu_kernels
        self._rope = RowwiseRope(model, spec.files.context_length)
        self._has_experts = mixture_of(spec.files.config) is not None
        self._pooled = is_pooled(model, spec.files)
        self._may_pad = True
        if self._pooled and not packed:
            self._may_pad = False  # the probe's own rows must not be padded to `width_multiple`
            self._may_pad = self._padding_is_harmless()

    def plan(self, rows: Sequence[Row], max_tokens: int, max_rows: int | None) -> list[list[int]]:
        """Divide the rows into the kind of micro-batches that this model takes."""
        tokens = [row.tokens for row in rows]
        if self._packed:
            routings = [row.routed_experts for row in rows]
            return packed_micro_batches(tokens, max_tokens, max_rows, not self._pooled, routings)
        return padded_micro_batches(tokens, max_tokens, max_rows, may_pad=self._may_pad)

    def __call__(self, rows: Sequence[Row], tally: RoutingTally | None = None) -> Tensor:
        with self._rope.for_lengths([row.sequence_length for row in rows]):
            if self._pooled:
                return self._pooled_outputs(rows)
            if self._spec.files.purpose == "policy":
                return self._policy_outputs(rows, tally)
            return self._token_head_outputs(rows, tally)

    def _pooled_outputs(self, rows: Sequence[Row]) -> Tensor:
        if self._packed:
            return packed_classify(self._model, rows).float()
        return self._model(**self._padded_inputs(rows)).logits.float()

    def _policy_outputs(self, rows: Sequence[Row], tally: RoutingTally | None) -> Tensor:
        spec = self._spec
        target_ids = np.concatenate([np.asarray(row.targets) for row in rows])
        targets = to_device(target_ids, self._model.device)
        if not self._packed:
            return self._logprobs_in_chunks(lambda logits: logits, self._padded_logits(rows), targets)
        hidden = self._hidden_states(rows, tally)
        lm_head = self._model.get_output_embeddings()
        if not self._cpu_kernels or lm_head.bias is not None or spec.entropy_gradient:
            return self._logprobs_in_chunks(lm_head, hidden, targets)
        return logprob_and_entropy(hidden, lm_head.weight, targets, spec.temperature, entropy=spec.training is not None)

    def _token_head_outputs(self, rows: Sequence[Row], tally: RoutingTally | None) -> Tensor:
        hidden = self._hidden_states(rows, tally)
        head = self._model.score
        with torch.autocast(self._model.device.type, enabled=False):  # bf16 has too few digits for a reward
            bias = None if head.bias is None else head.bias.float()
            return torch.nn.functional.linear(hidden.float(), head.weight.float(), bias)

    def _hidden_states(self, rows: Sequence[Row], tally: RoutingTally | None) -> Tensor:
        """The last hidden states at the output positions, [N, H]."""
        if not self._packed:
            hidden = self._model.base_model(**self._padded_inputs(rows), use_cache=False)[0]
            return _at_output_positions(hidden, rows)
        device = self._model.device
        pack = PackedRows([row.tokens for row in rows], routings=[row.routed_experts for row in rows])
        wanted = pack.indices_from([row.first for row in rows])
        routing = PackRouting(rows, pack, device, tally) if self._has_experts else None
        hidden = packed_forward(self._model, pack.tokens, pack.positions, PackAttention(pack, device), routing)
        return hidden.index_select(0, to_device(wanted, hidden.device))

    def _padded_logits(self, rows: Sequence[Row]) -> Tensor:
        """The logits at the output positions, [N, V].

        The whole model runs, so that its own scaling or capping of logits applies. A hook gives its LM head only those
        N positions.
        """

        def select_positions(lm_head: torch.nn.Module, inputs: tuple[Tensor, ...]) -> tuple[Tensor]:
            return (_at_output_positions(inputs[0], rows)[None],)

        with self._model.get_output_embeddings().register_forward_pre_hook(select_positions):
            return self._model(**self._padded_inputs(rows), use_cache=False).logits[0]

    def _padded_inputs(self, rows: Sequence[Row]) -> dict[str, Tensor]:
        """The model's inputs [B, S], padded on the right."""
        pad_id = 0
        if self._pooled:  # some classifiers find a row's last token by looking for their pad token
            pad_id = getattr(self._model.config, "pad_token_id", None) or 0
        shape = (len(rows), self._padded_width(rows))
        input_ids = np.full(shape, pad_id)
        attention_mask = np.zeros(shape, np.int64)
        for i, row in enumerate(rows):
            input_ids[i, : len(row.tokens)] = row.tokens
            attention_mask[i, : len(row.tokens)] = 1
        arrays = {"input_ids": input_ids, "attention_mask": attention_mask}
        if any(row.token_types is not None for row in rows):
            types = [np.pad(token_types_of(row), (0, shape[1] - len(row.tokens))) for row in rows]
            arrays["token_type_ids"] = np.stack(types)
        return {name: to_device(array, self._model.device) for name, array in arrays.items()}

    def _padded_width(self, rows: Sequence[Row]) -> int:
        longest = max(len(row.tokens) for row in rows)
        if not self._may_pad:
            return longest
        multiple = self._spec.width_multiple
        rounded_up = math.ceil(longest / multiple) * multiple
        return max(longest, min(rounded_up, self._spec.files.context_length))

    def _logprobs_in_chunks(self, to_logits: Callable[[Tensor], Tensor], inputs: Tensor, targets: Tensor) -> Tensor:
        def read_chunk(chunk: Tensor, chunk_targets: Tensor) -> Tensor:
            return _logprob_and_entropy(to_logits(chunk), chunk_targets, self._spec)

        return in_chunks(read_chunk, inputs, targets, self._spec.files.vocab_size)

    @torch.no_grad()
    def _padding_is_harmless(self) -> bool:
        """Some classifiers pool over the padding too. Their micro-batches may only hold rows of equal length."""
        files = self._spec.files
        rows = []
        for ids in files.tokenizer.encode_samples(["a", "a b c d e f"], templated=False):
            tokens = np.array(ids[: files.context_length])
            rows.append(Row(tokens, first=len(tokens) - 1))
        short_row, long_row = rows
        try:
            alone = self([short_row])[0]
            padded = self([short_row, long_row])[0]
        except (ValueError, IndexError):
            return False
        tolerance = 1e-5 if self._model.dtype == torch.float32 else 5e-2
        return torch.allclose(alone, padded, atol=tolerance, rtol=tolerance)


def _at_output_positions(states: Tensor, rows: Sequence[Row]) -> Tensor:
    """From right-padded [B, S, H] to [N, H]."""
    width = states.shape[1]
    wanted = np.concatenate([i * width + np.arange(row.first, len(row.tokens)) for i, row in enumerate(rows)])
    return states.flatten(0, 1).index_select(0, to_device(wanted, states.device))


def _logprob_and_entropy(logits: Tensor, targets: Tensor, spec: ModelSpec) -> Tensor:
    """From logits [N, V] to [N, 2]."""
    logits = logits.float()
    # The divided logits get no name, so that they are freed at once.
    logprobs = (logits if spec.temperature == 1 else logits / spec.temperature).log_softmax(-1)
    target_logprobs = logprobs.gather(1, targets[:, None])[:, 0]
    if spec.training is None:  # nobody reads the reference's entropy
        return torch.stack([target_logprobs, torch.zeros_like(target_logprobs)], dim=1)
    if spec.entropy_gradient:
        p_log_p = logprobs.exp() * logprobs
    else:  # without a gradient, the product can be taken in place
        detached = logprobs.detach()
        p_log_p = detached.exp().mul_(detached)
    return torch.stack([target_logprobs, -p_log_p.sum(-1)], dim=1)
