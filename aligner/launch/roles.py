"""A role's process, from the quick checks to its exit. torch is imported only once those have passed."""

import ctypes
import logging
import os
import signal
import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any, NoReturn

from aligner.checkpoint.lock import locked
from aligner.config.required import check_actor, check_critic, check_reward
from aligner.config.schema import ActorConfig, CriticConfig, RewardConfig
from aligner.errors import Paused, UserError
from aligner.launch.events import SUPERVISOR_VARIABLE, WarningForwarder, emit
from aligner.launch.exits import end_process
from aligner.launch.ranks import follow, is_follower, leading
from aligner.launch.start_up import begin_start_up
from aligner.rollouts.metrics_file import Metrics
from aligner.serving.ports import claim_port, warn_if_open
from aligner.serving.protocol import TOKEN_VARIABLE, access_token

log = logging.getLogger(__name__)
_LOG_DIR_KEY = "exp_manager.explicit_log_dir"
_PR_SET_PDEATHSIG = 1


def reward(config: RewardConfig) -> None:
    check_reward(config)
    token, serving, folder = access_token(TOKEN_VARIABLE), config.inference, Path(config.exp_manager.explicit_log_dir)
    try:
        folder.mkdir(parents=True, exist_ok=True)
        (folder / "triton.log").touch()
    except OSError as error:
        raise UserError(
            f"{_LOG_DIR_KEY}={folder}: cannot write there ({error.strerror}). Give another folder."
        ) from None
    with (
        claim_port(serving.host, serving.port, "inference"),
        leading("serve-reward", config) as ranks,
    ):
        warn_if_open(serving.host, "inference", token)
        from aligner.launch.servers import serve_reward

        serve_reward(config, token, ranks)


def critic(config: CriticConfig) -> None:
    check_critic(config)
    token, serving = access_token(TOKEN_VARIABLE), config.trainer.ppo
    with (
        claim_port(serving.host, serving.port, "trainer.ppo"),
        locked(Path(config.exp_manager.explicit_log_dir), _LOG_DIR_KEY),
        leading("serve-critic", config) as ranks,
    ):
        warn_if_open(serving.host, "trainer.ppo", token)
        from aligner.launch.servers import serve_critic

        serve_critic(config, token, ranks)


def actor(config: ActorConfig) -> None:
    check_actor(config)
    with locked(Path(config.exp_manager.explicit_log_dir), _LOG_DIR_KEY), leading("train-actor", config) as ranks:
        from aligner.launch.actor import train_actor
        from aligner.training.waiting import PauseRequest

        train_actor(config, _report_step, PauseRequest(), ranks)


def run_role(role: Callable[[Any], None], config: Any) -> NoReturn:
    _prepare_process(is_server=role is not actor)
    try:
        (follow if is_follower() else role)(config)
    except (Exception, KeyboardInterrupt) as error:
        end_process(error)
    end_process(None)


def _prepare_process(is_server: bool) -> None:
    if supervisor := os.environ.pop(SUPERVISOR_VARIABLE, None):
        ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, signal.SIGKILL)
        if os.getppid() != int(supervisor):
            os._exit(1)
    begin_start_up()
    early = None if is_server else Paused("Stopped before training began. Run the same command to carry on.")
    for number in (signal.SIGINT, signal.SIGTERM):
        signal.signal(number, lambda *_: end_process(early))
    logging.getLogger("aligner").addHandler(WarningForwarder())
    defaults = {
        "TRANSFORMERS_VERBOSITY": "error",
        "HF_HUB_VERBOSITY": "error",
        "TOKENIZERS_PARALLELISM": "false",
        # The roles share cores. With OpenMP's default an idle thread spins for so long that it slows the others.
        "GOMP_SPINCOUNT": "20000",
    }
    if not sys.stderr.isatty():
        defaults["HF_HUB_DISABLE_PROGRESS_BARS"] = "1"
    for name, value in defaults.items():
        os.environ.setdefault(name, value)


def _report_step(row: Metrics, last_step: int) -> None:
    emit("step", metrics=row, last_step=last_step)
    shown = ("rollout/reward", "rollout/kl", "actor/loss", "critic/loss", "val/reward", "time/step")
    log.info("step %d/%d: %s", row["step"], last_step, ", ".join(f"{k} {row[k]:.4g}" for k in shown if k in row))
