"""A generator with two replicas and a token. An actor in this process trains against it."""

import ipaddress
import re
import signal
from collections import defaultdict

import psutil
import pytest

from aligner.actor.policy import PolicyTrainer
from aligner.errors import UserError
from aligner.generation.vllm.sampling import VllmSampler
from tests.support import runs, vllm
from tests.support.judge import Judge
from tests.support.processes import Server, wait_until

pytestmark = pytest.mark.vllm
TOKEN = "a-token"


@pytest.fixture(scope="module")
def generator(vllm_models, tmp_path_factory):
    """It is told that it shares its GPUs. On a CPU, vLLM then goes through sleeping and waking, but frees nothing."""
    settings = "trainer={devices:2,stall_seconds:8}", "shares_gpus=true", "max_restarts=9"
    with vllm.Generator(vllm_models.policy, tmp_path_factory.mktemp("generator"), *settings, token=TOKEN) as server:
        yield server


@pytest.fixture(scope="module")
def reward(tmp_path_factory):
    folder = tmp_path_factory.mktemp("judge")
    with Server("reward", folder / "server", *Judge(folder).settings(repeatable=False)) as server:
        yield server


@pytest.fixture
def train(vllm_models, generator, reward, tmp_path, monkeypatch):
    def train(*settings, **options):
        settings = *vllm.SETTINGS, generator.ready().setting, "trainer.stall_seconds=8", *settings
        return runs.train(vllm_models, tmp_path, reward, None, *settings, **options)

    monkeypatch.setenv("ALIGNER_TOKEN", TOKEN)
    return train


@pytest.fixture
def sampled(monkeypatch):
    """For each training rollout, the replicas that gave it. `hook` is called before each request, with its id."""
    found = defaultdict(list)
    sample = VllmSampler.sample

    async def recorded(self, replica, request):
        is_training = request.seed[1] == 3
        if is_training:
            recorded.hook(request.seed[2], str(replica))
        completion = await sample(self, replica, request)
        if is_training:
            found[request.seed[2]].append(str(replica))
        return completion

    recorded.hook = lambda rollout, replica: None
    recorded.replicas = found
    monkeypatch.setattr(VllmSampler, "sample", recorded)
    return recorded


def test_the_token_guards_every_route_and_every_other_port_is_on_loopback(generator, train, monkeypatch):
    url = generator.ready().urls[0]
    routes = re.findall(r"Route: (\S+), Methods: (.*)", (generator.folder / "vllm_0.log").read_text())
    assert {"/collective_rpc", "/invocations", "/health"} <= dict(routes).keys()
    for route, methods in [*routes, ("/aligner/state", "GET"), ("/aligner/attach", "POST")]:
        body = {} if "POST" in methods else None
        assert [vllm.call(url, re.sub("[{}]", "", route), body, token)[0] for token in (None, "wrong")] == [401, 401]
    connections = [each for process in generator.family() for each in process.net_connections()]
    hosts = {ipaddress.ip_address(each.laddr.ip) for each in connections if each.status == psutil.CONN_LISTEN}
    assert hosts and all((getattr(host, "ipv4_mapped", None) or host).is_loopback for host in hosts)
    assert generator.server(0).environ()["VLLM_NO_USAGE_STATS"] == "1"
    assert not any(TOKEN in " ".join(process.cmdline()) for process in generator.family())
    assert not any(TOKEN in path.read_text() for path in generator.folder.iterdir())
    monkeypatch.delenv("ALIGNER_TOKEN")
    with pytest.raises(UserError, match="The token is wrong or missing for the generator server"):
        train()


@pytest.mark.parametrize("steps_ahead", [0, 1])
def test_groups_are_shared_whole_and_the_replicas_sleep_during_training(
    generator, train, sampled, tmp_path, monkeypatch, steps_ahead
):
    states = []
    train_policy = PolicyTrainer.train

    def watched(*arguments):
        states.extend(vllm.call(url, "/is_sleeping", token=TOKEN)[1] for url in generator.urls)
        return train_policy(*arguments)

    monkeypatch.setattr(PolicyTrainer, "train", watched)
    train(f"model.ppo.buffer.steps_ahead={steps_ahead}")
    groups = [{sampled.replicas[4 * group + i][0] for i in range(4)} for group in range(12)]
    assert all(len(replicas) == 1 for replicas in groups) and len(set.union(*groups)) == 2
    assert states == ['{"is_sleeping":true}'] * 8
    vllm.assert_on_schedule(tmp_path, steps_ahead)


def kill(generator):
    generator.server(1).kill()


def freeze_the_engine(generator):
    for process in generator.server(1).children(recursive=True):
        process.suspend()


def freeze_the_server(generator):
    generator.server(1).suspend()


def fail_a_reload(generator):
    reload = {"method": "reload_weights", "kwargs": {"weights_path": str(generator.folder / "missing")}}
    assert vllm.call(generator.urls[1], "/collective_rpc", reload, TOKEN)[0] == 500


@pytest.mark.parametrize(
    ("fault", "report"),
    [
        (kill, "was killed by signal 9"),
        (freeze_the_engine, "gave no sign of life"),
        (freeze_the_server, "gave no sign of life"),
        (fail_a_reload, "failed to load the policy's weights"),
    ],
    ids=lambda value: getattr(value, "__name__", ""),
)
def test_a_lost_replica_costs_only_its_requests_under_way_and_is_restarted(
    generator, train, sampled, tmp_path, caplog, fault, report
):
    """The fault comes when the second replica is given a request, after the first step."""
    hit = []
    earlier_output = len(generator.ready().output)

    def hook(rollout, replica):
        if rollout >= vllm.ROLLOUTS and generator.urls[1] in replica and not hit:
            hit.append(rollout)
            fault(generator)

    sampled.hook = hook
    train()
    assert hit and "Its requests go to the others" in caplog.text
    assert generator.urls[0] in sampled.replicas[hit[0]][0]
    assert [len(sampled.replicas[rollout]) for rollout in range(4 * vllm.ROLLOUTS)] == [1] * 4 * vllm.ROLLOUTS
    vllm.assert_on_schedule(tmp_path, steps_ahead=0)
    wait_until(lambda: report in generator.output[earlier_output:], what="the restart")


def test_a_signal_stops_the_generator_and_all_of_vllm(generator):
    generator.process.send_signal(signal.SIGTERM)
    assert generator.wait(60) == 0
    wait_until(lambda: not generator.family(), 10, "every process to end")
