"""The parent of one `vllm serve`. It ends all of vLLM's processes as soon as the server or the generator ends."""

import signal
import subprocess
import sys

from aligner.signals import die_with_parent
from aligner.workers.reaper import run_and_reap


def _prepare_vllm() -> None:
    die_with_parent()
    signal.signal(signal.SIGUSR1, signal.SIG_IGN)  # Slurm sends it to every process, and the actor still needs vLLM


if __name__ == "__main__":
    sys.exit(run_and_reap(int(sys.argv[1]), lambda: subprocess.Popen(sys.argv[2:], preexec_fn=_prepare_vllm)))
