import pytest

from aligner.config.actor import ActorConfig
from aligner.config.layout import layout_of
from aligner.config.load import load_config
from aligner.errors import UserError
from aligner.launch.addresses import node_address, publish_address, wait_for_address
from aligner.launch.placement import RankPlacement, placement_from_launcher, with_launcher_sizes


@pytest.mark.parametrize(
    ("step", "expected"), [("3", RankPlacement(17, 20, 1, 4, "5.0.3")), ("4294967290", None)], ids=["srun", "salloc"]
)
def test_ranks_come_from_slurms_environment(monkeypatch, step, expected):
    given = {"STEP_NUM_TASKS": 20, "STEP_TASKS_PER_NODE": "8(x2),4", "NODEID": 2, "PROCID": 17, "LOCALID": 1}
    for name, value in (given | {"JOB_ID": 5, "STEP_ID": step}).items():
        monkeypatch.setenv(f"SLURM_{name}", str(value))
    assert placement_from_launcher() == expected


@pytest.mark.parametrize(
    ("variables", "expected"),
    [({}, RankPlacement(5, 8, 1, 4, "7.0.3")), ({"LOCAL_WORLD_SIZE": 1}, RankPlacement(5, 8, 0, 1, None))],
    ids=["enroot's hook", "torchrun under srun"],
)
def test_slurms_numbers_in_torchruns_variables_are_not_taken_for_torchrun(monkeypatch, variables, expected):
    slurm = {"STEP_NUM_TASKS": 8, "NTASKS": 8, "STEP_TASKS_PER_NODE": "4(x2)", "NODEID": 1, "PROCID": 5, "LOCALID": 1}
    slurm = {f"SLURM_{name}": value for name, value in (slurm | {"JOB_ID": 7, "STEP_ID": 3}).items()}
    for name, value in (slurm | {"RANK": 5, "WORLD_SIZE": 8} | variables).items():
        monkeypatch.setenv(name, str(value))
    assert placement_from_launcher() == expected


def test_a_loopback_address_from_another_node_is_refused(tmp_path, monkeypatch):
    monkeypatch.setenv("ALIGNER_HOST", "lo")
    publish_address(path := tmp_path / "address.json", node_address(), 1234, "7")
    assert wait_for_address(path, "7", 1, "The critic") == ("127.0.0.1", 1234)
    monkeypatch.setattr("socket.gethostname", lambda: "another")
    with pytest.raises(UserError, match="no other node can reach. Set ALIGNER_HOST"):
        wait_for_address(path, "7", 1, "The critic")


def test_a_launchers_ranks_are_adopted_or_must_match(monkeypatch):
    with pytest.raises(UserError, match="torchrun"):
        with_launcher_sizes(load_config(ActorConfig, ["trainer.num_nodes=2"]))
    monkeypatch.setenv("RANK", "0")
    monkeypatch.setenv("WORLD_SIZE", "4")
    assert layout_of(with_launcher_sizes(load_config(ActorConfig, ["model.tensor_model_parallel_size=2"]))).data == 2
    with pytest.raises(UserError, match="make 2 ranks, but 4 were started"):
        with_launcher_sizes(load_config(ActorConfig, ["trainer.devices=2"]))
