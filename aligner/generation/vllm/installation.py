"""Checks the vLLM program that a generator is to run."""

import logging
import re
import shlex
import subprocess
from collections.abc import Sequence

from aligner.config.required import VLLM_REMEDY
from aligner.errors import UserError, first_line

log = logging.getLogger(__name__)
OLDEST_VERSION = (0, 32)  # the oldest that was tested
_VERSION_SECONDS = 300  # it imports all of vLLM


def check_program_version(program: Sequence[str], may_fail: bool = False) -> str | None:
    """Takes seconds. With `may_fail`, as on a node with no GPU, a program that gives no version is only warned of."""
    subject = f"command={shlex.join(program)}"
    try:
        result = subprocess.run(
            [*program, "--version"],
            stdin=subprocess.DEVNULL,
            capture_output=True,
            text=True,
            errors="replace",
            timeout=_VERSION_SECONDS,
        )
        versions = re.findall(r"^(?:vllm )?v?(\d+\.\d+\S*)$", result.stdout, re.MULTILINE | re.IGNORECASE)
        last_words = ["it printed nothing", *(result.stdout + result.stderr).strip().splitlines()][-1][:300]
    except (OSError, subprocess.TimeoutExpired) as error:
        versions = []
        last_words = first_line(error)
    if versions:
        check_version(versions[-1], subject)
        return versions[-1]
    problem = f"{subject} gave no version of vLLM for --version ({last_words})."
    if not may_fail:
        raise UserError(f"{problem} {VLLM_REMEDY}")
    log.warning("%s It must work on the generator's nodes.", problem)
    return None


def check_version(version: str, subject: str) -> None:
    release = tuple(int(number) for number in re.findall(r"\d+", version)[:2])
    if release < OLDEST_VERSION:
        oldest = ".".join(map(str, OLDEST_VERSION))
        raise UserError(f"{subject} is vLLM {version}, and aligner needs {oldest} or later. {VLLM_REMEDY}")
