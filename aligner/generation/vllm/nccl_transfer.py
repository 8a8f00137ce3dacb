"""Sends the weights from the GPU of the actor's rank 0 to the replicas' GPUs, with vLLM's NCCL transfer.

No GPU was at hand, so this code has not run. It follows vLLM 0.32's protocol for a trainer that does not import vLLM:
a shared NCCL id, an all-reduce of one number, and then a broadcast for each tensor. Each replica has a communicator of
its own, so that one which fails takes no other with it.
"""

import asyncio
import base64
from collections.abc import Callable, Coroutine, Iterator
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor

from aligner.backends.collective import CollectiveBackend
from aligner.background import in_background
from aligner.generation.vllm.pool import ReplicaPool
from aligner.generation.vllm.replica import Replica, ReplicaDown, ReplicaFacts
from aligner.generation.vllm.transfer import CHUNK_BYTES, NamedTensors, SentWeights, send_in

Chunk = dict[str, Tensor]
RunOnLoop = Callable[[Coroutine[Any, Any, None]], None]


@dataclass
class _Link:
    facts: ReplicaFacts  # a replica gets new ones whenever it comes back
    communicator: Any = None


class NcclTransfer:
    needs_idle_replicas = True

    def __init__(
        self, policy: CollectiveBackend, pool: ReplicaPool, run: RunOnLoop, dtype: torch.dtype, device: torch.device
    ) -> None:
        self._policy = policy
        self._pool = pool
        self._run = run
        self._dtype = dtype
        self._device = device
        self._links: dict[Replica, _Link] = {}

    def send(self, label: str) -> SentWeights:
        self._run(self._pool.wait_for_a_replica())
        self._run(self._on_each(self._begin, self._pool.up))
        send_in(self._dtype, self._policy, self._send_chunks)
        self._run(self._on_each(lambda replica: replica.call("/finish_weight_update", {}), list(self._links)))
        return _ReceivedWeights(label, [link.facts for link in self._links.values()])

    def close(self) -> None:
        for replica in list(self._links):
            self._unlink(replica)

    def _send_chunks(self, weights: NamedTensors) -> None:
        for chunk in _chunks(weights, self._device):
            torch.cuda.synchronize(self._device)  # the broadcasts run on other streams
            self._run(self._on_each(partial(self._send_chunk, chunk), list(self._links)))

    async def _on_each(self, action: Callable[[Replica], Coroutine[Any, Any, Any]], replicas: list[Replica]) -> None:
        async def guarded(replica: Replica) -> None:
            try:
                await self._pool.while_up(replica, action(replica))
            except ReplicaDown as problem:
                replica.problem = str(problem)
                self._unlink(replica)

        await asyncio.gather(*map(guarded, replicas))

    async def _begin(self, replica: Replica) -> None:
        link = self._links.get(replica)
        if link is None or link.facts is not replica.facts:
            self._unlink(replica)
            await self._link(replica)
        await replica.set_label(None)
        await replica.call("/start_weight_update", {})

    async def _link(self, replica: Replica) -> None:
        import nccl.core as nccl

        assert replica.facts is not None
        link = self._links[replica] = _Link(replica.facts)
        unique_id = nccl.get_unique_id()
        size = 1 + link.facts.description.devices

        def join(stream: int) -> None:
            link.communicator = nccl.Communicator.init(size, 0, unique_id)
            number = torch.zeros(1, device=self._device)
            link.communicator.allreduce(number, number, nccl.SUM, stream=stream)

        encoded_id = base64.b64encode(bytes(unique_id)).decode()
        settings = {"nccl_unique_id_b64": encoded_id, "rank_offset": 1, "world_size": size, "packed": False}
        await asyncio.gather(replica.call("/init_weight_transfer_engine", {"init_info": settings}), self._on_gpu(join))

    async def _send_chunk(self, chunk: Chunk, replica: Replica) -> None:
        communicator = self._links[replica].communicator

        def broadcast(stream: int) -> None:
            for tensor in chunk.values():
                communicator.broadcast(tensor, tensor, 0, stream=stream)

        layout = {
            "names": list(chunk),
            "dtype_names": [str(tensor.dtype).removeprefix("torch.") for tensor in chunk.values()],
            "shapes": [list(tensor.shape) for tensor in chunk.values()],
        }
        await asyncio.gather(replica.call("/update_weights", {"update_info": layout}), self._on_gpu(broadcast))

    async def _on_gpu(self, collectives: Callable[[int], None]) -> None:
        """They run on a thread and a stream of their own, since they block until the replica takes part."""

        def run() -> None:
            torch.cuda.set_device(self._device)
            with torch.cuda.stream(stream := torch.cuda.Stream()):
                collectives(stream.cuda_stream)
            stream.synchronize()

        await asyncio.shield(asyncio.wrap_future(in_background(run)))

    def _unlink(self, replica: Replica) -> None:
        link = self._links.pop(replica, None)
        if link and link.communicator:
            link.communicator.abort()


class _ReceivedWeights(SentWeights):
    """They exist only on the replicas that took part in the transfer."""

    can_load_again = False

    def __init__(self, label: str, receivers: list[ReplicaFacts]) -> None:
        super().__init__(label)
        self._receivers = receivers

    def reach(self, replica: Replica) -> bool:
        return any(facts is replica.facts for facts in self._receivers)

    async def load(self, replica: Replica) -> None:
        pass

    def _discard(self) -> None:
        pass


def _chunks(weights: NamedTensors, device: torch.device) -> Iterator[Chunk]:
    chunk: Chunk = {}
    for name, weight in weights:
        chunk[name] = weight.to(device).contiguous()
        if sum(tensor.nbytes for tensor in chunk.values()) >= CHUNK_BYTES:
            yield chunk
            chunk = {}
    if chunk:
        yield chunk
