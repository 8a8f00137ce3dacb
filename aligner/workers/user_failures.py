"""Inside a worker: imports a user's module, and puts what went wrong in the user's code into words."""

import importlib
import traceback
from pathlib import Path
from types import ModuleType

from aligner.errors import first_line
from aligner.workers.reward_file import import_reward_file
from aligner.workers.user_code import Frame, FunctionAddress, place_in_user_code
from aligner.workers.worker_messages import CallFailure


class BadFunction(Exception):
    """The function is not what it must be. The message becomes the failure's `error`."""


class MayPass(Exception):
    """Like BadFunction, for a failure that another try may not meet."""


def import_user_module(address: FunctionAddress) -> ModuleType:
    if not address.location or not address.name:
        raise BadFunction("is not of the form module:name or file.py:name.")
    path = address.file
    if path is None:
        return importlib.import_module(address.location)
    if not path.is_file() or path.suffix != ".py":
        raise BadFunction(f"cannot be loaded: there is no file {path}.")
    return import_reward_file(path)


def failure_of(error: BaseException, address: FunctionAddress) -> CallFailure:
    if isinstance(error, BadFunction | MayPass):
        return CallFailure(error=str(error), retry_may_help=isinstance(error, MayPass))
    stack = [Frame(frame.f_code.co_filename, line) for frame, line in traceback.walk_tb(error.__traceback__)]
    if isinstance(error, SyntaxError) and error.filename and error.lineno:
        stack.append(Frame(error.filename, error.lineno))
    reason = error.msg if isinstance(error, SyntaxError) else first_line(error).removesuffix(".")
    problem = f"raised {type(error).__name__}: {reason}{place_in_user_code(stack, address)}."
    if address.is_shipped:  # ours raise ValueError for a bad setting or record, which another try would meet again
        return CallFailure(error=problem, retry_may_help=not isinstance(error, ValueError))
    return CallFailure(error=problem, retry_may_help=True, traceback=_traceback_from_user_code(error))


def _traceback_from_user_code(error: BaseException) -> str:
    start = error.__traceback__
    while start and Path(start.tb_frame.f_code.co_filename).is_relative_to(Path(__file__).parents[1]):
        start = start.tb_next
    return "".join(traceback.format_exception(type(error), error, start)).rstrip()
