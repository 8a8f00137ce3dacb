"""The arguments of one call to a reward function, in each form. They follow TRL's GRPOTrainer and verl's managers."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from aligner.workers.function_form import KEYWORD_ARGUMENTS, FunctionForm
from aligner.workers.function_input import FunctionInput
from aligner.workers.function_results import LoggedNumbers

GROUND_TRUTH_COLUMNS = ("reward_model.ground_truth", "ground_truth", "answer", "solution")
_NOT_TRL_COLUMNS = ("prompt", "completion", *KEYWORD_ARGUMENTS["trl"])


@dataclass(frozen=True)
class TrainerState:
    """The fields of transformers' class of this name that say how far a run is."""

    global_step: int  # the steps taken so far
    max_steps: int | None


class ExtraInfo(dict[str, Any]):
    """A record's `extra_info`. verl adds two keys to it, which have these values for a response of one turn."""

    def __missing__(self, key: str) -> Any:
        return {"num_turns": None, "rollout_reward_scores": {}}[key]


def call_arguments(
    form: FunctionForm, batch: FunctionInput, logged: LoggedNumbers
) -> tuple[list[object], dict[str, object]]:
    """The positional and the keyword arguments. For a function that is called per row, `batch` has one row."""
    if form.name == "aligner":
        return [batch.prompts, batch.responses, batch.rows], _wanted(form, _our_keywords(batch))
    if form.name == "trl":
        return [], _trl_columns(batch) | _wanted(form, _trl_keywords(batch, logged))
    lists = _verl_lists(batch)
    values = [column[0] for column in lists] if form.is_per_row else lists
    return [], _wanted(form, dict(zip(KEYWORD_ARGUMENTS[form.name], values, strict=True)))


def ground_truth(row: Mapping[str, Any]) -> object:
    """From verl's own column, or else from where other data sets keep the answer. None if the record has none."""
    for column in GROUND_TRUTH_COLUMNS:
        value: object = row
        for key in column.split("."):
            value = value.get(key) if isinstance(value, Mapping) else None
        if value is not None:
            return value
    return None


def _wanted(form: FunctionForm, offered: Mapping[str, object]) -> dict[str, object]:
    return {name: offered[name] for name in form.keywords}


def _our_keywords(batch: FunctionInput) -> dict[str, object]:
    return {
        "messages": batch.messages or [None] * len(batch),
        "tokens": batch.tokens or [None] * len(batch),
        "finished": batch.finished or [True] * len(batch),
        "step": batch.step or 0,
        "validation": batch.validation,
    }


def _trl_keywords(batch: FunctionInput, logged: LoggedNumbers) -> dict[str, object]:
    prompts: list[object] = list(batch.prompts)
    completions: list[object] = list(batch.responses)
    for i, messages in enumerate(batch.prompt_messages or []):
        if messages is not None:
            prompts[i] = messages
            turns = batch.turn_messages and batch.turn_messages[i]
            completions[i] = turns or [{"role": "assistant", "content": batch.responses[i]}]
    step = batch.step or 0
    steps_taken = step if batch.validation else max(0, step - 1)
    return {
        "prompts": prompts,
        "completions": completions,
        "completion_ids": batch.tokens or [None] * len(batch),
        "trainer_state": TrainerState(steps_taken, batch.max_steps),
        "log_extra": logged.log_extra,
        "log_metric": logged.log_metric,
    }


def _trl_columns(batch: FunctionInput) -> dict[str, object]:
    """A record that lacks a column has None there, as it would in a Dataset."""
    names = [name for name in batch.columns or [] if name not in _NOT_TRL_COLUMNS]
    return {name: [row.get(name) for row in batch.rows] for name in names}


def _verl_lists(batch: FunctionInput) -> list[list[Any]]:
    extra_infos = [row.get("extra_info") or {} for row in batch.rows]
    return [
        [row.get("data_source") for row in batch.rows],
        batch.responses,
        [ground_truth(row) for row in batch.rows],
        [ExtraInfo(info) if isinstance(info, dict) else info for info in extra_infos],
    ]
