"""The `aligner` command. Exit codes: 0 when done, 2 for a mistake in the input, 75 when saved and paused, otherwise 1.

Each command imports what it needs only when it runs, so that --help and mistakes are answered quickly.
"""

import argparse
import logging
import sys
from collections.abc import Sequence
from contextlib import suppress
from importlib.metadata import version
from pathlib import Path
from typing import TYPE_CHECKING, TypeVar

from aligner.errors import AlignerError, Paused, UserError, printable
from aligner.launch.roles import ROLES, RUN_ROLES
from aligner.launch.terminal import discard_output, print_error, safe_stream

if TYPE_CHECKING:
    from aligner.config.sweep import Sweep

Config = TypeVar("Config")
_DEFAULT_SAMPLES = 3


def main(argv: Sequence[str] | None = None) -> int:
    parser = _parser()
    arguments, extra = parser.parse_known_args(argv)
    takes_overrides = "overrides" in arguments
    if takes_overrides:  # argparse does not collect those that come after a flag
        arguments.overrides += [item for item in extra if not item.startswith("-")]
        arguments.unknown_flags = [item for item in extra if item.startswith("--")]
        extra = [item for item in extra if item.startswith("-") and item not in arguments.unknown_flags]
    if extra:
        parser.error(f"unrecognized arguments: {printable(' '.join(extra))}")
    _set_up_logging()
    try:
        return arguments.action(arguments) or 0
    except AlignerError as error:
        print_error(error)
        return error.exit_code
    except KeyboardInterrupt:
        return Paused.exit_code if takes_overrides else 1
    except BrokenPipeError:
        discard_output(sys.stdout)
        return 1


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        "aligner", description="RLHF with PPO for language models.", epilog="Try: aligner run --config-name sentiment"
    )
    parser.add_argument("--version", action="version", version=f"aligner {version('aligner')}")
    commands = parser.add_subparsers(dest="command", required=True, metavar="COMMAND")

    def add_hydra_command(name: str, summary: str) -> argparse.ArgumentParser:
        command = commands.add_parser(name, help=summary, description=summary, add_help=False, allow_abbrev=False)
        _add_hydra_arguments(command)
        return command

    run = add_hydra_command("run", "start the actor and the servers that it needs on this machine")
    evaluate = add_hydra_command("eval", "measure a model on the validation prompts, with the overrides of `run`")
    for command in (run, evaluate):
        ways = command.add_mutually_exclusive_group()
        ways.add_argument("--role", choices=list(RUN_ROLES), help="start only this role, as a job script does")
        ways.add_argument("--multirun", "-m", action="store_true", help="sweep over the values of KEY=A,B")
        command.set_defaults(action=_run)

    check = add_hydra_command(
        "check", "find a run's problems, and estimate its memory and disk, with no weights loaded"
    )
    check.add_argument(
        "--cluster", action="store_true", help="the roles will have GPU nodes of their own, not this machine"
    )
    check.add_argument("--multirun", "-m", action="store_true", help="check every run of a sweep")
    check.set_defaults(action=_check)

    for role in ROLES.values():
        add_hydra_command(role.command, role.summary).set_defaults(action=_run_role, role=role.name)

    page = commands.add_parser("report", help="write an HTML report on a run, or on several overlaid")
    page.add_argument("runs", metavar="RUN", nargs="+")
    page.add_argument(
        "--output", "-o", type=Path, metavar="FILE", help="default: RUN/report.html, or ./overlay.html for several runs"
    )
    page.set_defaults(action=_report)

    rollouts = commands.add_parser("rollouts", help="show the best, worst or chosen samples of a step")
    rollouts.add_argument("run", metavar="RUN")
    rollouts.add_argument("--step", type=int, help="default: the last")
    kinds = rollouts.add_mutually_exclusive_group()
    kinds.add_argument("--validation", action="store_true", help="show the step's validation instead")
    kinds.add_argument("--dropped", action="store_true", help="show the groups that dynamic sampling dropped instead")
    rollouts.add_argument("--best", type=_count, nargs="?", const=_DEFAULT_SAMPLES, default=0, metavar="N")
    rollouts.add_argument("--worst", type=_count, nargs="?", const=_DEFAULT_SAMPLES, default=0, metavar="N")
    rollouts.add_argument("--id", type=int, nargs="+", action="extend", default=[], dest="ids", metavar="ID")
    rollouts.set_defaults(action=_rollouts)

    compare = commands.add_parser("compare", help="find the first step and field where two runs differ")
    compare.add_argument("runs", metavar="RUN", nargs=2)
    compare.add_argument("--tolerance", type=_tolerance, default=0.0, help="absolute, for floats (default: 0)")
    compare.set_defaults(action=_compare)

    export = commands.add_parser("export", help="write a kept step as a Hugging Face folder")
    export.add_argument("run", metavar="RUN")
    export.add_argument("target", metavar="DIR", type=Path)
    export.add_argument("--step", default="best", help="best (in validation; the default), last, or a number")
    export.set_defaults(action=_export)

    convert = commands.add_parser("convert", help="turn a .nemo policy or reward model into a Hugging Face folder")
    convert.add_argument("archive", metavar="FILE.nemo", type=Path)
    convert.add_argument("target", metavar="DIR", type=Path)
    convert.add_argument("--tokenizer", metavar="NAME", help="a folder, a Hub name or a SentencePiece .model file")
    convert.set_defaults(action=_convert)

    selftest = commands.add_parser("selftest", help="check on tiny models that this machine gives the right numbers")
    selftest.add_argument("--json", type=Path, metavar="FILE", help="also write the results to this file")
    selftest.add_argument("--vllm", metavar="PROGRAM", help="default: the `vllm` on the PATH, if there is one")
    selftest.add_argument("--folder", type=Path, metavar="DIR", help="a new folder to work in, which is then kept")
    selftest.add_argument("--resolved", type=Path, help=argparse.SUPPRESS)  # for the ranks that it starts
    selftest.set_defaults(action=_selftest)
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


def _add_hydra_arguments(command: argparse.ArgumentParser) -> None:
    command.add_argument("overrides", nargs="*", metavar="KEY=VALUE", help="Hydra overrides")
    command.add_argument("-h", "--help", action="store_true", help="show this, and every key with its default")
    command.add_argument("--config-name", "-cn", metavar="NAME", help="a task of ours, or a file in --config-path")
    command.add_argument("--config-path", "-cp", "--config-dir", "-cd", metavar="DIR", help="a folder of configs")
    command.add_argument("--cfg", nargs="?", const="job", choices=["job"], help="print the config and stop")
    command.add_argument("--resolved", type=Path, help=argparse.SUPPRESS)  # for the processes that a launch starts
    command.set_defaults(usage=command.format_help)


def _config_from(arguments: argparse.Namespace, config_class: type[Config]) -> Config | None:
    """None if the user only wanted --help or --cfg, which has then been printed."""
    from aligner.config.resolved import read_resolved, to_yaml

    if arguments.unknown_flags:
        from aligner.config.load import refuse_flags

        refuse_flags(config_class, arguments.unknown_flags)
    if arguments.help:
        _print_help(arguments, config_class)
        return None
    if arguments.resolved:
        config = read_resolved(config_class, arguments.resolved)
    else:
        from aligner.config.load import load_config

        config = load_config(config_class, arguments.overrides, arguments.config_name, arguments.config_path)
    if arguments.cfg:
        print(to_yaml(config), end="")
        return None
    return config


def _print_help(arguments: argparse.Namespace, config_class: type) -> None:
    from aligner.config.load import defaults_file
    from aligner.config.run import RunConfig

    print(arguments.usage())
    print(defaults_file(config_class).read_text())
    if config_class is RunConfig:
        commands = [role.command for role in RUN_ROLES.values()]
        print(f"# For the keys under each role, see --help of {', '.join(commands[:-1])} and {commands[-1]}.")


def _sweep_from(arguments: argparse.Namespace) -> "Sweep | None":
    """None without --multirun, and if `_config_from` has a flag to refuse or the help to print."""
    if not arguments.multirun or arguments.help or arguments.unknown_flags:
        return None
    if arguments.cfg:
        raise UserError("--cfg prints the config of one run. Leave out -m, and give each key one value.")
    from aligner.config.sweep import load_sweep

    return load_sweep(arguments.overrides, arguments.config_name, arguments.config_path)


def _run(arguments: argparse.Namespace) -> None:
    from aligner.config.run import EVALUATION_OVERRIDE, RunConfig

    if arguments.command == "eval":
        arguments.overrides.append(EVALUATION_OVERRIDE)
    if sweep := _sweep_from(arguments):
        from aligner.launch.sweep import raise_failures, run_sweep

        raise_failures(run_sweep(sweep), sweep)
        return
    config = _config_from(arguments, RunConfig)
    if config and arguments.role:
        from aligner.launch.job import run_one_role

        run_one_role(ROLES[arguments.role], config)
    elif config:
        from aligner.launch.run import run

        run(config)


def _check(arguments: argparse.Namespace) -> None:
    from aligner.config.run import RunConfig

    if sweep := _sweep_from(arguments):
        _prepare_for_torch()
        from aligner.launch.dry_run import dry_run_sweep

        dry_run_sweep(sweep, arguments.cluster)
    elif config := _config_from(arguments, RunConfig):
        _prepare_for_torch()
        from aligner.launch.dry_run import dry_run

        dry_run(config, arguments.cluster)


def _run_role(arguments: argparse.Namespace) -> None:
    role = ROLES[arguments.role]
    if config := _config_from(arguments, role.load_config_class()):
        from aligner.launch.entry import run_role

        run_role(role, config)


def _report(arguments: argparse.Namespace) -> None:
    from aligner.report.find_run import actor_dir
    from aligner.report.page import write_page

    default = Path(arguments.runs[0], "report.html") if len(arguments.runs) == 1 else Path("overlay.html")
    target = arguments.output or default
    write_page([actor_dir(run) for run in arguments.runs], target)
    print(f"Wrote {printable(str(target))}")


def _rollouts(arguments: argparse.Namespace) -> None:
    from aligner.report.find_run import actor_dir
    from aligner.report.rollout_text import show_rollouts
    from aligner.storage.run_record import read_run_record

    if not (arguments.best or arguments.worst or arguments.ids):
        arguments.best = arguments.worst = _DEFAULT_SAMPLES
    folder = actor_dir(arguments.run)
    is_evaluation = (record := read_run_record(folder)) and record.is_evaluation
    kind = "validation" if arguments.validation or is_evaluation else "dropped" if arguments.dropped else "rollouts"
    print(show_rollouts(folder, arguments.step, kind, arguments.best, arguments.worst, arguments.ids))


def _compare(arguments: argparse.Namespace) -> int:
    from aligner.report.compare import first_difference
    from aligner.report.find_run import actor_dir

    folders = [actor_dir(run) for run in arguments.runs]
    difference = first_difference(folders[0], folders[1], arguments.tolerance)
    print(f"The runs first differ at {printable(difference)}" if difference else "The runs are the same.")
    return int(difference is not None)


def _export(arguments: argparse.Namespace) -> None:
    from aligner.report.export import export_step
    from aligner.report.find_run import actor_dir

    _prepare_for_torch()
    step = export_step(actor_dir(arguments.run), arguments.target, arguments.step)
    print(f"Wrote the policy of step {step} to {arguments.target}")


def _convert(arguments: argparse.Namespace) -> None:
    _prepare_for_torch()
    from aligner.nemo.convert import convert

    kind = convert(arguments.archive, arguments.target, arguments.tokenizer)
    print(f"Wrote a {kind} to {printable(str(arguments.target))}")


def _selftest(arguments: argparse.Namespace) -> int:
    if arguments.resolved:
        from aligner.selftest.rank_program import run_ranks

        run_ranks(arguments.resolved)
    from aligner.selftest.main import selftest

    return selftest(arguments.json, arguments.vllm, arguments.folder)


def _prepare_for_torch() -> None:
    """Call this before importing torch or transformers: it makes the import faster and quieter."""
    from aligner.launch.start_up import begin_start_up, quiet_libraries

    begin_start_up()
    quiet_libraries()


class _Formatter(logging.Formatter):
    def format(self, record: logging.LogRecord) -> str:
        level = f"{record.levelname.lower()}: " if record.levelno >= logging.WARNING else ""
        return f"{self.formatTime(record, '%H:%M:%S')} {level}{printable(super().format(record))}"


def _set_up_logging() -> None:
    logger = logging.getLogger("aligner")
    if not logger.handlers:
        handler = logging.StreamHandler(safe_stream(sys.stderr))
        handler.setFormatter(_Formatter())
        logger.addHandler(handler)
        logger.setLevel(logging.INFO)
