"""Gives each episode its own generators behind `random` and `numpy.random`.

Libraries such as GEM and TextArena seed and draw from those global generators. Episodes that shared them would disturb
each other, in an order that depends on timing.
"""

import random
from collections.abc import Callable
from contextvars import ContextVar
from functools import cached_property
from types import ModuleType
from typing import Any

import numpy as np


class EpisodeGenerators:
    def __init__(self, seed: int) -> None:
        self._seed = seed

    @cached_property
    def python(self) -> random.Random:
        return random.Random(self._seed)

    @cached_property
    def numpy(self) -> np.random.RandomState:
        return np.random.RandomState(self._seed)


# Outside any episode, as during an import, the draws are those of a fixed seed. So all workers start alike.
current: ContextVar[EpisodeGenerators] = ContextVar("generators", default=EpisodeGenerators(0))  # noqa: B039


class _CurrentRandomState(np.random.RandomState):
    """Stands in for numpy's global generator, which SciPy and scikit-learn take from its private name."""

    def __getattribute__(self, name: str) -> Any:
        return getattr(current.get().numpy, name)


def redirect_global_generators() -> None:
    """Call it before the user's code is imported, which may do `from random import choice`."""
    _redirect(random, random.Random, lambda: current.get().python)
    _redirect(np.random, np.random.RandomState, lambda: current.get().numpy)
    stand_in = _CurrentRandomState.__new__(_CurrentRandomState)
    vars(np.random.mtrand)["_rand"] = stand_in


def _redirect(module: ModuleType, generator_class: type, generator: Callable[[], object]) -> None:
    def redirected(name: str) -> Callable[..., Any]:
        def draw(*args: object, **kwargs: object) -> Any:
            return getattr(generator(), name)(*args, **kwargs)

        draw.__module__ = module.__name__  # so that pickle finds it
        draw.__name__ = draw.__qualname__ = name
        return draw

    for name in module.__all__:
        if callable(getattr(generator_class, name, None)):
            setattr(module, name, redirected(name))
