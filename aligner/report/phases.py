"""Splits a run's time among the phases of a step."""

from collections.abc import Sequence

from aligner.rollouts.metrics import Metrics

# The label of each time/ metric. page.css colours the phases by their order here.
_PHASES = {
    "generate": "Generate",
    "reference": "Reference",
    "wait_reward": "Wait for rewards",
    "wait_values": "Wait for values",
    "train": "Train",
    "wait_critic_update": "Wait for the critic's update",
    "validation": "Validate",
    "save": "Save",
    "send_weights": "Send weights",
    "recompute": "Recompute log-probs",
}
_PHASES_BETWEEN_STEPS = ("validation", "save")  # time/step does not include them


def seconds_by_phase(rows: Sequence[Metrics]) -> dict[str, float]:
    """The last entry is the time that steps spent outside every phase."""

    def total(phase: str) -> float:
        return sum(row.get(f"time/{phase}", 0) for row in rows)

    phases = _PHASES
    if total("weight_transfer"):  # vLLM generates in the background, so only the wait is a phase
        phases = {"wait_rollouts": "Wait for rollouts"} | _PHASES
        del phases["generate"]
    seconds = {label: total(phase) for phase, label in phases.items()}
    in_phases = sum(total(phase) for phase in phases if phase not in _PHASES_BETWEEN_STEPS)
    label = "Other" if total("train") else "Steps"  # reward-model training times only whole steps
    seconds[label] = max(0.0, total("step") - in_phases)
    return seconds
