"""`aligner run`: starts all the roles on this machine, and supervises them."""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from aligner.config.required import quick_problems
from aligner.config.run import RoleConfig, RunConfig, log_dir, wanted_roles
from aligner.errors import AlignerError, Paused, UserError, raise_problems
from aligner.launch.child import RoleProcess
from aligner.launch.display import Display
from aligner.launch.memory_files import create_memory_file
from aligner.launch.placement import placement_from_launcher
from aligner.launch.role_folder import create_log
from aligner.launch.roles import DRIVER, ROLES, RUN_ROLES
from aligner.launch.spawn import Handover, config_file
from aligner.launch.supervisor import Supervisor
from aligner.launch.wiring import prepare_tokens, wire
from aligner.storage.lock import locked
from aligner.storage.run_status import note_end, status_bytes


def run(config: RunConfig, launched_at: float | None = None) -> Paused | None:
    """The time limit counts from `launched_at`, on the monotonic clock, or else from the start of this process.

    If a signal came too late to pause the run, its error is returned, so that a caller starts no further run.
    """
    roles = wanted_roles(config)
    check_quickly(roles)
    display = Display()
    results = log_dir(roles[DRIVER.name])
    _refuse_folder_of_sweep(Path(config.run_dir), results)
    with (
        _tokens_prepared(roles),
        locked(Path(config.run_dir), "run_dir"),
        _role_processes(wire(roles), launched_at) as children,
    ):
        for name, child in children.items():  # if this has to wait for space, Ctrl-C still ends it
            create_log(child.log_file, roles[name])
        display.say(f"Starting {', '.join(sorted(children))}. Each role logs to {config.run_dir}/<role>/output.log")
        supervisor = Supervisor(children, display, config.max_restarts)
        with reported_if_stopped(config, results), display:
            supervisor.run()
    _show_results(config, results, display)
    return supervisor.pause_error("Stopped. Run the same command to carry on.") if supervisor.was_signalled else None


def _refuse_folder_of_sweep(run_dir: Path, results: Path) -> None:
    """A single run there would replace the sweep's report, and the sweep could not be resumed."""
    holds_sweep = (run_dir / "results.csv").exists() and any(run_dir.glob(f"*=*/{DRIVER.name}/run.json"))
    if holds_sweep and not (results / "run.json").exists():
        raise UserError(f"run_dir={run_dir} holds a sweep. Add -m to go on with it, or give this run a new folder.")


def _show_results(config: RunConfig, results: Path, display: Display) -> None:
    # At the top, these imports would delay the start.
    from aligner.report.rollout_text import before_and_after
    from aligner.report.tables import evaluation_table

    if config.is_evaluation:
        display.table(evaluation_table(results))
        write_report(config, results)
        display.say(f"The responses are in {results / 'validation'}", "bold")
    else:
        display.say(before_and_after(results))
        write_report(config, results)
        display.say(f"The trained policy is in {results / 'model'}", "bold")


@contextmanager
def reported_if_stopped(config: RunConfig, results: Path) -> Iterator[None]:
    """A run that pauses or fails gets a report that says so. A launch that was refused changes nothing."""
    before = status_bytes(results)
    try:
        yield
    except AlignerError as error:
        if status_bytes(results) != before:
            note_end(results, error)
            write_report(config, results)
        raise


def write_report(config: RunConfig, results: Path) -> None:
    """The run is saved by now, so a report that cannot be written does not make it fail."""
    from aligner.report.page import write_page

    page = Path(config.run_dir, "report.html")
    try:
        write_page([results], page)
        Display().say(f"The report is {page}")
    except AlignerError as error:
        Display().warn(f"There is no report. {error}")


@contextmanager
def _tokens_prepared(roles: dict[str, RoleConfig]) -> Iterator[None]:
    """A script's next run may need a variable that this one drops."""
    before = dict(os.environ)
    try:
        prepare_tokens(roles)
        yield
    finally:
        os.environ.update({name: value for name, value in before.items() if name not in os.environ})


@contextmanager
def _role_processes(roles: dict[str, RoleConfig], launched_at: float | None) -> Iterator[dict[str, RoleProcess]]:
    """They are not started yet. The memory files through which they talk are closed after the block."""
    gate = create_memory_file()
    peers = {name: config_file(config) for name, config in roles.items() if name != DRIVER.name}
    handover = Handover(gate=gate, peers=peers, launched_at=launched_at)
    children = {name: RoleProcess(ROLES[name], config, handover) for name, config in roles.items()}
    try:
        yield children
    finally:
        for descriptor in {descriptor for child in children.values() for descriptor in child.handover.descriptors()}:
            os.close(descriptor)


def check_quickly(roles: dict[str, RoleConfig]) -> None:
    """These checks need no model, so they run before any process is started."""
    problems = []
    for name in RUN_ROLES:
        if name in roles:
            problems += quick_problems(roles[name], f"{name}.")
    raise_problems(problems)
    if placement_from_launcher() or any(config.trainer.num_nodes > 1 for config in roles.values()):
        raise UserError(
            "aligner run starts its ranks itself, on one node. For several nodes, see examples/scripts/slurm, or "
            "start each role under a launcher."
        )
