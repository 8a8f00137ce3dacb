"""What the self-test checks, where, and how a check ended."""

from dataclasses import dataclass, replace
from typing import Literal

Precision = Literal["float32", "bf16"]
Status = Literal["passed", "failed", "skipped"]
PRECISIONS: tuple[Precision, ...] = ("float32", "bf16")
ONE_RANK = "one rank"


@dataclass(frozen=True)
class Check:
    """docs/selftest.md defines each one's figure."""

    name: str
    float32_limit: float
    bf16_limit: float


LOGPROBS = Check("log-probs against transformers", 1e-4, 0.1)
FIRST_KL = Check("KL at step 1", 1e-5, 1e-5)
UPDATE = Check("update against transformers", 1e-4, 0.1)
AGAINST_ONE_RANK = Check("layout against one rank", 1e-4, 0.1)
GENERATOR = Check("generator against trainer", 1e-4, 0.1)
CHECKPOINT = Check("loaded checkpoint against unbroken", 0, 0)
KILLED_RUN = Check("killed run against unbroken", 0, 0)
VLLM = Check("vLLM against trainer", 1e-3, 0.1)


@dataclass(frozen=True)
class Setup:
    device: str  # cpu or gpu
    precision: Precision
    layout: str = ONE_RANK

    @property
    def trainer_settings(self) -> list[str]:
        precision = "32" if self.precision == "float32" else "bf16"
        return [f"trainer.accelerator={self.device}", f"trainer.precision={precision}"]

    def planned(self, check: Check) -> "CheckResult":
        limit = check.float32_limit if self.precision == "float32" else check.bf16_limit
        return CheckResult(check.name, "skipped", self.device, self.precision, self.layout, limit)


@dataclass(frozen=True)
class CheckResult:
    """One row of the table, and one entry of the JSON file."""

    name: str
    status: Status
    device: str
    precision: Precision
    layout: str
    limit: float
    figure: float | None = None
    reason: str = ""  # why it was skipped, or failed with no figure

    def measured(self, figure: float) -> "CheckResult":
        if not figure < float("inf"):
            return self.failed(f"The figure is {figure}.")
        return replace(self, status="passed" if figure <= self.limit else "failed", figure=figure)

    def failed(self, reason: str) -> "CheckResult":
        return replace(self, status="failed", reason=reason)

    def skipped(self, reason: str) -> "CheckResult":
        return replace(self, status="skipped", reason=reason)
