"""Sets the memory estimate of `aligner check` beside the measured peak, on the standard workload, by layout."""

import argparse
import re
import subprocess
import tempfile
from pathlib import Path

from measuring import prepare, quiet, run_command, time_aligner
from workload import WORKLOADS

LAYOUTS = {
    "one-rank": [],
    "PP2": ["actor.trainer.devices=2", "actor.model.pipeline_model_parallel_size=2"],
    "FSDP2": ["actor.trainer.devices=2"],
    "LoRA": ["actor.model.peft.peft_scheme=lora", "critic.model.peft.peft_scheme=lora"],
}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--layouts", nargs="+", choices=LAYOUTS, default=list(LAYOUTS))
    quiet()
    for name in parser.parse_args().layouts:
        with tempfile.TemporaryDirectory() as scratch:
            prepare(folder := Path(scratch), workload := WORKLOADS["standard"])
            command = [*run_command(folder, folder / "run", workload, 2), *LAYOUTS[name]]
            command[command.index("run")] = "check"
            (estimate,) = re.findall(
                r"on this machine: ([\d.]+)", subprocess.check_output(command, text=True, timeout=300)
            )
            peak = time_aligner(folder, workload, 2, *LAYOUTS[name]).gib
        print(f"{name}: estimated {estimate} GiB, measured {peak:.1f} ({float(estimate) / peak - 1:+.0%})", flush=True)


if __name__ == "__main__":
    main()
