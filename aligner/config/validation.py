"""The actor's keys for validation, and for what its results decide."""

from dataclasses import asdict, dataclass, replace
from typing import Any, Literal, TypeVar

from aligner.config.value_checks import KeyConflict, validate_entry
from aligner.config.value_types import Count, Fraction, Natural, NonNegative, Positive, Temperature, Text

Section = TypeVar("Section")
_NEMO_NAMES = {"val_rewards": "val/reward"}


@dataclass(frozen=True)
class SamplingOverrides:
    """`model.ppo.validation.sampling_params`. A key that is null keeps its value."""

    use_greedy: bool | None
    temperature: Temperature | None
    top_k: Natural | None
    top_p: Fraction | None
    repetition_penalty: Positive | None

    def applied_to(self, sampling: Section) -> Section:
        given = {name: value for name, value in asdict(self).items() if value is not None}
        return replace(sampling, **given)  # type: ignore[type-var]  # it is a dataclass with these fields


@dataclass(frozen=True)
class SetOverrides:
    """An entry of `model.ppo.validation.sets`."""

    samples_per_prompt: Count | None
    pass_threshold: float | None
    sampling_params: SamplingOverrides | None


@dataclass(frozen=True)
class ValidationConfig:
    """`model.ppo.validation`."""

    samples_per_prompt: Count
    pass_threshold: float
    pass_at: list[Count] | Count | None
    sampling_params: SamplingOverrides
    sets: dict[str, Any]

    def __post_init__(self) -> None:
        most = max(self.of_set(name).samples_per_prompt for name in [None, *self.set_names])
        if too_many := [k for k in self._asked_ks if k > most]:
            raise KeyConflict(f"pass_at={too_many[0]} needs that many samples. Raise samples_per_prompt={most}.")

    @property
    def set_names(self) -> list[str]:
        """Of the sets that have settings of their own."""
        return [str(name) for name, entry in self.sets.items() if entry is not None]

    @property
    def ks(self) -> list[int]:
        """The k of each pass@k that is reported."""
        samples = self.samples_per_prompt
        asked = self._asked_ks or [2**power for power in range(samples.bit_length())]
        return sorted({1, samples, *(k for k in asked if k <= samples)})

    def of_set(self, name: str | None) -> "ValidationConfig":
        """With the settings that this set has of its own."""
        entry = {str(key): value for key, value in self.sets.items()}.get(name or "")
        if entry is None:
            return self
        own = validate_entry(SetOverrides, entry, f"sets.{name}")
        samples = own.samples_per_prompt or self.samples_per_prompt
        return ValidationConfig(
            samples_per_prompt=samples,
            pass_threshold=self.pass_threshold if own.pass_threshold is None else own.pass_threshold,
            pass_at=[k for k in self._asked_ks if k <= samples] or ([1] if self._asked_ks else None),
            sampling_params=(own.sampling_params or self.sampling_params).applied_to(self.sampling_params),
            sets={},
        )

    @property
    def _asked_ks(self) -> list[int]:
        return [self.pass_at] if isinstance(self.pass_at, int) else self.pass_at or []


@dataclass(frozen=True)
class MonitorConfig:
    """A validation metric that ranks steps."""

    monitor: Text | None
    mode: Literal["max", "min"]

    def __post_init__(self) -> None:
        if self.monitor is None and self.mode == "min":
            raise KeyConflict("mode=min needs a metric in monitor, since a higher reward is better. Name one.")

    @property
    def ranking(self) -> tuple[str, str] | None:
        """The metric and the mode. None for the default."""
        return None if self.monitor is None else (_NEMO_NAMES.get(self.monitor, self.monitor), self.mode)


@dataclass(frozen=True)
class EarlyStoppingConfig:
    """`exp_manager.early_stopping_callback_params`."""

    monitor: Text | None
    mode: Literal["max", "min"] | None
    patience: Count | None
    min_delta: NonNegative
    stopping_threshold: float | None

    def __post_init__(self) -> None:
        MonitorConfig(self.monitor, self.mode or "max")  # refuses a mode that has no metric

    def monitored(self, checkpoints: MonitorConfig) -> MonitorConfig:
        """The checkpoints' mode applies only to their own metric."""
        inherited = checkpoints.mode if self.monitor == checkpoints.monitor else "max"
        return MonitorConfig(self.monitor, self.mode or inherited)

    @property
    def is_on(self) -> bool:
        return self.patience is not None or self.stopping_threshold is not None
