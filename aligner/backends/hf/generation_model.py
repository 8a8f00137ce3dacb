"""GenerationModel for a transformers model. It chooses the decoder, and how many rows decode at once."""

from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from functools import cached_property

from torch import Tensor
from transformers import PreTrainedModel

from aligner.backends.decoder import Decoder
from aligner.backends.hf.cpu import kernels
from aligner.backends.hf.cpu.cache_attention import cache_length
from aligner.backends.hf.cpu.decode_layers import prepared_for_decoding
from aligner.backends.hf.fallback_decoders import PaddedDecoder, UncachedDecoder, padded_decoding_works
from aligner.backends.hf.packed_decoder import PackedDecoder
from aligner.distributed.device import ComputeDevice
from aligner.models.architectures import key_width, layer_configs

MAX_DECODE_ROWS = 256


def cache_row_bytes(key_width: int, length: int, device_type: str, dtype_bytes: int) -> int:
    """One row's keys and values, where `key_width` is summed over the layers. A CPU keeps them in float32."""
    return 2 * key_width * (4 * cache_length(length) if device_type == "cpu" else dtype_bytes * length)


class HFGenerationModel:
    """A single replica, on a single rank. `GenerationReplica` extends this to several."""

    def __init__(self, model: PreTrainedModel, compute: ComputeDevice, packed: bool, micro_batch_tokens: int) -> None:
        self._model = model
        self._compute = compute
        self._packed = packed
        self._micro_batch_tokens = micro_batch_tokens

    def prepared(self) -> AbstractContextManager[None]:
        """Use the CPU's decoding kernels until the block ends. The weights must not change inside the block."""
        # Only the architectures that can be packed are known to work with those kernels.
        if self._packed and kernels.available_on(self._compute):
            return prepared_for_decoding(self._model, self._compute.dtype)
        return nullcontext()

    @property
    def cache_bytes(self) -> int:
        return self._compute.cache_bytes

    def decoder(self, rows: int, length: int, max_rows: int | None, records_routing: bool = False) -> Decoder:
        slots = min(rows, max_rows or self._rows_that_fit_in_cache(length))
        if self._packed:
            return PackedDecoder(self._model, slots, length, self._micro_batch_tokens, records_routing)
        if self._padded_decoding_works:
            return PaddedDecoder(self._model, slots, length)
        return UncachedDecoder(self._model, slots)

    def sample_on_first_rank(self, sample: Callable[[], Tensor], rows: int) -> Tensor:
        return sample()

    def _rows_that_fit_in_cache(self, length: int) -> int:
        # A state-space model has no keys, and is counted as if they were as wide as the model.
        widths = [key_width(layer) or layer.hidden_size for layer in layer_configs(self._model.config)]
        row_bytes = cache_row_bytes(sum(widths), length, self._compute.device.type, self._compute.dtype.itemsize)
        rows = self.cache_bytes // row_bytes
        return max(1, min(MAX_DECODE_ROWS, rows))

    @cached_property
    def _padded_decoding_works(self) -> bool:
        return padded_decoding_works(self._model, self._compute.dtype)
