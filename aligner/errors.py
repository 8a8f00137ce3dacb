"""Failures that are reported as one message, with no traceback."""

import re
from collections.abc import Iterator
from contextlib import contextmanager


class AlignerError(Exception):
    """A failure that its message explains in full."""

    exit_code = 1


class UserError(AlignerError):
    """The user's input is wrong. The message gives the place, the value and the remedy."""

    exit_code = 2


class UserCodeFailed(UserError):
    """A user's loss or estimator raised an error, or returned something unusable. It has not changed any weight."""


class Paused(AlignerError):
    """A signal or a time limit stopped the run. The same command resumes it."""

    exit_code = 75


class Interrupted(Paused):
    """Ctrl-C paused the run."""


class NonFinite(AlignerError):
    """A loss, gradient or logit is NaN or infinite. It has not changed any weight."""

    def __init__(self, message: str, on_every_rank: bool = False) -> None:
        super().__init__(message)
        self.on_every_rank = on_every_rank  # if so, no rank is left waiting for another, and all can go on


class ProcessDied(AlignerError):
    """A role lost its Triton server or one of its ranks. Restarting the role may help."""


class ServerError(AlignerError):
    """A server gave no usable answer."""


class ServerUnavailable(ServerError):
    """A server could not be reached, or did not answer in time."""


class RequestRefused(ServerError):
    """A server refused the request, and would refuse it again."""


@contextmanager
def collect_problems(problems: list[str], prefix: str = "") -> Iterator[None]:
    """If the block raises a UserError, add its lines to `problems` and go on, so that the next check runs too."""
    try:
        yield
    except UserError as error:
        problems += [prefix + line for line in str(error).split("\n")]


def raise_problems(problems: list[str]) -> None:
    """If there are any, raise them as one UserError, with one line for each distinct problem."""
    if problems:
        raise UserError("\n".join(dict.fromkeys(problems)))


def first_line(error: BaseException) -> str:
    """What a library's exception says, without the advice that follows."""
    lines = str(error).strip().splitlines()
    return lines[0][:300] if lines else type(error).__name__


def printable(text: str) -> str:
    """`text` with its control characters escaped, so that a terminal shows them and does not act on them."""
    return re.sub(r"[\x00-\x08\x0b-\x1f\x7f-\x9f\ud800-\udfff]", lambda match: ascii(match[0])[1:-1], text)


def counted(number: int, noun: str) -> str:
    return f"{number} {noun}{'' if number == 1 else 's'}"
