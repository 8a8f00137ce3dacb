import os

import pytest

from aligner.config.load import load_config
from aligner.config.run import RunConfig, wanted_roles
from aligner.launch.sharing import share_machine
from aligner.launch.wiring import prepare_tokens, wire

STANDING = "actor.remote_critic_rm.reward_model={ip:127.0.0.2,port:7000}"


def roles(*overrides):
    return wanted_roles(load_config(RunConfig, overrides))


@pytest.mark.parametrize(
    ("gpus", "expected"), [(0, [None] * 3), (1, [[0]] * 3), (2, [[0], [1], [1]]), (8, [[0], [1], [2]])]
)
def test_the_machine_is_shared(gpus, expected):
    shares = [config.trainer for config in share_machine(wanted_roles(load_config(RunConfig)), 16, gpus).values()]
    assert [machine.device_ids for machine in shares] == expected and {machine.threads for machine in shares} == {8}


@pytest.mark.parametrize(
    ("gpus", "actor_devices", "expected"),
    [(4, 1, [[1], [0], [2]]), (4, 2, [[1, 2], [0], [3]]), (2, 1, [[1], [0], [1]]), (2, 2, [[0, 1], [0], [1]])],
)
def test_a_gpu_that_one_role_names_goes_to_no_other_while_there_are_others(gpus, actor_devices, expected):
    placed = share_machine(roles("critic.trainer.device_ids=[0]", f"actor.trainer.devices={actor_devices}"), 16, gpus)
    assert [placed[name].trainer.device_ids for name in ("actor", "critic", "reward")] == expected


@pytest.mark.parametrize(
    "setting", ["critic.trainer.ppo.combine_rm_and_critic_server=true", "actor.trainer.ppo.replay_from=x"]
)
def test_no_reward_server_is_started_where_none_is_needed(setting):
    assert set(wanted_roles(load_config(RunConfig, [setting]))) == {"actor", "critic"}


def test_an_actor_with_no_critic_gets_every_core():
    shares = share_machine(
        roles("actor.trainer.ppo.advantage_estimator=rloo", "actor.model.ppo.num_rollouts_per_prompt=2"), 16, 0
    )
    assert {name: config.trainer.threads for name, config in shares.items()} == {"actor": 16, "reward": 8}


def test_the_actor_is_pointed_at_the_runs_own_servers(caplog):
    wired = wire(roles("reward.inference={host:0.0.0.0,model_name:judge}", "critic.trainer.ppo.port=7001"))
    remotes = wired["actor"].remote_critic_rm
    reward = remotes.reward_model
    assert (reward.ip, reward.port, reward.name) == ("127.0.0.1", wired["reward"].inference.port, "judge")
    assert reward.port != 5555  # a default port is replaced by a free one, and a chosen port is kept
    assert (remotes.critic.ip, remotes.critic.port) == ("127.0.0.1", 7001)
    assert remotes.startup_seconds == 86_400 and not caplog.messages


def test_a_standing_server_keeps_its_address_and_is_not_awaited_for_a_day(caplog):
    wanted = roles(STANDING, "actor.remote_critic_rm.critic.port=7001")
    remotes = wire(wanted)["actor"].remote_critic_rm
    assert (remotes.reward_model.ip, remotes.reward_model.port) == ("127.0.0.2", 7000)
    assert remotes.startup_seconds == wanted["actor"].remote_critic_rm.startup_seconds < 86_400
    assert "actor.remote_critic_rm.critic.ip and .port are replaced" in caplog.text


@pytest.mark.parametrize(("overrides", "expected"), [([STANDING], "theirs"), ([], None)])
def test_a_standing_servers_token_is_not_sent_to_the_runs_own_server(monkeypatch, overrides, expected):
    monkeypatch.setenv("ALIGNER_REWARD_TOKEN", "theirs")
    prepare_tokens(roles(*overrides))
    assert os.environ.get("ALIGNER_REWARD_TOKEN") == expected
