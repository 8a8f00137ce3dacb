"""A server's life: it starts Triton, serves its endpoints until a signal arrives, and stops."""

import errno
import logging
import secrets
import signal
import threading
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from pathlib import Path

from aligner.config.server_sections import ServerConfig
from aligner.errors import AlignerError, ProcessDied, ServerError
from aligner.serving.connection import Connection
from aligner.serving.endpoint import Endpoint
from aligner.serving.ports import local_address
from aligner.serving.triton.admission import FrontEndSettings
from aligner.serving.triton.binding import EndpointRunner, bind_endpoint
from aligner.serving.triton.large_requests import serving_large_requests
from aligner.serving.triton.monitor import TritonMonitor
from aligner.serving.triton.pytriton_fixes import PatchedTriton
from aligner.serving.triton.scratch import TritonScratch, clean_up_after_dead_servers, new_scratch
from aligner.serving.triton.statistics import StatisticsLogger
from aligner.serving.triton.watchdog import running_watchdog
from aligner.signals import on_stop_signal

log = logging.getLogger(__name__)
_START_SECONDS = 180.0
_DRAIN_SECONDS = 5.0  # for the requests that are under way when the server stops
_FULL_DISK_TRIES = 300  # a second apart


class _TritonCrashed(ProcessDied):
    """One of Triton's processes has ended, as opposed to frozen."""


class TritonServer:
    def __init__(
        self,
        role: str,
        config: ServerConfig,
        token: str | None,
        log_dir: Path,
        replicas: int,
        stall_seconds: float,
    ) -> None:
        """`replicas` is the data-parallel size."""
        self._role = role
        self._config = config
        self._front_end = FrontEndSettings(
            config.host,
            config.port,
            token=token or secrets.token_urlsafe(),  # one that is made up still keeps others from unloading our models
            inference_needs_token=bool(token),
            max_request_tokens=config.max_request_tokens,
        )
        self._connection = Connection(role, local_address(config.host), config.port, self._front_end.token)
        self._log_file = log_dir / "triton.log"
        self._replicas = replicas
        self._stall_seconds = stall_seconds
        self._stop_requested = threading.Event()
        self._was_suspended = threading.Event()

    def serve(
        self,
        endpoints: Sequence[Endpoint],
        statistics: StatisticsLogger,
        delay_stop: Callable[[], bool] = lambda: False,
    ) -> None:
        """Serve until a signal to stop, and after it for as long as `delay_stop` returns True."""
        on_stop_signal(lambda *_: self._stop_requested.set())
        signal.signal(signal.SIGCONT, lambda *_: self._was_suspended.set())
        clean_up_after_dead_servers()
        overlaps_requests = all(endpoint.overlaps_requests for endpoint in endpoints)
        self._front_end = replace(self._front_end, overlaps_requests=overlaps_requests)
        runners = {endpoint.name: EndpointRunner(endpoint) for endpoint in endpoints}
        while True:
            try:
                return self._serve_until_stop(runners, statistics, delay_stop)
            except _TritonCrashed as error:
                # Triton's Python backend gives its stub 1 s by the wall clock, and so may crash after a suspension.
                if not self._was_suspended.is_set():
                    raise
                self._was_suspended.clear()
                log.warning("%s It had been suspended, so it is started again.", error)

    def _serve_until_stop(
        self, runners: Mapping[str, EndpointRunner], statistics: StatisticsLogger, delay_stop: Callable[[], bool]
    ) -> None:
        with ExitStack() as stack:
            monitor = self._start_when_there_is_space(runners, stack)
            if monitor is None:
                return
            while not self._stop_requested.is_set() or delay_stop():
                self._check_triton(monitor)
                statistics.log_if_due(self._connection, runners)
                time.sleep(0.1)
            log.info("Stopping.")
            _drain(runners)

    def _start_when_there_is_space(
        self, runners: Mapping[str, EndpointRunner], stack: ExitStack
    ) -> TritonMonitor | None:
        """Triton runs until `stack` closes. Returns None if a signal to stop comes during a wait for space."""
        for attempt in range(_FULL_DISK_TRIES):
            try:
                return stack.enter_context(self._running_triton(runners))
            except OSError as error:
                if not _is_lack_of_space(error):
                    raise
                if attempt == 0:
                    log.warning("The temporary folder is full. Waiting up to %d s for space.", _FULL_DISK_TRIES)
            time.sleep(1)
            if self._stop_requested.is_set():
                return None
        raise AlignerError("Triton cannot start, as the temporary folder is full. Free space there, or set TMPDIR.")

    @contextmanager
    def _running_triton(self, runners: Mapping[str, EndpointRunner]) -> Iterator[TritonMonitor]:
        with new_scratch() as scratch:
            triton = PatchedTriton(scratch)
            for runner in runners.values():
                bind_endpoint(triton, runner, self._config, self._replicas)
            with (
                serving_large_requests(scratch.large_request_socket, runners),
                running_watchdog(triton.prepare_launch(), self._front_end, scratch, self._log_file) as watchdog_pid,
            ):
                monitor = TritonMonitor(watchdog_pid, scratch, self._stall_seconds)
                self._wait_until_ready(triton, monitor, scratch)
                yield monitor

    def _wait_until_ready(self, triton: PatchedTriton, monitor: TritonMonitor, scratch: TritonScratch) -> None:
        while not self._stop_requested.is_set():
            self._check_triton(monitor)
            if _is_ready(self._connection):
                monitor.mark_ready()
                scratch.unlink_shared_memory()  # so that no kill can leave it behind
                if triton.connect_callables():
                    log.info("The %s server is ready at %s:%d.", self._role, self._config.host, self._config.port)
                    return
            if monitor.clock.seconds() > _START_SECONDS:
                raise ProcessDied(f"Triton did not start within {_START_SECONDS:g} s. See {self._log_file}.")
            time.sleep(0.1)

    def _check_triton(self, monitor: TritonMonitor) -> None:
        if fault := monitor.find_fault():
            error_class = _TritonCrashed if monitor.has_lost_a_process() else ProcessDied
            raise error_class(f"Triton died under the {self._role} server: {fault}. See {self._log_file}.")


def _is_lack_of_space(error: OSError) -> bool:
    """tempfile reports that every folder it tried was full as a missing file."""
    return error.errno in (errno.ENOSPC, errno.EDQUOT) or "No usable temporary directory" in str(error)


def _is_ready(connection: Connection) -> bool:
    try:
        connection.get("/v2/health/ready", seconds=1)
    except ServerError:
        return False
    return True


def _drain(runners: Mapping[str, EndpointRunner]) -> None:
    deadline = time.monotonic() + _DRAIN_SECONDS
    while any(runner.is_busy() for runner in runners.values()) and time.monotonic() < deadline:
        time.sleep(0.05)
