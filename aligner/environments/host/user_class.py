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
    parameters = inspect.signature(reset).parameters
    kinds = {parameter.kind for parameter in parameters.values()}
    required = [
        name
        for name, parameter in parameters.items()
        if parameter.default is parameter.empty and parameter.kind <= parameter.POSITIONAL_OR_KEYWORD
    ]
    if required and not {"row", "seed"}.issuperset(required):  # it has other names for them
        return reset(*(row, seed)[: len(required)]) if "seed" not in parameters else reset(row, seed=seed)
    takes_seed = "seed" in parameters or inspect.Parameter.VAR_KEYWORD in kinds
    return reset(**({"row": row} if "row" in parameters else {}), **({"seed": seed} if takes_seed else {}))
