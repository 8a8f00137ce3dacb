"""What a branch may change of its parent's settings and inputs. It is more than a resume may."""

from collections.abc import Mapping

from aligner.config.on_resume import OnResume, marked_keys
from aligner.errors import raise_problems
from aligner.storage.run_record import INPUT_NAMES, Parent, ResumableConfig, settings_of

# The waiting rollouts cannot be trained on once one of these has changed, so they are generated again.
RESAMPLING_KEYS = ("model.seed", "model.ppo.sampling_params.temperature")
_FIXED_ONLY_ON_RESUME = (
    *RESAMPLING_KEYS,
    "trainer.ppo.advantage_estimator",
    "trainer.ppo.estimator_uses_critic",
    "model.ppo.buffer.generate_samples",
)
_FREE_INPUTS = ("validation", "other reference", "reward ")  # the starts of their names
_HOLDOUT_NOTE = (
    " If either run holds prompts out for validation, the training prompts also depend on model.seed, "
    "model.ppo.num_val_samples and model.data.data_prefix.validation."
)
_VALIDATION_CONDITIONS = ("validation", "reward ", "model.ppo.validation.")


def check_branch_settings(parent: Parent, conditions: Mapping[str, object], config: ResumableConfig) -> None:
    marks = marked_keys(type(config))
    raise_problems(
        [
            f"{key}={value}: the parent has {conditions[key]}, and a branch cannot change that. {_remedy(parent)}"
            for key, value in settings_of(config).items()
            if marks[key] is OnResume.FIXED and key not in _FIXED_ONLY_ON_RESUME and conditions.get(key, value) != value
        ]
    )


def check_branch_inputs(parent: Parent, conditions: Mapping[str, object], inputs: Mapping[str, str]) -> None:
    raise_problems(
        [
            f"A branch cannot change {INPUT_NAMES[name]}, and this differs from its parent's. {_remedy(parent)}"
            + (_HOLDOUT_NOTE if name == "train" else "")
            for name, digest in inputs.items()
            if name in INPUT_NAMES and not name.startswith(_FREE_INPUTS) and conditions.get(name, digest) != digest
        ]
    )


def changes_validation(names: list[str]) -> bool:
    """Whether the parent's validations cannot be compared with those of a branch that changed these."""
    return any(name.startswith(_VALIDATION_CONDITIONS) for name in names)


def _remedy(parent: Parent) -> str:
    return f"Give what {parent.folder} had, or start a new run from a model that `aligner export` takes from it."
