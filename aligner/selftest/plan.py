"""The layouts that a number of ranks can take, and the checks of each, in the order in which they run."""

import importlib.util
from dataclasses import dataclass

from aligner.selftest import results
from aligner.selftest.results import ONE_RANK, PRECISIONS, Check, CheckResult, Setup

_MEGATRON = "model.backend=megatron"
_REPLAY = "model.ppo.replay_routing=true"  # marks the cases that train a mixture of experts
_EXPERTS_ON_ONE_RANK = "experts, one rank"
_ON_ONE_RANK = {ONE_RANK: (), "Megatron, one rank": (_MEGATRON,), _EXPERTS_ON_ONE_RANK: (_REPLAY,)}
_DATA_PARALLEL = {"FSDP2": (), "Megatron DP": (_MEGATRON,)}
_IN_PAIRS = {
    "Megatron TP2": (
        _MEGATRON,
        "model.tensor_model_parallel_size=2",
        "model.sequence_parallel=true",
        "model.ppo.generation_tensor_parallel_size=2",
    ),
    "Megatron PP2": (_MEGATRON, "model.pipeline_model_parallel_size=2"),
    "Megatron CP2": (_MEGATRON, "model.context_parallel_size=2"),
    "Megatron EP2": (_MEGATRON, _REPLAY, "model.expert_model_parallel_size=2"),
}


@dataclass(frozen=True)
class LayoutCase:
    setup: Setup
    settings: tuple[str, ...]  # the actor's
    obstacle: str = ""  # why it cannot run

    @property
    def has_experts(self) -> bool:
        return _REPLAY in self.settings

    @property
    def checks(self) -> list[Check]:
        checks = [results.LOGPROBS, results.FIRST_KL, results.UPDATE]
        if self.setup.layout not in (ONE_RANK, _EXPERTS_ON_ONE_RANK):
            checks.append(results.AGAINST_ONE_RANK)
        return [*checks, results.GENERATOR, results.CHECKPOINT]

    def skipped(self, reason: str) -> list[CheckResult]:
        return [self.setup.planned(check).skipped(reason) for check in self.checks]


def layout_cases(device: str, ranks: int) -> list[LayoutCase]:
    cases = []
    for precision in PRECISIONS:
        for name, settings in (_ON_ONE_RANK if ranks == 1 else _DATA_PARALLEL | _IN_PAIRS).items():
            obstacle = ""
            if _MEGATRON in settings and importlib.util.find_spec("megatron") is None:
                obstacle = "megatron-core is not installed. It is in aligner's extra `megatron`."
            elif name in _IN_PAIRS and ranks % 2:
                obstacle = "It needs an even number of ranks."
            layout = name if ranks == 1 else f"{name}, {ranks} ranks"
            cases.append(LayoutCase(Setup(device, precision, layout), settings, obstacle))
    return cases
