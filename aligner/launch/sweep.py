"""`aligner run -m`: takes a sweep's runs one after the other, and compares them."""

import csv
from dataclasses import dataclass
from pathlib import Path

from aligner.config.run import wanted_roles
from aligner.config.sweep import Sweep, SweepRun, short_key
from aligner.errors import AlignerError, Paused, UserError, collect_problems, raise_problems
from aligner.files import atomic_write
from aligner.launch.display import Display
from aligner.launch.roles import DRIVER
from aligner.launch.run import check_quickly, run
from aligner.report.page import write_page
from aligner.report.tables import cell, headline_metrics, last_values
from aligner.storage.lock import locked
from aligner.storage.run_record import read_run_record
from aligner.storage.run_status import read_status


@dataclass(frozen=True)
class FailedRun:
    name: str
    error: AlignerError


def run_sweep(sweep: Sweep, launched_at: float | None = None) -> list[FailedRun]:
    """A run that fails, as one does at too high a learning rate, does not stop the others. One that pauses does.

    A finished run is launched again too. That does nothing, unless its data, code or settings have changed: then it is
    refused, and so never compared with runs that had others.
    """
    check_sweep(sweep)
    display = Display()
    failures: list[FailedRun] = []
    with locked(sweep.folder, "run_dir"):
        try:
            for number, member in enumerate(sweep.runs, start=1):
                display.say(f"Run {number} of {len(sweep.runs)}: {member.name}", "bold")
                try:
                    late_signal = run(member.config, launched_at)
                except Paused:
                    raise
                except AlignerError as error:
                    display.say(f"{member.name} failed: {error}", "red")
                    failures.append(FailedRun(member.name, error))
                    continue
                if late_signal and number < len(sweep.runs):
                    raise late_signal
        finally:
            _compare(sweep, failures, display)
    return failures


def check_sweep(sweep: Sweep) -> None:
    if (sweep.folder / DRIVER.name / "run.json").exists():
        raise UserError(f"run_dir={sweep.folder} holds a single run. Give the sweep a new folder.")
    problems: list[str] = []
    for member in sweep.runs:
        with collect_problems(problems):
            check_quickly(wanted_roles(member.config))
    raise_problems(problems)


def raise_failures(failures: list[FailedRun], sweep: Sweep) -> None:
    if failures:
        kind = UserError if all(isinstance(failure.error, UserError) for failure in failures) else AlignerError
        lines = [f"{failure.name}: {str(failure.error).splitlines()[0]}" for failure in failures]
        raise kind("\n".join([f"{len(failures)} of the sweep's {len(sweep.runs)} runs failed.", *lines]))


def _compare(sweep: Sweep, failures: list[FailedRun], display: Display) -> None:
    states = [_state(member, failures) for member in sweep.runs]
    # What a refused run's folder holds was made under other conditions.
    shown = [
        member for member, state in zip(sweep.runs, states, strict=True) if state not in ("refused", "not started")
    ]
    if not shown:
        return
    try:
        results = [last_values(member.results_folder) if member in shown else {} for member in sweep.runs]
        display.table(_table(sweep, states, results))
        _warn_of_other_prompts(shown, display)
        _write_csv(sweep.folder / "results.csv", sweep, states, results)
        write_page([member.results_folder for member in shown], sweep.folder / "report.html")
        display.say(f"The sweep's results are in {sweep.folder / 'results.csv'} and {sweep.folder / 'report.html'}")
    except AlignerError as error:
        display.warn(f"The sweep has no report. {error}")


def _warn_of_other_prompts(members: list[SweepRun], display: Display) -> None:
    held_out = [member for member in members if member.holds_prompts_out]
    records = [read_run_record(member.results_folder) for member in held_out]
    if len({record.inputs["validation"] for record in records if record and "validation" in record.inputs}) > 1:
        display.warn(
            "The runs held out different prompts for validation, as they do with different seeds, so their val/ "
            "metrics differ for that reason too. To compare them, give actor.model.data.data_prefix.validation."
        )


def _state(member: SweepRun, failures: list[FailedRun]) -> str:
    folder = member.results_folder
    state = read_status(folder).state if (folder / "run.json").exists() else "not started"
    has_failed = any(failure.name == member.name for failure in failures)
    return "refused" if has_failed and state != "failed" else state


def _table(sweep: Sweep, states: list[str], results: list[dict[str, float]]) -> list[list[str]]:
    keys = list(sweep.runs[0].values)
    metrics = headline_metrics(results, sweep.runs[0].ranking_metric)
    rows = [[*(short_key(key, keys) for key in keys), "state", "step", *metrics]]
    for member, state, values in zip(sweep.runs, states, results, strict=True):
        step = f"{values['step']:.0f}" if values else ""
        rows.append([*member.values.values(), state, step, *(cell(values, name) for name in metrics)])
    return rows


def _write_csv(path: Path, sweep: Sweep, states: list[str], results: list[dict[str, float]]) -> None:
    metrics = sorted({name for values in results for name in values} - {"step"}, key=lambda n: (n[:4] != "val/", n))
    with atomic_write(path) as draft, draft.open("w", newline="", encoding="utf-8", errors="backslashreplace") as file:
        writer = csv.DictWriter(file, ["run", *sweep.runs[0].values, "state", "step", *metrics])
        writer.writeheader()
        for member, state, values in zip(sweep.runs, states, results, strict=True):
            writer.writerow({"run": member.name, **member.values, "state": state, **values})
