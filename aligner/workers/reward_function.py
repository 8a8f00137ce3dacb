"""Calls one reward function in its worker processes. A call that fails, hangs or crashes is tried again."""

import logging
import threading
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from queue import LifoQueue

from aligner.config.reward import FunctionConfig, RewardConfig
from aligner.digests import digest
from aligner.errors import UserError
from aligner.rewards.on_server import kwargs_that_decide_rewards
from aligner.workers.call_queue import Call, CallQueue, split_rows, warn_of_retry
from aligner.workers.function_arguments import GROUND_TRUTH_COLUMNS, ground_truth
from aligner.workers.function_form import FunctionForm
from aligner.workers.function_input import FunctionInput
from aligner.workers.function_results import RowResult
from aligner.workers.function_worker import ASYNC_GRACE_SECONDS, IMPORT_SECONDS, FunctionFailed, FunctionWorker
from aligner.workers.user_code import FunctionAddress
from aligner.workers.worker_messages import ScoreRequest, WorkerReply

log = logging.getLogger(__name__)
_MAX_WAIT_SECONDS = 60  # between two tries


class RewardFunction:
    def __init__(self, function: FunctionConfig, config: RewardConfig) -> None:
        """Starts no process before `load`."""
        self.config = function
        self._timeout_seconds = config.reward_function_timeout_seconds
        self._waits = [min(2**retry, _MAX_WAIT_SECONDS) for retry in range(config.reward_function_retries)]
        self._closed = threading.Event()
        self._workers = [FunctionWorker(function, config, self._closed) for _ in range(function.workers)]
        self._idle_workers: LifoQueue[FunctionWorker] = LifoQueue()
        for worker in reversed(self._workers):
            self._idle_workers.put(worker)
        self._loaded = WorkerReply()
        self._warned_of: set[str] = set()

    def load(self, all_workers: bool) -> None:
        """Raises UserError if the function cannot be loaded, or could not be called.

        The first worker starts alone, so that a mistake is reported early, and a download at import happens once.
        """
        first, *others = self._workers
        self._loaded = self._start(first)
        if self._loaded["warning"]:
            log.warning("%s %s", self.config.label, self._loaded["warning"])
        if all_workers and others:
            with ThreadPoolExecutor(len(others)) as threads:
                list(threads.map(self._start, others))

    @property
    def form(self) -> FunctionForm:
        return FunctionForm(**self._loaded["form"])

    @property
    def is_shipped(self) -> bool:
        return FunctionAddress.parse(self.config.function).is_shipped

    @property
    def digest(self) -> str:
        """Runs store it, so what goes into it must never change."""
        kwargs = kwargs_that_decide_rewards(self.config.function, self.config.kwargs)
        return digest([self._loaded["source"], kwargs, self.config.weight])

    @property
    def file_digests(self) -> dict[str, str]:
        """Of the user's other files that it imports, by name."""
        return {} if self.is_shipped else self._loaded["files"]

    @property
    def max_seconds(self) -> float:
        """The longest that one call can take, if every try needs a new worker and then times out."""
        tries = len(self._waits) + 1
        return tries * (IMPORT_SECONDS + self._timeout_seconds + ASYNC_GRACE_SECONDS) + sum(self._waits)

    @property
    def max_row_seconds(self) -> float:
        """What each row of a request can add to `max_seconds`, by its own time and because calls wait for a worker."""
        waiting = self.max_seconds / (self._batch_size * len(self._workers)) if self._batch_size else 0.0
        return waiting + (len(self._waits) + 1) * self._loaded["row_seconds"]

    def score(self, requests: Sequence[FunctionInput]) -> list[list[RowResult] | FunctionFailed]:
        """Each request's unweighted results, or why it has none. No call holds rows of two requests.

        Several threads may be in this method, and they share the workers.
        """
        requests = [self._prepared(request) for request in requests]
        calls = [
            Call(index, rows)
            for index, request in enumerate(requests)
            for rows in split_rows(request.groups or [None] * len(request), self._batch_size, len(self._workers))
        ]
        queue = CallQueue(calls, self._waits, self._closed)
        for index, request in enumerate(requests):
            if failure := self._missing_column(request):
                queue.give_up(index, failure)
        with ThreadPoolExecutor(len(self._workers)) as threads:
            list(threads.map(lambda _: self._work(queue, requests), self._workers[: len(calls)]))
        return [self._outcome(queue, index, len(request)) for index, request in enumerate(requests)]

    def close(self) -> None:
        """Another thread may be in `score`. It starts no further call."""
        self._closed.set()
        for worker in self._workers:
            worker.stop()

    @property
    def _batch_size(self) -> int | None:
        """A plain function of one row is sent one at a time, so that each row has its own deadline."""
        form = self.form
        return 1 if form.is_per_row and not form.is_async else self.config.batch_size

    def _start(self, worker: FunctionWorker) -> WorkerReply:
        """Only a worker that was killed or frozen is tried again. A mistake in the user's file is reported at once."""
        retries_done = 0
        while True:
            try:
                return worker.start(self._loaded or None)
            except FunctionFailed as failure:
                if not failure.from_outside or retries_done == len(self._waits) or self._closed.is_set():
                    raise UserError(str(failure)) from None
                warn_of_retry(failure, retries_done, self._waits)
                self._closed.wait(self._waits[retries_done])
                retries_done += 1

    def _prepared(self, request: FunctionInput) -> FunctionInput:
        form = self.form
        if request.step is None and not {"finished", "step", "validation"}.isdisjoint(form.keywords):
            self._warn_once("step", "got a request with no step, so it gets step=0. Only an actor sends its own.")
        if form.reads_ground_truth and any(ground_truth(row) is None for row in request.rows):
            columns = ", ".join(GROUND_TRUTH_COLUMNS)
            self._warn_once("ground truth", f"gets ground_truth=None for a record that has none of {columns}.")
        if form.name == "trl":
            return request.with_all_columns()
        return replace(request, groups=None) if form.is_per_row else request

    def _missing_column(self, request: FunctionInput) -> FunctionFailed | None:
        for column in self.form.columns:
            if column not in (request.columns or []):
                return FunctionFailed(f"{self.config.label} takes the column {column!r}, which no record has.")
        return None

    def _work(self, queue: CallQueue, requests: Sequence[FunctionInput]) -> None:
        while call := queue.take():
            batch = requests[call.request].select(call.rows)
            worker = self._idle_workers.get()
            try:
                reply = worker.score(ScoreRequest(batch=vars(batch), indices=call.rows), self._loaded)
            except FunctionFailed as failure:
                queue.finish(call, [None] * len(call.rows), failure)
                continue
            finally:
                self._idle_workers.put(worker)
            if "unforeseen_file" in reply:
                self._warn_of_unforeseen_file(reply["unforeseen_file"])
            queue.finish(call, reply["results"], worker.failure_in(reply))

    def _outcome(self, queue: CallQueue, request: int, count: int) -> list[RowResult] | FunctionFailed:
        if request in queue.failures:
            return queue.failures[request]
        results = queue.results[request]
        if len(results) < count:
            return FunctionFailed(f"{self.config.label} was not called, because the server is stopping.")
        return [results[row] for row in range(count)]

    def _warn_of_unforeseen_file(self, file: str) -> None:
        self._warn_once(
            "unforeseen file",
            f"loaded {file} during a call, in a way that its import statements do not show. A resume will not notice "
            "an edit to that file, unless you import it at the top of the function's file.",
        )

    def _warn_once(self, subject: str, warning: str) -> None:
        if subject not in self._warned_of:
            self._warned_of.add(subject)
            log.warning("%s %s", self.config.label, warning)
