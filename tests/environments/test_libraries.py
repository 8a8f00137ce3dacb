"""A real OpenEnv server, and a task of GEM's. `make test` installs both into .venv-agents."""

import socket
import sysconfig
from contextlib import contextmanager, suppress

import pytest
import torch

from aligner.errors import UserError
from tests.support import chat, episodes, runs
from tests.support.processes import ROOT, Child, new_port, wait_until

VENV = ROOT / ".venv-agents"
PACKAGES = VENV / f"lib/python{sysconfig.get_python_version()}/site-packages"
pytestmark = pytest.mark.skipif(not (VENV / ".installed").exists(), reason="needs `make .venv-agents/.installed`")
NO_DATA = (
    "model.data.data_prefix={train:null,validation:null}",
    "remote_critic_rm.reward_model.enabled=false",
    "trainer.ppo={advantage_estimator:grpo,max_steps:3,val_check_interval:0}",
    "model.ppo={num_rollout_samples:8,num_rollouts_per_prompt:4}",
)


@pytest.fixture(scope="module")
def policy(tmp_path_factory):
    return episodes.save_policy(tmp_path_factory.mktemp("policy"), chat.tokenizer())


@contextmanager
def openenv(folder, port, sessions=16, action="text"):
    def listens():
        assert server.process.poll() is None, server.output
        with suppress(OSError), socket.create_connection(("127.0.0.1", port)):
            return True

    command = [VENV / "bin/python", ROOT / "tests/support/openenv_server.py", port, sessions, action]
    with Child(command, folder / "openenv.log") as server:
        wait_until(listens)
        yield server


def test_an_openenv_server_trains_and_one_that_is_full_says_what_to_set(models, policy, tmp_path):
    port = new_port()
    settings = (
        *NO_DATA,
        f"pretrained_checkpoint.restore_from_path={policy}",
        f"environment={{url:'127.0.0.1:{port}',max_turns:3,kwargs:{{highest:20}},timeout_seconds:3}}",
        "model.ppo.length_params.max_length=6",
    )
    with openenv(tmp_path, port, sessions=5):
        with pytest.raises(UserError, match="set environment.max_episodes=5"):
            runs.train(models, tmp_path / "actor", None, None, *settings)
        rows = runs.train(models, tmp_path / "actor", None, None, *settings, "environment.max_episodes=5")
    assert all(row["actor/grad_norm"] > 0 and row["rollout/reward"] < 0 and row["rollout/turns"] > 1 for row in rows)
    assert {row["prompt"] for row in runs.dump(tmp_path / "actor", 3)} == {"[user]1-20?;[assistant]"}


def test_an_action_of_several_fields_is_json_and_an_episode_outlives_its_server(policy, tmp_path):
    class RestartingScript(list):
        def __getitem__(self, turn):
            if turn == 3:
                first.kill()
                second.__enter__()
            return super().__getitem__(turn)

    port = new_port()
    turns = ["4", '{"value": "x", "confidence": 1}', *(f'So: {{"value": {n}, "confidence": 1}}' for n in range(10))]
    second = openenv(tmp_path / "second", port, action="number")
    with (
        openenv(tmp_path, port, action="number") as first,
        episodes.table(policy, tmp_path, [{"level": 1}], f"environment.url=ws://127.0.0.1:{port}/ws") as table,
    ):
        unbroken = table.play(*turns)
        try:
            broken = table.play_together([RestartingScript(turns)])[0]
        finally:
            second.__exit__(None, None, None)
    hints = [message["content"] for message in unbroken.split_messages()[1][1::2]]
    assert hints[0] == "Error: write the action as a JSON object." and hints[1].startswith("Error: value: Input should")
    assert set(hints[2:]) == {"more"} and (unbroken.errors, unbroken.finish_reason) == (2, "environment")
    assert first.process.poll() is not None and table.text(broken) == table.text(unbroken)


@pytest.mark.skipif(not PACKAGES.exists(), reason=".venv-agents has another Python")
def test_a_gem_task_needs_no_code(models, policy, tmp_path, monkeypatch):
    monkeypatch.setenv("PYTHONPATH", str(PACKAGES))  # only the workers see it
    gem = "environment={factory:'gem:make',workers:1,kwargs:{env_id:'game:GuessTheNumber-v0-easy'}}"
    with episodes.table(policy, tmp_path, [{"level": 1}], gem) as table:
        played = table.play_together([[f"\\boxed{{{n}}}" for n in (5, 2, 8, 9)]] * 6, groups=[0, 1, 2, 0, 1, 2])
    texts = [table.text(episode) for episode in played]
    assert texts[:3] == texts[3:] and len(set(texts)) == 3 and any("than 5." in text for text in texts)

    settings = *NO_DATA, gem, f"pretrained_checkpoint.restore_from_path={policy}", "trainer.ppo.max_steps=1"
    (row,) = runs.train(models, tmp_path / "actor", None, None, *settings, "model.ppo.entropy_bonus=0.1")
    assert row["rollout/reward"] == pytest.approx(-0.1)  # GEM's reward for a turn that holds no guess
    assert not torch.equal(
        runs.weights(tmp_path / "actor")["lm_head.weight"], runs.weights_of(policy)["lm_head.weight"]
    )


def test_a_servers_first_observation_follows_the_records_prompt(policy, tmp_path):
    port = new_port()
    with openenv(tmp_path, port):
        for highest, prompt in ((9, "Guess.\n\n1-9?"), (1, "Guess.")):
            settings = f"environment={{url:'127.0.0.1:{port}',max_turns:1,kwargs:{{highest:{highest}}}}}"
            with episodes.table(policy, tmp_path, [{"question": "Guess."}], settings) as table:
                assert table.play("a").split_messages()[0] == [chat.user(prompt)]
