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

# Each command's help, its class in the schema, and its role.
_CONFIGURED = {
    "run": ("start the reward server, the critic and the actor on this machine", "RunConfig", None),
    "check": ("find a run's problems, and estimate its memory and disk, with no weights loaded", "RunConfig", None),
    "serve-reward": ("serve a reward model or a reward function", "RewardConfig", "reward"),
    "serve-critic": ("serve and train a critic", "CriticConfig", "critic"),
    "train-actor": ("train a policy against those two servers", "ActorConfig", "actor"),
    "train-reward": ("train a reward model on pairs or labelled texts", "RewardTrainingConfig", "rm"),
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
    commands.choices["run"].add_argument(
        "--role", choices=["reward", "critic", "actor"], help="start only this role, as a job script does"
    )
    commands.choices["check"].add_argument(
        "--cluster", action="store_true", help="the roles will have GPU nodes of their own, not this machine"
    )

    page = commands.add_parser("report", help="write an HTML report on a run, or on several overlaid")
    page.add_argument("runs", metavar="RUN", nargs="+")
    page.add_argument("--output", "-o", type=Path, metavar="FILE", help="default: report.html in the first RUN")
    page.set_defaults(action=_report)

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

    convert = commands.add_parser("convert", help="turn a .nemo policy or reward model into a Hugging Face folder")
    convert.add_argument("archive", metavar="FILE.nemo", type=Path)
    convert.add_argument("target", metavar="DIR", type=Path)
    convert.add_argument("--tokenizer", metavar="NAME", help="a folder, a Hub name or a SentencePiece .model file")
    convert.set_defaults(action=_convert)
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

    _, name, role = _CONFIGURED[arguments.command]
    kind: Any = getattr(schema, name)
    if arguments.help:
        print(arguments.usage())
        print((load.examples_dir() / "conf" / f"{load.KINDS[kind][0]}.yaml").read_text())
        if role is None:
            print("# For the keys under each role, see --help of serve-reward, serve-critic and train-actor.")
        return
    if arguments.resolved:
        config = load.read_resolved(kind, arguments.resolved)
    else:
        config = load.load_config(kind, arguments.overrides, arguments.config_name, arguments.config_path)
    if arguments.cfg:
        print(load.to_yaml(config), end="")
    elif role:
        from aligner.launch import roles

        roles.run_role(role, config)
    elif arguments.command == "check":
        _quiet_libraries()
        from aligner.launch.check import check

        check(config, arguments.cluster)
    elif arguments.role:
        from aligner.launch.job import run_one_role

        run_one_role(arguments.role, config)
    else:
        from aligner.launch.run import run

        run(config)


def _report(arguments: argparse.Namespace) -> None:
    from aligner.report.page import write_page
    from aligner.report.runs import actor_dir

    target = arguments.output or Path(arguments.runs[0], "report.html")
    write_page([actor_dir(run) for run in arguments.runs], target)
    print(f"Wrote {printable(str(target))}")


def _convert(arguments: argparse.Namespace) -> None:
    _quiet_libraries()
    from aligner.backends.nemo.convert import convert

    kind = convert(arguments.archive, arguments.target, arguments.tokenizer)
    print(f"Wrote a {kind} to {printable(str(arguments.target))}")


def _quiet_libraries() -> None:
    from aligner.launch.start_up import begin_start_up, quiet_libraries

    begin_start_up()
    quiet_libraries()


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

    _quiet_libraries()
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
