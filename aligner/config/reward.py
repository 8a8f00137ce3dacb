"""The reward server's keys. Their defaults and meanings are in examples/conf/inference_rm.yaml."""

import json
import re
from dataclasses import dataclass
from typing import Any, ClassVar

from aligner.config.dotted_keys import leaf_keys
from aligner.config.sections import ExpManagerConfig, HardwareConfig
from aligner.config.server_sections import ScoringModelConfig, ServerConfig
from aligner.config.value_checks import KeyConflict, validate
from aligner.config.value_types import Count, ModelName, Natural, Purpose, Seconds, Text
from aligner.errors import UserError

MODEL_PART = "reward_model"  # the name of the reward model's score among a reward's parts
JUDGE = "aligner.rewards:judge"
_FUNCTION_NAME = re.compile(r"\w[\w-]*")


@dataclass(frozen=True)
class RewardInferenceConfig(ServerConfig):
    """`inference`."""

    model_name: ModelName


@dataclass(frozen=True)
class RewardModelConfig(ScoringModelConfig):
    """`model`."""

    pair_input: bool | None


@dataclass(frozen=True)
class FunctionEntry:
    """One entry of `reward_functions`, as the user wrote it."""

    function: Text
    weight: float | None
    kwargs: dict[str, Any] | None
    workers: Count | None
    batch_size: Count | None


@dataclass(frozen=True)
class FunctionConfig:
    """One reward function with its defaults filled in, from `reward_function` or from `reward_functions`."""

    name: str  # of its part of the reward, and of its metrics
    key: str  # reward_function, or reward_functions.NAME
    function: str  # module:name or file.py:name
    weight: float
    kwargs: dict[str, Any]
    workers: int
    batch_size: int | None

    @property
    def is_short_form(self) -> bool:
        return self.key == "reward_function"

    @property
    def label(self) -> str:
        """Every message about the function starts with this."""
        return f"{self.key}={self.function}"

    @property
    def kwargs_key(self) -> str:
        return "reward_function_kwargs" if self.is_short_form else f"{self.key}.kwargs"


@dataclass(frozen=True)
class RewardConfig:
    """The config of `aligner serve-reward`, and `reward` in that of `aligner run`."""

    DEFAULTS_FILE: ClassVar[str] = "inference_rm"
    ROLE: ClassVar[str] = "reward"
    MODEL_PURPOSE: ClassVar[Purpose] = "reward"

    trainer: HardwareConfig
    inference: RewardInferenceConfig
    rm_model_file: Text | None
    rm_model_weight: float
    reward_functions: dict[str, Any]
    reward_function: Text | None
    reward_function_kwargs: dict[str, Any]
    reward_function_weight: float
    reward_function_workers: Count
    reward_function_batch_size: Count | None
    reward_function_timeout_seconds: Seconds
    reward_function_retries: Natural
    exp_manager: ExpManagerConfig
    model: RewardModelConfig

    def __post_init__(self) -> None:
        if self.rm_model_weight != 1 and self.rm_model_file is None:
            raise KeyConflict(f"rm_model_weight={self.rm_model_weight:g} applies to rm_model_file, which is not set.")
        if any(function.function == JUDGE for function in self.functions):
            _refuse_judge_key("reward_function_kwargs", self.reward_function_kwargs)
        if not self._named_functions():
            return
        if self.reward_function is not None:
            raise KeyConflict(
                f"reward_function={self.reward_function} is the short form of reward_functions, and both are set. "
                "Set it to null, and give that function an entry in reward_functions if you want it too."
            )
        if self.reward_function_weight != 1:
            raise KeyConflict(
                f"reward_function_weight={self.reward_function_weight:g} does not apply to reward_functions. "
                "Set reward_functions.NAME.weight."
            )

    def check_head_settings(self) -> None:
        has_settings = self.model.reward_standardization.enable or self.model.regression.attribute_weights
        if has_settings and self.rm_model_file is None:
            raise UserError(
                "model.reward_standardization and model.regression apply to rm_model_file, which is not set."
            )

    @property
    def has_function(self) -> bool:
        return bool(self.functions)

    @property
    def functions(self) -> list[FunctionConfig]:
        """Sorted by name, so that the order in which they were written changes no sum."""
        if self.reward_function is None:
            return self._named_functions()
        name = self.reward_function.rpartition(":")[2]
        entry = FunctionEntry(
            self.reward_function, self.reward_function_weight, self.reward_function_kwargs, None, None
        )
        return [self._with_defaults("reward_function" if name == MODEL_PART else name, "reward_function", entry)]

    def _named_functions(self) -> list[FunctionConfig]:
        """An entry that is null is left out, so that an override can remove one that a file has set."""
        functions = [
            self._with_defaults(str(name), f"reward_functions.{name}", _read_entry(str(name), entry))
            for name, entry in self.reward_functions.items()
            if entry is not None
        ]
        return sorted(functions, key=lambda function: function.name)

    def _with_defaults(self, name: str, key: str, entry: FunctionEntry) -> FunctionConfig:
        is_judge = entry.function == JUDGE  # it takes a whole request in one worker, so that its `concurrency` holds
        return FunctionConfig(
            name=name,
            key=key,
            function=entry.function,
            weight=1.0 if entry.weight is None else entry.weight,
            kwargs=entry.kwargs or {},
            workers=1 if is_judge else entry.workers or self.reward_function_workers,
            batch_size=entry.batch_size or (None if is_judge else self.reward_function_batch_size),
        )


def _read_entry(name: str, data: object) -> FunctionEntry:
    key = f"reward_functions.{name}"
    keys = leaf_keys(FunctionEntry)
    if not _FUNCTION_NAME.fullmatch(name):
        raise KeyConflict(f"reward_functions has the name {name!r}. Use only letters, digits, _ and -.")
    if name == MODEL_PART:
        raise KeyConflict(f"{key}: that name is the reward model's. Set rm_model_file, or choose another name.")
    if not isinstance(data, dict):
        raise KeyConflict(f"{key}={data!r}: expected a mapping, as in {key}.function=file.py:name.")
    if unknown := [str(given) for given in data if given not in keys]:
        raise KeyConflict(f"{key}.{unknown[0]}: there is no such key. An entry has {', '.join(keys)}.")
    try:
        entry = validate(FunctionEntry, data, key)
        json.dumps(entry.kwargs)
    except UserError as error:
        raise KeyConflict(str(error)) from None
    except TypeError as error:
        raise KeyConflict(f"{key}.kwargs: {error}. Give text, numbers, lists and mappings.") from None
    location, _, function_name = entry.function.rpartition(":")
    if not location or not function_name.isidentifier():
        raise KeyConflict(
            f"{key}.function={entry.function}: expected module:name or file.py:name. "
            "For a reward model, set rm_model_file and rm_model_weight."
        )
    if entry.function == JUDGE:
        _refuse_judge_key(f"{key}.kwargs", entry.kwargs or {})
        if entry.workers not in (None, 1):
            raise KeyConflict(f"{key}.workers={entry.workers}: the judge needs only one. Set its kwargs.concurrency.")
    return entry


def _refuse_judge_key(key: str, kwargs: dict[str, Any]) -> None:
    """While the config is read, so that nothing has printed or stored it yet."""
    from aligner.rewards.judge_key import refuse_key_in  # at the top, this import would delay every command

    try:
        refuse_key_in(kwargs)
    except ValueError as error:
        raise KeyConflict(f"{key}: {error}") from None
