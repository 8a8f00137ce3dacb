"""A role's process, from the quick checks to its exit. torch is imported only once those have passed."""

import logging
import os
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, NoReturn

from aligner.checkpoint.lock import locked
from aligner.config.required import quick_problems
from aligner.config.schema import ActorConfig, CriticConfig, RewardConfig, RewardTrainingConfig
from aligner.errors import Paused, UserError, refuse
from aligner.launch.events import SUPERVISOR_VARIABLE, WarningForwarder, emit
from aligner.launch.exits import end_process
from aligner.launch.gate import await_gate, open_gate, supervised_peers
from aligner.launch.placement import LAUNCH_VARIABLE, as_launched, launched, node_address, publish
from aligner.launch.ranks import follow, leading
from aligner.launch.start_up import begin_start_up, quiet_libraries
from aligner.launch.wiring import SERVERS, get_key, with_key
from aligner.rollouts.metrics_file import Metrics
from aligner.serving.ports import claim_port, free_port, local_address, warn_if_open
from aligner.serving.protocol import TOKEN_VARIABLE, access_token
from aligner.signals import die_with_parent, on_stop

log = logging.getLogger(__name__)
ADDRESS_FILE = "address.json"
_LOG_DIR_KEY = "exp_manager.explicit_log_dir"


def reward(config: RewardConfig) -> None:
    token, folder = access_token(TOKEN_VARIABLE), Path(config.exp_manager.explicit_log_dir)
    try:
        folder.mkdir(parents=True, exist_ok=True)
        (folder / "triton.log").touch()
    except OSError as error:
        raise UserError(
            f"{_LOG_DIR_KEY}={folder}: cannot write there ({error.strerror}). Give another folder."
        ) from None
    with _bound("reward", config, token) as config, leading("reward", config) as ranks:
        from aligner.launch.servers import serve_reward

        await_gate()
        serve_reward(config, token, ranks)


def critic(config: CriticConfig) -> None:
    token = access_token(TOKEN_VARIABLE)
    with _locked(config), _bound("critic", config, token) as config, leading("critic", config) as ranks:
        from aligner.launch.servers import serve_critic

        await_gate()
        serve_critic(config, token, ranks)


def actor(config: ActorConfig) -> None:
    with _locked(config), leading("actor", config) as ranks:
        from aligner.launch.actor import train_actor
        from aligner.training.waiting import PauseRequest

        train_actor(config, _report_step, PauseRequest(), ranks, supervised_peers(), open_gate)


def rm(config: RewardTrainingConfig) -> None:
    with _locked(config), leading("rm", config) as ranks:
        from aligner.launch.reward_training import train_reward_model
        from aligner.training.waiting import PauseRequest

        train_reward_model(config, _report_step, PauseRequest(), ranks)


def run_role(name: str, config: Any, lead: Callable[[Any], None] | None = None) -> NoReturn:
    """Rank 0 calls `lead`, or the function of this module that has the role's name."""
    _prepare_process(is_server=name in SERVERS)
    try:
        config, place = as_launched(config), launched()
        refuse(quick_problems(config))
        if place and place.rank:
            follow(config, place)
        else:
            (lead or {"reward": reward, "critic": critic, "actor": actor, "rm": rm}[name])(config)  # type: ignore[operator]
    except (Exception, KeyboardInterrupt) as error:
        end_process(error)
    end_process(None)


def _locked(config: Any) -> Any:
    return locked(Path(config.exp_manager.explicit_log_dir), _LOG_DIR_KEY)


@contextmanager
def _bound(role: str, config: Any, token: str | None) -> Iterator[Any]:
    """The config with the host and port that the server now holds, which its folder tells everyone else."""
    section = SERVERS[role].section
    serving = get_key(config, section)
    host = node_address() if serving.host == "auto" else serving.host
    port = serving.port or free_port(host, set())
    with claim_port(host, port, section):
        warn_if_open(host, section, token)
        reached_at = host if local_address(host) == host else node_address()
        publish(
            Path(config.exp_manager.explicit_log_dir, ADDRESS_FILE), reached_at, port, os.environ.get(LAUNCH_VARIABLE)
        )
        yield with_key(with_key(config, f"{section}.host", host), f"{section}.port", port)


def _prepare_process(is_server: bool) -> None:
    if supervisor := os.environ.pop(SUPERVISOR_VARIABLE, None):
        die_with_parent()
        if os.getppid() != int(supervisor):
            os._exit(1)
    begin_start_up()
    early = None if is_server else Paused("Stopped before training began. Run the same command to carry on.")
    on_stop(lambda *_: end_process(early))
    logging.getLogger("aligner").addHandler(WarningForwarder())
    quiet_libraries()
    os.environ.setdefault("TOKENIZERS_PARALLELISM", "false")
    # The roles share cores. With OpenMP's default an idle thread spins for so long that it slows the others.
    os.environ.setdefault("GOMP_SPINCOUNT", "20000")


def _report_step(row: Metrics, last_step: int) -> None:
    emit("step", metrics=row, last_step=last_step)
    shown = ("rollout/reward", "rollout/kl", "actor/loss", "critic/loss", "val/reward", "train/loss", "train/accuracy")
    shown += ("val/loss", "val/accuracy", "val/longer_wins", "val/label_variance")  # type: ignore[assignment]
    figures = ", ".join(f"{name} {row[name]:.4g}" for name in shown if name in row)
    times = ", ".join(f"{name[5:]} {value:.3g}" for name, value in row.items() if name.startswith("time/"))
    log.info("step %d/%d: %s (%s)", row["step"], last_step, figures, times)
