import re

import pytest

from aligner.cli import main
from aligner.config.actor import ActorConfig
from aligner.config.command_keys import COMMANDS, PLACEHOLDER, CommandKeys
from aligner.config.critic import CriticConfig
from aligner.config.dotted_keys import field_hints, leaf_keys
from aligner.config.hints import unknown_key_problems
from aligner.config.load import examples_dir, load_config
from aligner.config.peer_keys import KEY_RULES, VALUE_RULES, Equivalent, NoEquivalent, find_peer_key_rule
from aligner.config.reward import RewardConfig
from aligner.config.reward_training import RewardTrainingConfig
from aligner.config.run import RunConfig
from aligner.config.value_checks import validate
from aligner.errors import UserError
from aligner.launch.roles import ROLES

ADVICE = [rule.advice for rule in [*KEY_RULES, *VALUE_RULES] if not isinstance(rule, NoEquivalent)]
RUN_KEYS = CommandKeys(leaf_keys(RunConfig), {f"{role}.": role for role in ("reward", "critic", "actor", "generator")})


def refusal(kind, *overrides):
    with pytest.raises(UserError) as error:
        load_config(kind, overrides)
    return str(error.value)


def test_every_key_that_a_hint_names_exists():
    keys = set(leaf_keys(RunConfig))
    for role, (_, kind) in COMMANDS.items():
        keys |= {prefix + key for key in leaf_keys(kind) for prefix in ("", f"{role}:")}
    named = {key for text in ADVICE for choices in PLACEHOLDER.findall(text) for key in choices.split("|")}
    assert len(named) > 60 and named <= keys, named - keys


def test_every_recipe_and_command_that_a_hint_names_exists():
    named = {name for text in ADVICE for name in re.findall(r"recipe=([a-z_]+)", text)}
    assert named and named <= {path.stem for path in (examples_dir() / "conf" / "recipe").glob("*.yaml")}
    assert set(COMMANDS.values()) == {(role.command, role.load_config_class()) for role in ROLES.values()}


@pytest.mark.parametrize("role", COMMANDS)
def test_every_hint_can_be_worded_for_every_command(role):
    alone = CommandKeys(leaf_keys(COMMANDS[role][1]), {"": role})
    for command in (alone, RUN_KEYS):
        assert not [text for text in ADVICE if "{" in command.fill(text, role)]


def test_no_row_is_hidden_by_an_earlier_one():
    for rule in KEY_RULES:
        roles = (isinstance(rule, Equivalent) and rule.roles) or COMMANDS
        for pattern in rule.patterns.split():
            assert any(find_peer_key_rule(role, pattern.replace("*", "x")) is rule for role in roles), pattern


def section_and_name(key):
    section = ActorConfig
    *outer, name = key.split(".")
    for part in outer:
        hint = field_hints(section)[part]
        section = getattr(hint, "__origin__", hint)
    return section, name


def test_no_value_with_a_hint_is_one_that_its_key_accepts():
    for rule in VALUE_RULES:
        section, name = section_and_name(rule.key)
        for value in rule.values.split():
            with pytest.raises(UserError, match=rf"(?m)^{name}=.*expected"):
                validate(section, {name: -1 if value == "-1" else value})


@pytest.mark.parametrize(
    ("key", "advice"),
    [
        ("use_kl_loss", "Use actor.model.ppo.kl_loss_coef:"),
        ("actor.model.ppo.use_kl_loss", "actor.trainer.ppo.initial_policy_kl_penalty=0"),
        ("actor_rollout_ref.actor.use_kl_loss", "Use actor.model.ppo.kl_loss_coef:"),
        ("beta", "KL in the loss, use actor.model.ppo.kl_loss_coef."),
        ("actor.trainer.ppo.beta", "KL in the reward, use actor.trainer.ppo.initial_policy_kl_penalty"),
        ("actor.model.optim.beta", "Use actor.model.optim.betas"),
        ("learning_rate", "Use actor.model.optim.lr."),
        ("critic.model.optim.learning_rate", "Use critic.model.optim.lr."),
        ("algorithm.kl_ctrl.target_kl", "Use actor.trainer.ppo.kl_target.*verl's is per token"),
        ("epsilon_high", "Use actor.model.ppo.ratio_eps_high.*CISPO.*subtract 1"),
        ("data.train_batch_size", "Use actor.model.ppo.num_rollout_samples. It counts rollouts"),
        ("critic.ppo_mini_batch_size", "Use critic.model.global_batch_size. It counts rollouts"),
        ("critic.model.path", "Use critic.pretrained_checkpoint.restore_from_path."),
        ("reward_model.model.path", "Use reward.rm_model_file."),
        ("actor_rollout_ref.ref.model.path", "Use actor.model.ppo.reference.restore_from_path."),
        ("actor_rollout_ref.rollout.tensor_model_parallel_size", "Use generator.tensor_parallel_size .*without it.$"),
        ("actor_rollout_ref.rollout.val_kwargs.temperature", "Use actor.model.ppo.validation.sampling_params.temp"),
        ("actor_rollout_ref.rollout.gpu_memory_utilization", "generator.args.*shares.*--kv-cache-memory-bytes"),
        ("actor_rollout_ref.actor.shuffle", "rollouts in order"),
        ("data.shuffle", "always shuffled"),
        ("data.reward_fn_key", "No column chooses a scorer"),
        ("lr_scheduler_type", "WarmupAnnealing for linear.*actor.model.optim.sched.min_lr=0"),
        ("activation_checkpointing", "Use actor.model.activations_checkpoint_granularity"),
        ("model", "Use actor.pretrained_checkpoint.restore_from_path.$"),
        ("actor.model.peft.lora_tuning.r", "Use actor.model.peft.lora_tuning.adapter_dim"),
        ("cliprange_value", "Use critic.model.loss_clip_val."),
        ("output_dir", "Use run_dir.$"),
        ("reward_funcs", "Use reward.reward_functions"),
        # Our own keys, misspelt or misplaced
        ("model.optim.lr", r"Did you mean actor.model.optim.lr\?$"),
        ("reward_function", r"Did you mean reward.reward_function\?$"),
        ("actor.model.ppo.kl_target", r"Did you mean actor.trainer.ppo.kl_target\?$"),
        ("actor.model.optim.shed.name", r"Did you mean actor.model.optim.sched.name\?$"),
        ("actor.trainer.ppo.estimator", r"Did you mean actor.trainer.ppo.advantage_estimator\?$"),
        ("actor.remote_critic_rm.reward_model.enable", r"Did you mean actor.remote_critic_rm.reward_model.enabled\?$"),
        ("run_dri", r"Did you mean run_dir\?$"),
        ("recpie", r"Did you mean recipe\?$"),
    ],
)
def test_a_key_gets_advice_in_the_keys_of_aligner_run(key, advice):
    (problem,) = unknown_key_problems([key], RUN_KEYS)
    assert problem.startswith(f"{key}: there is no such key. ") and re.search(advice, problem), problem


@pytest.mark.parametrize("key", ["banana", "actor.model.ppo.banana", "data.sampler.name", "actor.model.mtp.enable"])
def test_a_key_that_resembles_none_gets_no_suggestion(key):
    assert unknown_key_problems([key], RUN_KEYS) == [f"{key}: there is no such key. See --help for those that exist."]


@pytest.mark.parametrize(
    ("kind", "override", "advice"),
    [
        (ActorConfig, "use_kl_loss=true", "Use model.ppo.kl_loss_coef:"),
        (ActorConfig, "output_dir=x", "Use exp_manager.explicit_log_dir.$"),
        (ActorConfig, "actor.model.seed=1", r"Did you mean model.seed\?$"),
        (ActorConfig, "critic.optim.lr=1", "Use model.optim.lr.*Set that in aligner serve-critic.$"),
        (ActorConfig, "reward_function=a.py:b", r"Did you mean reward_function\? Set that in aligner serve-reward.$"),
        (CriticConfig, "cliprange_value=1", "Use model.loss_clip_val.$"),
        (CriticConfig, "trainer.total_training_steps=1", "Use trainer.ppo.max_steps. Set that in aligner train-actor."),
        (RewardConfig, "model_name_or_path=x", "Use rm_model_file.$"),
        (RewardConfig, "trainer.max_epochs=1", "Set that in aligner train-actor.$"),
        (RewardTrainingConfig, "num_train_epochs=1", "Use trainer.rm.max_epochs.$"),
        (RewardTrainingConfig, "max_length=9", "Use model.encoder_seq_length.$"),
        (ActorConfig, "trainer.ppo.advantage_estimator=REINFORCE++", "no such value. Use reinforce_plus_plus.$"),
        (ActorConfig, "model.ppo.loss_aggregation=token-mean", "no such value. Use token_mean.$"),
        (ActorConfig, "model.ppo.kl_estimator=low_var_kl", "no such value. Use k3.$"),
        (ActorConfig, "model.ppo.sampling_params.top_k=-1", "no such value. Use 0"),
        (ActorConfig, "trainer.ppo.advantage_estimator=remax", "expected one of gae"),
        (ActorConfig, "trainer.ppo.scale_group_advantages=null", "expected true or false"),
        (RunConfig, "actor.model.ppo.policy_loss=dapo", "actor.model.ppo.loss_aggregation=token_mean.*recipe=dapo"),
        (RunConfig, "actor.trainer.ppo.advantage_estimator=dr_grpo", "actor.trainer.ppo.scale_group_advantages=false"),
    ],
)
def test_advice_is_in_the_keys_of_the_command_that_was_run(kind, override, advice):
    assert re.search(advice, refusal(kind, override))


def test_a_verl_command_line_gets_one_list_with_the_keys_to_leave_out_last():
    lines = refusal(
        RunConfig,
        "actor_rollout_ref.rollout.mode=async",
        "actor_rollout_ref.rollout.n=5",
        "actor_rollout_ref.rollout.layered_summon=True",
        "+actor_rollout_ref.actor.use_kl_loss=True",
        "actor_rollout_ref.actor.kl_loss_coef=0.001",
        "data.train_files=['a.parquet','b.parquet']",
        'trainer.logger=["console","wandb"]',
        "trainer.default_local_dir=checkpoints/${trainer.project_name}",
    ).split("\n")
    assert [line.partition(": ")[0].replace("actor_rollout_ref.", "") for line in lines] == [
        "rollout.n",
        "actor.use_kl_loss, actor.kl_loss_coef",
        "data.train_files",
        "trainer.logger",
        "trainer.default_local_dir",
        "rollout.mode, rollout.layered_summon",
    ]
    assert lines[-1].endswith("Leave them out.")


def test_a_flag_of_trls_gets_the_same_advice(capsys):
    assert main(["train-reward", "--learning_rate", "1e-6", "--num-train-epochs=2"]) == 2
    first, second, last = capsys.readouterr().err.splitlines()
    assert first.startswith("error: --learning_rate: there is no such flag. Use model.optim.lr.")
    assert second == "error: --num-train-epochs: there is no such flag. Use trainer.rm.max_epochs."
    assert "key=value" in last


def test_the_example_in_the_docs_is_what_the_command_prints():
    page = (examples_dir().parent / "docs" / "configuration.md").read_text()
    command, *output = re.search(r"\$ aligner check (data\..*?)\n```", page, re.DOTALL)[1].split("\n")
    assert [f"error: {line}" for line in refusal(RunConfig, *command.split()).split("\n")] == output
