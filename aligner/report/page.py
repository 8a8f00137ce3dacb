"""`aligner report`: writes one HTML page that needs no other file and no network."""

import base64
import hashlib
import os
from collections.abc import Sequence
from importlib.resources import files
from pathlib import Path

from jinja2 import Environment, StrictUndefined

from aligner.errors import UserError
from aligner.files import atomic_write
from aligner.report.notices import run_notices
from aligner.report.page_data import page_data
from aligner.report.phases import seconds_by_phase
from aligner.report.run_view import RunView
from aligner.report.setting_differences import differing_settings
from aligner.report.validation_table import validation_table
from aligner.report.waiting import describe_waits

# The summary table's columns, and their metrics. A column is left out if no run has its metric.
_HEADLINES = {
    "Validation reward": "val/reward",
    "Reward": "rollout/reward",
    "Share dropped": "rollout/dropped_share",
    "KL": "rollout/kl",
    "Length": "rollout/length",
    "Validation accuracy": "val/accuracy",
    "The longer reply wins": "val/longer_wins",
    "Validation loss": "val/loss",
}
# The files in scripts/. They are joined into one module in this order, since an inline module cannot import another.
_SCRIPTS = (
    "elements",
    "address",
    "data",
    "run_styles",
    "lines",
    "readout",
    "chart_table",
    "chart",
    "curves",
    "step_values",
    "before_and_after",
    "rollout_card",
    "rollout_browser",
    "main",
)


def write_page(folders: Sequence[Path], target: Path) -> None:
    if target.is_dir():
        raise UserError(f"{target} is a folder. Give --output a file name, such as report.html.")
    names = _run_names(folders)
    runs = [RunView(name, folder) for name, folder in zip(names, folders, strict=True)]
    page = _render(runs)
    with atomic_write(target) as draft:
        draft.write_text(page, encoding="utf-8", errors="backslashreplace")


def _run_names(folders: Sequence[Path]) -> list[str]:
    """Each run is named after its run_dir. If two have the same name, all get as much path as tells them apart."""
    resolved = [folder.resolve() for folder in folders]
    run_dirs = [folder.parent if folder.name == "actor" else folder for folder in resolved]
    names = [run_dir.name for run_dir in run_dirs]
    if len(set(names)) == len(names):
        return names
    shared = os.path.commonpath([run_dir.parent for run_dir in run_dirs])
    return [str(run_dir.relative_to(shared)) for run_dir in run_dirs]


def _render(runs: list[RunView]) -> str:
    data = page_data(runs)
    library = f"/*\n{_read_resource('uplot/LICENSE')}*/\n{_read_resource('uplot/uPlot.iife.min.js')}"
    script = "\n".join(_read_resource(f"scripts/{name}.js") for name in _SCRIPTS)
    environment = Environment(autoescape=True, undefined=StrictUndefined, trim_blocks=True, lstrip_blocks=True)
    return environment.from_string(_read_resource("page.html")).render(
        runs=runs,
        only_evaluations=all(run.is_evaluation for run in runs),
        headlines={label: metric for label, metric in _HEADLINES.items() if any(run.change(metric) for run in runs)},
        notices=[run_notices(run) for run in runs],
        differences=differing_settings(runs) if len(runs) > 1 else {},
        validation=validation_table(runs),
        any_dropping=any("rollout/dropped_share" in run.metric_names for run in runs),
        times=[seconds_by_phase(run.rows) for run in runs],
        waits=[describe_waits(run.rows, run.settings) for run in runs],
        data=data,
        style=_read_resource("uplot/uPlot.min.css") + _read_resource("page.css"),
        library=library,
        script=script,
        script_hashes=[_hash(library), _hash(script)],
    )


def _hash(script: str) -> str:
    """The page's Content-Security-Policy lets only the scripts with these hashes run."""
    return base64.b64encode(hashlib.sha256(script.encode()).digest()).decode()


def _read_resource(name: str) -> str:
    return files(__package__).joinpath(name).read_text("utf-8")
