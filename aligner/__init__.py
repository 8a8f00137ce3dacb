"""Reinforcement learning for language models. The names in `__all__` are the public Python interface."""

from importlib import import_module
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from aligner.algorithm.estimators import EstimatorInputs
    from aligner.algorithm.policy_losses import LossInputs
    from aligner.api import evaluate, open_run, sweep, train
    from aligner.errors import AlignerError, Paused, RequestRefused, ServerError, ServerUnavailable, UserError
    from aligner.report.results import Run
    from aligner.serving.client import RewardClient

__all__ = [
    "AlignerError",
    "EstimatorInputs",
    "LossInputs",
    "Paused",
    "RequestRefused",
    "RewardClient",
    "Run",
    "ServerError",
    "ServerUnavailable",
    "UserError",
    "evaluate",
    "open_run",
    "sweep",
    "train",
]
_NAMES_BY_MODULE = {
    "aligner.algorithm.estimators": ["EstimatorInputs"],
    "aligner.algorithm.policy_losses": ["LossInputs"],
    "aligner.api": ["evaluate", "open_run", "sweep", "train"],
    "aligner.errors": ["AlignerError", "Paused", "RequestRefused", "ServerError", "ServerUnavailable", "UserError"],
    "aligner.report.results": ["Run"],
    "aligner.serving.client": ["RewardClient"],
}


def __getattr__(name: str) -> object:
    # Loaded on first use, so that the command line starts quickly.
    for module, names in _NAMES_BY_MODULE.items():
        if name in names:
            return getattr(import_module(module), name)
    raise AttributeError(f"module 'aligner' has no attribute {name!r}")


def __dir__() -> list[str]:
    return __all__
