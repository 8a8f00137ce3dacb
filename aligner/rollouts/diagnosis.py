"""Detects known ways in which a run goes wrong, from its metrics. The trainer and the report both use these rules."""

import math
from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass

from aligner.config.value_types import FailureName
from aligner.rollouts.metrics import Metrics
from aligner.rollouts.summarize import has_rewards

_MIN_WINDOW_STEPS = 3
_MAX_WINDOW_STEPS = 20
_CRITIC_GRACE_STEPS = 20
_NO_GRADIENT_NORM = 1e-6  # below this, a gradient is only rounding error


@dataclass(frozen=True)
class _Windows:
    """A metric's mean over a window of steps. It is NaN if there are no values, so a comparison with it is false."""

    rows: Sequence[Metrics]

    @property
    def steps(self) -> int:
        return len(self.rows)

    @property
    def has_rewards(self) -> bool:
        return has_rewards(self.rows[-1:])

    def first(self, name: str) -> float:
        return self.rows[0].get(name, math.nan)

    def early(self, name: str) -> float:
        """The mean over the first window."""
        return self._mean(name, start=0)

    def late(self, name: str, windows_back: int = 0) -> float:
        """The mean over the last window, or over one before it."""
        return self._mean(name, start=self.steps - (1 + windows_back) * self._width)

    def recent(self, name: str) -> float:
        """The mean over the last window, or over all steps while there are fewer than a window holds."""
        return self._mean(name, start=max(0, self.steps - self._width))

    def late_peak(self, name: str) -> tuple[float, int]:
        """The highest value in the last window, and its step."""
        return max((row[name], int(row["step"])) for row in self.rows[-self._width :] if name in row)

    @property
    def early_steps(self) -> str:
        return _step_range(self.rows[: self._width])

    @property
    def late_steps(self) -> str:
        return _step_range(self.rows[-self._width :])

    @property
    def _width(self) -> int:
        return max(_MIN_WINDOW_STEPS, min(_MAX_WINDOW_STEPS, self.steps // 3))

    def _mean(self, name: str, start: int) -> float:
        if start < 0:
            return math.nan
        values = [row[name] for row in self.rows[start : start + self._width] if name in row]
        return sum(values) / len(values) if values else math.nan  # fmean raises if it meets both infinities


def _step_range(rows: Sequence[Metrics]) -> str:
    return f"steps {int(rows[0]['step'])}-{int(rows[-1]['step'])}"


def _reward_from_length(run: _Windows) -> str | None:
    gain = run.late("rollout/reward") - run.early("rollout/reward")
    before = run.early("rollout/length")
    now = run.late("rollout/length")
    reward_per_token = (run.early("rollout/reward_per_token") + run.late("rollout/reward_per_token")) / 2
    gain_from_length = reward_per_token * (now - before)
    if gain > 0.25 * run.early("rollout/reward_std") and now > 1.25 * before and gain_from_length > 0.7 * gain:
        return (
            f"The reward is rising with length alone: responses grew from a mean of {before:.0f} tokens in "
            f"{run.early_steps} to {now:.0f} in {run.late_steps}, which accounts for most of the gain of {gain:.2f}. "
            "Read the rollouts, and check the reward model for a bias towards long replies."
        )
    return None


def _kl_running_away(run: _Windows) -> str | None:
    before = run.late("rollout/kl", windows_back=1)
    now = run.late("rollout/kl")
    # A reference other than the initial policy is some way off from the start.
    start_per_token = run.first("rollout/kl") / run.first("rollout/length")
    is_far = now / run.late("rollout/length") - start_per_token > 2
    if run.has_rewards and ((now > 15 and now > 2 * before) or is_far):
        peak, step = run.late_peak("rollout/kl")
        return (
            f"The KL is running away: it reached {peak:.1f} per response at step {step}. Raise "
            "trainer.ppo.initial_policy_kl_penalty or model.ppo.kl_loss_coef, or lower model.optim.lr."
        )
    return None


def _leaving_the_teacher(run: _Windows) -> str | None:
    before = run.early("rollout/kl") / run.early("rollout/length")
    now = run.late("rollout/kl") / run.late("rollout/length")
    if not run.has_rewards and now > 1.5 * before and now > before + 0.1:
        return (
            f"The policy is moving away from its teacher: the KL per token rose from a mean of {before:.2f} in "
            f"{run.early_steps} to {now:.2f} in {run.late_steps}. Lower model.optim.lr."
        )
    return None


def _entropy_collapse(run: _Windows) -> str | None:
    before = run.early("actor/entropy")
    now = run.late("actor/entropy")
    if run.has_rewards and now < before / 4:  # a policy with only a teacher takes on the teacher's entropy
        remedy = "model.ppo.entropy_bonus"
        if not math.isnan(run.late("rollout/kl")):
            remedy = f"the KL penalty or {remedy}"
        return (
            f"The entropy has collapsed from a mean of {before:.2f} per token in {run.early_steps} to {now:.2f} in "
            f"{run.late_steps}, so the policy hardly varies its responses. Raise {remedy}, or lower model.optim.lr."
        )
    return None


def _critic_not_learning(run: _Windows) -> str | None:
    explained = run.late("critic/explained_variance")
    if run.steps >= _CRITIC_GRACE_STEPS and explained < 0.05:
        return (
            f"The critic explains nothing: its explained variance averages {explained:.2f} in {run.late_steps}. Raise "
            "its model.optim.lr or head_lr, set trainer.ppo.critic_warmup_steps, or use rloo or grpo, which need none."
        )
    return None


def _responses_truncated(run: _Windows) -> str | None:
    finished = run.late("rollout/finished")
    if finished < 0.5 and not math.isnan(run.late("rollout/turns")):
        return (
            f"Most episodes are cut off: {finished:.0%} end in time in {run.late_steps}. Raise "
            "model.encoder_seq_length, or lower environment.max_turns or max_observation_tokens."
        )
    if finished < 0.5:
        return (
            f"Most responses are cut off: {finished:.0%} end by themselves in {run.late_steps}. Raise "
            "model.ppo.length_params.max_length, or set end_strings. If the task is a continuation of fixed length, "
            "set exp_manager.ignore_failures=[truncation]."
        )
    return None


def _calls_fail(run: _Windows) -> str | None:
    if run.recent("rollout/valid_calls") == 0:
        return "Every tool call fails. Read the errors with `aligner rollouts`: the tool or the calls may be at fault."
    return None


def _no_gradient(run: _Windows) -> str | None:
    has_trainable_tokens = not math.isnan(run.recent("actor/entropy"))
    if has_trainable_tokens and run.recent("actor/grad_norm") < _NO_GRADIENT_NORM:
        if not run.has_rewards:
            return "The policy gets no gradient, so it learns nothing. Check that the teacher is not the same model."
        return (
            "The policy gets no gradient, so it learns nothing. Usually all the responses that are compared get the "
            "same reward. Read the rollouts: decoding may be greedy, or the task too hard or too easy."
        )
    return None


def _constant_reward(run: _Windows) -> str | None:
    if run.recent("rollout/reward_std") == 0 and run.recent("actor/grad_norm") >= _NO_GRADIENT_NORM:
        return (
            "All of a step's responses get the same reward, so the reward teaches nothing. Read the rollouts: the "
            "reward may be wrong, or the task too hard or too easy."
        )
    return None


# Each rule returns a message if it sees its failure.
_RULES: dict[FailureName, Callable[[_Windows], str | None]] = {
    "reward_from_length": _reward_from_length,
    "kl_running_away": _kl_running_away,
    "leaving_the_teacher": _leaving_the_teacher,
    "entropy_collapse": _entropy_collapse,
    "critic_not_learning": _critic_not_learning,
    "truncation": _responses_truncated,
    "failing_tools": _calls_fail,
    "no_gradient": _no_gradient,
    "constant_reward": _constant_reward,
}


@dataclass(frozen=True)
class Finding:
    """A failure, and the first and last steps at which it was seen."""

    first_step: int
    last_step: int
    message: str  # as of the last step


class Diagnosis:
    """Takes a run's rows of metrics one at a time, and applies every rule after each."""

    def __init__(self, ignored: Collection[str] = ()) -> None:
        self._rules = {name: rule for name, rule in _RULES.items() if name not in ignored}
        self._rows: list[Metrics] = []
        self.findings: dict[str, Finding] = {}  # by the name of the rule

    @property
    def steps_checked(self) -> int:
        return len(self._rows)

    @property
    def steps_needed(self) -> int:
        """Until this many steps are checked, some rule cannot see its failure yet."""
        has_critic = any("critic/explained_variance" in row for row in self._rows)
        if has_critic and "critic_not_learning" in self._rules:
            return _CRITIC_GRACE_STEPS
        return 2 * _MIN_WINDOW_STEPS

    def add(self, row: Metrics) -> list[str]:
        """Returns the messages of the failures that are seen for the first time at this step."""
        if not any(name.startswith("rollout/") for name in row):
            return []
        self._rows.append(row)
        step = int(row["step"])
        new_messages = []
        for name, rule in self._rules.items():
            message = rule(_Windows(self._rows))
            if message is None:
                continue
            earlier = self.findings.get(name)
            if earlier is None:
                new_messages.append(message)
            first_step = earlier.first_step if earlier else step
            self.findings[name] = Finding(first_step, step, message)
        return new_messages
