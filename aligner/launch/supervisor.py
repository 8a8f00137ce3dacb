"""Watches the roles of `aligner run`: shows their progress, restarts those that die or freeze, and stops them all."""

import signal
import threading
import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager

from aligner.errors import AlignerError, Interrupted, Paused, UserError
from aligner.launch.child import RoleProcess, stop_all
from aligner.launch.display import Display
from aligner.launch.events import NoticeEvent, StepEvent, WarningEvent
from aligner.launch.liveness import describe_stall
from aligner.launch.roles import DRIVER, SERVERS
from aligner.signals import STOP_SIGNALS

_STOP_SECONDS = 10.0  # for the servers to stop by themselves after a run that went well


class Supervisor:
    def __init__(self, children: dict[str, RoleProcess], display: Display, max_restarts: int) -> None:
        self._children = children
        self._driver = children[DRIVER.name]
        self._display = display
        self._max_restarts = max_restarts
        self._signals_received: list[int] = []
        self._pausing = False

    def run(self) -> None:
        """Returns when the driver is done. However the run ends, no process is left behind."""
        grace_seconds = 0.0
        with self._catching_stop_signals():
            try:
                for child in self._children.values():
                    child.start()
                while not self._poll():
                    time.sleep(0.1)
                grace_seconds = _STOP_SECONDS
            finally:
                stop_all(list(self._children.values()), grace_seconds)

    @property
    def was_signalled(self) -> bool:
        return bool(self._signals_received)

    def pause_error(self, message: str) -> Paused:
        """The driver was sent SIGTERM, whichever signal came here."""
        if signal.SIGINT in self._signals_received:
            return Interrupted(message.replace("by SIGTERM", "by Ctrl-C"))
        return Paused(message)

    @contextmanager
    def _catching_stop_signals(self) -> Iterator[None]:
        """A script or a notebook gets its own handlers back. Only the main thread can have any."""
        under_nohup = signal.getsignal(signal.SIGHUP) == signal.SIG_IGN
        numbers = STOP_SIGNALS if under_nohup else (*STOP_SIGNALS, signal.SIGHUP)
        with ExitStack() as restoring:
            for number in numbers if threading.current_thread() is threading.main_thread() else ():
                earlier = signal.signal(number, lambda received, _: self._signals_received.append(received))
                restoring.callback(signal.signal, number, signal.SIG_DFL if earlier is None else earlier)
            yield

    def _poll(self) -> bool:
        """Returns whether the run is done."""
        if self._signals_received.count(signal.SIGINT) > 1:
            raise Interrupted("Stopped without saving. Run the same command to carry on from the last checkpoint.")
        if self._signals_received and not self._pausing:
            self._pausing = True
            self._driver.send_signal(signal.SIGTERM)
            self._display.say("Saving before the stop. A second Ctrl-C stops at once.")
        for child in self._children.values():
            child.kill_if_frozen()
        # Exit codes are read before events, so that a role that has exited has also given its reason.
        exit_codes = {name: child.exit_code() for name, child in self._children.items()}
        for child in self._children.values():
            self._show_events(child)
        if exit_codes[DRIVER.name] == 0:
            return True
        # The driver comes last. If it stopped together with a server, the server has the cause.
        for name in sorted(exit_codes, key=lambda name: name == DRIVER.name):
            if (code := exit_codes[name]) is not None:
                self._handle_exit(self._children[name], code)
        return False

    def _show_events(self, child: RoleProcess) -> None:
        for event in child.read_events():
            if isinstance(event, WarningEvent):
                self._display.warn(f"{child.role.name}: {event.message}")
            elif isinstance(event, StepEvent):
                self._display.step(event.metrics, event.last_step)
            elif isinstance(event, NoticeEvent) and event.about not in self._children:
                self._display.say(event.message)  # the supervisor itself reports on the roles that it started

    def _handle_exit(self, child: RoleProcess, code: int) -> None:
        """Restart the role, or raise the error that ends the run. A negative `code` is the signal that killed it."""
        message = child.exit_event.message if child.exit_event else None
        if code == Paused.exit_code or (self._pausing and child is self._driver and code < 0):
            raise self.pause_error(message or "Stopped. Run the same command to carry on from the last checkpoint.")
        if self._pausing and not child.role.trains:
            return  # it may have had the same signal, and the save does not need it
        if code == UserError.exit_code:
            raise UserError(self._with_role_names(child, message or f"see {child.log_file}"))
        if code > 0 and not (child.exit_event and child.exit_event.restart_may_help):
            message = message or f"exit code {code}."
            raise AlignerError(f"{child.role.name}: {message} {self._where_to_look(child, message)}")
        self._restart(child, code)

    def _restart(self, child: RoleProcess, code: int) -> None:
        what_happened = f"The {child.role.name} {_describe_exit(child, code)}"
        if child.restarts >= self._max_restarts:
            may_lack_memory = code == -signal.SIGKILL and not child.froze
            hint = " The kernel does that when memory runs out." if may_lack_memory else ""
            raise AlignerError(
                f"{what_happened}, and max_restarts={self._max_restarts} are used up.{hint} Its log is {child.log_file}"
            )
        self._display.warn(f"{what_happened}. Restart {child.restarts + 1} of {self._max_restarts}.")
        child.restart()

    def _where_to_look(self, child: RoleProcess, message: str) -> str:
        """An error about a server has its cause in that server's log, whichever role it stopped."""
        for name in SERVERS:
            server = f"the {name} server"  # as `Connection` names it in every error
            if name != child.role.name and server in message.lower():
                if name in self._children:
                    return f"The log of {server} is {self._children[name].log_file}"
                return f"See the log of {server}, which this run did not start."
        return f"Its log is {child.log_file}"

    def _with_role_names(self, child: RoleProcess, message: str) -> str:
        """Start each line with the role's name. The driver checks every role, so some of its lines have one already."""
        prefixes = tuple(f"{name}: " for name in self._children)
        lines = [line if line.startswith(prefixes) else f"{child.role.name}: {line}" for line in message.split("\n")]
        return "\n".join(lines)


def _describe_exit(child: RoleProcess, code: int) -> str:
    if child.froze:
        return f"{describe_stall(child.stall_seconds)}, so it was killed"
    if code < 0:
        return f"was killed by signal {-code}"
    return "was stopped" if code == 0 else "lost one of its processes"
