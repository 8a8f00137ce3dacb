"""What an actor sends to `critic_train` and `critic_save`. Neither message can name a path.

The update and the command are sent as JSON, so their field names are part of the protocol.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal

import numpy as np

from aligner.algorithm.schedule import RunPlan
from aligner.rollouts.rollout import Rollout
from aligner.serving.protocol import ActorProgress, Tensors, token_inputs

CriticAction = Literal["attach", "reattach", "save", "save_weights", "prune", "export", "heartbeat", "detach"]


@dataclass(frozen=True)
class CriticUpdate:
    """The `update` input of `critic_train`."""

    turn: ActorProgress
    plan: RunPlan


@dataclass(frozen=True)
class CriticCommand:
    """The `command` input of `critic_save`. Its actions are:

    attach        A launch of the actor takes control, and the critic goes back to `turn.steps_done` or before.
    reattach      The same, after the critic has restarted. It never displaces a later launch of the actor.
    save          Write a checkpoint.
    save_weights  Write a checkpoint without the optimizer.
    prune         Delete the checkpoints that are in neither `whole` nor `weights`.
    export        Write model/.
    heartbeat     The actor is alive.
    detach        The actor no longer needs the critic.
    """

    action: CriticAction
    turn: ActorProgress
    whole: list[int]  # for `prune`: the steps whose checkpoints stay resumable
    weights: list[int]  # for `prune`: the steps of which only the weights stay


def training_inputs(rollouts: Sequence[Rollout]) -> Tensors:
    """The tensors of `critic_train`."""
    tokens = token_inputs([rollout.tokens for rollout in rollouts])["tokens"]
    shape = (len(rollouts), tokens.shape[1] - 1)
    returns = np.zeros(shape, np.float32)
    old_values = np.zeros(shape, np.float32)
    mask = np.zeros(shape, np.float32)
    for i, rollout in enumerate(rollouts):
        positions = value_positions(rollout)
        returns[i, positions] = rollout.returns
        old_values[i, positions] = rollout.values
        mask[i, positions] = rollout.sampled
    return {"tokens": tokens, "returns": returns, "prev_values": old_values, "mask": mask}


def value_positions(rollout: Rollout) -> slice:
    """From the prompt's last token to the token before the response's last."""
    return slice(rollout.prompt_length - 1, len(rollout.tokens) - 1)
