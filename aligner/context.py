"""What a program's `main` gets from whatever started it."""

from __future__ import annotations

import time
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import TYPE_CHECKING

from aligner.config.actor import ActorConfig
from aligner.config.reward_training import RewardTrainingConfig
from aligner.config.run import RoleConfig
from aligner.config.value_types import seconds_of
from aligner.pause import PauseRequest
from aligner.rollouts.metrics import StepCallback

if TYPE_CHECKING:
    from aligner.distributed.ranks import Ranks


def _do_nothing(*_: object) -> None:
    pass


@dataclass(frozen=True)
class RoleContext:
    """The defaults suit a program that runs alone, in the caller's process."""

    joined_ranks: Ranks | None  # None for a program that runs no model itself
    pause: PauseRequest = field(default_factory=PauseRequest)
    node: int = 0  # for a role that is one process on each of its nodes: which of them this is
    launched_at: float = field(default_factory=time.monotonic)  # the time limit counts from here
    peers: Mapping[str, RoleConfig] = field(default_factory=dict)  # servers that wait for this program to check them
    on_checked: Callable[[], None] = _do_nothing  # called once the checks have passed, before any weights load
    on_loaded: Callable[[], None] = _do_nothing  # called once the models are loaded
    on_step: StepCallback = _do_nothing

    @property
    def ranks(self) -> Ranks:
        assert self.joined_ranks is not None
        return self.joined_ranks

    def deadline(self, config: ActorConfig | RewardTrainingConfig) -> float:
        """When a training run must pause, on the monotonic clock. It is infinite if the config sets no limit."""
        limits = [config.trainer.max_time, config.exp_manager.max_time_per_run]
        return self.launched_at + min(seconds_of(limit) for limit in limits)
