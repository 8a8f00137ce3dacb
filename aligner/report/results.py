"""What `aligner.train`, `evaluate` and `open_run` give."""

from pathlib import Path
from typing import Any

import pyarrow as pa
import yaml

from aligner.errors import UserError
from aligner.rollouts.metrics import Metrics
from aligner.storage.dumps import RolloutDumps, as_table, read_rollouts
from aligner.storage.metrics_reader import read_metrics
from aligner.storage.run_status import RunState, read_status


class Run:
    """A run's folder. Each attribute reads it anew, so it also follows a run that is under way."""

    def __init__(self, path: Path, actor_folder: Path) -> None:
        self.path = path.absolute()
        self._folder = actor_folder.absolute()

    def __repr__(self) -> str:
        return f"<aligner.Run {self.path}: {self.state}>"

    @property
    def state(self) -> RunState:
        return read_status(self._folder).state

    @property
    def metrics(self) -> list[Metrics]:
        """A dict for each step."""
        return read_metrics(self._folder)

    @property
    def config(self) -> dict[str, Any]:
        """The actor's, as its last launch resolved it."""
        return yaml.safe_load((self._folder / "config.yaml").read_text(encoding="utf-8"))

    @property
    def model(self) -> Path | None:
        """The trained policy, or the model that was evaluated if that is a folder. None if there is neither."""
        if (self._folder / "model").is_dir():
            return self._folder / "model"
        if not (self._folder / "config.yaml").exists() or not self.config["trainer"].get("ppo", {}).get(
            "validate_only"
        ):
            return None
        evaluated = Path(self.config["pretrained_checkpoint"]["restore_from_path"]).expanduser()
        return evaluated.absolute() if evaluated.exists() else None

    def rollouts(self, step: int | None = None, *, validation: bool = False) -> pa.Table:
        """A step's dump, by default the last. Step 0 has only a validation, so it gives that."""
        dumps = RolloutDumps(self._folder / "rollouts")
        if validation or step == 0 or (step is None and not dumps.steps()):
            dumps = RolloutDumps(self._folder / "validation")
        steps = dumps.steps()
        if not steps:
            raise UserError(f"{dumps.folder} has no dumps.")
        if step is not None and step not in steps:
            raise UserError(f"{dumps.folder} has no dump of step {step}. Its steps span {steps[0]} to {steps[-1]}.")
        return as_table(*read_rollouts(dumps.path(steps[-1] if step is None else step)))
