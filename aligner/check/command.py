"""`aligner check`: reports every problem at once, shows a prompt, and estimates what the run will need."""

import shutil
from contextlib import suppress

from aligner.check.environment_checks import describe_episode
from aligner.check.inspection import inspect_roles
from aligner.check.prefetch import prefetch_model
from aligner.check.start_conditions import check_role_can_start
from aligner.check.summary import describe_disk, describe_layouts, describe_memory, describe_prompts
from aligner.config.required import quick_problems
from aligner.config.run import RoleConfig, RunConfig
from aligner.data.training_prompts import PromptData
from aligner.errors import UserError, collect_problems, printable, raise_problems
from aligner.serving.triton.requirements import check_triton_can_serve

_MISSING_DATA_SYMPTOMS = ("No such file or directory", ": no prompt to use")


def check(config: RunConfig, roles: dict[str, RoleConfig], placed: dict[str, RoleConfig], cluster: bool) -> None:
    """`placed` is `roles` with the threads and GPUs that a launch would give them."""
    inspection = inspect_roles(roles, named=True, reach_servers=not cluster)
    problems = _merge_problems(_config_problems(roles), inspection.problems)
    prompts = inspection.data if isinstance(inspection.data, PromptData) else None
    for role, role_config in roles.items():
        with collect_problems(problems, f"{role}: "):
            check_role_can_start(role_config, cluster, inspection.files.get(role), prompts)
    if not cluster:
        with collect_problems(problems):
            check_triton_can_serve(*roles)

    if prompts:
        with collect_problems(problems):
            _print_lines(describe_prompts(prompts, inspection.files))
    if prompts and inspection.environment is not None:
        with collect_problems(problems, "actor: "):
            _print_lines(describe_episode(config.actor, inspection.files["actor"], prompts, inspection.environment))
    if inspection.workload and not config.actor.trainer.ppo.validate_only:  # the estimates are those of training
        with suppress(UserError):  # whatever prevents an estimate is already among the problems
            layouts = describe_layouts(roles, inspection.workload)
            memory = describe_memory(placed, inspection.files, inspection.workload, cluster)
            disk = describe_disk(config.actor, roles, inspection.files, inspection.workload)
            _print_lines([*layouts, *memory, disk])
    raise_problems(problems)

    if cluster or shutil.which("sbatch"):
        for files in {files.source: files for files in inspection.files.values()}.values():
            with collect_problems(problems):
                prefetch_model(files)
        raise_problems(problems)
    print("No problems found.")


def _config_problems(roles: dict[str, RoleConfig]) -> list[str]:
    return [f"{role}: {problem}" for role, config in roles.items() for problem in quick_problems(config)]


def _merge_problems(from_configs: list[str], from_inspection: list[str]) -> list[str]:
    """A data file that is missing is not reported again as one that cannot be read."""
    if any("data_prefix" in problem for problem in from_configs):
        from_inspection = [problem for problem in from_inspection if not _follows_from_missing_data(problem)]
    return from_configs + from_inspection


def _follows_from_missing_data(problem: str) -> bool:
    return any(symptom in problem for symptom in _MISSING_DATA_SYMPTOMS)


def _print_lines(lines: list[str]) -> None:
    for line in lines:
        print(printable(line), flush=True)
