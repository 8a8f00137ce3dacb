"""Measures the peak memory of each of four ranks while it loads, trains, exports, saves and resumes a policy.

It fails if a phase takes more than training does, plus two of the model's largest tensors.
"""

import argparse
import os
import sys
import tempfile
from collections.abc import Callable
from pathlib import Path

import numpy as np
import torch
from measuring import silence_transformers
from rank_memory import peak_resident_kib
from torch.multiprocessing.spawn import spawn

MODEL = "HuggingFaceTB/SmolLM2-360M-Instruct"
RANKS = 4
LAYOUTS = {"FSDP2": [], "Megatron PP2 DP2": ["model.pipeline_model_parallel_size=2"]}


def peak_gib(phase: Callable[[], object]) -> float:
    """Resident memory, with the pages of any mapped files."""
    Path("/proc/self/clear_refs").write_text("5")  # resets the kernel's high-water mark
    phase()
    return peak_resident_kib(os.getpid()) / 2**20


def run_rank(rank: int, model: str, layout: str, folder: Path) -> None:
    from aligner.actor.model_specs import policy_spec
    from aligner.algorithm.objectives import RankingLoss
    from aligner.backends.factory import local_backend
    from aligner.backends.interfaces import RankBackend, Row
    from aligner.check.model_size import ParameterCounts
    from aligner.config.actor import ActorConfig
    from aligner.config.load import load_config
    from aligner.distributed.device import ComputeDevice
    from aligner.distributed.ranks import Ranks
    from aligner.models.model_files import open_model

    torch.set_num_threads(1)
    cpu = ComputeDevice(torch.device("cpu"), torch.float32)  # without a role's malloc settings, which never free
    ranks = Ranks.join(cpu, rank, RANKS, f"file://{folder}/store", lambda _: os._exit(1))
    config = load_config(ActorConfig, [f"trainer.devices={RANKS}", *LAYOUTS[layout]])
    files = open_model(model, "policy", "policy", None)
    rows = [Row(np.arange(16) + i, 8, np.arange(8)) for i in range(2)]
    held: list[RankBackend] = []

    def train() -> None:
        for _ in range(2):  # only the second has both gradients and Adam's state
            held[0].train_step(rows, RankingLoss(pairs=1), lr_factor=1.0)

    peaks = {
        "load": peak_gib(lambda: held.append(local_backend(policy_spec(config, files), ranks.world))),
        "train": peak_gib(train),
        "export": peak_gib(lambda: held[0].export(folder / "model")),
        "save": peak_gib(lambda: held[0].save_optimizer(folder / "resume")),
        "hash": peak_gib(held[0].digest),
        "resume": peak_gib(lambda: held[0].load(folder / "model", folder / "resume")),
    }
    allowed = 2 * torch.float32.itemsize * ParameterCounts.of(config, files).largest / 2**30
    by_rank = ranks.world.all_gather_dicts({rank: peaks})
    excess = max(peak - own["train"] for own in by_rank.values() for name, peak in own.items() if name != "train")
    if rank > 0:
        ranks.follow()
        os._exit(0)
    for other, own in by_rank.items():
        print(f"{layout}, rank {other}:", ", ".join(f"{name} {peak:.2f}" for name, peak in own.items()), "GiB")
    print(f"{layout}: at most {excess:+.2f} GiB against training, where +{allowed:.2f} is allowed", flush=True)
    ranks.stop_followers()
    os._exit(int(excess > allowed))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default=MODEL)
    parser.add_argument("--layouts", nargs="+", choices=LAYOUTS, default=list(LAYOUTS))
    arguments = parser.parse_args()
    silence_transformers()
    os.environ["GLOO_SOCKET_IFNAME"] = "lo"
    for layout in arguments.layouts:
        with tempfile.TemporaryDirectory() as scratch:
            try:
                spawn(run_rank, (arguments.model, layout, Path(scratch)), RANKS)
            except torch.multiprocessing.ProcessExitedException:
                sys.exit(f"{layout} failed.")


if __name__ == "__main__":
    main()
