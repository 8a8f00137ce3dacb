"""One rank's place among its role's ranks. It is passed to whatever needs a device or a process group.

A function marked *collective* communicates between ranks. Every rank of the group must call it, and all of them must
make their collective calls in the same order, or they hang.
"""

from collections.abc import Sequence
from dataclasses import dataclass, field
from datetime import timedelta
from typing import TypeVar, cast

import torch.distributed as dist

from aligner.distributed.device import ComputeDevice

T = TypeVar("T")
COLLECTIVE_TIMEOUT = timedelta(hours=1)  # for a rank that hangs; `Ranks` notices a dead one at once


@dataclass
class World:
    compute: ComputeDevice
    rank: int = 0
    size: int = 1
    control_group: dist.ProcessGroup | None = None  # a gloo group of all ranks, for Python objects
    _groups: dict[str, dist.ProcessGroup] = field(default_factory=dict)

    def group(self, members: list[list[int]]) -> dist.ProcessGroup:
        """Collective over all ranks, with the same `members`. Create these groups once, and return this rank's.

        As in torch.distributed, a rank that is in none of them gets None.
        """
        if not dist.is_initialized():  # megatron-core needs process groups even for one rank
            dist.init_process_group(self.compute.dist_backend, store=dist.HashStore(), rank=0, world_size=1)
        key = str(members)
        if key not in self._groups:
            own_group, _ = dist.new_subgroups_by_enumeration(members, timeout=COLLECTIVE_TIMEOUT)
            self._groups[key] = own_group
        return self._groups[key]

    def all_gather_dicts(self, part: dict[int, T], group: dist.ProcessGroup | None = None) -> dict[int, T]:
        """Collective over `group`, or over all ranks. Returns the union of every rank's `part`."""
        size = group.size() if group else self.size
        if size == 1:
            return part
        parts: list[dict[int, T]] = [{} for _ in range(size)]
        dist.all_gather_object(parts, part, group or self.control_group)
        return {key: value for gathered in parts for key, value in gathered.items()}

    def scatter(self, parts: Sequence[T], replicas: list[list[int]]) -> T:
        """Collective over all ranks. Rank 0 gives a part for each replica, and every rank gets its own replica's."""
        if self.size == 1:
            return parts[0]
        received: list[T | None] = [None]
        if first_ranks := self._first_ranks(replicas):
            sent = [None, *parts[1:]] if self.rank == 0 else None
            dist.scatter_object_list(received, sent, group=first_ranks, group_src=0)
        own_part = parts[0] if self.rank == 0 else cast(T, received[0])
        return broadcast(own_part, self.group(replicas), source=0) if len(replicas) < self.size else own_part

    def gather(self, part: T, replicas: list[list[int]]) -> list[T]:
        """Collective over all ranks. Rank 0 gets the part of each replica's first rank. The others get nothing."""
        if len(replicas) == 1:
            return [part]
        parts = [part] * len(replicas) if self.rank == 0 else None
        if first_ranks := self._first_ranks(replicas):
            dist.gather_object(part, parts, group=first_ranks, group_dst=0)
        return parts or []

    def _first_ranks(self, replicas: list[list[int]]) -> dist.ProcessGroup | None:
        return self.group([[ranks[0] for ranks in replicas]])

    def barrier(self) -> None:
        """Collective over all ranks."""
        if self.size > 1:
            dist.barrier(self.control_group)


def broadcast(value: T | None, group: dist.ProcessGroup | None, source: int) -> T:
    """Collective over `group`. Returns the `value` of its `source`-th rank; the other ranks may pass None."""
    objects = [value]
    if group is not None and group.size() > 1:
        dist.broadcast_object_list(objects, group=group, group_src=source)
    return cast(T, objects[0])
