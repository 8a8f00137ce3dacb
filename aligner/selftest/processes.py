"""Waits for the programs that the self-test starts, so that a crash or a hang becomes a failed row."""

import subprocess
from pathlib import Path

from aligner.errors import AlignerError

DEADLINE_SECONDS = 900


class ProgramFailed(AlignerError):
    pass


def wait_for_success(process: subprocess.Popen[bytes], log_file: Path) -> None:
    try:
        code = process.wait(DEADLINE_SECONDS)
    except subprocess.TimeoutExpired:
        process.kill()
        raise ProgramFailed(f"It did not end within {DEADLINE_SECONDS} s. See {log_file}") from None
    if code:
        last_line = ["it printed nothing", *log_file.read_text(errors="replace").strip().splitlines()][-1]
        raise ProgramFailed(f"It ended with exit code {code} ({last_line[:300]}). See {log_file}")
