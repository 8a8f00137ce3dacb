"""`aligner selftest`: runs every check that this machine allows, in processes of their own, and prints the table."""

import json
import shutil
import tempfile
from collections.abc import Iterator
from dataclasses import asdict, dataclass
from pathlib import Path

from aligner.config.actor import ActorConfig
from aligner.config.load import load_config
from aligner.errors import UserError, printable
from aligner.files import cannot_write, write_json
from aligner.generation.vllm.installation import check_program_version
from aligner.launch.placement import placement_from_launcher, with_launcher_sizes
from aligner.launch.sharing import count_gpus
from aligner.launch.spawn import Handover, spawn_role
from aligner.selftest import results, table
from aligner.selftest.plan import layout_cases
from aligner.selftest.processes import ProgramFailed, wait_for_success
from aligner.selftest.rank_program import RANKS_ROLE, precision_obstacle, results_file
from aligner.selftest.results import PRECISIONS, CheckResult, Setup
from aligner.selftest.run_checks import RunChecks
from aligner.selftest.tiny_models import TinyModels


def selftest(json_file: Path | None, vllm: str | None, folder: Path | None) -> int:
    """Returns the exit code. Under a launcher, every task calls this, and the first one prints."""
    placement = placement_from_launcher()
    gpus = count_gpus()
    if placement:
        if folder is None:
            raise UserError("Under a launcher, give --folder: a new folder that every node sees under the same path.")
        if placement.rank > 0:
            _check_ranks("gpu" if gpus else "cpu", placement.size, folder.absolute(), rank=placement.rank)
            return 0  # the first task reports every failure
    versions = table.installed_versions(has_gpu=gpus > 0)
    if vllm and not shutil.which(vllm):
        raise UserError(f"--vllm {vllm}: there is no such program. Give the `vllm` in its environment's bin/.")
    if program := None if placement else shutil.which(vllm or "vllm"):
        versions["vLLM"] = check_program_version([program], may_fail=True) or "unknown"
    if folder:
        _create_folder(folder, shared=placement is not None)
    if json_file and (json_file.is_dir() or not json_file.absolute().parent.is_dir()):
        raise UserError(f"--json {json_file}: give a file in a folder that exists.")
    work = folder.absolute() if folder else Path(tempfile.mkdtemp(prefix="aligner-selftest-"))
    print(", ".join(f"{name} {version}" for name, version in versions.items()), table.HEADER, sep="\n\n", flush=True)
    if placement:
        batches = iter([_check_ranks("gpu" if gpus else "cpu", placement.size, work)])
    else:
        batches = _Machine(gpus, program, work).check()
    checks: list[CheckResult] = []
    for batch in batches:
        checks += batch
        print(table.format_rows(batch), flush=True)
    print(f"\n{table.summary(checks)}")
    if json_file:
        write_json(json_file, {"checks": [asdict(check) for check in checks], "versions": versions})
    has_failed = any(check.status == "failed" for check in checks)
    if has_failed or folder:
        print(f"The logs are in {printable(str(work))}")
    else:
        shutil.rmtree(work, ignore_errors=True)
    return int(has_failed)


@dataclass(frozen=True)
class _Machine:
    gpus: int
    vllm: str | None
    folder: Path

    def check(self) -> Iterator[list[CheckResult]]:
        if self.gpus:
            yield from self._check_device("gpu")
        else:
            yield [Setup("gpu", "bf16", "all").planned(results.LOGPROBS).skipped("PyTorch sees no GPU.")]
        yield from self._check_device("cpu")

    def _check_device(self, device: str) -> Iterator[list[CheckResult]]:
        alone = self.folder / f"{device}-1"
        yield _check_ranks(device, 1, alone)
        ranks = self.gpus if device == "gpu" else 2
        if ranks > 1:
            yield _check_ranks(device, ranks, self.folder / f"{device}-{ranks}")
        else:
            yield [row for case in layout_cases(device, 2) for row in case.skipped("There is only one GPU.")]
        for precision in PRECISIONS:
            setup = Setup(device, precision)
            runs = RunChecks(setup, TinyModels(alone), self.folder / f"{device}-{precision}")
            obstacle = precision_obstacle(device, precision)
            yield [setup.planned(results.KILLED_RUN).skipped(obstacle) if obstacle else runs.killed_run()]
            if self.vllm is None:
                obstacle = "There is no `vllm` on the PATH. Name one with --vllm."
            elif self.gpus and device == "cpu":
                obstacle = "This machine's vLLM is for its GPUs."
            yield [
                runs.vllm(self.vllm) if self.vllm and not obstacle else setup.planned(results.VLLM).skipped(obstacle)
            ]


def _check_ranks(device: str, ranks: int, folder: Path, rank: int = 0) -> list[CheckResult]:
    """If the ranks die, the check under way has failed, and the later ones are skipped."""
    settings = [f"trainer.accelerator={device}", f"exp_manager.explicit_log_dir={json.dumps(str(folder))}"]
    size = [] if placement_from_launcher() else [f"trainer.devices={ranks}"]
    config = with_launcher_sizes(load_config(ActorConfig, [*settings, *size]))
    folder.mkdir(parents=True, exist_ok=True)
    log_file = folder / f"rank_{rank}.log"
    failure = "The ranks ended early."
    with log_file.open("w") as log:
        try:
            wait_for_success(spawn_role(RANKS_ROLE, config, Handover(), log), log_file)
        except ProgramFailed as error:
            failure = str(error)
    lines = results_file(folder).read_text().splitlines() if rank == 0 and results_file(folder).exists() else []
    done = [CheckResult(**json.loads(line)) for line in lines]
    planned = [row for case in layout_cases(device, ranks) for row in case.skipped("The ranks had ended.")]
    rest = planned[len(done) :]
    return [*done, *(row.failed(failure) for row in rest[:1]), *rest[1:]]


def _create_folder(folder: Path, shared: bool) -> None:
    """An earlier self-test's runs would be resumed, so the folder must be new. Other ranks may be in a shared one."""
    try:
        folder.mkdir(parents=True, exist_ok=True)
        is_used = results_file(folder).exists() if shared else any(folder.iterdir())
    except OSError as error:
        raise cannot_write(folder, error) from None
    if is_used:
        raise UserError(f"--folder {folder} is not empty. Give a new folder.")
