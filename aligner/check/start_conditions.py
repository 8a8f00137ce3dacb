"""Checks that a role could start here. A real launch needs none of these, because it meets the same errors itself."""

import os
import shutil
from contextlib import closing
from pathlib import Path

from aligner.check.function_checks import check_columns
from aligner.check.generator_checks import check_generator_device
from aligner.config.generator import GeneratorConfig
from aligner.config.reward import RewardConfig
from aligner.config.run import RoleConfig
from aligner.data.training_prompts import PromptData
from aligner.distributed.device import check_gpus
from aligner.errors import UserError, collect_problems, raise_problems
from aligner.generation.vllm.installation import check_program_version
from aligner.models.model_files import ModelFiles
from aligner.serving.access import TOKEN_VARIABLE, access_token
from aligner.serving.ports import check_access
from aligner.storage.run_record import open_run
from aligner.storage.run_start import has_results
from aligner.workers.function_sum import FunctionSum


def check_role_can_start(
    config: RoleConfig, cluster: bool, files: ModelFiles | None, prompts: PromptData | None
) -> None:
    if not cluster:
        check_gpus(config.trainer, "Ask only for those, or add --cluster if the run is for other machines.")
    log_dir = Path(config.exp_manager.explicit_log_dir)
    _check_writable(log_dir)
    if isinstance(config, GeneratorConfig):
        _check_generator(config, cluster, files)
    elif not isinstance(config, RewardConfig):
        # This raises if the folder holds a run that these settings cannot resume.
        open_run(log_dir, config, started=has_results(log_dir))
    elif config.has_function:
        _check_loaded_functions(config, prompts)


def _check_loaded_functions(config: RewardConfig, prompts: PromptData | None) -> None:
    """Only an import shows the parameters of a function that is decorated, or made by other code."""
    problems: list[str] = []
    with closing(FunctionSum(config, all_workers=False)) as loaded:
        for function in loaded.functions:
            if prompts:
                with collect_problems(problems):
                    check_columns(function.config.label, function.form, prompts)
    raise_problems(problems)


def _check_generator(config: GeneratorConfig, cluster: bool, files: ModelFiles | None) -> None:
    problems: list[str] = []
    if shutil.which(config.program[0]):  # otherwise that is reported already
        with collect_problems(problems):
            check_program_version(config.program, may_fail=cluster)
    if not cluster and config.inference.host != "auto":
        with collect_problems(problems):
            check_access(config.inference.host, "inference", access_token(TOKEN_VARIABLE), needs_token=True)
    if files and (not cluster or config.trainer.accelerator == "cpu"):
        with collect_problems(problems):
            check_generator_device(config, files)
    raise_problems(problems)


def _check_writable(folder: Path) -> None:
    # The search also stops at a file or a broken link, since either would keep the folder from being created.
    absolute = folder.absolute()
    existing = next(path for path in (absolute, *absolute.parents) if os.path.lexists(path))
    if not (existing.is_dir() and os.access(existing, os.W_OK | os.X_OK)):
        raise UserError(f"Cannot write {folder}: {existing} is no folder that you may write to. Give another run_dir.")
