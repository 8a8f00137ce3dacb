"""Finds the actor's folder from the path that a user gives for a run."""

from pathlib import Path

from aligner.errors import UserError


def actor_dir(run: str | Path) -> Path:
    """`run` is the run_dir of `aligner run`, or the actor's own folder."""
    for folder in (Path(run) / "actor", Path(run)):
        if (folder / "run.json").is_file() and (folder / "metrics.jsonl").is_file():
            return folder
    if any(Path(run).glob("*/actor/metrics.jsonl")):
        raise UserError(f"{run} holds several runs, as a sweep's folder does. Give one, or to `report` all: {run}/*/")
    problem = "holds no run" if Path(run).is_dir() else "is not a folder"
    raise UserError(f"{run} {problem}. Give a run_dir, or an actor's exp_manager.explicit_log_dir.")
