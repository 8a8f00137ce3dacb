"""A role's checkpoints: one folder per step, with a manifest of checksums. docs/outputs.md describes the format."""

import hashlib
import json
import logging
import re
from collections.abc import Collection, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any, TypedDict

from aligner.digests import digest
from aligner.errors import UserError, first_line
from aligner.files import atomic_write, remove, remove_leftovers, write_json
from aligner.storage.full_disk import check_space

log = logging.getLogger(__name__)
FORMAT_VERSION = 2
RESUMABLE_CHECKPOINTS_KEPT = 2  # so that one is left if the newest is damaged
_MANIFEST = "manifest.json"


class DamagedCheckpoint(UserError):
    """A checkpoint's files are missing, or differ from what was written."""


class _Manifest(TypedDict):
    """manifest.json. The file also has `checksum`, a digest of these fields."""

    format_version: int
    step: int
    state: dict[str, Any]
    files: dict[str, str]  # the SHA-256 of each file, by its path in the checkpoint


@dataclass(frozen=True)
class Checkpoint:
    path: Path
    step: int
    state: dict[str, Any]  # the role's counters; empty if only the weights are kept

    @property
    def weights(self) -> Path:
        return self.path / "model"

    @property
    def resume(self) -> Path:
        """The folder for what only a resume needs, such as the optimizer's state."""
        return self.path / "resume"


class CheckpointStore:
    def __init__(self, role_dir: Path) -> None:
        self.folder = role_dir / "checkpoints"

    def path(self, step: int) -> Path:
        return self.folder / f"step_{step:06d}"

    def steps(self) -> list[int]:
        matches = (re.fullmatch(r"step_(\d{6,})", path.name) for path in self.folder.glob("step_*"))
        return sorted(int(match[1]) for match in matches if match)

    def resumable_steps(self) -> list[int]:
        """The steps of all checkpoints but those known to hold only weights. Damaged ones are included."""
        return [step for step in self.steps() if self._state(step) != {}]

    @contextmanager
    def writing(self, step: int, state: dict[str, Any], size: int) -> Iterator[Checkpoint]:
        """Yield an empty checkpoint to fill with about `size` bytes. It is kept only if the block does not raise."""
        with atomic_write(self.path(step)) as draft:
            check_space(self.folder, size, f"the checkpoint of step {step}")
            checkpoint = Checkpoint(draft, step, state)
            draft.mkdir(parents=True)
            if state:
                checkpoint.resume.mkdir()
            yield checkpoint
            names = [str(path.relative_to(draft)) for path in draft.rglob("*")]
            _write_manifest(checkpoint, _checksums(draft, names))

    def open(self, step: int, weights_only: bool = False) -> Checkpoint:
        """The checkpoint, once its files have been checked against the manifest."""
        path = self.path(step)
        manifest = self._manifest(step)
        files = _weight_files(manifest) if weights_only else manifest["files"]
        found = _checksums(path, files)
        for name, checksum in files.items():
            if found.get(name) != checksum:
                raise DamagedCheckpoint(f"{path / name} is missing, truncated or corrupted")
        return Checkpoint(path, step, manifest["state"])

    def newest(self, up_to: int | None = None) -> tuple[Checkpoint | None, list[int]]:
        """The newest intact checkpoint that training can resume from, and the steps of the damaged ones after it."""
        damaged: list[int] = []
        for step in reversed(self.resumable_steps()):
            if up_to is None or step <= up_to:
                try:
                    return self.open(step), damaged
                except DamagedCheckpoint as problem:
                    log.warning("The checkpoint of step %d is damaged: %s. Trying the one before it.", step, problem)
                    damaged.append(step)
        return None, damaged

    def rewind(self, step: int, damaged: Collection[int]) -> None:
        """Delete every checkpoint after `step`. Damaged ones are renamed instead, as a person may still use them."""
        for damaged_step in damaged:
            path = self.path(damaged_step)
            renamed = path.with_name(f"damaged_{path.name}")
            remove(renamed)
            path.rename(renamed)
        for saved_step in self.steps():
            if saved_step > step:
                remove(self.path(saved_step))
        remove_leftovers(self.folder)

    def prune(self, resumable: Collection[int], weights_only: Collection[int]) -> None:
        """Keep the checkpoints of the `resumable` steps, the weights of those in `weights_only`, and nothing else."""
        for step in set(self.steps()) - set(resumable):
            if step in weights_only and self._state(step) is not None:
                self._keep_only_weights(step)
            else:
                remove(self.path(step))

    def _keep_only_weights(self, step: int) -> None:
        manifest = self._manifest(step)
        checkpoint = Checkpoint(self.path(step), step, state={})
        if manifest["state"]:  # the manifest changes first, so that a crash cannot leave it listing deleted files
            _write_manifest(checkpoint, _weight_files(manifest))
        remove(checkpoint.resume)

    def _state(self, step: int) -> dict[str, Any] | None:
        """None if the manifest is damaged."""
        try:
            return self._manifest(step)["state"]
        except DamagedCheckpoint:
            return None

    def _manifest(self, step: int) -> _Manifest:
        path = self.path(step) / _MANIFEST
        try:
            manifest = json.loads(path.read_text())
            if manifest["format_version"] > FORMAT_VERSION:
                raise UserError(f"{path} has format version {manifest['format_version']}. Upgrade aligner to read it.")
            checksum = manifest.pop("checksum")
            if checksum != digest(manifest) or manifest["step"] != step:
                raise ValueError("its checksum or step is wrong")
        except (OSError, ValueError, KeyError, TypeError) as error:
            raise DamagedCheckpoint(f"{path} cannot be read ({first_line(error)})") from None
        return manifest


def _weight_files(manifest: _Manifest) -> dict[str, str]:
    return {name: checksum for name, checksum in manifest["files"].items() if name.startswith("model/")}


def _checksums(folder: Path, names: Collection[str]) -> dict[str, str]:
    """Of those that are files. One thread would need longer for a large model than Slurm's warning leaves."""
    files = [name for name in names if (folder / name).is_file()]
    with ThreadPoolExecutor() as pool:
        return dict(zip(files, pool.map(_checksum, [folder / name for name in files]), strict=True))


def _checksum(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def _write_manifest(checkpoint: Checkpoint, files: dict[str, str]) -> None:
    manifest = _Manifest(format_version=FORMAT_VERSION, step=checkpoint.step, state=checkpoint.state, files=files)
    write_json(checkpoint.path / _MANIFEST, {**manifest, "checksum": digest(manifest)})
