"""What `aligner run` shows in the terminal."""

import re
import sys
from collections import deque
from collections.abc import Sequence
from statistics import fmean

from rich.console import Console
from rich.progress import BarColumn, MofNCompleteColumn, Progress, TextColumn, TimeElapsedColumn
from rich.table import Column
from rich.text import Text

from aligner.errors import printable
from aligner.launch.terminal import safe_stream
from aligner.rollouts.metric_names import validation_sets_in
from aligner.rollouts.metrics import Metrics
from aligner.rollouts.summarize import with_dropped_groups

_STEPS_TO_AVERAGE = 20  # for the time that is left


class Display:
    """Shows a progress bar on a terminal, and one line per step in a file, a pipe or a notebook."""

    def __init__(self) -> None:
        self._console = Console(
            file=safe_stream(sys.stdout),
            force_jupyter=False,
            force_terminal=False if "ipykernel" in sys.modules else None,  # it sets FORCE_COLOR, and has no cursor
            highlight=False,
            markup=False,
            emoji=False,
            soft_wrap=True,
        )
        self._progress = Progress(
            BarColumn(10),
            MofNCompleteColumn(),
            TimeElapsedColumn(),
            TextColumn("{task.description}", markup=False, table_column=Column(no_wrap=False)),
            console=self._console,
            refresh_per_second=2,
            disable=not self._console.is_terminal,
        )
        self._task = self._progress.add_task("loading the models", total=None)
        self._warnings_shown: set[str] = set()
        self._step_seconds: deque[float] = deque(maxlen=_STEPS_TO_AVERAGE)

    def __enter__(self) -> "Display":
        self._progress.start()
        return self

    def __exit__(self, *_: object) -> None:
        if self._console.is_terminal:
            self._progress.stop()

    def say(self, text: str, style: str = "") -> None:
        self._console.print(Text(printable(text), style))

    def table(self, rows: Sequence[Sequence[str]]) -> None:
        """The first row is the header. No cell is cut or wrapped, however narrow the terminal."""
        cells = [[Text(printable(cell).replace("\n", " ")) for cell in row] for row in rows]
        widths = [max(cell.cell_len for cell in column) for column in zip(*cells, strict=True)]
        for number, row in enumerate(cells):
            for cell, width in zip(row, widths, strict=True):
                cell.align("left", width)
            self.say(Text("  ").join(row).plain.rstrip(), "" if number else "bold")

    def warn(self, text: str) -> None:
        if text not in self._warnings_shown:  # a restarted role repeats itself
            self._warnings_shown.add(text)
            self.say(f"warning: {text}", "yellow")

    def step(self, row: Metrics, last_step: int) -> None:
        step = int(row["step"])
        status = "training" if last_step else "evaluating"
        if step:
            status = "  ".join([_training_figures(row), *self._times(row, steps_left=last_step - step)])
        self._progress.update(self._task, completed=step, total=last_step or None, description=status)
        if step and not self._console.is_terminal:
            self.say(f"step {step}/{last_step}  {status}")
        if "val/length" in row and last_step:  # an evaluation ends with a table
            self.say(f"validation at step {step}: {_validation_figures(row, 'val')}")
            for name in validation_sets_in(row):
                self.say(f"  {name}: {_validation_figures(row, f'val/{name}')}")

    def _times(self, row: Metrics, steps_left: int) -> list[str]:
        if "time/step" not in row:
            return []
        self._step_seconds.append(sum(row.get(f"time/{phase}", 0) for phase in ("step", "validation", "save")))
        minutes, seconds = divmod(round(steps_left * fmean(self._step_seconds)), 60)
        hours, minutes = divmod(minutes, 60)
        return [f"{row['time/step']:.1f} s/step", f"{hours}:{minutes:02}:{seconds:02} left"]


def _training_figures(row: Metrics) -> str:
    """A run may have no rewards, or no reference. Under dynamic sampling, the reward is that of all groups."""
    return _joined(
        {
            "reward {:z.3f}": with_dropped_groups(row).get("rollout/reward"),
            "KL {:z.2f}": row.get("rollout/kl"),
            "dropped {:.0%}": row.get("rollout/dropped_share"),
            "length {:.1f}": row.get("rollout/length"),
            "entropy {:z.2f}": row.get("actor/entropy"),
        }
    )


def _validation_figures(row: Metrics, prefix: str) -> str:
    ks = [int(match[1]) for name in row if (match := re.fullmatch(rf"{re.escape(prefix)}/pass@(\d+)", name))]
    error = row.get(f"{prefix}/reward_stderr")
    figures = {"reward {:z.3f}" + ("" if error is None else f" (SE {error:.3f})"): row.get(f"{prefix}/reward")}
    if len(ks) > 1:
        figures |= {f"pass@{k} {{:.3f}}": row[f"{prefix}/pass@{k}"] for k in (1, max(ks))}
    return _joined(figures | {"KL {:z.2f}": row.get(f"{prefix}/kl"), "length {:.1f}": row.get(f"{prefix}/length")})


def _joined(figures: dict[str, float | None]) -> str:
    return "  ".join(form.format(value) for form, value in figures.items() if value is not None)
