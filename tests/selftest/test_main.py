import json

import pytest

from aligner.cli import main
from aligner.selftest import main as selftest_main
from aligner.selftest import results
from aligner.selftest.results import Setup
from aligner.selftest.run_checks import RunChecks
from aligner.selftest.tiny_models import TinyModels
from tests.support import vllm
from tests.support.processes import ON_GPU, aligner


@pytest.mark.full
def test_everything_that_this_machine_can_run_passes_and_the_rest_is_skipped_with_a_reason(tmp_path):
    (tmp_path / "tmp").mkdir()
    result = aligner(
        "selftest", "--json", tmp_path / "results.json", env={"TMPDIR": str(tmp_path / "tmp")}, timeout=1800
    )
    assert result.returncode == 0, result.stdout + result.stderr
    checks = json.loads((tmp_path / "results.json").read_text())["checks"]
    passed = [check for check in checks if check["status"] == "passed"]
    assert all(check["figure"] <= check["limit"] for check in passed)
    assert all(check["status"] == "skipped" and check["reason"] for check in checks if check not in passed)
    assert len([check for check in passed if check["device"] == "cpu" and check["name"] != results.VLLM.name]) == 106
    assert not ON_GPU or {check["precision"] for check in passed if check["device"] == "gpu"} == {"float32", "bf16"}
    assert f"{len(passed)} passed, 0 failed" in result.stdout and "torch 2." in result.stdout
    assert not list((tmp_path / "tmp").glob("aligner-selftest-*"))


@pytest.mark.vllm
def test_vllm_passes_in_bf16(tmp_path):
    TinyModels(tmp_path).write()
    result = RunChecks(Setup("cpu", "bf16"), TinyModels(tmp_path), tmp_path / "runs").vllm(vllm.PROGRAM)
    assert result.status == "passed" and result.figure > 0, result


def test_ranks_that_die_fail_the_check_under_way_and_skip_the_rest(tmp_path, monkeypatch):
    (tmp_path / "torch.py").write_text("import os; print('no driver', flush=True); os._exit(9)")
    monkeypatch.setenv("PYTHONPATH", str(tmp_path), prepend=":")
    first, *rest = selftest_main._check_ranks("cpu", 1, tmp_path / "ranks")
    assert first.status == "failed" and "exit code 9 (no driver)" in first.reason
    assert {row.status for row in rest} == {"skipped"}


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("--vllm missing", "there is no such program"),
        ("--json missing/results.json", "a folder that exists"),
        ("--folder .", "is not empty"),
    ],
)
def test_a_mistake_is_refused_before_any_check(tmp_path, monkeypatch, capsys, arguments, message):
    (tmp_path / "used").touch()
    monkeypatch.chdir(tmp_path)
    assert main(["selftest", *arguments.split()]) == 2
    assert message in capsys.readouterr().err
