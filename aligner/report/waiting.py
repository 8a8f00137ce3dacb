"""How long the trainer and the generator waited for each other, and which setting would shorten each wait."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from statistics import fmean, median

from aligner.rollouts.metrics import Metrics

_AHEAD = "model.ppo.buffer.steps_ahead"
_SHARE_WORTH_SHORTENING = 0.1


@dataclass(frozen=True)
class Wait:
    subject: str
    seconds: float  # the mean over the steps that have it
    share: float  # of the time of those steps
    advice: str  # empty if the wait is usually too short to matter, or follows from another


def describe_waits(rows: Sequence[Metrics], settings: Mapping[str, object]) -> list[Wait]:
    """`settings` are those of run.json."""
    ahead = settings.get(_AHEAD, 0)
    uses_vllm = settings.get("model.ppo.generation.engine") == "vllm"
    overlap = f"Set {_AHEAD}=1, so that the next rollouts are made while a step trains."
    for_rollouts = "Give the generator more replicas, with its trainer.devices." if ahead else overlap
    if not uses_vllm:
        for_rollouts = (
            "The built-in engine generates on the trainer's devices. Set model.ppo.generation.engine=vllm, or raise "
            "model.ppo.buffer.generate_samples."
        )
    more_workers = f"Raise reward_function_workers or the reward server's trainer.devices, and {_AHEAD} with them."
    waits = {
        "time/wait_rollouts": ("The trainer waited for rollouts", for_rollouts),
        "time/wait_environment": (
            "Episodes waited for their environment",
            "If it computes, raise environment.workers. If it waits, keep environment.use_threads=true.",
        ),
        "time/wait_reward": ("The trainer waited for rewards", more_workers if ahead else overlap),
        "time/generator_wait_weights": (
            "The generator waited for weights",
            "Move devices from the generator to the actor, with their trainer.devices." if ahead else overlap,
        ),
        "time/weight_transfer": (
            "A transfer of the weights took",
            "Put model.ppo.generation.weights_dir on a faster disk, set model.ppo.generation.weight_transfer=nccl, or "
            "train with LoRA.",
        ),
    }
    described = []
    for metric, (subject, advice) in waits.items():
        if steps := [row for row in rows if metric in row and row.get("time/step")]:
            seconds = fmean(row[metric] for row in steps)
            share = seconds / fmean(row["time/step"] for row in steps)
            # The median, because no setting shortens the one long wait for a process that restarts.
            usual_share = median(_own_seconds(row, metric) / row["time/step"] for row in steps)
            described.append(Wait(subject, seconds, share, advice if usual_share >= _SHARE_WORTH_SHORTENING else ""))
    return described


def _own_seconds(row: Metrics, metric: str) -> float:
    """While the trainer waits for rewards, the generator waits too, however the devices are split between them."""
    return row[metric] - (row.get("time/wait_reward", 0) if metric == "time/generator_wait_weights" else 0)
