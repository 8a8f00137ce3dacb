"""The `aligner` command. Exit codes: 0 done, 2 the user's input, 75 saved and paused, 1 anything else."""

import argparse
import logging
import os
import sys
from collections.abc import Sequence
from contextlib import suppress
from importlib.metadata import version
from pathlib import Path
from typing import Any

from aligner.errors import AlignerError, Paused, printable
from aligner.launch.terminal import report

# Each command's help, its file in examples/conf, and its role.
_CONFIGURED = {
    "run": ("start the reward server, the critic and the actor on this machine", "ppo", None),
    "serve-reward": ("serve a reward model or a reward function", "inference_rm", "reward"),
    "serve-critic": ("serve and train a critic", "gpt_ppo_critic", "critic"),
    "train-actor": ("train a policy against those two servers", "gpt_ppo_actor", "actor"),
}


def main(argv: Sequence[str] | None = None) -> int:
    parser = _parser()
    arguments, extra = parser.parse_known_args(argv)
    if arguments.command in _CONFIGURED:  # overrides may stand on both sides of a flag
        arguments.overrides += [item for item in extra if not item.startswith("-")]
        extra = [item for item in extra if item.startswith("-")]
    if extra:
        parser.error(f"unrecognized arguments: {printable(' '.join(extra))}")
    _set_up_logging()
    try:
        return arguments.action(arguments) or 0
    except AlignerError as error:
        report(error)
        return error.exit_code
    except KeyboardInterrupt:
        return Paused.exit_code if arguments.command in _CONFIGURED else 1
    except BrokenPipeError:
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 1


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        "aligner", description="RLHF with PPO for language models.", epilog="Try: aligner run --config-name sentiment"
    )
    parser.add_argument("--version", action="version", version=f"aligner {version('aligner')}")
    commands = parser.add_subparsers(dest="command", required=True, metavar="COMMAND")
    for name, (summary, _, _) in _CONFIGURED.items():
        command = commands.add_parser(name, help=summary, description=summary, add_help=False, allow_abbrev=False)
        command.add_argument("overrides", nargs="*", metavar="KEY=VALUE", help="Hydra overrides")
        command.add_argument("-h", "--help", action="store_true", help="show this, and every key with its default")
        command.add_argument("--config-name", "-cn", metavar="NAME", help="a recipe, or a file in --config-path")
        command.add_argument("--config-path", "-cp", "--config-dir", "-cd", metavar="DIR", help="a folder of configs")
        command.add_argument("--cfg", nargs="?", const="job", choices=["job"], help="print the config and stop")
        command.add_argument("--resolved", type=Path, help=argparse.SUPPRESS)
        command.set_defaults(action=_configured, usage=command.format_help)

    rollouts = commands.add_parser("rollouts", help="show the best, worst or chosen samples of a step")
    rollouts.add_argument("run", metavar="RUN")
    rollouts.add_argument("--step", type=int, help="default: the last")
    rollouts.add_argument("--validation", action="store_true", help="show the step's validation instead")
    rollouts.add_argument("--best", type=_count, nargs="?", const=3, default=0, metavar="N")
    rollouts.add_argument("--worst", type=_count, nargs="?", const=3, default=0, metavar="N")
    rollouts.add_argument("--id", type=int, nargs="+", action="extend", default=[], dest="ids", metavar="ID")
    rollouts.set_defaults(action=_rollouts)

    compare = commands.add_parser("compare", help="find the first step and field where two runs part")
    compare.add_argument("runs", metavar="RUN", nargs=2)
    compare.add_argument("--tolerance", type=_tolerance, default=0.0, help="absolute, for floats (default: 0)")
    compare.set_defaults(action=_compare)

    export = commands.add_parser("export", help="write a kept step as a Hugging Face folder")
    export.add_argument("run", metavar="RUN")
    export.add_argument("target", metavar="DIR", type=Path)
    export.add_argument("--step", default="best", help="best (by val/reward; the default), last, or a number")
    export.set_defaults(action=_export)
    return parser


def _count(text: str) -> int:
    if not text.isdecimal():
        raise argparse.ArgumentTypeError(f"{text!r} is not a count")
    return int(text)


def _tolerance(text: str) -> float:
    with suppress(ValueError):
        if float(text) >= 0:
            return float(text)
    raise argparse.ArgumentTypeError(f"{text!r} is not a number of 0 or more")


def _configured(arguments: argparse.Namespace) -> None:
    from aligner.config import load, schema

    _, defaults, role = _CONFIGURED[arguments.command]
    if arguments.help:
        print(arguments.usage())
        print((load.examples_dir() / "conf" / f"{defaults}.yaml").read_text())
        if role is None:
            print("# For the keys under each role, see --help of serve-reward, serve-critic and train-actor.")
        return
    kind: Any = getattr(schema, f"{(role or 'run').title()}Config")
    if arguments.resolved:
        config = load.read_resolved(kind, arguments.resolved)
    else:
        config = load.load_config(kind, arguments.overrides, arguments.config_name, arguments.config_path)
    if arguments.cfg:
        print(load.to_yaml(config), end="")
    elif role:
        from aligner.launch import roles

        roles.run_role(getattr(roles, role), config)
    else:
        from aligner.launch.run import run

        run(config)


def _rollouts(arguments: argparse.Namespace) -> None:
    from aligner.report.runs import actor_dir
    from aligner.report.samples import show_rollouts

    best, worst = (arguments.best, arguments.worst) if arguments.best or arguments.worst or arguments.ids else (3, 3)
    print(show_rollouts(actor_dir(arguments.run), arguments.step, arguments.validation, best, worst, arguments.ids))


def _compare(arguments: argparse.Namespace) -> int:
    from aligner.report.compare import first_difference
    from aligner.report.runs import actor_dir

    a, b = map(actor_dir, arguments.runs)
    difference = first_difference(a, b, arguments.tolerance)
    print(f"The runs part at {printable(difference)}" if difference else "The runs are the same.")
    return int(difference is not None)


def _export(arguments: argparse.Namespace) -> None:
    from aligner.checkpoint.export import export_step
    from aligner.report.runs import actor_dir

    step = export_step(actor_dir(arguments.run), arguments.target, arguments.step)
    print(f"Wrote the policy of step {step} to {arguments.target}")


class _Formatter(logging.Formatter):
    def format(self, record: logging.LogRecord) -> str:
        level = f"{record.levelname.lower()}: " if record.levelno >= logging.WARNING else ""
        return f"{self.formatTime(record, '%H:%M:%S')} {level}{printable(super().format(record))}"


def _set_up_logging() -> None:
    logger = logging.getLogger("aligner")
    if not logger.handlers:
        handler = logging.StreamHandler()
        handler.setFormatter(_Formatter())
        logger.addHandler(handler)
        logger.setLevel(logging.INFO)
