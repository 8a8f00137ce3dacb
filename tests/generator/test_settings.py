"""What is decided or refused before any vLLM starts."""

import json
import re

import pytest

from aligner.check.inspection import inspect_roles
from aligner.cli import main
from aligner.config.generator import GeneratorConfig
from aligner.config.load import load_config
from aligner.config.run import RunConfig, wanted_roles
from aligner.errors import UserError
from aligner.generation.vllm.description import GeneratorDescription
from aligner.generator.command import VllmCommand
from aligner.launch.sharing import share_machine
from aligner.launch.wiring import wire
from tests.support import runs, tiny, vllm
from tests.support.processes import aligner

VLLM = "actor.model.ppo.generation.engine=vllm"
GRPO = "actor.trainer.ppo.advantage_estimator=grpo", "actor.model.ppo.num_rollouts_per_prompt=2"


def roles_of(*overrides):
    return wanted_roles(load_config(RunConfig, list(overrides)))


def test_the_generator_is_started_only_for_vllm_without_urls_and_the_actor_gets_every_replica():
    assert "generator" not in roles_of() | roles_of(VLLM, "actor.trainer.ppo.replay_from=a")
    standing = roles_of(VLLM, "actor.model.ppo.generation.urls=['HOST:1','http://host:1/','http://[::1]:2/v1']")
    assert "generator" not in standing
    assert standing["actor"].model.ppo.generation.addresses == ["http://host:1", "http://[::1]:2"]
    wired = wire(roles_of(VLLM, "generator={tensor_parallel_size:2,trainer:{devices:6}}"))
    port = wired["generator"].inference.port
    assert wired["actor"].model.ppo.generation.addresses == [f"http://127.0.0.1:{port + i}" for i in range(3)]


@pytest.mark.parametrize(("gpus", "device_ids", "shares"), [(1, [0], True), (2, [1], False)])
def test_the_generator_sleeps_only_if_another_model_is_on_its_gpu(gpus, device_ids, shares):
    generator = share_machine(roles_of(VLLM, *GRPO, "reward.reward_function=a:b"), cores=8, gpus=gpus)["generator"]
    assert (generator.trainer.device_ids, generator.shares_gpus) == (device_ids, shares)


@pytest.mark.parametrize(("steps_ahead", "threads"), [(0, 8), (1, 4)])
def test_the_actor_and_the_generator_share_the_cores_only_if_they_work_at_once(steps_ahead, threads):
    placed = share_machine(roles_of(VLLM, *GRPO, f"actor.model.ppo.buffer.steps_ahead={steps_ahead}"), cores=8, gpus=0)
    assert placed["actor"].trainer.threads == placed["generator"].trainer.threads == threads
    assert placed["actor"].model.ppo.decoupled == bool(steps_ahead)


@pytest.mark.parametrize(("given", "rank"), [("null", 4), ("0", 0), ("16", 16)])
def test_the_generator_takes_the_actors_lora_rank_unless_it_has_its_own(given, rank):
    lora = "actor.model.peft={peft_scheme:lora,lora_tuning:{adapter_dim:4}}"
    assert roles_of(VLLM, lora, f"generator.lora_rank={given}")["generator"].lora_rank == rank


def test_a_command_that_the_run_would_not_use_is_warned_of(caplog):
    roles_of()
    roles_of(VLLM, "generator.command=/opt/vllm")
    assert not caplog.text
    roles_of("generator.command=/opt/vllm")
    assert "generator.command is not used" in caplog.text


def test_each_replica_gets_its_own_port_and_gpus_and_the_users_flags_override_only_defaults(monkeypatch):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "4,5,6,7")
    settings = "trainer.devices=4", "tensor_parallel_size=2", "inference.port=7000", "lora_rank=20", "shares_gpus=true"
    config = load_config(GeneratorConfig, [*settings, "args='--kv-cache-memory-bytes 7'"])
    command = VllmCommand(config, "model", GeneratorDescription("model", {}, "bfloat16", 20, False, True, 2), 100)
    arguments = command.arguments(1)
    assert {"--port=7001", "--host=127.0.0.1", "--max-lora-rank=32", "--enable-sleep-mode"} <= set(arguments)
    assert arguments.index("--kv-cache-memory-bytes=20") < arguments.index("7") < arguments.index("--port=7001")
    assert [command.environment(replica)["CUDA_VISIBLE_DEVICES"] for replica in (0, 1)] == ["4,5", "6,7"]


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        (["actor.model.ppo.generation.urls=[a:1]"], "urls is for vLLM, and engine=builtin"),
        ([VLLM, "actor.model.ppo.generation.urls=[host]"], "an address such as"),
        ([VLLM, "actor.model.ppo.generation_tensor_parallel_size=2"], "set the generator's tensor_parallel_size"),
        ([VLLM, "actor.model.ppo={buffer:{steps_ahead:1},sampling_params:{top_k:5}}"], "top_k=5 does not work"),
        ([VLLM, "actor.model.ppo={buffer:{steps_ahead:1},sampling_params:{top_p:0.9}}"], "top_p=0.9 does not work"),
        ([VLLM, "actor.model.ppo={buffer:{steps_ahead:1},sampling_params:{repetition_penalty:2}}"], "penalty=2 does"),
        (["actor.model.ppo.buffer={steps_ahead:2,max_staleness:1}"], "steps_ahead=2 .* Raise it to 2"),
        (["generator.args=['--host=0.0.0.0']"], "args may not hold --host"),
        (["generator.args='--logprobs_mode processed_logprobs'"], "args may not hold --logprobs-mode"),
        (["generator.args=['--grpc']"], "args may not hold --grpc"),
        (["generator.args='--spec-model draft'"], "args may not hold --spec-model"),
        (["generator.tensor_parallel_size=2"], "does not divide trainer.devices=1"),
        ([VLLM, "actor.model.ppo.generation.weight_transfer=nccl", "generator.shares_gpus=true"], "within one GPU"),
    ],
)
def test_settings_that_cannot_work_together_are_refused_by_name(overrides, message):
    with pytest.raises(UserError, match=message):
        roles_of(*overrides)


@pytest.mark.parametrize(
    ("script", "message"),
    [(None, "there is no such program"), ("echo 0.11.2", "is vLLM 0.11.2, and aligner needs 0.32"), ("", "no version")],
    ids=["missing", "too old", "another program"],
)
def test_check_finds_a_vllm_that_cannot_be_used_and_says_how_to_get_one(models, tmp_path, capsys, script, message):
    program = tmp_path / "program"
    if script is not None:
        program.write_text(f"#!/bin/sh\n{script}\n")
        program.chmod(0o755)
    settings = *runs.run_settings(models, tmp_path / "run"), VLLM, f"generator.command={program}"
    assert main(["check", *settings, "generator.inference.host=0.0.0.0"]) == 2
    errors = capsys.readouterr().err
    assert re.search(f"generator: command={program}.*{message}.*pip install vllm", errors)
    assert "on a CPU vLLM needs 32" in errors and "Set ALIGNER_TOKEN" in errors


def test_a_generator_does_not_start_on_an_open_address_without_a_token(models, tmp_path):
    settings = f"pretrained_checkpoint.restore_from_path={models.policy}", f"exp_manager.explicit_log_dir={tmp_path}"
    result = aligner("serve-generator", *settings, "command=sh", "inference.host=0.0.0.0")
    assert result.returncode == 2 and "Set ALIGNER_TOKEN" in result.stderr
    assert not (tmp_path / "address.json").exists()


def test_a_program_that_never_answers_is_restarted_and_then_reported(vllm_models, tmp_path):
    settings = f"pretrained_checkpoint.restore_from_path={vllm_models.policy}", "startup_seconds=1", "max_restarts=1"
    command = "command=[sh,-c,'sleep 600']"
    result = aligner("serve-generator", *settings, command, f"exp_manager.explicit_log_dir={tmp_path}")
    assert result.returncode == 1 and "did not answer within startup_seconds=1, and max_restarts=1" in result.stderr


def test_running_ahead_with_nothing_to_measure_the_gap_is_warned_of(vllm_models, tmp_path, caplog):
    settings = *runs.run_settings(vllm_models, tmp_path / "run"), VLLM, "actor.model.ppo.buffer.steps_ahead=1"
    for interval in (3, 0):
        inspect_roles(roles_of(*settings, f"actor.trainer.ppo.val_check_interval={interval}"), named=True)
        assert ("only validation compares" in caplog.text) == (not interval)


def test_a_policy_that_vllm_would_compute_differently_is_refused(models, tmp_path):
    factors = {"short_factor": [1.0, 1.0], "long_factor": [2.0, 2.0], "original_max_position_embeddings": 40}
    policy = tiny.save_model(
        tmp_path / "policy", "phi3", rope_parameters={"rope_type": "longrope", **factors}, **factors
    )
    settings = *runs.run_settings(models, tmp_path / "run"), f"actor.pretrained_checkpoint.restore_from_path={policy}"
    other_model = f"generator.pretrained_checkpoint.restore_from_path={models.policy}"
    problems = json.dumps(inspect_roles(roles_of(*settings, VLLM, other_model), named=True).problems)
    assert "has LongRoPE" in problems and "has model_type=llama, and the policy has phi3" in problems


@pytest.mark.vllm
def test_check_accepts_a_real_vllm_and_a_flag_that_it_rejects_is_reported_with_its_reason(vllm_models, tmp_path):
    settings = *runs.run_settings(vllm_models, tmp_path / "run"), VLLM, f"generator.command={vllm.PROGRAM}"
    assert main(["check", *settings]) == 0
    with vllm.Generator(vllm_models.policy, tmp_path / "generator", "args=['--no-such-flag']") as generator:
        assert generator.wait() == 1 and "unrecognized arguments: --no-such-flag" in generator.output
        assert "Traceback" not in generator.output
