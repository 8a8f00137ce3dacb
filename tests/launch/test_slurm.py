"""The sbatch templates on a real Slurm of four nodes, on loopback."""

import json
import os
import shutil
import socket
import subprocess
import sys
import time
from contextlib import ExitStack, suppress
from pathlib import Path

import psutil
import pytest

from aligner import RequestRefused, RewardClient, ServerUnavailable
from aligner.report.compare import first_difference
from tests.support import mixtures, runs, tiny, vllm
from tests.support.chat_server import ChatServer, completion
from tests.support.graded import KEY, files_with_key, write_graded_example
from tests.support.judge import Judge
from tests.support.processes import ROOT, Child, aligner, new_port, wait_until

TEMPLATES = ROOT / "examples/scripts/slurm"
ENDED = ("COMPLETED", "FAILED", "CANCELLED", "TIMEOUT")


class Cluster:
    def __init__(self, conf, daemons):
        self.daemons = daemons
        self._env = os.environ | {"SLURM_CONF": conf, "ALIGNER": str(Path(sys.executable).with_name("aligner"))}

    def __call__(self, *command, cwd=None):
        options = {"env": self._env, "cwd": cwd, "text": True, "timeout": 60}
        return subprocess.check_output(list(map(str, command)), stdin=subprocess.DEVNULL, **options).strip()

    def submit(self, name, folder, *arguments, last_component="--nodes=1 --ntasks-per-node=1"):
        """The template, with its last component's size edited as a user would."""
        before, _, after = (TEMPLATES / f"{name}.sbatch").read_text().rpartition("--nodes=1 --ntasks-per-node=1")
        (script := folder / f"{name}.sbatch").write_text(before + last_component + after)
        return Job(self, self("sbatch", "--parsable", script, *arguments, cwd=folder), folder)


class Job:
    def __init__(self, cluster, number, folder):
        self._cluster = cluster
        self.number = number
        self._folder = folder

    @property
    def output(self):
        return "".join(path.read_text() for path in self._folder.glob(f"*-{self.number}.out"))

    def field(self, name):
        return self._cluster("scontrol", "show", "job", self.number).split(f" {name}=")[1].split()[0]

    def tasks(self, role):
        """They are found by the job's folder, since slurmstepd is no descendant of the daemons."""
        found = []
        for process in psutil.process_iter():
            with suppress(psutil.Error):
                if process.cmdline()[3:5] == ["--role", role] and process.cwd() == str(self._folder):
                    found.append(process)
        return found

    def until(self, text):
        wait_until(lambda: text in self.output or self.field("JobState") in ENDED, 300, text)
        assert text in self.output, self.output

    def wait(self):
        wait_until(lambda: self.field("JobState") in ENDED, 600, "the job")
        return int(self.field("ExitCode").split(":")[0])


def five_ports():
    while True:
        first = new_port()
        with suppress(OSError), ExitStack() as stack:
            for port in range(first, first + 5):
                stack.enter_context(socket.create_server(("127.0.0.1", port)))
            return first


@pytest.fixture(scope="module")
def slurm(tmp_path_factory):
    if os.geteuid() or not all(map(shutil.which, ("slurmctld", "slurmd", "sbatch", "munged"))):
        pytest.skip("needs root, and Debian's slurmctld, slurmd, slurm-client and munge")
    folder = tmp_path_factory.mktemp("slurm")
    os.mkfifo(done := folder / "done")
    command = [ROOT / "tests/support/with-local-slurm", "sh", "-c", 'echo "$SLURM_CONF"; cat "$0"', done]
    with Child(command, folder / "log", {"SLURM_LOCAL_PORT": str(five_ports())}) as daemons:
        wait_until(lambda: daemons.output, what="Slurm")
        assert daemons.output.endswith("slurm.conf\n"), daemons.output
        yield Cluster(daemons.output.strip(), daemons)
        done.write_text("")
        daemons.wait(60)


def test_the_templates_pass_shellcheck_and_never_sleep():
    if not shutil.which("shellcheck"):
        pytest.skip("needs shellcheck")
    scripts = [*TEMPLATES.glob("*.sbatch"), ROOT / ".ci/run", ROOT / "tests/support/with-local-slurm"]
    assert subprocess.run(["shellcheck", *scripts]).returncode == 0
    assert not any("sleep" in path.read_text() for path in TEMPLATES.iterdir())


def test_a_job_ends_as_aligner_run_does(slurm, unbroken, models, tmp_path):
    job = slurm.submit("ppo", tmp_path, *runs.run_settings(models, tmp_path / "run"))
    assert job.wait() == 0, job.output
    runs.assert_same_run(unbroken, tmp_path / "run")


@pytest.mark.full  # Slurm holds a requeued job for two minutes
def test_a_requeued_job_with_the_actor_on_two_nodes_ends_as_aligner_run_does(slurm, models, tmp_path):
    def settings(name):
        return *runs.run_settings(models, tmp_path / name), "actor.trainer.ppo.max_steps=12"

    job = slurm.submit("ppo", tmp_path, *settings("on slurm"), last_component="--nodes=2 --ntasks-per-node=1")
    job.until("[actor] ")
    wait_until((tmp_path / "on slurm/actor/rollouts/step_000001.parquet").exists, what=job.output)
    slurm("scancel", "--batch", "--signal=USR1", job.number)  # what Slurm does before the time limit
    job.until("Requeuing")
    local = aligner("run", *settings("local"), "actor.trainer.devices=2")
    assert local.returncode == 0, local.stderr
    job.until("Resuming the run")
    assert job.wait() == 0 and job.field("Restarts") == "1", job.output
    assert "hf on 2 ranks" in job.output and (tmp_path / "on slurm/report.html").is_file()
    runs.assert_same_run(tmp_path / "local", tmp_path / "on slurm")
    wait_until(lambda: not slurm("squeue", "--noheader"), 30, "the servers to stop")


def test_a_server_that_fails_ends_the_job_with_its_cause(slurm, models, tmp_path):
    broken = shutil.copytree(models.reward, tmp_path / "broken")
    (broken / "model.safetensors").write_bytes(b"cut off")
    job = slurm.submit("ppo", tmp_path, *runs.run_settings(models, tmp_path / "run"), f"reward.rm_model_file={broken}")
    assert job.wait() == 1 and job.field("Restarts") == "0"
    assert f"[reward] error: rm_model_file={broken}: cannot load its weights" in job.output
    wait_until(lambda: not slurm("squeue", "--noheader"), 30, "the other roles to stop")


@pytest.mark.full
def test_the_judges_key_reaches_the_judge_and_no_file_of_the_job(slurm, tmp_path, monkeypatch):
    settings = write_graded_example(tmp_path)
    with ChatServer(lambda _: completion("7")) as judge:
        for name, value in {"JUDGE_URL": judge.url, "JUDGE_MODEL": "tiny", "ALIGNER_JUDGE_KEY": KEY}.items():
            monkeypatch.setitem(slurm._env, name, value)
        job = slurm.submit("ppo", tmp_path, "--config-path", ".", "--config-name", "graded", *settings)
        assert job.wait() == 0, job.output
    assert [request.key for request in judge.requests] == [f"Bearer {KEY}"] * 64
    assert files_with_key(tmp_path) == [] and KEY not in slurm("scontrol", "show", "job", job.number)


@pytest.mark.full
def test_a_mistake_ends_the_job_before_any_role_starts(slurm, models, tmp_path):
    job = slurm.submit(
        "ppo", tmp_path, *runs.run_settings(models, tmp_path / "run"), "actor.model.encoder_seq_length=8"
    )
    assert job.wait() == 2 and "error: actor: " in job.output and not (tmp_path / "run").exists()


@pytest.mark.full
def test_the_combined_template_survives_a_requeue_with_no_warning(slurm, unbroken, models, tmp_path):
    job = slurm.submit("ppo_combined", tmp_path, *runs.run_settings(models, tmp_path))
    wait_until((tmp_path / "actor/checkpoints/step_000002").exists, 300, job.output)
    for task in job.tasks("actor"):  # hold the run still, so that it cannot finish first
        with suppress(psutil.Error):
            task.suspend()
    slurm("scontrol", "requeue", job.number)
    job.until("Resuming the run")
    assert job.wait() == 0, job.output
    assert first_difference(unbroken / "actor", tmp_path / "actor", 0) is None


@pytest.mark.full
def test_a_suspended_job_goes_on_and_a_frozen_role_ends_it(slurm, models, tmp_path):
    def steps_done():
        return len(list(tmp_path.glob("run/actor/rollouts/*.parquet")))

    endless = "actor.trainer={stall_seconds:5,ppo:{max_steps:-1,max_epochs:9999,train_on_unfinished:true}}"
    settings = *runs.run_settings(models, tmp_path / "run"), endless
    job = slurm.submit("ppo", tmp_path, *settings, last_component="--nodes=2 --ntasks-per-node=1")
    job.until("is ready")
    slurm("scontrol", "suspend", job.number)
    time.sleep(12)
    slurm("scontrol", "resume", job.number)
    wait_until(lambda: steps_done() >= 2 or job.field("JobState") in ENDED, 600)
    assert job.field("JobState") == "RUNNING" and "no sign of life" not in job.output, job.output
    (critic,) = job.tasks("critic")
    critic.suspend()
    assert job.wait() == 1 and f"[critic] error: Process {critic.pid} gave no sign of life" in job.output


@pytest.mark.full
def test_a_trained_reward_model_stands_behind_a_token(slurm, models, tmp_path):
    pairs = tiny.write_prompts(tmp_path / "pairs.jsonl", [{"chosen": "e" * n, "rejected": "g"} for n in range(1, 9)])
    settings = f"pretrained_checkpoint.restore_from_path={models.policy}", f"model.data.data_prefix={{train:[{pairs}]}}"
    settings += ("model.global_batch_size=4", "model.optim.lr=0.01", "trainer.max_time=0:0:0:0")  # pauses after a step
    job = slurm.submit("train_reward", tmp_path, *settings, last_component="--nodes=2 --ntasks-per-node=1")
    job.until("Done. The reward model")
    assert job.wait() == 0 and job.field("Restarts") == "1"

    folder = tmp_path / "the server"
    job = slurm.submit("reward_server", tmp_path, folder, "rm_model_file=runs/reward_model/model")
    job.until("is ready")
    address = "{host}:{port}".format(**json.loads((folder / "address.json").read_text()))
    good, bad = RewardClient(address, token=(folder / "token").read_text().strip()).score(["ee", "g"])
    assert good > bad and (folder / "token").stat().st_mode & 0o077 == 0
    with pytest.raises(RequestRefused, match="token"):
        RewardClient(address).score(["e"])
    slurm("scancel", "--signal=USR1", job.number)
    assert job.wait() == 0
    with pytest.raises(ServerUnavailable):
        RewardClient(address, retries=0).score(["e"])


@pytest.mark.full
def test_the_selftest_template_checks_every_layout_across_two_nodes(slurm, tmp_path):
    job = Job(slurm, slurm("sbatch", "--parsable", TEMPLATES / "selftest.sbatch", cwd=tmp_path), tmp_path)
    assert job.wait() == 0, job.output
    checks = json.loads((tmp_path / f"aligner-selftest-{job.number}/all.json").read_text())["checks"]
    assert len(checks) == 72 and all(check["status"] == "passed" for check in checks)
    assert "killed run against unbroken" in job.output


@pytest.mark.vllm
def test_the_vllm_template_restarts_a_generator_that_is_killed(slurm, vllm_models, tmp_path):
    """The generator has two nodes, in place of the critic's one."""
    script = (TEMPLATES / "ppo_vllm.sbatch").read_text()
    before, _, after = script.partition("# The critic\n")
    script = before + after[after.index("# The generator") :].replace("--nodes=1", "--nodes=2", 1)
    (tmp_path / "job.sbatch").write_text(script.replace("reward critic generator", "reward generator"))
    judge = Judge(tmp_path / "judge")
    judge.hold_after(1)
    settings = *vllm.run_settings(vllm_models, tmp_path / "run", judge), "actor.model.ppo.buffer.steps_ahead=1"
    job = Job(slurm, slurm("sbatch", "--parsable", "job.sbatch", *settings, cwd=tmp_path), tmp_path)
    wait_until(lambda: judge.calls() or job.field("JobState") in ENDED, 600, "the first reward")
    addresses = [json.loads(path.read_text()) for path in (tmp_path / "run/generator").glob("address*.json")]
    assert len({address["port"] for address in addresses}) == len(job.tasks("generator")) == 2, job.output
    for task in job.tasks("generator"):
        task.kill()
    job.until("The generator was killed. Restart 1 of 3")
    judge.hold_after(10**9)
    assert job.wait() == 0, job.output
    vllm.assert_on_schedule(tmp_path / "run/actor", steps_ahead=1)


@pytest.mark.vllm
def test_the_template_for_qwen3_30b_trains_a_tiny_mixture(slurm, tmp_path):
    """The generator gets one task, and the actor one on each of two nodes."""
    script = (TEMPLATES / "qwen3_30b_a3b.sbatch").read_text().replace("--cpus-per-task=8", "--cpus-per-task=2")
    script = script.replace("--nodes=2", "--nodes=1", 1).replace("--ntasks-per-node=8", "--ntasks-per-node=1")
    (tmp_path / "job.sbatch").write_text(script)
    policy = mixtures.save_mixture(tmp_path / "policy", moe_intermediate_size=32, **vllm.SIZES)
    prompts = tiny.write_prompts(tmp_path / "p.jsonl", [{"prompt": text, "answer": "1"} for text in tiny.PROMPTS])
    settings = [
        f"run_dir={tmp_path}/run",
        f"generator={{command:{vllm.PROGRAM},tensor_parallel_size:1,trainer:{{accelerator:cpu}}}}",
        "reward.reward_function_workers=1",
        f"actor.pretrained_checkpoint.restore_from_path={policy}",
        f"actor.model.data.data_prefix.train={prompts}",
        "actor.trainer={accelerator:cpu,ppo:{max_steps:2}}",
        "actor.model={expert_model_parallel_size:2,encoder_seq_length:32,global_batch_size:16}",
        "actor.model.ppo={num_rollout_samples:32,length_params:{max_length:8}}",
    ]
    job = Job(slurm, slurm("sbatch", "--parsable", "job.sbatch", *settings, cwd=tmp_path), tmp_path)
    assert job.wait() == 0, job.output
    _, *steps = runs.metrics(tmp_path / "run/actor")  # the first row is a validation
    assert [row["actor/routing_mismatch"] < 0.2 for row in steps] == [True, True]
