"""One replica: a `vllm serve` process, which is started again if it dies, freezes or fails a reload."""

import logging
import os
import re
import shlex
import subprocess
import sys
from contextlib import suppress
from pathlib import Path

import psutil

from aligner.errors import AlignerError
from aligner.files import cannot_write
from aligner.generation.vllm.installation import check_program_version, check_version
from aligner.generator import vllm_parent
from aligner.generator.command import VllmCommand
from aligner.generator.health import VllmHealth
from aligner.serving.ports import http_url, local_address
from aligner.workers.reaper import SIGNAL_EXIT_BASE, kill_descendants

log = logging.getLogger(__name__)
_IDLE_SECONDS = 2.0  # an actor that has more to generate asks for it within this time
_ERROR_LINE = re.compile(r"\b(?:\w*Error|Exception|error): .+")


class VllmProcess:
    def __init__(self, command: VllmCommand, replica: int, token: str | None, log_file: Path) -> None:
        """Only the main thread may use it, because vLLM ends with the thread that started it."""
        self._command = command
        self._config = command.config
        self._replica = replica
        self._token = token
        self._log_file = log_file
        self._host = command.config.inference.host
        self._port = command.config.inference.port + replica
        self._restarts = 0
        self._has_served = False
        self._is_ready = False
        self._start()

    def __str__(self) -> str:
        return f"vLLM at {http_url(self._host, self._port)}"

    @property
    def is_busy(self) -> bool:
        return self._parent.poll() is None and self._health.state.get("idle_seconds", _IDLE_SECONDS) < _IDLE_SECONDS

    def supervise(self) -> None:
        """Call this every second or so. It raises an error if the replica cannot go on."""
        code = self._parent.poll()
        if code is not None and not self._has_served and self._refused_adapters():
            log.info("vLLM has no LoRA for this architecture, so it starts again without.")
            self.kill()
            self._command = self._command.without_adapters("vLLM has no LoRA for this architecture")
            self._start()
        elif code is not None:
            self._restart(self._describe_exit(code))
        elif self._health.is_frozen():
            self._restart(f"gave no sign of life for trainer.stall_seconds={self._config.trainer.stall_seconds:g}")
        elif self._health.is_still_starting_after(self._config.startup_seconds):
            self._restart(f"did not answer within startup_seconds={self._config.startup_seconds:g}")
        elif self._health.state.get("reload_failed"):
            self._restart("failed to load the policy's weights")
        elif self._health.version and not self._is_ready:
            check_version(self._health.version, f"command={shlex.join(self._config.program)}")
            self._is_ready = self._has_served = True
            log.info("The generator is ready at %s.", http_url(self._host, self._port))

    def ask_to_stop(self) -> None:
        """This lets vLLM delete its sockets and its shared memory."""
        with suppress(psutil.Error):
            for server in self._root.children():
                server.terminate()

    def kill(self, after_seconds: float = 0) -> None:
        with suppress(subprocess.TimeoutExpired):
            self._parent.wait(after_seconds)
        kill_descendants(self._root)
        self._parent.kill()
        self._parent.wait()

    def _start(self) -> None:
        arguments = self._command.arguments(self._replica)
        log.info("Starting %s", shlex.join(arguments))
        try:
            output = self._log_file.open("ab")
        except OSError as error:
            raise cannot_write(self._log_file, error) from None
        with output:
            self._log_start = output.tell()
            self._parent = subprocess.Popen(
                [sys.executable, "-P", "-m", vllm_parent.__name__, str(os.getpid()), *arguments],
                stdin=subprocess.DEVNULL,
                stdout=output,
                stderr=output,
                env=self._command.environment(self._replica),
                start_new_session=True,
            )
        self._root = psutil.Process(self._parent.pid)
        url = http_url(local_address(self._host), self._port)
        self._health = VllmHealth(url, self._token, self._root, self._config.trainer.stall_seconds)
        self._is_ready = False

    def _refused_adapters(self) -> bool:
        """Only vLLM knows for which architectures it has LoRA."""
        was_asked = self._command.description.lora_rank > 0
        return was_asked and any("does not support LoRA" in error for error in self._logged_errors())

    def _describe_exit(self, code: int) -> str:
        """Raises an error if vLLM stopped by itself before it ever served, since it would do so again."""
        if code < 0 or code > SIGNAL_EXIT_BASE:
            return f"was killed by signal {-code if code < 0 else code - SIGNAL_EXIT_BASE}"
        errors = self._logged_errors()
        if self._has_served or code == 0:
            return f"stopped ({errors[0]})" if errors else "stopped"
        check_program_version(self._config.program, may_fail=True)  # it takes seconds, so it is not done at the start
        cause = errors[0] if errors else f"exit code {code}"
        raise AlignerError(f"vLLM did not start ({cause}). Its own log is {self._log_file}")

    def _logged_errors(self) -> list[str]:
        """Since this start. The first is the cause, and the later ones only report that the engine is gone."""
        with suppress(OSError), self._log_file.open(errors="replace") as lines:
            lines.seek(self._log_start)
            found = (_ERROR_LINE.search(line) for line in lines if "WARNING" not in line)
            return [match[0].strip()[:300] for match in found if match]
        return []

    def _restart(self, what_happened: str) -> None:
        self.kill()
        limit = self._config.max_restarts
        if self._restarts >= limit:
            raise AlignerError(
                f"{self} {what_happened}, and max_restarts={limit} are used up. Its own log is {self._log_file}"
            )
        self._restarts += 1
        log.warning("%s %s. Restart %d of %d.", self, what_happened, self._restarts, limit)
        self._start()
