"""The checks that take whole runs. They start `aligner run` as a user would, with its servers."""

import json
import subprocess
import sys
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path

import psutil

from aligner.launch.roles import RUN_ROLES
from aligner.report.compare import first_difference
from aligner.selftest import results
from aligner.selftest.processes import DEADLINE_SECONDS, ProgramFailed, wait_for_success
from aligner.selftest.results import CheckResult, Setup
from aligner.selftest.tiny_models import TinyModels
from aligner.signals import die_with_parent
from aligner.storage.metrics_reader import read_metrics

_STEPS = 12
_SAVE_INTERVAL = 3
_KILL_AFTER_STEP = 4  # so that the resume loads a checkpoint, and replays a step


@dataclass(frozen=True)
class RunChecks:
    setup: Setup
    models: TinyModels
    folder: Path

    def killed_run(self) -> CheckResult:
        """PPO. The actor and the critic are killed together."""
        result = self.setup.planned(results.KILLED_RUN)
        schedule = f"actor.trainer.ppo={{max_steps:{_STEPS},save_interval:{_SAVE_INTERVAL}}}"
        settings = [*self._on_device("actor", "critic", "reward"), schedule]
        try:
            # Side by side, which takes less time, and also shows that timing changes nothing.
            with self._run("unbroken", settings) as unbroken, self._run("killed", settings) as killed:
                self._kill_trainers(killed)
                wait_for_success(unbroken, self._log("unbroken"))
                wait_for_success(killed, self._log("killed"))
        except ProgramFailed as failure:
            return result.failed(str(failure))
        if "The actor was killed" not in self._log("killed").read_text():
            return result.skipped("The run ended before the kill reached it. Run the self-test again.")
        if difference := first_difference(self.folder / "unbroken/actor", self.folder / "killed/actor", tolerance=0):
            return result.failed(f"The runs first differ at {difference}")
        return result.measured(0)

    def vllm(self, program: str) -> CheckResult:
        """GRPO, with a learning rate at which weights that are one step stale give a gap far above the limit."""
        result = self.setup.planned(results.VLLM)
        settings = [
            *self._on_device("actor", "generator", "reward"),
            f"generator.command={json.dumps(program)}",
            "actor.trainer.ppo={advantage_estimator:grpo,max_steps:3,save_interval:0}",
            "actor.model.ppo={num_rollouts_per_prompt:4,generation:{engine:vllm}}",
        ]
        try:
            with self._run("vllm", settings) as run:
                wait_for_success(run, self._log("vllm"))
        except ProgramFailed as failure:
            return result.failed(str(failure))
        return result.measured(max(row["rollout/sampler_gap"] for row in read_metrics(self.folder / "vllm/actor")))

    def _on_device(self, *roles: str) -> list[str]:
        return [
            f"{role}.{setting}" for role in roles for setting in (*self.setup.trainer_settings, "trainer.threads=1")
        ]

    @contextmanager
    def _run(self, name: str, settings: Sequence[str]) -> Iterator[subprocess.Popen[bytes]]:
        paths = {
            "run_dir": self.folder / name,
            "reward.rm_model_file": self.models.reward,
            "critic.pretrained_checkpoint.restore_from_path": self.models.reward,
            "actor.pretrained_checkpoint.restore_from_path": self.models.policy,
            "actor.model.data.data_prefix.train": self.models.prompts,
        }
        common = [
            *(f"{key}={json.dumps(str(path), ensure_ascii=False)}" for key, path in paths.items()),
            "actor.trainer.ppo={max_epochs:99,val_check_interval:0,train_on_unfinished:true}",
            "actor.model={global_batch_size:4,optim:{lr:0.003,sched:{name:Constant,warmup_steps:0}}}",
            "actor.model.ppo={num_rollout_samples:8,length_params:{max_length:16},sampling_params:{temperature:0.7}}",
        ]
        self.folder.mkdir(parents=True, exist_ok=True)
        with self._log(name).open("w") as log:
            command = [sys.executable, "-P", "-m", "aligner", "run", *common, *settings]
            process = subprocess.Popen(
                command, stdin=subprocess.DEVNULL, stdout=log, stderr=log, preexec_fn=die_with_parent
            )
        try:
            yield process
        finally:
            process.kill()  # its roles end with it
            process.wait()

    def _log(self, name: str) -> Path:
        return self.folder / f"{name}.log"

    def _kill_trainers(self, run: subprocess.Popen[bytes]) -> None:
        metrics = self.folder / "killed/actor/metrics.jsonl"
        deadline = time.monotonic() + DEADLINE_SECONDS
        while not metrics.exists() or metrics.read_bytes().count(b"\n") < _KILL_AFTER_STEP:
            if run.poll() is not None or time.monotonic() > deadline:
                return
            time.sleep(0.01)
        commands = {role.command for role in RUN_ROLES.values() if role.trains}
        with suppress(psutil.Error):
            for child in psutil.Process(run.pid).children():
                if commands.intersection(child.cmdline()):
                    child.kill()
