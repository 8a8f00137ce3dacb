import re
import shutil
from types import SimpleNamespace

import pytest

from aligner.check.memory import TargetDevice
from aligner.cli import main
from tests.support import runs, tiny


@pytest.fixture
def check(models, tmp_path, capsys, monkeypatch):
    monkeypatch.setattr("aligner.launch.start_up.begin_start_up", lambda: None)
    monkeypatch.setattr("transformers.PreTrainedModel.from_pretrained", lambda *_, **__: pytest.fail("weights loaded"))

    def run(*overrides):
        code = main(["check", *runs.run_settings(models, tmp_path / "run"), *overrides])
        assert not (tmp_path / "run").exists()
        return code, *capsys.readouterr()

    return run


def test_a_valid_run_shows_a_prompt_as_each_model_sees_it_and_its_needs(check, tmp_path):
    other = tiny.tokenizer(template="{% for m in messages %}{{ m.content }}:{% endfor %}")
    prompts = tiny.write_prompts(tmp_path / "p.jsonl", [{"messages": [{"role": "user", "content": "egg"}]}])
    reward = tiny.save_model(tmp_path / "reward", labels=1, tok=other)
    code, out, _ = check(f"reward.rm_model_file={reward}", f"actor.model.data.data_prefix.train={prompts}")
    assert code == 0 and "policy (9 tokens): '<s>h:egg.a:'" in out and "): 'egg:<unk>" in out
    assert re.search(r"memory on this machine: [\d.]+ GiB \(actor [\d.]+, critic [\d.]+, reward", out) and "disk" in out
    code, out, _ = check(
        "--cluster", "actor.trainer={num_nodes:2,devices:2}", "actor.model.pipeline_model_parallel_size=2"
    )
    assert code == 0
    assert "megatron on 4 ranks, 2-way pipeline parallel, 2-way data" in out
    assert "each GPU of the actor" in out
    assert "each node of the actor, in host memory: 3.9 GiB" in out  # two ranks' libraries, and next to no tensors


def test_every_problem_is_reported_at_once(check, tmp_path, monkeypatch):
    permuted_vocabulary = tiny.tokenizer(tiny.PIECES[:3] + tiny.PIECES[:2:-1])
    permuted = tiny.save_model(tmp_path / "critic", labels=1, tok=permuted_vocabulary)
    monkeypatch.setattr(shutil, "disk_usage", lambda folder: SimpleNamespace(total=2**30, free=1000))
    code, _, err = check(
        f"critic.pretrained_checkpoint.restore_from_path={permuted}",
        "critic.trainer.ppo.max_request_rows=2",
        "reward={reward_function:'gone.py:f',model:{encoder_seq_length:20,tensor_model_parallel_size:2}}",
        "actor.trainer.devices=3",
        "actor.model.pipeline_model_parallel_size=3",
    )
    causes = (
        "take 2 ranks",
        "the 2 layers",
        "another vocabulary",
        "too large a request",
        "limit is 20",
        "gone.py",
        "Triton needs",
        "has 1.0 kB free",
    )
    errors = [line for line in err.splitlines() if line.startswith("error: ")]
    assert code == 2 and [sum(cause in line for line in errors) for cause in causes] == [1] * len(errors), err


def test_a_missing_file_and_a_missing_model_are_each_named_once(check):
    code, _, err = check("actor.model.data.data_prefix.validation=gone.csv", "reward.rm_model_file=./gone")
    assert (code, err.count("error: "), err.count("gone.csv"), err.count("./gone")) == (2, 2, 1, 1), err


def test_on_a_login_node_a_layout_gets_the_ranks_that_it_needs_and_in_a_job_it_does_not(check, monkeypatch):
    code, out, _ = check("--cluster", "actor.model.tensor_model_parallel_size=2")
    assert code == 0 and "actor: megatron on 2 ranks" in out
    monkeypatch.setenv("ALIGNER_LAUNCH", "1")
    assert check("--cluster", "actor.model.tensor_model_parallel_size=2")[0] == 2


def test_a_folder_that_cannot_be_made_and_a_missing_shard_are_found(check, models, tmp_path):
    folder = shutil.copytree(models.reward, tmp_path / "sharded")
    (folder / "model.safetensors").rename(folder / "one.safetensors")
    (folder / "model.safetensors.index.json").write_text(
        '{"weight_map": {"a": "one.safetensors", "b": "two.safetensors"}}'
    )
    code, _, err = check(f"run_dir={models.prompts}/run", f"reward.rm_model_file={folder}")
    assert code == 2 and "lacks two.safetensors" in err and f"{models.prompts} is no folder" in err


def test_a_larger_cache_is_suggested_only_while_the_default_holds_too_few_responses(check, monkeypatch):
    def advice(gib, *overrides):
        monkeypatch.setattr("aligner.check.summary.TargetDevice", lambda kind: TargetDevice(kind, gib * 2**30))
        monkeypatch.setattr("aligner.check.memory.GenerationMemory.row_bytes", 2**30)
        return re.findall(
            r"generates (\d+) of its 17 .*rollout_micro_batch_size=(\d+)", check("--cluster", *overrides)[1]
        )

    assert advice(80) == [("10", "17")]
    assert advice(16) == [("2", "12")]
    assert advice(160) == advice(80, "actor.model.ppo.rollout_micro_batch_size=4") == []
