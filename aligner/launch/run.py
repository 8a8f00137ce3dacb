"""`aligner run`: all the roles on this machine, supervised."""

import signal
import tempfile
import time
from pathlib import Path

from aligner.checkpoint.lock import locked
from aligner.config.required import quick_problems
from aligner.config.schema import RunConfig
from aligner.errors import AlignerError, Paused, UserError, refuse
from aligner.launch.display import Display
from aligner.launch.placement import launched
from aligner.launch.process import RoleProcess, stop_all
from aligner.launch.wiring import use_own_token, wanted_roles, wire
from aligner.signals import STOP_SIGNALS

_STOP_SECONDS = 10.0


def run(config: RunConfig) -> None:
    wanted = wanted_roles(config)
    refuse([problem for role in sorted(wanted, reverse=True) for problem in quick_problems(wanted[role], f"{role}.")])
    if launched() or any(role.trainer.num_nodes > 1 for role in wanted.values()):
        raise UserError(
            "aligner run starts its ranks itself, on one node. For more, see examples/scripts/slurm, or start each "
            "role under a launcher."
        )
    use_own_token(wanted)
    display, actor_dir = Display(), Path(config.actor.exp_manager.explicit_log_dir)
    with locked(Path(config.run_dir), "run_dir"), tempfile.TemporaryDirectory(prefix="aligner-run-") as scratch:
        roles = {role: RoleProcess(role, role_config, Path(scratch)) for role, role_config in wire(wanted).items()}
        display.say(f"Starting {', '.join(sorted(roles))}. Their logs are {config.run_dir}/<role>/output.log")
        with display:
            Supervisor(roles, display, config.max_restarts).run()
    from aligner.report.samples import before_and_after  # not before the roles are on their way

    display.say(before_and_after(actor_dir))
    write_report(config)
    display.say(f"The trained policy is in {actor_dir / 'model'}", "bold")


def write_report(config: RunConfig) -> None:
    """The run is done and saved by now, so a report that cannot be written does not fail it."""
    from aligner.report.page import write_page

    try:
        write_page([Path(config.actor.exp_manager.explicit_log_dir)], page := Path(config.run_dir, "report.html"))
        Display().say(f"The report is {page}")
    except AlignerError as error:
        Display().warn(f"There is no report. {error}")


class Supervisor:
    def __init__(self, roles: dict[str, RoleProcess], display: Display, max_restarts: int) -> None:
        self._roles, self._display, self._max_restarts = roles, display, max_restarts
        self._actor = roles["actor"]
        self._signals: list[int] = []
        self._pausing = False

    def run(self) -> None:
        """Returns when the actor is done. However it ends, no process is left."""
        for number in (*STOP_SIGNALS, signal.SIGHUP):
            if number != signal.SIGHUP or signal.getsignal(number) != signal.SIG_IGN:  # nohup still works
                signal.signal(number, lambda number, _: self._signals.append(number))
        patience = 0.0
        try:
            for role in self._roles.values():
                role.start()
            while not self._poll():
                time.sleep(0.1)
            patience = _STOP_SECONDS
        finally:
            stop_all(self._roles.values(), patience)

    def _poll(self) -> bool:
        """Whether the run is done."""
        if self._signals.count(signal.SIGINT) > 1:
            raise Paused("Stopped without saving. Run the same command to carry on from the last checkpoint.")
        if self._signals and not self._pausing:
            self._pausing = True
            self._actor.signal(signal.SIGTERM)
            self._display.say("Saving before the stop. A second Ctrl-C stops at once.")
        codes = {name: role.exit_code() for name, role in self._roles.items()}  # first, so that no event is missed
        for role in self._roles.values():
            self._show(role)
        if codes["actor"] == 0:
            return True
        for name, code in sorted(codes.items()):
            if code is not None:
                self._on_exit(self._roles[name], code)
        return False

    def _show(self, role: RoleProcess) -> None:
        for event in role.events():
            if event["kind"] == "warning":
                self._display.warn(f"{role.role}: {event['message']}")
            elif event["kind"] == "notice" and event["about"] not in self._roles:  # ours are watched from here
                self._display.say(event["message"])
            elif event["kind"] == "step":
                self._display.step(event["metrics"], event["last_step"])

    def _on_exit(self, role: RoleProcess, code: int) -> None:
        message = role.last_words.get("message")
        if code == Paused.exit_code or (self._pausing and role is self._actor and code < 0):
            raise Paused(message or "Stopped. Run the same command to carry on from the last checkpoint.")
        if self._pausing and role.role == "reward":
            return  # it may have had the same signal, and the save does not need it
        if code == UserError.exit_code:
            lines = (message or f"see {role.log}").split("\n")
            named = tuple(f"{name}: " for name in self._roles)  # the actor checks every role
            raise UserError("\n".join(line if line.startswith(named) else f"{role.role}: {line}" for line in lines))
        if code > 0 and not role.last_words.get("retry"):
            raise AlignerError(f"{role.role}: {message or f'exit code {code}.'} Its log is {role.log}")
        cause = (
            f"was killed by signal {-code}" if code < 0 else "was stopped" if code == 0 else "lost one of its processes"
        )
        if role.restarts >= self._max_restarts:
            hint = " The kernel does that when memory runs out." if code == -signal.SIGKILL else ""
            raise AlignerError(
                f"The {role.role} {cause}, and max_restarts={self._max_restarts} are used up.{hint} "
                f"Its log is {role.log}"
            )
        self._display.warn(f"The {role.role} {cause}. Restart {role.restarts + 1} of {self._max_restarts}.")
        role.restart()
