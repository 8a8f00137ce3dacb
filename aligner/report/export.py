"""`aligner export`: writes the policy of a kept step as a Hugging Face folder."""

import logging
import shutil
from pathlib import Path

from aligner.errors import UserError
from aligner.files import atomic_write, check_folder_is_empty
from aligner.rollouts.summarize import has_rewards
from aligner.storage.checkpoints import CheckpointStore, DamagedCheckpoint
from aligner.storage.metrics_reader import best_steps, read_metrics, validation_scores
from aligner.storage.run_record import read_run_record

log = logging.getLogger(__name__)


def export_step(folder: Path, target: Path, wanted: str) -> int:
    """`wanted` is "best", "last" or a step's number. Returns the step that was exported."""
    record = read_run_record(folder)
    final_model = folder / "model"
    if record and "model.reward_model_type" in record.settings:
        raise UserError(f"{folder} trains a reward model, which needs no export: its result is {final_model}.")
    if record:
        record.check_weights_were_saved(folder)
    final_step = record.finished_step if record and final_model.is_dir() else None
    monitor = record.monitor if record else None
    step = _choose_step(folder, final_step, wanted, monitor)
    check_folder_is_empty(target)
    weights = final_model if step == final_step else _checkpoint_weights(folder, step)
    _write_model(weights, target)
    _warn_if_worse_than_start(folder, step, monitor)
    return step


def _warn_if_worse_than_start(folder: Path, step: int, monitor: tuple[str, str] | None) -> None:
    rows = read_metrics(folder)
    scores = validation_scores(rows, monitor)
    if 0 in scores and step in scores and scores[step] < scores[0]:
        name, sign = ("val/reward", 1) if has_rewards(rows) else ("val/kl per token", -1)
        if monitor:
            name, sign = monitor[0], 1 if monitor[1] == "max" else -1
        log.warning(
            "Step %d is worse than step 0, the model that the run started from: its %s is %.4g against %.4g.",
            step,
            name,
            sign * scores[step],
            sign * scores[0],
        )


def _choose_step(folder: Path, final_step: int | None, wanted: str, monitor: tuple[str, str] | None) -> int:
    """If no kept step was validated, the best step is the last one."""
    kept = set(CheckpointStore(folder).steps())
    if final_step:
        kept.add(final_step)
    if not kept:
        raise UserError(f"{folder} has no checkpoint or final model yet.")
    last = max(kept)
    ranked = [step for step in best_steps(read_metrics(folder), monitor) if step in kept]
    best = ranked[0] if ranked else last
    choices = {"best": best, "last": last} | {str(step): step for step in sorted(kept)}
    choice = wanted.lstrip("0")  # the number may be copied from a folder's name, such as step_000004
    if choice not in choices:
        raise UserError(f"--step {wanted}: that step is not kept. Choose from {', '.join(choices)}.")
    return choices[choice]


def _checkpoint_weights(folder: Path, step: int) -> Path:
    try:
        return CheckpointStore(folder).open(step, weights_only=True).weights
    except DamagedCheckpoint as problem:
        raise UserError(f"The checkpoint of step {step} is damaged: {problem}. Choose another with --step.") from None


def _write_model(weights: Path, target: Path) -> None:
    """A LoRA checkpoint holds only the adapters. They are merged into the base model, and also kept in adapter/."""
    with atomic_write(target.resolve()) as draft:
        if (weights / "adapter_config.json").exists():
            from aligner.backends.hf.lora import write_merged  # slow to import, and only LoRA needs it

            write_merged(weights, draft)
            shutil.copytree(weights, draft / "adapter")
        else:
            shutil.copytree(weights, draft)
