"""The self-test's output: plain text that can be pasted into a bug report."""

import platform
from collections import Counter
from collections.abc import Sequence
from contextlib import suppress
from importlib.metadata import PackageNotFoundError, version

from aligner.errors import printable
from aligner.selftest.results import CheckResult

_PACKAGES = ("aligner", "torch", "transformers", "nvidia-pytriton", "megatron-core", "transformer-engine", "numpy")
_COLUMNS = "{:<8} {:<6} {:<9} {:<22} {:<35} {:>8} {:>6}"
HEADER = _COLUMNS.format("Status", "Device", "Precision", "Layout", "Check", "Figure", "Limit")


def installed_versions(has_gpu: bool) -> dict[str, str]:
    versions = {"Python": platform.python_version(), "system": platform.platform()}
    for package in _PACKAGES:
        with suppress(PackageNotFoundError):
            versions[package] = version(package)
    if has_gpu:
        import torch

        versions["CUDA"] = str(torch.version.cuda)
        versions["NCCL"] = ".".join(map(str, torch.cuda.nccl.version()))
        versions["GPU"] = torch.cuda.get_device_name(0)
    return versions


def format_rows(results: Sequence[CheckResult]) -> str:
    """A reason stands below the last of the rows in a row that share it."""
    lines = []
    for result, following in zip(results, [*results[1:], None], strict=True):
        figure = "" if result.figure is None else _number(result.figure)
        where = (result.device, result.precision, result.layout)
        lines.append(_COLUMNS.format(result.status, *where, result.name, figure, _number(result.limit)))
        if result.reason and (following is None or following.reason != result.reason):
            lines.append(f"         {printable(result.reason)}")
    return "\n".join(lines)


def summary(results: Sequence[CheckResult]) -> str:
    counts = Counter(result.status for result in results)
    return f"{counts['passed']} passed, {counts['failed']} failed, {counts['skipped']} skipped."


def _number(value: float) -> str:
    return f"{value:.2g}"
