"""Sends each prompt's group of rollouts to the reward functions as soon as the group is complete."""

import threading
from collections.abc import Callable, Sequence
from concurrent.futures import Future
from queue import SimpleQueue

from aligner.background import in_background
from aligner.rollouts.rollout import Rollout


def send_complete_groups(
    rollouts: Sequence[Future[Rollout]], group_size: int, send: Callable[[list[int]], None], max_requests: int
) -> None:
    """Call `send` with the indices of whole groups, on up to `max_requests` threads, until every group is sent.

    The groups that become complete while all threads are busy go together in the next call.
    """
    arrivals: SimpleQueue[int] = SimpleQueue()
    for index, rollout in enumerate(rollouts):
        rollout.add_done_callback(lambda _, index=index: arrivals.put(index))  # type: ignore[misc]
    free_threads = threading.Semaphore(max_requests)
    lacking = [group_size] * (len(rollouts) // group_size)
    requests: list[Future[None]] = []
    while any(lacking):
        free_threads.acquire()
        if any(request.done() and request.exception() for request in requests):
            break
        groups = _next_complete_groups(arrivals, lacking, group_size)
        members = [group * group_size + i for group in sorted(groups) for i in range(group_size)]
        requests.append(in_background(send, members))
        requests[-1].add_done_callback(lambda _: free_threads.release())
    for request in requests:
        request.result()


def _next_complete_groups(arrivals: SimpleQueue[int], lacking: list[int], group_size: int) -> list[int]:
    """Waits for at least one. `lacking` counts, for each group, the rollouts that have not arrived."""
    groups: list[int] = []
    while not (groups and arrivals.empty()):
        group = arrivals.get() // group_size
        lacking[group] -= 1
        if not lacking[group]:
            groups.append(group)
    return groups
