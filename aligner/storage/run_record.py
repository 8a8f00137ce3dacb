"""run.json: which run a folder holds, and what it was started with. A resume is checked against it."""

import json
import logging
import uuid
from dataclasses import asdict, dataclass, field, replace
from pathlib import Path

from aligner.config.actor import ActorConfig
from aligner.config.critic import CriticConfig
from aligner.config.dotted_keys import field_hints, get_key
from aligner.config.on_resume import OnResume, marked_keys
from aligner.config.required import REFERENCE_KEY
from aligner.config.reward_training import RewardTrainingConfig
from aligner.config.validation import SamplingOverrides
from aligner.errors import UserError, first_line
from aligner.files import write_json
from aligner.workers.identity_parts import FILE_PART_PREFIX, FUNCTION_PART, MODEL_WEIGHT_PART, NAMED_PART_PREFIX

log = logging.getLogger(__name__)
FORMAT_VERSION = 1
ACCEPT_CHANGES_HINT = "To go on in the same folder, add exp_manager.accept_changes=true."
_RUN_OUTPUTS = (
    "metrics.jsonl",
    "model",
    "checkpoints",
    "rollouts",
    "dropped",
    "validation",
    "tensorboard",
    "config.yaml",
)
_FUNCTION = f"reward {FUNCTION_PART}"  # among the inputs
_FILE_PREFIX = f"reward {FILE_PART_PREFIX}"
_NAMED_PREFIX = f"reward {NAMED_PART_PREFIX}"
_MODEL_WEIGHT = f"reward {MODEL_WEIGHT_PART}"
_MODEL = "reward weights"
FUNCTION_KEYS = ("model.ppo.policy_loss", "trainer.ppo.advantage_estimator", "environment.factory")
HAS_OTHER_REFERENCE = f"Whether {REFERENCE_KEY} is set"  # among the settings
HAS_OPENENV = "Whether environment.url is set"  # the same. The server may move
NO_RUN_YET = ""  # the run of a branch's critic, until its actor first trains or saves it
# What each input in run.json is called in an error message.
INPUT_NAMES = {
    "backend": "the back end (model.backend; one back end cannot read the other's checkpoints)",
    "reference": "the reference model or initial weights (pretrained_checkpoint.restore_from_path)",
    "other reference": "the reference model (model.ppo.reference.restore_from_path)",
    "train": "the prompts or samples (model.data.data_prefix.train, the keys that read it, or replay_from)",
    "validation": "the validation data (model.data.data_prefix.validation, or the key that limits it)",
} | {
    f"{role} {part}": f"the {role} server's {part}"
    for role in ("reward", "critic")
    for part in ("weights", "adapter", "tokenizer", "standardization", "pair_input", "function")
}

# What an actor did before it had these keys. The values describe stored runs, so they must not follow the defaults.
_BEFORE_THE_KEY_EXISTED: dict[str, object] = {
    "trainer.ppo.estimator_uses_critic": False,
    "trainer.ppo.kl_target": None,
    "trainer.ppo.length_adaptive_lambda": None,
    "trainer.ppo.scale_group_advantages": True,
    "trainer.ppo.overlong_buffer": None,
    "trainer.ppo.unfinished_penalty": None,
    "trainer.ppo.reward_clip": None,
    "trainer.ppo.whiten_rewards": False,
    "trainer.ppo.dynamic_sampling": False,
    "remote_critic_rm.reward_model.enabled": True,
    "model.ppo.policy_loss": "ppo",
    "model.ppo.dual_clip": None,
    "model.ppo.kl_loss_coef": 0.0,
    "model.ppo.loss_aggregation": "token_mean",
    "model.ppo.positive_lm_coef": 0.0,
    "model.ppo.importance_correction": "truncate",
    "model.ppo.decoupled": False,
    "model.ppo.reference.enabled": True,
    "model.ppo.buffer.steps_ahead": 0,
    "model.ppo.generation.engine": "builtin",
    "model.ppo.replay_routing": False,
    "trainer.ppo.validate_only": False,
    "model.ppo.validation.samples_per_prompt": 1,
    "model.ppo.validation.sets": {},
    **{f"model.ppo.validation.sampling_params.{name}": None for name in field_hints(SamplingOverrides)},
    "environment.factory": None,
    "environment.tools": [],
    HAS_OTHER_REFERENCE: False,
    HAS_OPENENV: False,
}
# The same for keys that the critic and a reward model's training have too.
_BEFORE_THE_KEY_EXISTED_IN_ANY_TRAINER: dict[str, object] = {
    "model.freeze_moe_router": False,
    "model.moe_aux_loss_coeff": 0.0,
}

ResumableConfig = ActorConfig | CriticConfig | RewardTrainingConfig


@dataclass(frozen=True)
class Parent:
    """Where a branch starts."""

    run: str  # the parent's id
    folder: str  # of its actor, when the branch was made
    step: int


@dataclass(frozen=True)
class Change:
    """Settings or inputs that a launch changed. Their new values apply to the steps after `step`."""

    step: int
    before: dict[str, object]  # the earlier values, by name


@dataclass(frozen=True)
class RunRecord:
    run: str  # the run's id
    settings: dict[str, object]  # from `settings_of`
    inputs: dict[str, str]  # digests of the models and data, by name
    finished_step: int | None = None
    exhausted_rollouts: int | None = None  # if the run finished because its prompts ran out: how many they gave
    parent: Parent | None = None
    changes: list[Change] = field(default_factory=list)  # oldest first. The first release kept none
    monitor: tuple[str, str] | None = None  # the metric and the mode that rank its steps; None for the default
    ignored_failures: list[str] = field(default_factory=list)  # names of rules in rollouts/diagnosis.py

    @property
    def conditions(self) -> dict[str, object]:
        """All that the run's rollouts and rewards depend on."""
        return self.settings | self.inputs

    @property
    def is_evaluation(self) -> bool:
        return bool(self.settings.get("trainer.ppo.validate_only"))

    def differs_from(self, conditions: dict[str, object]) -> bool:
        """Only the names that both have are compared, since a release may add names."""
        return bool(self.differences(conditions))

    def differences(self, conditions: dict[str, object]) -> dict[str, object]:
        """Those of `conditions` that have another value here."""
        own = self.conditions
        return {name: value for name, value in conditions.items() if own.get(name, value) != value}

    def conditions_in(self, step: int) -> dict[str, object]:
        """Those under which `step` was taken."""
        conditions = self.conditions
        for change in reversed(self.changes):
            if change.step >= step:
                conditions |= change.before
        return conditions

    def with_change(self, step: int, earlier: "RunRecord") -> "RunRecord":
        """Note how this record differs from what `earlier` says of `step`. The steps after it are taken anew."""
        kept = [change for change in earlier.changes if change.step < step]
        before = self.differences(earlier.conditions_in(step))
        return replace(self, changes=[*kept, Change(step, before)] if before else kept)

    def write(self, folder: Path) -> None:
        write_json(folder / "run.json", {"format_version": FORMAT_VERSION} | asdict(self))

    def check_settings(self, folder: Path, config: ResumableConfig) -> None:
        """Refuse a config that cannot resume this run. A key whose value in the run is unknown is not compared."""
        for key, on_resume in marked_keys(type(config)).items():
            value = _setting(config, key)
            if key not in self.settings or self.settings[key] == value:
                continue
            change = f"{folder} holds a run with {key}={self.settings[key]}, and now it is {value}."
            if on_resume is OnResume.FIXED:
                raise UserError(f"{change} Set it back to resume that run, or give a new folder.")
            if not config.exp_manager.accept_changes:
                raise UserError(f"{change} Set it back, give a new folder, or set exp_manager.accept_changes=true.")
            log.warning("%s The new value applies from the checkpoint on.", change)

    def check_weights_were_saved(self, folder: Path) -> None:
        """Given a model with a peft adapter attached, the first release trained all of it and saved the adapter."""
        if self.settings.get("model.peft.peft_scheme") == "lora":
            return
        saved_models = [folder / "model", *folder.glob("checkpoints/*/model")]
        if any((model / "adapter_config.json").exists() for model in saved_models):
            raise UserError(
                f"{folder} holds a run of an earlier release, whose model had a peft adapter beside its weights. That "
                "release trained all the weights and saved only the adapter, so the run cannot be resumed or exported. "
                "Start it anew in another folder."
            )

    def check_inputs(self, folder: Path, inputs: dict[str, str], names: dict[str, str], accept_changes: bool) -> None:
        """Refuse models or data other than those that the run started with. `names` describes each, for messages."""
        changed = [name for name in inputs if name in self.inputs and self.inputs[name] != inputs[name]]
        # Only the reward function may change: if it fails on some response, the run needs a fixed one to go on.
        for name in changed:
            if not name.startswith(_FUNCTION):
                subject = names[name][0].upper() + names[name][1:]
                raise UserError(
                    f"{subject} changed after the run in {folder} started. "
                    "Bring back the original to resume that run, or give a new folder."
                )
        if not changed:
            return
        change = f"{self._changed_code(changed, inputs, names)} changed after the run in {folder} started."
        if not accept_changes:
            raise UserError(f"{change} Bring back the original, or set exp_manager.accept_changes=true.")
        log.warning("%s The new one applies from the checkpoint on.", change)

    def _changed_code(self, changed: list[str], inputs: dict[str, str], names: dict[str, str]) -> str:
        """Names what changed of the reward function, as the start of a sentence."""
        edited = [name.removeprefix(_FILE_PREFIX) for name in changed if name.startswith(_FILE_PREFIX)]
        imported = f"{' and '.join(edited)}, which the reward function imports,"
        if _FUNCTION in changed:
            function = names[_FUNCTION][0].upper() + names[_FUNCTION][1:]
            if keys := [name.removeprefix(_NAMED_PREFIX) for name in changed if name.startswith(_NAMED_PREFIX)]:
                function = f"The code, kwargs or weight of reward_functions.{' and of '.join(keys)}"
            elif any(name.startswith(_NAMED_PREFIX) for name in self.inputs | inputs):
                function = "The list of reward functions"
            return f"{function}, and {imported}" if edited else function
        if edited:
            return f"The file {imported}" if len(edited) == 1 else f"The files {imported}"
        if _MODEL_WEIGHT in changed:
            return "The reward server's rm_model_weight"
        in_only_one = sorted(self.inputs.keys() ^ inputs.keys())
        files = [name.removeprefix(_FILE_PREFIX) for name in in_only_one if name.startswith(_FILE_PREFIX)]
        return f"Whether the reward function imports {' and '.join(files)}"


def new_run_id() -> str:
    return uuid.uuid4().hex[:12]


def with_absent_reward_parts(inputs: dict[str, str]) -> dict[str, str]:
    """Says what a reward server lacks. Only names that two launches share are compared, and adding one is a change."""
    if _MODEL not in inputs and _FUNCTION not in inputs:
        return inputs
    return inputs | {name: "none" for name in (_MODEL, _FUNCTION, _MODEL_WEIGHT) if name not in inputs}


def _with_later_keys(settings: dict[str, object]) -> dict[str, object]:
    """Adds the keys that are newer than a run, so that setting one counts as a change."""
    if "model.optim.name" in settings:
        settings = _BEFORE_THE_KEY_EXISTED_IN_ANY_TRAINER | settings
    if "model.ppo.ratio_eps" not in settings:
        return settings
    split_off = {
        "model.ppo.ratio_eps_high": settings["model.ppo.ratio_eps"],
        "trainer.ppo.critic_gae_lambda": settings["trainer.ppo.gae_lambda"],
    }
    return _BEFORE_THE_KEY_EXISTED | split_off | settings


def settings_of(config: ResumableConfig) -> dict[str, object]:
    """The values that a resume compares: those of the keys that config/ marks as `Fixed` or `Tunable`."""
    return {key: _setting(config, key) for key in marked_keys(type(config))}


def _setting(config: ResumableConfig, key: str) -> object:
    """A user's file may move, so its folder is left out. Its code is compared by a digest."""
    if isinstance(config, ActorConfig) and key == "environment.tools":
        return [tool.rpartition("/")[2] for tool in config.environment.tool_list]
    value = get_key(config, key)
    return value.rpartition("/")[2] if value and key in FUNCTION_KEYS else value


def read_run_record(folder: Path) -> RunRecord | None:
    path = folder / "run.json"
    if not path.exists():
        return None
    try:
        data = json.loads(path.read_text())
        if data["format_version"] > FORMAT_VERSION:
            raise UserError(f"{path} has format version {data['format_version']}. Upgrade aligner to read it.")
        exhausted_rollouts = data.get("exhausted_rollouts")
        inputs = with_absent_reward_parts(data["inputs"])
        settings = _with_later_keys(data["settings"])
        return RunRecord(
            data["run"],
            settings,
            inputs,
            data["finished_step"],
            exhausted_rollouts,
            parent=Parent(**data["parent"]) if data.get("parent") else None,
            changes=[Change(**change) for change in data.get("changes", [])],
            monitor=tuple(data["monitor"]) if data.get("monitor") else None,
            ignored_failures=data.get("ignored_failures", []),
        )
    except (OSError, ValueError, KeyError, TypeError) as error:
        raise UserError(f"{path} cannot be read ({first_line(error)}). Restore it, or give a new folder.") from None


def open_run(folder: Path, config: ResumableConfig, started: bool = True) -> RunRecord | None:
    """The record of the run in `folder`, or None if it holds none.

    Refuses a folder that `config` would overwrite. A run that has not `started` (taken a step) accepts any config.
    """
    record = read_run_record(folder)
    if record is None:
        for name in _RUN_OUTPUTS:
            if (folder / name).exists():
                raise UserError(f"{folder} already holds {name}, but no run.json to resume from. Give a new folder.")
    elif started and record.run != NO_RUN_YET:
        _check_same_kind(folder, record, config)
        if not config.exp_manager.resume_if_exists:
            raise UserError(f"{folder} already holds a run, and exp_manager.resume_if_exists=false. Give a new folder.")
        record.check_weights_were_saved(folder)
        record.check_settings(folder, config)
    return record


def _check_same_kind(folder: Path, record: RunRecord, config: ResumableConfig) -> None:
    evaluates = isinstance(config, ActorConfig) and config.trainer.ppo.validate_only
    if record.is_evaluation and not evaluates:
        raise UserError(f"{folder} holds an evaluation. Give this run a new run_dir.")
    if evaluates and not record.is_evaluation:
        raise UserError(
            f"{folder} holds a training run. Give the evaluation a new run_dir, and to evaluate what was trained "
            f"there, set pretrained_checkpoint.restore_from_path={folder}."
        )
