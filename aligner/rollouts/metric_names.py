"""Splits the names of training and validation metrics, such as `val/gsm8k/reward/format`, into their parts."""

import re
from collections.abc import Collection
from typing import NamedTuple

STDERR_SUFFIX = "_stderr"
# A set's name never starts with "reward", which tells `val/NAME/reward` from `val/reward/PART`.
_NAME = re.compile(r"(rollout|val)/(?:(?!reward)([\w.-]+)/)?(.+)", re.DOTALL)


class MetricName(NamedTuple):
    phase: str  # "rollout" or "val"
    data_set: str  # a validation set or a training source. Empty for all of them together
    quantity: str  # such as "reward/format" or "pass@4"


def split_name(name: str) -> MetricName | None:
    match = _NAME.fullmatch(name)
    return MetricName(match[1], match[2] or "", match[3]) if match else None


def join_name(phase: str, data_set: str, quantity: str) -> str:
    return "/".join(part for part in (phase, data_set, quantity) if part)


def is_standard_error(name: str, names: Collection[str]) -> bool:
    return name.startswith("val/") and name.endswith(STDERR_SUFFIX) and name.removesuffix(STDERR_SUFFIX) in names


def pass_k(quantity: str) -> int | None:
    """The K of `pass@K`."""
    match = re.fullmatch(r"pass@(\d+)", quantity)
    return int(match[1]) if match else None


def validation_sets_in(names: Collection[str]) -> list[str]:
    """The sets that have metrics of their own, in order."""
    parts = filter(None, map(split_name, names))
    return list(dict.fromkeys(name.data_set for name in parts if name.phase == "val" and name.data_set))
