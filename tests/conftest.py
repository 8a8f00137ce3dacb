import os
from types import SimpleNamespace

os.environ.update(TRANSFORMERS_VERBOSITY="error", HF_HUB_DISABLE_PROGRESS_BARS="1", TOKENIZERS_PARALLELISM="false")
if not os.environ.get("TEST_ON_GPU"):
    os.environ["CUDA_VISIBLE_DEVICES"] = ""
for variable in ("ALIGNER_TOKEN", "ALIGNER_REWARD_TOKEN"):
    os.environ.pop(variable, None)

import pytest  # noqa: E402
import torch  # noqa: E402
from hypothesis import settings  # noqa: E402

pytest.register_assert_rewrite("tests.support")

from aligner.generation.builtin.engine import BuiltinEngine  # noqa: E402
from tests.support import runs, tiny, vllm  # noqa: E402
from tests.support.processes import Server  # noqa: E402

settings.register_profile("quick", max_examples=30, derandomize=True, deadline=None, database=None)
settings.load_profile("quick")
torch.set_num_threads(1)


def pytest_runtest_setup(item):
    if item.get_closest_marker("vllm") and not vllm.PROGRAM:
        pytest.skip("needs VLLM to name a vLLM program")


@pytest.fixture(scope="session")
def vllm_models(tmp_path_factory):
    return vllm.save_models(tmp_path_factory.mktemp("vllm_models"))


@pytest.fixture(scope="session")
def models(tmp_path_factory):
    folder = tmp_path_factory.mktemp("models")
    return SimpleNamespace(
        policy=tiny.save_model(folder / "policy"),
        reward=tiny.save_model(folder / "reward", labels=1, seed=1),
        prompts=tiny.write_prompts(folder / "prompts.jsonl"),
    )


@pytest.fixture(scope="session")
def reward_server(models, tmp_path_factory):
    """A standing reward server, shared by many tests and runs."""
    settings = f"rm_model_file={models.reward}", "inference.log_interval_seconds=1"
    with Server("reward", tmp_path_factory.mktemp("reward"), *settings) as server:
        yield server.ready()


@pytest.fixture
def generations(monkeypatch):
    """The number of prompts in each generation so far."""
    sizes = []
    generate = BuiltinEngine.generate

    def counted(self, requests, max_rows):
        sizes.append(len(requests))
        return generate(self, requests, max_rows)

    monkeypatch.setattr(BuiltinEngine, "generate", counted)
    return sizes


@pytest.fixture
def start_critic(models, tmp_path):
    started = []

    def start(*overrides, folder=tmp_path / "critic", **options):
        started.append(Server("critic", folder, *runs.critic_settings(models), *overrides, **options))
        return started[-1]

    yield start
    for server in started:
        server.kill()


@pytest.fixture(scope="session")
def unbroken(models, reward_server, tmp_path_factory):
    """The run that every paused, killed or replayed one must equal. Its buffer is part full at each checkpoint."""
    folder = tmp_path_factory.mktemp("unbroken")
    with Server("critic", folder / "critic", *runs.critic_settings(models)) as critic:
        runs.train(models, folder / "actor", reward_server, critic, *runs.BUFFERED)
    return folder
