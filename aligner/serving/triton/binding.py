"""Makes a Triton model of each endpoint: its tensors, its batching, and the callable that PyTriton calls."""

import json
import threading
import time
from contextlib import nullcontext
from dataclasses import asdict

from pytriton.model_config import DynamicBatcher, ModelConfig, Tensor
from pytriton.proxy.types import Request

from aligner.config.server_sections import ServerConfig
from aligner.errors import AlignerError
from aligner.serving.endpoint import Endpoint, Reply, as_failure
from aligner.serving.protocol import DESCRIPTION_PARAMETER, Tensors, text_column
from aligner.serving.triton.pytriton_fixes import PatchedTriton

_TRITON_BATCH_ROWS = 2**20  # above any sane max_request_rows, so that the refusal is ours and names that key
_MAX_ERROR_ROWS = 1024  # an error is repeated for each row, which must not make the reply to a huge request huge
_REPLY_SECONDS = 0.3  # for a reply to get from its callable to the client


class EndpointRunner:
    """Calls an endpoint, whether the requests come through Triton or around it. Most take one batch at a time."""

    def __init__(self, endpoint: Endpoint) -> None:
        self.endpoint = endpoint
        self.large_requests = 0
        self._lock = nullcontext() if endpoint.overlaps_requests else threading.Lock()
        self._busy_threads: set[int] = set()
        self._last_reply_at = 0.0

    def answer_large_request(self, request: Tensors) -> Tensors:
        self.large_requests += 1
        return self.answer([request])[0]

    def answer(self, requests: list[Tensors]) -> list[Tensors]:
        with self._lock:
            self._busy_threads.add(threading.get_ident())
            try:
                replies = self.endpoint.answer(requests)
            except Exception as error:
                replies = [as_failure(error)] * len(requests)
            self._last_reply_at = time.monotonic()
            self._busy_threads.remove(threading.get_ident())
        pairs = zip(requests, replies, strict=True)
        return [_reply_tensors(request, reply, self.endpoint.batching) for request, reply in pairs]

    def is_busy(self) -> bool:
        """Tells a server that is stopping whether requests are still under way."""
        return bool(self._busy_threads) or time.monotonic() < self._last_reply_at + _REPLY_SECONDS


def bind_endpoint(triton: PatchedTriton, runner: EndpointRunner, config: ServerConfig, replicas: int) -> None:
    def answer(requests: list[Request]) -> list[Tensors]:
        return runner.answer([_copy_inputs(request) for request in requests])

    endpoint = runner.endpoint
    outputs = endpoint.outputs | {"error": (bytes, (1,))}
    triton.bind_ragged(
        name=endpoint.name,
        parameters={DESCRIPTION_PARAMETER: json.dumps(asdict(endpoint.description))},
        infer_func=answer,
        inputs=[
            Tensor(name=name, dtype=dtype, shape=shape, optional=name in endpoint.optional)
            for name, (dtype, shape) in endpoint.inputs.items()
        ],
        outputs=[Tensor(name=name, dtype=dtype, shape=shape) for name, (dtype, shape) in outputs.items()],
        config=_batching_config(endpoint, config, replicas),
    )


def _batching_config(endpoint: Endpoint, config: ServerConfig, replicas: int) -> ModelConfig:
    if not endpoint.batching:
        return ModelConfig(batching=False, max_batch_size=0, batcher=None)
    sizes = config.inference_micro_batch_size
    if isinstance(sizes, int):
        sizes = [sizes]
    batcher = DynamicBatcher(
        max_queue_delay_microseconds=config.max_queue_delay_microseconds,
        preferred_batch_size=[size * replicas for size in sizes] if sizes else None,
    )
    return ModelConfig(max_batch_size=max(_TRITON_BATCH_ROWS, config.max_request_rows), batcher=batcher)


def _copy_inputs(request: Request) -> Tensors:
    """A request's own arrays are read-only."""
    return {name: array.copy() for name, array in request.data.items()}


def _reply_tensors(request: Tensors, reply: Reply, batching: bool) -> Tensors:
    """A failed request gets only `error`, so that a client which does not read it finds no number to misuse."""
    outputs = {} if isinstance(reply, AlignerError) else reply
    message = str(reply) if isinstance(reply, AlignerError) else ""
    if not batching:
        return outputs | {"error": text_column([message])[0]}
    rows = max((len(array) for array in request.values()), default=1)
    if message:
        rows = min(rows, _MAX_ERROR_ROWS)
    return outputs | {"error": text_column([message] * max(1, rows))}
