"""Decides from a run's metrics whether it ends early. It keeps no state, so a resume decides the same."""

from dataclasses import dataclass

from aligner.config.actor import ActorConfig
from aligner.rollouts.metrics import Metrics
from aligner.rollouts.summarize import has_rewards
from aligner.storage.metrics_reader import validation_scores
from aligner.storage.metrics_writer import MetricsWriter


@dataclass(frozen=True)
class EarlyStopping:
    config: ActorConfig
    metrics: MetricsWriter

    def reason(self) -> str | None:
        return early_stop_reason(self.metrics.rows, self.config)

    def step(self) -> int | None:
        """That at which the run ends. A resume may still have to train up to it, from the dumps."""
        return self.metrics.last_step if self.reason() else None


def early_stop_reason(rows: list[Metrics], config: ActorConfig) -> str | None:
    """Why the run ends at the last of `rows`, or None if it goes on."""
    stopping = config.exp_manager.early_stopping_callback_params
    warmup = config.trainer.ppo.critic_warmup_steps  # the policy does not change in those steps
    if not stopping.is_on or not rows or "val/length" not in rows[-1] or rows[-1]["step"] <= warmup:
        return None
    ranking = config.exp_manager.stopping_monitor.ranking
    scores = {step: score for step, score in validation_scores(rows, ranking).items() if not 0 < step <= warmup}
    step = int(rows[-1]["step"])
    if step not in scores:
        return None
    name, mode = ranking or (("val/reward", "max") if has_rewards(rows) else ("val/kl per token", "min"))
    sign = 1 if mode == "max" else -1
    if stopping.stopping_threshold is not None and scores[step] >= sign * stopping.stopping_threshold:
        return f"Stopped early at step {step}: {name} has reached {sign * scores[step]:.4g}."

    best_step = min(scores)
    for later_step, score in scores.items():
        if score > scores[best_step] + stopping.min_delta:
            best_step = later_step
    if stopping.patience is not None and sum(later > best_step for later in scores) >= stopping.patience:
        return (
            f"Stopped early at step {step}: {name} has not improved on {sign * scores[best_step]:.4g}, "
            f"which it had at step {best_step}."
        )
    return None
