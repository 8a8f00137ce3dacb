"""What an actor adds, as JSON, to `critic_train` and `critic_save`. Neither can name a path."""

from dataclasses import dataclass
from typing import Literal

from aligner.algorithm.schedule import Plan
from aligner.serving.protocol import Turn


@dataclass(frozen=True)
class Update:
    turn: Turn
    plan: Plan


@dataclass(frozen=True)
class Command:
    """
    attach        a launch of the actor takes the critic over, and takes it back to `turn.steps_done` or before
    reattach      the same after the critic's restart; it never displaces a later launch
    save          write a checkpoint; `save_weights` leaves the optimizer out
    prune         keep the checkpoints in `whole`, the weights of those in `weights`, and no others
    export        write model/
    heartbeat     the actor is alive
    detach        the actor needs the critic no longer
    """

    action: Literal["attach", "reattach", "save", "save_weights", "prune", "export", "heartbeat", "detach"]
    turn: Turn
    whole: list[int]
    weights: list[int]
