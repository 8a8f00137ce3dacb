"""What the self-test's ranks run. They start and meet as an actor's do, and rank 0 checks each layout in turn."""

import json
import logging
from collections.abc import Iterator
from dataclasses import asdict
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, NoReturn

from aligner.config.actor import ActorConfig
from aligner.config.resolved import read_resolved
from aligner.config.run import log_dir
from aligner.errors import first_line
from aligner.launch.entry import prepare_process
from aligner.launch.exits import end_process
from aligner.launch.liveness import start_heartbeat
from aligner.launch.placement import placement_from_launcher
from aligner.launch.rank_processes import follow_rank_0, start_ranks
from aligner.launch.roles import Role
from aligner.selftest.plan import LayoutCase, layout_cases
from aligner.selftest.results import CheckResult
from aligner.selftest.tiny_models import TinyModels

if TYPE_CHECKING:
    from aligner.distributed.ranks import Ranks

log = logging.getLogger(__name__)
# It takes an actor's config, of which it reads only `trainer` and the folder.
RANKS_ROLE = Role(name="selftest", command="selftest", summary="", config="", main="", trains=False, in_run=False)


def results_file(folder: Path) -> Path:
    """Rank 0 adds a line after each check, since a failure on another rank ends it at once."""
    return folder / "results.jsonl"


def run_ranks(config_file: Path) -> NoReturn:
    config = read_resolved(ActorConfig, config_file)
    prepare_process(RANKS_ROLE)
    try:
        start_heartbeat(config.trainer.stall_seconds)
        placement = placement_from_launcher()
        if placement and placement.rank > 0:
            follow_rank_0(config, placement)
        else:
            with start_ranks(RANKS_ROLE, config) as ranks, results_file(log_dir(config)).open("w") as file:
                assert ranks is not None
                cases = layout_cases(config.trainer.accelerator, ranks.world.size)
                for result in check_layouts(cases, ranks, log_dir(config)):
                    print(json.dumps(asdict(result)), file=file, flush=True)
    except Exception as error:
        end_process(error)
    end_process(None)


def check_layouts(cases: list[LayoutCase], ranks: "Ranks", folder: Path) -> Iterator[CheckResult]:
    import torch

    from aligner.selftest.layout_checks import LayoutChecks, use_dtype
    from aligner.selftest.plain import PlainStep

    models = TinyModels(folder)
    models.write()
    plain = PlainStep.take(models.policy)
    plain_with_experts = PlainStep.take(models.mixture)
    for case in cases:
        if obstacle := case.obstacle or precision_obstacle(case.setup.device, case.setup.precision):
            yield from case.skipped(obstacle)
            continue
        dtype = torch.float32 if case.setup.precision == "float32" else torch.bfloat16
        ranks.create_on_every_rank(partial(use_dtype, dtype))
        waiting = case.skipped("An earlier check of this layout failed with an error.")
        try:
            checks = LayoutChecks(case, ranks, models, plain_with_experts if case.has_experts else plain)
            for check, figure in checks.figures():
                waiting.pop(0)
                yield case.setup.planned(check).measured(figure)
        except Exception as error:
            log.exception("%s failed.", waiting[0].name)
            yield waiting[0].failed(f"{type(error).__name__}: {first_line(error)}")
            yield from waiting[1:]


def precision_obstacle(device: str, precision: str) -> str:
    if device == "cpu" or precision == "float32":
        return ""
    import torch

    return "" if torch.cuda.is_bf16_supported(including_emulation=False) else "This GPU has no bf16."
