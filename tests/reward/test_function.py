"""Whole runs against a reward function that fails, or is edited."""

import json
from contextlib import ExitStack
from pathlib import Path

import pytest

from aligner.errors import Paused, RequestRefused, UserError
from tests.support import runs, tiny
from tests.support.processes import Server
from tests.support.user_code import write_files

GRPO = [
    "trainer.ppo.advantage_estimator=grpo",
    "trainer.ppo.train_on_unfinished=true",
    "trainer.ppo.val_check_interval=0",
    "trainer.ppo.max_steps=3",
    "model.ppo.num_rollout_samples=8",
    "model.ppo.num_rollouts_per_prompt=2",
]
# Each call takes one line from the file `faults`, and runs it.
JUDGE = """import os, pathlib, signal, letters
faults = pathlib.Path(__file__).with_name("faults")
def score(prompts, responses, rows):
    fault, _, later = faults.read_text().partition("\\n")
    faults.write_text(later)
    exec(fault)
    return [response.count(letters.GOOD) for response in responses]
"""
FILES = {"judge.py": JUDGE, "letters.py": "GOOD = 'e'", "faults": ""}


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    folder = tmp_path_factory.mktemp("judge")
    write_files(FILES, folder)
    with Server("reward", folder, f"reward_function={folder}/judge.py:score", "reward_function_retries=1") as server:
        yield server.ready()


def test_an_exception_and_a_killed_worker_change_nothing_in_a_run(models, server, tmp_path):
    runs.train(models, tmp_path / "unbroken", server, None, *GRPO)
    faults = Path(server.folder, "faults")
    faults.write_text("raise ConnectionError('the judge is busy')\n\n\nos.kill(os.getpid(), signal.SIGKILL)\n")
    # The wait before a retry is longer than this deadline, which must not cut it short.
    runs.train(models, tmp_path / "faulty", server, None, *GRPO, "remote_critic_rm.request_seconds=0.5")
    assert "the judge is busy (judge.py line 6). Trying again" in server.output
    assert "lost its process to SIGKILL. Trying again" in server.output
    assert "worker_process.py" not in server.output
    for name in ("model/model.safetensors", "rollouts/step_000003.parquet"):
        assert (tmp_path / "faulty" / name).read_bytes() == (tmp_path / "unbroken" / name).read_bytes()


def test_a_function_that_keeps_failing_stops_the_actor_with_the_users_file_and_line(models, server, tmp_path):
    Path(server.folder, "faults").write_text("\n" + "raise ConnectionError('429')\n" * 2)
    with pytest.raises(RequestRefused, match=r"raised ConnectionError: 429 \(judge.py line 6\). Gave up after"):
        runs.train(models, tmp_path, server, None, *GRPO)
    assert [row["step"] for row in runs.metrics(tmp_path)] == [1]


def test_an_edit_to_an_imported_file_is_noticed_on_resume_and_during_a_run(models, server, tmp_path):
    def train(reward, *overrides, **options):
        return runs.train(models, tmp_path / "actor", reward, None, *GRPO, *overrides, **options)

    write_files(FILES | {"letters.py": "GOOD = 'ff'"}, tmp_path / "code")
    settings = tmp_path / "reward", f"reward_function={tmp_path}/code/judge.py:score"
    with pytest.raises(Paused):
        train(server, on_step=runs.pause_after(1))
    with Server("reward", *settings) as edited, ExitStack() as restarted:
        with pytest.raises(UserError, match="The file letters.py, which the reward function imports, changed"):
            train(edited)

        def restart_with_another_edit(row, pause):
            edited.kill()
            write_files({"letters.py": "GOOD = 'ggg'"}, tmp_path / "code")
            restarted.enter_context(Server("reward", *settings, port=edited.port))

        with pytest.raises(UserError, match="function file letters.py of the reward server .* changed during the run"):
            train(edited, "exp_manager.accept_changes=true", on_step=restart_with_another_edit)
    assert [row["step"] for row in runs.metrics(tmp_path / "actor")] == [1, 2]


def test_a_run_that_stored_no_digests_of_imports_resumes_and_gains_them(models, server, tmp_path):
    with pytest.raises(Paused):
        runs.train(models, tmp_path, server, None, *GRPO, on_step=runs.pause_after(1))
    record = json.loads((tmp_path / "run.json").read_text())
    inputs = dict(record["inputs"])
    del record["inputs"]["reward function imports"], record["inputs"]["reward function file letters.py"]
    (tmp_path / "run.json").write_text(json.dumps(record))
    assert len(runs.train(models, tmp_path, server, None, *GRPO)) == 3
    assert json.loads((tmp_path / "run.json").read_text())["inputs"] == inputs


def test_an_actor_that_is_started_by_hand_refuses_an_answer_that_its_server_could_not_read(models, tmp_path):
    prompts = tiny.write_prompts(tmp_path / "sums.jsonl", [{"text": "a", "gold": gold} for gold in ("1", "#REF!", "3")])
    settings = "reward_function=aligner.rewards:final_number", "reward_function_kwargs={column:gold}"
    with Server("reward", tmp_path / "reward", *settings) as server, pytest.raises(UserError, match="line 2: .*#REF!"):
        runs.train(models, tmp_path / "actor", server, None, *GRPO, f"model.data.data_prefix.train={prompts}")
    assert not (tmp_path / "actor/metrics.jsonl").exists()


def test_a_users_keyword_arguments_stay_out_of_the_description(server):
    assert server.connection.describe("reward_model").shipped_function_kwargs is None


def test_a_server_with_only_functions_does_not_load_torch(tmp_path):
    with Server("reward", tmp_path, "reward_function=aligner.rewards:final_number") as server:
        assert "libtorch" not in Path(f"/proc/{server.process.pid}/maps").read_text()
