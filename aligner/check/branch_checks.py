"""Checks that a branch can start from its parent's step, before anything is rebuilt or written."""

from collections.abc import Mapping
from pathlib import Path

from aligner.config.actor import ActorConfig
from aligner.config.critic import CriticConfig
from aligner.config.layout import layout_of
from aligner.errors import UserError, collect_problems, raise_problems
from aligner.storage.branch_point import BRANCH_KEY, BranchPoint
from aligner.storage.branch_rules import check_branch_inputs, check_branch_settings


def check_branch(point: BranchPoint, config: ActorConfig, data_digests: Mapping[str, str]) -> None:
    problems: list[str] = []
    with collect_problems(problems):
        check_branch_settings(point.parent, point.conditions, config)
    with collect_problems(problems):
        check_branch_inputs(point.parent, point.conditions, {**data_digests, "backend": layout_of(config).backend})
    if 0 < config.trainer.ppo.max_steps < point.step:
        problems.append(
            f"trainer.ppo.max_steps={config.trainer.ppo.max_steps} is before {point}, and step numbers go on from "
            "there. Raise it."
        )
    with collect_problems(problems):
        _check_rebuild(point, point.folder, config, point.conditions)
        if config.trainer.ppo.needs_critic:
            point.check_rebuild(point.newest_checkpoint(point.critic_folder()))
    raise_problems(problems)


def check_critic_branch(point: BranchPoint, config: CriticConfig, settings: Mapping[str, object]) -> None:
    """`settings` are those of the parent's critic."""
    check_branch_settings(point.parent, settings, config)
    _check_rebuild(point, point.critic_folder(), config, settings)


def _check_rebuild(
    point: BranchPoint, role_folder: Path, config: ActorConfig | CriticConfig, settings: Mapping[str, object]
) -> None:
    start = point.newest_checkpoint(role_folder)
    point.check_rebuild(start)
    precision = settings.get("trainer.precision", config.trainer.precision)
    if start < point.step and precision != config.trainer.precision:
        raise UserError(
            f"{BRANCH_KEY}: {point} has no checkpoint, and must be rebuilt with trainer.precision={precision}. Branch "
            f"with that and trainer.ppo.max_steps={point.step} first, and then from that branch."
        )
