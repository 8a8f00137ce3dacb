"""A reward function inside its worker: imports it, calls it in its form, and says what went wrong."""

import hashlib
import inspect
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any

from aligner.workers.function_arguments import call_arguments
from aligner.workers.function_form import form_of
from aligner.workers.function_input import FunctionInput
from aligner.workers.function_results import BadResult, LoggedNumbers, RowResult, read_results
from aligner.workers.function_signature import signature_problem, signature_warning
from aligner.workers.imported_files import ImportedFiles
from aligner.workers.user_code import Frame, FunctionAddress, place_in_user_code
from aligner.workers.user_failures import BadFunction, failure_of, import_user_module
from aligner.workers.worker_messages import CallFailure, LoadRequest, WorkerReply, edited_problem, timeout_problem


@dataclass
class _Invocation:
    """One call of the user's function."""

    indices: list[int]  # its rows' places in their request
    logged: LoggedNumbers = field(default_factory=LoggedNumbers)
    returned: Any = None
    failure: CallFailure | None = None


class LoadedFunction:
    def __init__(self, request: LoadRequest) -> None:
        self._request = request
        self._address = address = FunctionAddress.parse(request["function"])
        self._imports = ImportedFiles(address)
        module = import_user_module(address)
        if not hasattr(module, address.name):
            raise BadFunction(f"cannot be loaded: {address.location} has no function {address.name}.")
        self._function = getattr(module, address.name)
        row_seconds = _checked_row_seconds(request) if address.is_shipped else 0.0
        if problem := signature_problem(self._function, request["kwargs"], request["kwargs_key"]):
            raise BadFunction(problem)
        self._form = form_of(self._function, request["kwargs"])
        # Our own functions are identified by name alone, so that upgrading aligner does not make a run look changed.
        file = getattr(module, "__file__", None)
        own_file = Path(file).resolve() if file and not address.is_shipped else None
        source = own_file.read_bytes() if own_file else b""
        self.description = WorkerReply(
            source=hashlib.sha256(address.name.encode() + source).hexdigest(),
            files=self._imports.collect(own_file),
            form=asdict(self._form),
            warning=signature_warning(self._function, request["kwargs"]),
            row_seconds=row_seconds,
            failures=[],
        )

    def score(self, batch: FunctionInput, indices: list[int]) -> WorkerReply:
        """One call, or one for each row. Those of an async function run concurrently, and each fails alone."""
        if self._form.is_per_row:
            calls = [self._call(batch.select([i]), [index]) for i, index in enumerate(indices)]
        else:
            calls = [self._call(batch, indices)]
        self._await([call for call in calls if inspect.isawaitable(call.returned)])
        results = [result for call in calls for result in self._results(call)]
        reply = WorkerReply(results=results, failures=[call.failure for call in calls if call.failure])
        if edited := self._imports.edited_before_use():
            failure = CallFailure(error=edited_problem(edited), retry_may_help=False)
            reply = WorkerReply(results=[None] * len(indices), failures=[failure, *reply["failures"]])
        if unforeseen := self._imports.unforeseen():
            reply["unforeseen_file"] = str(unforeseen[0])
        return reply

    def _call(self, batch: FunctionInput, indices: list[int]) -> _Invocation:
        call = _Invocation(indices)
        positional, keywords = call_arguments(self._form, batch, call.logged)
        try:
            call.returned = self._function(*positional, **keywords | self._request["kwargs"])
        except BaseException as error:  # sys.exit() and asyncio's CancelledError too
            call.failure = failure_of(error, self._address)
        return call

    def _await(self, calls: list[_Invocation]) -> None:
        if not calls:
            return
        from aligner.workers.event_loop import StillWaiting, await_all  # asyncio would slow every worker's start

        seconds = self._request["timeout_seconds"]
        row_seconds = sum(len(call.indices) for call in calls) * self.description["row_seconds"]
        outcomes = await_all([call.returned for call in calls], seconds + row_seconds)
        for call, outcome in zip(calls, outcomes, strict=True):
            error = outcome.exception()
            if error is None:
                call.returned = outcome.result()
            elif isinstance(error, StillWaiting):
                problem = f"{timeout_problem(seconds)}{place_in_user_code(error.stack, self._address)}."
                call.failure = CallFailure(error=problem, retry_may_help=True, timed_out=True)
            else:
                call.failure = failure_of(error, self._address)

    def _results(self, call: _Invocation) -> list[RowResult] | list[None]:
        if call.failure is None:
            try:
                results = read_results([call.returned] if self._form.is_per_row else call.returned, call.indices)
                call.logged.add_to(results)
                return results
            except BadResult as error:
                problem = f"returned {error}{self._place_of_definition()}."
                call.failure = CallFailure(error=problem, retry_may_help=error.retry_may_help)
            except BaseException as error:  # a generator's code runs only now
                call.failure = failure_of(error, self._address)
        return [None] * len(call.indices)

    def _place_of_definition(self) -> str:
        code = getattr(inspect.unwrap(self._function), "__code__", None)
        return place_in_user_code([Frame(code.co_filename, code.co_firstlineno)] if code else [], self._address)


def _checked_row_seconds(request: LoadRequest) -> float:
    """Refuses a shipped function's bad kwargs, which a server that is started by hand has not checked yet."""
    from aligner.rewards import on_server, row_checker  # it would slow the start of other functions' workers

    try:
        row_checker(request["function"], **request["kwargs"])
    except ValueError as error:
        raise BadFunction(f"cannot be used: {error}") from None
    return on_server.seconds_per_row(request["function"], request["kwargs"])
