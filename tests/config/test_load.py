import subprocess
import sys

import pytest
import yaml

from aligner.config.actor import ActorConfig
from aligner.config.critic import CriticConfig
from aligner.config.dotted_keys import flatten, leaf_keys
from aligner.config.load import examples_dir, load_config
from aligner.config.required import quick_problems
from aligner.config.resolved import read_resolved, to_json
from aligner.config.reward import RewardConfig
from aligner.config.reward_training import RewardTrainingConfig
from aligner.config.run import RunConfig
from aligner.config.value_types import seconds_of
from aligner.errors import UserError


@pytest.mark.parametrize(
    ("kind", "name"),
    [
        (ActorConfig, "gpt_ppo_actor"),
        (CriticConfig, "gpt_ppo_critic"),
        (RewardConfig, "inference_rm"),
        (RewardTrainingConfig, "training_rm"),
    ],
)
def test_every_key_is_in_its_commented_defaults_file(kind, name):
    written = dict(flatten(yaml.safe_load((examples_dir() / "conf" / f"{name}.yaml").read_text())))
    assert set(written) == set(leaf_keys(kind))


def test_defaults_are_nemo_aligners():
    config = load_config(RunConfig)
    ppo = config.actor.trainer.ppo
    model = config.actor.model
    assert (ppo.initial_policy_kl_penalty, ppo.use_absolute_kl, ppo.gae_lambda) == (0.01, True, 0.95)
    assert (model.ppo.num_rollout_samples, model.global_batch_size, model.seed) == (512, 64, 1234)
    assert (model.optim.lr, config.critic.model.optim.lr, model.optim.betas) == (9e-7, 9e-6, [0.9, 0.98])
    assert (config.reward.inference.port, config.critic.trainer.ppo.port) == (5555, 5556)


@pytest.mark.parametrize("prefix", ["", "+", "++"])
def test_a_key_is_set_behind_any_prefix_and_a_misspelt_one_refused(prefix):
    assert load_config(ActorConfig, [f"{prefix}trainer.ppo.max_steps=3"]).trainer.ppo.max_steps == 3
    with pytest.raises(UserError, match=r"Did you mean actor.trainer.ppo.max_steps\?"):
        load_config(RunConfig, [f"{prefix}actor.trainer.ppo.max_stpes=3"])


@pytest.mark.parametrize(
    ("override", "message"),
    [
        ("model.ppo.sampling_params.temperature=0", "use_greedy"),  # sampling would divide by zero
        ("model.temperature=2", "Did you mean model.ppo.sampling_params.temperature"),
        ("model.data.data_prefix={trian:[a]}", "Did you mean model.data.data_prefix.train"),
        ("++model.peft.lora_tuning.adapter_dropout=0.1", "is not supported. Set it to 0"),
        ("trainer.max_steps=5", "Set trainer.ppo.max_steps instead"),
        ("model={sede:1,optim:{lrr:1}}", "(?s)(?=.*model.seed)(?=.*model.optim.lr\\?)"),
        ("model={seed:a,optim:{lr:b}}", "model.seed='a'.*\nmodel.optim.lr='b'"),
        ("trainer.ppo.advantage_estimator=grpo", "num_rollouts_per_prompt=1"),
        ("preset=nemo", "Choose from nemo_aligner"),
        ("trainer.ppo.max_steps=many", "trainer.ppo.max_steps='many': expected a whole number"),
        ("trainer.ppo.max_steps=true", "expected a whole number"),
        ("trainer.precision=16", "expected one of auto, 32"),
        ("model.optim.lr=nan", "model.optim.lr=nan"),
        ("model.optim=3", "this is a section"),
        ("model.optim.sched.min_lr=1", "model.optim.sched.min_lr=1.0 is above"),
        ("model.seed=1,2", "several values. For a sweep, use `aligner run -m`"),
        ("model.seed", "Cannot read the override"),
        ("model.seed=[1,é", "Cannot read the override"),
        ("model.seed='1", "Cannot read the override"),
        ("modèle.seed=1", "Cannot read the override"),
        ("model.seed=é,b", "several values"),
        ("model.seed=é", "model.seed='é': expected a whole number"),
        ("model.seed=${nowhere}", "model.seed: .*nowhere"),
        ("model.seed.x=1", "model.seed"),
        ("trainer.max_time=5", "DD:HH:MM:SS"),
        ("model.ppo.num_rollouts_per_prompt=3", "would split a prompt's rollouts"),
        ("model.ppo.buffer.generate_samples=100", "less than a step's"),
        ("model.ppo.buffer={generate_samples:1536,max_staleness:1}", "would waste rollouts.*Raise it to 2"),
    ],
)
def test_a_bad_override_is_refused_by_name(override, message):
    with pytest.raises(UserError, match=message):
        load_config(ActorConfig, [override])


def test_neutral_values_pass_and_meaningless_keys_get_one_notice(caplog):
    load_config(ActorConfig, ["model.peft.peft_scheme=none", "++model.mcore_gpt=true", "model.data.data_impl=jsonl"])
    assert [("model.mcore_gpt" in line, "data_impl" in line) for line in caplog.messages] == [(True, True)]


def test_the_critic_follows_the_actor_unless_set():
    config = load_config(RunConfig, ["run_dir=x", "actor.model.global_batch_size=5", "critic.model.micro_batch_size=2"])
    assert (config.critic.model.global_batch_size, config.critic.model.micro_batch_size) == (5, 2)
    assert config.critic.exp_manager.explicit_log_dir == "x/critic"


def test_a_users_file_builds_on_ours_and_is_checked(tmp_path):
    folder = tmp_path / "my configs"
    folder.mkdir()
    (folder / "mine.yaml").write_text("defaults: [sentiment, _self_]\nactor: {model: {seed: 7}}\n")
    config = load_config(RunConfig, [], "mine", str(folder))
    assert (config.actor.model.seed, config.actor.model.global_batch_size) == (7, 32)
    for text, message in (("actor: {model: {sede: 7}}", "actor.model.seed"), ("a: [\nb: 1", "mine.yaml.*line")):
        (folder / "mine.yaml").write_text(text)
        with pytest.raises(UserError, match=message):
            load_config(RunConfig, [], "mine", str(folder))
    with pytest.raises(UserError, match="sentiment"):
        load_config(RunConfig, [], "sentimant")


def test_text_reaches_a_role_as_it_was_typed(tmp_path):
    config = load_config(ActorConfig, [r"""model.ppo.sampling_params.end_strings=['\${x}','a, b']"""])
    (tmp_path / "c.json").write_text(to_json(config))
    assert read_resolved(ActorConfig, tmp_path / "c.json").model.ppo.sampling_params.end_strings == ["${x}", "a, b"]


def test_a_duration_is_read_as_days_hours_minutes_and_seconds():
    assert seconds_of(load_config(ActorConfig, ["trainer.max_time=1:02:03:04"]).trainer.max_time) == 93784


def test_missing_models_and_files_are_named(models):
    (problem,) = quick_problems(load_config(RewardConfig, ["rm_model_file=/no/such"]), "reward.")
    assert "reward.rm_model_file=/no/such: no such folder" in problem
    settings = [f"pretrained_checkpoint.restore_from_path={models.policy}", "model.data.data_prefix.train=gone.jsonl"]
    (problem,) = quick_problems(load_config(ActorConfig, settings))
    assert "data_prefix.train: gone.jsonl does not exist" in problem


def test_the_preset_lies_between_our_defaults_and_a_file_and_a_null_section_goes_back_to_it():
    actor = load_config(RunConfig, ["actor.model.micro_batch_size=2", "+preset=nemo_aligner"], "sentiment").actor
    assert actor.model.micro_batch_size == 2
    assert actor.model.optim.sched.min_lr == 4e-5
    assert actor.model.encoder_seq_length == 4096
    overrides = "preset=nemo_aligner", "model.optim.lr=1", "~model.optim", "++model.optim={name:sgd}"
    optim = load_config(ActorConfig, overrides).model.optim
    assert (optim.name, optim.lr, optim.sched.constant_steps) == ("sgd", 9e-7, 1000)


@pytest.mark.parametrize("name", ["sentiment", "chat", "math", "gpu_1b", "megatron_8b"])
def test_every_recipe_loads_and_lacks_at_most_the_users_prompts(name):
    problems = quick_problems(load_config(RunConfig, [], name).actor)
    expected = [True] if name in ("gpu_1b", "megatron_8b") else []
    assert ["train is not set" in problem for problem in problems] == expected


@pytest.mark.parametrize("command", ["run", "check", "serve-reward", "serve-critic", "train-actor", "train-reward"])
def test_help_lists_the_keys_without_importing_torch(command):
    program = f"import sys, aligner.cli; aligner.cli.main(['{command}', '--help']); assert 'torch' not in sys.modules"
    result = subprocess.run([sys.executable, "-c", program], capture_output=True, text=True, check=True)
    assert "explicit_log_dir" in result.stdout


def test_a_role_reads_its_config_without_importing_hydra(tmp_path):
    (tmp_path / "c.json").write_text(to_json(load_config(ActorConfig)))
    program = (
        "import pathlib, sys; from aligner.config import resolved, run; "
        "resolved.read_resolved(run.ActorConfig, pathlib.Path(sys.argv[1])); "
        "assert not {'hydra', 'omegaconf', 'torch'} & set(sys.modules)"
    )
    subprocess.run([sys.executable, "-c", program, tmp_path / "c.json"], check=True)


def test_a_file_of_the_users_beats_the_preset_even_with_our_default_value(tmp_path):
    (tmp_path / "mine.yaml").write_text("defaults: [sentiment, _self_]\ncritic: {trainer: {ppo: {host: 127.0.0.1}}}")
    config = load_config(RunConfig, ["+preset=nemo_aligner", "reward.rm_model_file=gone.nemo"], "mine", str(tmp_path))
    assert (config.critic.trainer.ppo.host, config.reward.inference.host) == ("127.0.0.1", "0.0.0.0")
    assert (config.critic.trainer.ppo.max_steps, config.actor.trainer.ppo.max_steps) == (10_000, 18)
