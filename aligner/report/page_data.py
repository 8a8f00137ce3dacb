"""The data that the page's scripts read, compressed. scripts/data.js unpacks it."""

import base64
import json
import zlib
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from aligner.report.browser import browser_data
from aligner.report.charts import choose_charts
from aligner.report.prompt_changes import prompt_changes
from aligner.report.run_view import RunView

# A page's runs share these amounts of text. They keep a run of 10,000 steps under 10 MB.
_ROLLOUT_TOKENS = 150_000
_COMPARED_CHARACTERS = 900_000
_MAX_SHARES = 6  # with more runs, the page grows, so that each run still has a useful sample


@dataclass(frozen=True)
class PageData:
    """Both are base64, so no text of a user's can be taken for HTML."""

    description: str  # JSON
    metrics: str  # each run's `_metric_bytes`, one after another


def page_data(runs: Sequence[RunView]) -> PageData:
    shares = min(len(runs), _MAX_SHARES)
    described = [
        {
            "name": run.name,
            "steps": [int(row["step"]) for row in run.logged_rows],
            "metrics": run.metric_names,
            "marks": _marked_steps(run),
            "changes": prompt_changes(run.validations, _COMPARED_CHARACTERS // shares),
            "browser": browser_data(run, _ROLLOUT_TOKENS // shares),
        }
        for run in runs
    ]
    description = json.dumps({"runs": described, "charts": choose_charts(runs)}, separators=(",", ":"))
    return PageData(_packed(description.encode()), _packed(b"".join(_metric_bytes(run) for run in runs)))


def _marked_steps(run: RunView) -> list[int]:
    if run.record is None:
        return []
    branch = [run.record.parent.step] if run.record.parent else []
    return sorted({*branch, *(change.step for change in run.record.changes)})


def _metric_bytes(run: RunView) -> bytes:
    """For each metric, a byte for each row that says whether the row has it, and then its values as float64.

    That is exact, keeps NaN apart from a missing value, and takes half the space of JSON.
    """
    pieces = []
    for name in run.metric_names:
        pieces.append(bytes(name in row for row in run.logged_rows))
        pieces.append(np.array([row[name] for row in run.logged_rows if name in row], "<f8").tobytes())
    return b"".join(pieces)


def _packed(data: bytes) -> str:
    return base64.b64encode(zlib.compress(data)).decode()
