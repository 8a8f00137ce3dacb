"""A user's loss or estimator. Unlike a reward function, it runs in the trainer's own processes."""

import importlib
import inspect
import sys
import traceback
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from types import ModuleType
from typing import Any

from aligner.digests import digest
from aligner.errors import UserCodeFailed, first_line
from aligner.workers.source_digest import source_digest
from aligner.workers.user_code import Frame, FunctionAddress, place_in_user_code


@dataclass(frozen=True)
class TrainerFunction:
    """It can be sent to the other ranks. Each process imports the function once, so later edits do not reach it."""

    setting: str  # key=value, for messages
    address: FunctionAddress
    kwargs: Mapping[str, object]
    source_digest: str  # of the function's file, and of the user's own files that it imports

    @classmethod
    def of(cls, key: str, value: str, kwargs: Mapping[str, object]) -> "TrainerFunction":
        """Imports the function, and checks that it takes one record and `kwargs`."""
        address = FunctionAddress.parse(value)
        if address.file and not address.file.is_file():
            raise UserCodeFailed(f"{key}={value}: there is no file {address.file}.")
        _extend_path(address)
        loaded = cls(f"{key}={value}", address, kwargs, source_digest(address))
        try:
            inspect.signature(loaded.load()).bind(None, **kwargs)
        except TypeError as error:
            raise UserCodeFailed(
                f"{key}={value} cannot be called with one record and {key}_kwargs={dict(kwargs)}: {error}."
            ) from None
        return loaded

    def load(self) -> Callable[..., Any]:
        try:
            module = _import(self.address.file or self.address.location, self.source_digest)
        except (Exception, SystemExit) as error:
            raise self._failure("could not be imported. It raised", error) from None
        function = getattr(module, self.address.name, None)
        if not callable(function):
            raise UserCodeFailed(f"{self.setting}: {self.address.location} has no function {self.address.name}.")
        if inspect.iscoroutinefunction(function):
            raise UserCodeFailed(f"{self.setting} is async, which only a reward function may be. Use a plain def.")
        return function

    def __call__(self, inputs: object) -> Any:
        function = self.load()
        try:
            return function(inputs, **self.kwargs)
        except (Exception, SystemExit) as error:
            raise self._failure("raised", error) from None

    def _failure(self, what_happened: str, error: BaseException) -> UserCodeFailed:
        stack = [Frame(frame.f_code.co_filename, line) for frame, line in traceback.walk_tb(error.__traceback__)]
        reason = first_line(error)
        if isinstance(error, SyntaxError) and error.filename and error.lineno:
            stack.append(Frame(error.filename, error.lineno))
            reason = error.msg
        place = place_in_user_code(stack, self.address)
        return UserCodeFailed(f"{self.setting} {what_happened} {type(error).__name__}: {reason}{place}.")


@cache
def _import(location: Path | str, source_digest: str) -> ModuleType:
    _extend_path(FunctionAddress(str(location), ""))
    if isinstance(location, str):
        return importlib.import_module(location)
    module = ModuleType(f"aligner_user_code_{digest([str(location), source_digest])}")
    module.__file__ = str(location)
    sys.modules[module.__name__] = module  # dataclasses and pickle look a class's module up there
    exec(compile(location.read_bytes(), location, "exec", dont_inherit=True), vars(module))
    return module


def _extend_path(address: FunctionAddress) -> None:
    """The user's folder goes last, so that a file in it cannot take the place of one of the trainer's libraries."""
    folder = str(address.file.parent if address.file else Path.cwd())
    if folder not in sys.path:
        sys.path.append(folder)
