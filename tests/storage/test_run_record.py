import pytest

from aligner.config.actor import ActorConfig
from aligner.config.critic import CriticConfig
from aligner.config.load import load_config
from aligner.config.reward_training import RewardTrainingConfig
from aligner.errors import UserError
from aligner.report.export import export_step
from aligner.storage.run_record import RunRecord, open_run, read_run_record, settings_of, with_absent_reward_parts


@pytest.mark.parametrize("name", ["reward function", "reward weights"])
def test_only_a_changed_reward_function_can_be_accepted(tmp_path, name):
    record = RunRecord("run", settings={}, inputs={name: "old"})
    names = {name: f"the {name}"}
    message = f"The {name} changed after the run in .* started"
    with pytest.raises(UserError, match=message):
        record.check_inputs(tmp_path, {name: "new"}, names, accept_changes=False)
    if name == "reward function":
        record.check_inputs(tmp_path, {name: "new"}, names, accept_changes=True)
    else:
        with pytest.raises(UserError, match=message):
            record.check_inputs(tmp_path, {name: "new"}, names, accept_changes=True)
    record.check_inputs(tmp_path, {name: "old"}, names, accept_changes=True)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"file a.py": "2"}, "The file a.py, which the reward function imports, changed after the run"),
        ({"file a.py": "2", "file b/c.py": "2"}, "The files a.py and b/c.py, which the reward function imports,"),
        ({"imports": "2", "file new.py": "1"}, "Whether the reward function imports new.py changed"),
    ],
)
def test_a_changed_import_of_the_reward_function_is_named_and_can_be_accepted(tmp_path, changes, message):
    before = {f"reward function {part}": "1" for part in ("imports", "file a.py", "file b/c.py")}
    now = before | {f"reward function {part}": digest for part, digest in changes.items()}
    record = RunRecord("run", settings={}, inputs=before)
    with pytest.raises(UserError, match=f"{message}.*accept_changes=true"):
        record.check_inputs(tmp_path, now, {}, accept_changes=False)
    record.check_inputs(tmp_path, now, {}, accept_changes=True)


@pytest.mark.parametrize(
    ("kind", "setting"), [(ActorConfig, "trainer.precision=bf16"), (CriticConfig, "trainer.ppo.max_steps=5")]
)
def test_a_setting_that_changes_results_needs_consent(tmp_path, kind, setting):
    record = RunRecord("run", settings_of(load_config(kind)), {})
    with pytest.raises(UserError, match=f"{setting.split('=')[0]}.*accept_changes"):
        record.check_settings(tmp_path, load_config(kind, [setting]))
    record.check_settings(tmp_path, load_config(kind, [setting, "exp_manager.accept_changes=true"]))


@pytest.mark.parametrize(
    ("kind", "setting"), [(ActorConfig, "model.optim.name=sgd"), (RewardTrainingConfig, "model.global_batch_size=3")]
)
def test_a_fixed_setting_cannot_change_even_with_consent(tmp_path, kind, setting):
    record = RunRecord("run", settings_of(load_config(kind)), {})
    with pytest.raises(UserError, match=f"{setting.split('=')[0]}.*Set it back to resume"):
        record.check_settings(tmp_path, load_config(kind, [setting, "exp_manager.accept_changes=true"]))


@pytest.mark.parametrize(
    ("kind", "setting"),
    [
        (ActorConfig, "model.ppo.replay_routing=true"),
        *(
            (kind, setting)
            for kind in (ActorConfig, CriticConfig, RewardTrainingConfig)
            for setting in ("model.freeze_moe_router=true", "model.moe_aux_loss_coeff=0.1")
        ),
    ],
)
def test_a_key_for_mixtures_counts_as_a_change_to_a_run_that_is_older_than_it(tmp_path, kind, setting):
    key = setting.partition("=")[0]
    settings = settings_of(load_config(kind))
    del settings[key]
    RunRecord("run", settings, inputs={}).write(tmp_path)
    assert open_run(tmp_path, load_config(kind))
    with pytest.raises(UserError, match=f"holds a run with {key}=.*Set it back"):
        open_run(tmp_path, load_config(kind, [setting]))


@pytest.mark.parametrize("saved", ["model", "checkpoints/step_000002/model"])
def test_a_run_that_trained_all_weights_and_saved_only_an_adapter_is_not_resumed_or_exported(tmp_path, saved):
    """An export would merge that adapter on top of the one that it was trained from."""
    (tmp_path / saved).mkdir(parents=True)
    (tmp_path / saved / "adapter_config.json").touch()
    config = load_config(ActorConfig, [])
    RunRecord("run", settings_of(config), inputs={}, finished_step=2).write(tmp_path)
    with pytest.raises(UserError, match="saved only the adapter"):
        open_run(tmp_path, config)
    with pytest.raises(UserError, match="saved only the adapter"):
        export_step(tmp_path, tmp_path / "export", "last")

    with_lora = load_config(ActorConfig, ["model.peft.peft_scheme=lora"])
    RunRecord("run", settings_of(with_lora), inputs={}).write(tmp_path)
    assert open_run(tmp_path, with_lora)


@pytest.mark.parametrize(
    ("added", "message"),
    [
        ({"reward function": "1"}, "The reward server's function changed"),
        ({"reward function": "1", "reward function named a": "1"}, "The list of reward functions changed"),
        ({"reward function model weight": "1"}, "rm_model_weight changed"),
    ],
)
def test_a_function_or_a_weight_that_is_added_to_a_stored_run_needs_consent(tmp_path, added, message):
    before = {"reward weights": "1"}
    RunRecord("run", settings={}, inputs=before).write(tmp_path)
    record = read_run_record(tmp_path)
    names = {"reward function": "the reward server's function"}
    record.check_inputs(tmp_path, with_absent_reward_parts(before), names, accept_changes=False)
    with pytest.raises(UserError, match=message):
        record.check_inputs(tmp_path, with_absent_reward_parts(before | added), names, accept_changes=False)
    record.check_inputs(tmp_path, with_absent_reward_parts(before | added), names, accept_changes=True)


@pytest.mark.parametrize("key", ["model.ppo.policy_loss", "trainer.ppo.advantage_estimator"])
def test_a_users_file_may_move_but_another_function_of_it_is_a_change(tmp_path, key):
    record = RunRecord("run", settings_of(load_config(ActorConfig, [f"{key}=own.py:first"])), {})
    moved = load_config(ActorConfig, [f"{key}=/moved/own.py:first"])
    record.check_settings(tmp_path, moved)
    assert settings_of(moved) == record.settings  # so no stored step is dropped
    with pytest.raises(UserError, match=f"{key}=own.py:first, and now it is own.py:second"):
        record.check_settings(tmp_path, load_config(ActorConfig, [f"{key}=own.py:second"]))
