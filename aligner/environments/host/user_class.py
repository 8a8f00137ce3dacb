"""An environment that is a user's class, in our form or in Gymnasium's."""

import inspect
from collections.abc import Callable
from functools import partial
from typing import Any

from aligner.environments.host.awaiting import on_the_loop, settled
from aligner.environments.host_messages import EpisodeReply
from aligner.workers.user_failures import BadFunction

_LARGEST_REWARD = 1e30  # so that an episode's sum fits into float32
_STEP_FORM = "Return (observation, reward, done), or Gymnasium's five results."


def check_factory(factory: Callable[..., object], kwargs: dict[str, Any]) -> None:
    if inspect.isclass(factory):
        _check_methods(factory)
    try:
        inspect.signature(factory).bind(**kwargs)
    except TypeError as error:
        raise BadFunction(f"cannot be called with environment.kwargs={kwargs}: {error}.") from None


class UserEnvironment:
    def __init__(self, factory: Callable[..., object], kwargs: dict[str, Any]) -> None:
        create = partial(factory, **kwargs)
        is_async = inspect.iscoroutinefunction(getattr(factory, "step", None))
        self._environment = settled(on_the_loop(create) if is_async else create())
        _check_methods(type(self._environment))

    def reset(self, row: dict[str, Any], seed: int) -> EpisodeReply:
        opening = settled(_call_reset(self._environment.reset, row, seed))
        if isinstance(opening, tuple) and len(opening) == 2:  # Gymnasium's (observation, info)
            opening = opening[0]
        return EpisodeReply(observation=opening)

    def step(self, action: Any) -> EpisodeReply:
        result = settled(self._environment.step(action))
        if not isinstance(result, tuple | list) or len(result) not in (3, 5):
            raise BadFunction(f"returned {result!r:.80} from step. {_STEP_FORM}")
        observation, reward, *flags = result[:4]
        if any(flag not in (True, False) for flag in flags):
            raise BadFunction(f"returned {flags!r:.80} from step, where it says whether it is done. {_STEP_FORM}")
        return EpisodeReply(observation=observation, reward=checked_reward(reward), done=any(flags))

    def close(self) -> None:
        if hasattr(self._environment, "close"):
            settled(self._environment.close())


def checked_reward(reward: Any) -> float:
    """None is no reward for this turn."""
    try:
        if not isinstance(reward, str) and abs(value := float(reward or 0)) <= _LARGEST_REWARD:
            return value
    except (TypeError, ValueError, OverflowError):
        pass
    raise BadFunction(f"gave the reward {reward!r:.80}. Give a finite number.")


def _check_methods(environment_class: type) -> None:
    for method in ("reset", "step"):
        if not callable(getattr(environment_class, method, None)):
            raise BadFunction(
                f"gives a {environment_class.__name__}, which has no method {method}. An environment needs "
                "reset(row, seed) and step(action). For plain functions, use environment.tools."
            )


def _call_reset(reset: Callable[..., object], row: dict[str, Any], seed: int) -> object:
    """It gets those of the two that it takes. Gymnasium's and GEM's take only the seed."""
    parameters = inspect.signature(reset).parameters.values()
    positional = [p for p in parameters if p.kind <= p.POSITIONAL_OR_KEYWORD]
    named = [p for p in parameters if p.kind in (p.POSITIONAL_ONLY, p.POSITIONAL_OR_KEYWORD, p.KEYWORD_ONLY)]
    for_seed = next((p for p in named if "seed" in p.name.lower()), None)
    for_row = next((p for p in named if p.name == "row"), None)
    if for_row is None and positional and positional[0] is not for_seed and positional[0].name != "options":
        for_row = positional[0]
    unfilled = [p for p in positional if p.default is p.empty and p not in (for_row, for_seed)]
    for_row = for_row or next(iter(unfilled), None)
    for_seed = for_seed or next((p for p in unfilled if p is not for_row), None)
    values = {p.name: value for p, value in ((for_row, row), (for_seed, seed)) if p}
    if for_seed is None and any(p.kind is p.VAR_KEYWORD for p in parameters):
        values["seed"] = seed
    by_position = [values.pop(p.name) for p in positional if p.kind is p.POSITIONAL_ONLY and p.name in values]
    return reset(*by_position, **values)
