"""An actor in this process, against one standing vLLM."""

import asyncio
import gc
import json
import shutil
import threading
from collections import Counter

import numpy as np
import psutil
import pytest
import torch

from aligner.errors import Paused, UserError
from aligner.generation.vllm import sampling, transfer
from aligner.generation.vllm.replica import Replica
from aligner.generation.vllm.sampling import VllmSampler
from aligner.report.page import write_page
from tests.support import episodes, plain, runs, tiny, vllm
from tests.support.judge import Judge
from tests.support.processes import Server, aligner, wait_until

pytestmark = pytest.mark.vllm
ONE_STEP = "trainer.ppo={max_steps:1,val_check_interval:0,save_interval:0}"
BUILTIN = "model.ppo.generation={engine:builtin,urls:null}"


@pytest.fixture(scope="module")
def generator(vllm_models, tmp_path_factory):
    with vllm.Generator(vllm_models.policy, tmp_path_factory.mktemp("generator")) as server:
        yield server.ready()


@pytest.fixture(scope="module")
def judge(tmp_path_factory):
    folder = tmp_path_factory.mktemp("judge")
    judge = Judge(folder)
    with Server("reward", folder / "server", *judge.settings(repeatable=False)) as judge.server:
        yield judge


@pytest.fixture
def train(vllm_models, generator, judge, tmp_path):
    def train(*settings, folder=tmp_path, critic=None, **options):
        settings = *vllm.SETTINGS, generator.setting, *settings
        return runs.train(vllm_models, folder, judge.server, critic, *settings, **options)

    return train


@pytest.fixture
def requests(monkeypatch):
    """The rollout id of each response that vLLM has been asked for in training."""
    ids = []
    sample = VllmSampler.sample

    async def counted(self, replica, request):
        ids.extend(request.seed[2:] if request.seed[1] == 3 else ())
        return await sample(self, replica, request)

    monkeypatch.setattr(VllmSampler, "sample", counted)
    return ids


@pytest.mark.parametrize("steps_ahead", [0, 2])
def test_each_step_has_the_logprobs_of_the_weights_that_the_schedule_names(train, vllm_models, tmp_path, steps_ahead):
    """Against transformers. The prompts share a cached block, and min_length masks the first token's EOS."""
    settings = f"model.ppo.buffer.steps_ahead={steps_ahead}", "trainer.ppo={save_interval:1,max_steps:5}"
    rows = train(*settings, folder=tmp_path / "run", on_step=runs.keep_policies(tmp_path / "run", tmp_path))
    vllm.assert_on_schedule(tmp_path / "run", steps_ahead, steps=5)
    policies = [plain.causal(vllm_models.policy), *(plain.causal(tmp_path / str(step)) for step in range(1, 5))]
    for step in range(1, 6):
        for row in runs.dump(tmp_path / "run", step):
            assert row["prompt_length"] > 128
            with torch.no_grad():
                by_version = [plain.logprobs(p, row["tokens"], row["prompt_length"], 0.7)[0] for p in policies]
            gaps = [np.abs(each.numpy() - (row["sampler_logprobs"] or row["logprobs"])).max() for each in by_version]
            assert [version for version, gap in enumerate(gaps) if gap < 1e-3] == [row["policy_version"]]
    assert ["rollout/sampler_gap" in row for row in rows[1:]] == [True] + [not steps_ahead] * 4
    assert all(row["val/sampler_gap"] < 1e-4 for row in rows if "val/reward" in row)
    waits = {"time/wait_rollouts", "time/generator_wait_weights", "time/weight_transfer", "time/generate"}
    assert steps_ahead or all(waits <= row.keys() for row in rows[1:])
    write_page([tmp_path / "run"], tmp_path / "report.html")
    assert "The generator waited for weights" in (tmp_path / "report.html").read_text()


@pytest.mark.parametrize(("owner", "method"), [(transfer._WeightFiles, "load"), (Replica, "reset_prefix_cache")])
def test_without_the_reload_or_the_caches_reset_the_gap_is_large_and_warned_of(
    train, tmp_path, monkeypatch, caplog, owner, method
):
    """It is left out only after the first step, so that this does not depend on what the last test left in vLLM."""

    def leave_out(row, pause):
        if row["step"] == 1:
            monkeypatch.setattr(owner, method, lambda *_: asyncio.sleep(0))

    rows = train(on_step=leave_out)
    assert rows[1]["rollout/sampler_gap"] < 1e-4 and rows[2]["rollout/sampler_gap"] > 1e-2
    assert vllm.largest_gap(tmp_path) > 1e-2 and "The sampler's gap is" in caplog.text


def test_a_response_that_other_weights_sampled_is_thrown_away(train, generator, vllm_models, tmp_path, caplog):
    """Between validation and step 1, which use the same version, something else loads other weights."""
    other = tiny.save_model(tmp_path / "other", seed=5, vocab_size=len(tiny.PIECES) + 3, **vllm.SIZES)

    def interfere(row, pause):
        if row["step"] == 0:
            reload = {"method": "reload_weights", "kwargs": {"weights_path": str(other)}}
            assert vllm.call(generator.urls[0], "/collective_rpc", reload)[0] == 200
            vllm.call(generator.urls[0], "/update_weight_version", {"new_version": "theirs"})

    train(folder=tmp_path / "run", on_step=interfere)
    assert "sampled on the generator server" in caplog.text and "theirs" in caplog.text
    vllm.assert_on_schedule(tmp_path / "run", steps_ahead=0)


@pytest.mark.parametrize(
    "rules",
    [
        "sampling_params:{repetition_penalty:1.7}",
        "sampling_params:{end_strings:[' e','cd:',ba,'.']},length_params:{min_length:5}",
        "length_params:{min_length:9,max_length:9}",
    ],
    ids=["penalty", "end strings before min_length", "fixed length"],
)
def test_greedy_responses_equal_the_built_in_engines(train, tmp_path, rules):
    settings = ONE_STEP, f"model.ppo={{{rules}}}", "model.ppo={num_rollout_samples:20,num_rollouts_per_prompt:2}"
    train(*settings, "model.ppo.sampling_params.use_greedy=true", folder=tmp_path / "vllm")
    train(*settings, "model.ppo.sampling_params.use_greedy=true", BUILTIN, folder=tmp_path / "builtin")
    for ours, theirs in zip(runs.dump(tmp_path / "vllm", 1), runs.dump(tmp_path / "builtin", 1), strict=True):
        for name in ("tokens", "response", "finish_reason", "finished"):
            assert ours[name] == theirs[name]
        np.testing.assert_allclose(ours["sampler_logprobs"], theirs["logprobs"], atol=1e-4)


@pytest.mark.parametrize("vllm_stops", ["as it does", "never", "too early"])
def test_a_response_ends_at_its_first_end_string_wherever_vllm_stops(train, tmp_path, monkeypatch, vllm_stops):
    parameters = VllmSampler._parameters
    stop = {"as it does": {}, "never": {"stop": []}, "too early": {"stop": ["a", "e", "g"]}}[vllm_stops]
    monkeypatch.setattr(VllmSampler, "_parameters", lambda *arguments: parameters(*arguments) | stop)
    train(ONE_STEP, "model.ppo={num_rollout_samples:40,sampling_params:{end_strings:[c,'d ']}}")
    dump = runs.dump(tmp_path, 1)
    for row in dump:
        pieces = [tiny.PIECES[token] for token in row["tokens"][row["prompt_length"] :]]
        ends = [any(text in "".join(pieces[:n]) for text in ("c", "d ")) for n in range(1, len(pieces) + 1)]
        reason = "end_string" if ends[-1] else "eos" if pieces[-1] == "</s>" else "length"
        assert not any(ends[:-1]) and row["finish_reason"] == reason and (reason != "length" or len(pieces) == 16)
    assert "end_string" in {row["finish_reason"] for row in dump} and vllm.largest_gap(tmp_path) < 1e-3


@pytest.mark.parametrize(("top_k", "top_p", "max_banned"), [(0, 1, 1024), (0, 1, 1), (3, 1, 1024), (0, 0.7, 1024)])
def test_first_tokens_follow_the_policy_and_the_logprobs_ignore_the_truncation(
    train, vllm_models, tmp_path, monkeypatch, top_k, top_p, max_banned
):
    """No response may start with EOS or a spare row of the LM head, even if there are more than a request can ban."""
    monkeypatch.setattr(sampling, "_MAX_BANNED_TOKENS", max_banned)
    prompts = tiny.write_prompts(tmp_path / "one.jsonl", ["a bad cab"])
    sizes = "num_rollout_samples:400,length_params:{max_length:1}"
    truncation = f"sampling_params:{{top_k:{top_k},top_p:{top_p},temperature:2}}"
    data = f"model.data.data_prefix.train=[{prompts}]"
    train(ONE_STEP, data, f"model.ppo={{{sizes},{truncation}}}", "model.global_batch_size=400", folder=tmp_path / "run")
    dump = runs.dump(tmp_path / "run", 1)
    with torch.no_grad():
        logits = plain.causal(vllm_models.policy)(torch.tensor([dump[0]["tokens"][:-1]])).logits[0, -1] / 2
    allowed = [token for token in logits.argsort(descending=True).tolist() if tiny.EOS != token < len(tiny.PIECES)]
    allowed = allowed[: top_k or None]
    allowed = allowed[: int((logits[allowed].softmax(0).cumsum(0) < top_p).sum()) + 1]
    counts = Counter(row["tokens"][-1] for row in dump)
    expected = 400 * logits[allowed].softmax(0).numpy()
    assert counts.keys() <= set(allowed) and len(allowed) > 2
    assert (np.abs([counts[token] for token in allowed] - expected) < 4 * np.sqrt(expected) + 1).all()
    sampled = [row["sampler_logprobs"][0] for row in dump]
    np.testing.assert_allclose(sampled, logits.log_softmax(0)[[row["tokens"][-1] for row in dump]], atol=1e-4)


def test_an_evaluation_draws_each_set_by_its_own_settings_and_keeps_the_policys_logprobs(train, vllm_models, tmp_path):
    prompts = tiny.write_prompts(tmp_path / "one.jsonl", ["a bad cab"])
    sets = "cold:{samples_per_prompt:400,sampling_params:{temperature:0.2}},greedy:{sampling_params:{use_greedy:true}}"
    settings = f"model.ppo={{length_params:{{max_length:1}},validation:{{sets:{{{sets}}}}}}}"
    data = f"model.data.data_prefix.validation={{cold:{prompts},greedy:{prompts}}}"
    train("trainer.ppo.validate_only=true", "model.peft.peft_scheme=lora", data, settings, folder=tmp_path / "run")
    dump = runs.dump(tmp_path / "run", 0, "validation")
    drawn = [row["tokens"][-1] for row in dump]
    with torch.no_grad():
        logits = plain.causal(vllm_models.policy)(torch.tensor([dump[0]["tokens"][:-1]])).logits[0, -1]
    allowed = [token for token in logits.argsort(descending=True).tolist() if tiny.EOS != token < len(tiny.PIECES)]
    counts = np.array([drawn[:400].count(token) for token in allowed])
    for temperature, fits in ((0.2, True), (vllm.TEMPERATURE, False)):
        expected = 400 * (logits[allowed] / temperature).softmax(0).numpy()
        assert (np.abs(counts - expected) < 4 * np.sqrt(expected) + 1).all() == fits
    assert drawn[400:] == allowed[:1]
    sampled = [row["sampler_logprobs"][0] for row in dump]
    np.testing.assert_allclose(sampled, (logits / vllm.TEMPERATURE).log_softmax(0)[drawn], atol=1e-4)


def test_a_group_is_scored_and_on_disk_while_another_is_under_way_and_a_resume_asks_only_for_the_rest(
    train, judge, tmp_path, monkeypatch, requests
):
    """Rollout 5 is held back until the other two groups have their rewards, and then the actor pauses."""
    sample = VllmSampler.sample
    pauses = []
    first_call = len(judge.calls())

    def scored():
        return [response for call in judge.calls()[first_call:] for response in call["responses"]]

    async def hold_one_back(self, replica, request):
        if request.seed[1:] == (3, 5):
            await asyncio.to_thread(wait_until, lambda: len(scored()) >= 3 + 8)
            await asyncio.sleep(0.5)
            pauses[0].request("the test")
            await asyncio.Event().wait()
        return await sample(self, replica, request)

    with monkeypatch.context() as patch, pytest.raises(Paused):
        patch.setattr(VllmSampler, "sample", hold_one_back)
        train(on_step=lambda row, pause: pauses.append(pause))
    assert sorted(requests) == [*range(5), *range(6, 12)] and len(scored()) == 3 + 8
    requests.clear()
    train("trainer.ppo.max_steps=1")
    assert requests == [5] and len(scored()) == 3 + 12 + 3
    vllm.assert_on_schedule(tmp_path, steps_ahead=0, steps=1)


def test_a_pause_ahead_saves_what_was_under_way_and_a_kill_loses_no_finished_step(train, tmp_path, requests):
    settings = "model.ppo.buffer.steps_ahead=2", "trainer.ppo={max_steps:7,save_interval:0}"
    with pytest.raises(Paused, match="Step 2 is saved"):
        train(*settings, on_step=runs.pause_after(2))
    assert sorted(requests) == list(range(4 * vllm.ROLLOUTS))
    shutil.rmtree(tmp_path / "pending")  # the checkpoint holds them
    with pytest.raises(runs.Killed):
        train(*settings, on_step=runs.kill_after(5))
    before = {path: path.read_bytes() for path in (tmp_path / "rollouts").iterdir()}
    train(*settings)
    assert {path: path.read_bytes() for path in before} == before and len(before) == 5
    assert all(count == 1 for rollout, count in Counter(requests).items() if rollout < 5 * vllm.ROLLOUTS)
    vllm.assert_on_schedule(tmp_path, steps_ahead=2, steps=7)


def test_ahead_works_with_a_critic_a_surplus_and_dynamic_sampling(vllm_models, generator, tmp_path, requests):
    settings = (
        *vllm.SETTINGS,
        generator.setting,
        "trainer.ppo={advantage_estimator:gae,dynamic_sampling:true}",
        "model.ppo.buffer={steps_ahead:1,generate_samples:20}",
        "model.optim.lr=1e-4",  # at a higher one, the policy may collapse and leave no group with a signal
    )
    with (
        Server("reward", tmp_path / "reward", "reward_function=tests.support.functions:has_g") as reward,
        Server("critic", tmp_path / "critic", *runs.critic_settings(vllm_models)) as critic,
    ):
        rows = runs.train(vllm_models, tmp_path / "actor", reward, critic, *settings)
    dropped = [int(path.stem[5:]) for path in (tmp_path / "actor/dropped").iterdir()]
    ids = [row["id"] for step in range(1, 5) for row in runs.dump(tmp_path / "actor", step)]
    ids += [row["id"] for step in dropped for row in runs.dump(tmp_path / "actor", step, "dropped")]
    assert dropped and len(set(ids)) == len(ids) and len(set(requests)) == len(requests)
    # If step 4 took further rounds, their ids follow those of step 5, which was requested ahead and never trains.
    assert max(ids) + 1 - len(ids) == (vllm.ROLLOUTS if rows[-1]["rollout/sampling_rounds"] > 1 else 0)
    assert all(row["critic/loss"] > 0 for row in rows[1:]) and vllm.largest_gap(tmp_path / "actor") < 1e-3


def test_fifty_transfers_leave_memory_and_disk_flat(train, generator, tmp_path):
    """The CPU's kernels keep memory for each new shape. With one-token responses, the first epoch has every shape."""
    own = psutil.Process()
    history = []

    def measure(row, pause):
        gc.collect()
        theirs = sum(process.memory_info().rss for process in generator.family())
        files = [path for path in (tmp_path / "pending").rglob("*") if path.suffix in (".safetensors", ".parquet")]
        versions = len(list(tmp_path.glob("pending/weights/*/*")))
        history.append((own.memory_info().rss, theirs, own.num_fds(), threading.active_count(), versions, len(files)))

    small = "model.ppo={num_rollout_samples:4,length_params:{max_length:1},buffer:{steps_ahead:1}}"
    train(small, "trainer.ppo={max_steps:70,val_check_interval:0,save_interval:0}", on_step=measure)
    growth = np.median(history[-8:-1], axis=0) - np.median(history[13:20], axis=0)
    print(f"Growth over 50 transfers: the actor {growth[0] / 2**20:.1f} MiB, vLLM {growth[1] / 2**20:.1f} MiB")
    weights = (tmp_path / "model/model.safetensors").stat().st_size
    assert (growth[:2] < 25 * weights).all() and (growth[2:4] <= 4).all()
    assert max(row[4] for row in history) <= 2 and max(row[5] for row in history) <= 2 + 3 * 4
    assert not (tmp_path / "pending").exists()


def test_lora_sends_merged_weights_to_a_generator_that_takes_no_adapter(train, tmp_path, caplog):
    train("model.peft={peft_scheme:lora,lora_tuning:{adapter_dim:4,target_modules:[all]}}", "model.optim.lr=0.02")
    assert "it was not started with lora_rank=4" in caplog.text
    vllm.assert_on_schedule(tmp_path, steps_ahead=0)


@pytest.mark.parametrize(
    "layout", ["model.pipeline_model_parallel_size=2", "model.backend=hf"], ids=["megatron PP2", "FSDP2"]
)
def test_two_ranks_send_their_weights(vllm_models, generator, judge, tmp_path, layout):
    settings = *runs.actor_settings(vllm_models), *vllm.SETTINGS, *runs.addresses(tmp_path, judge.server, None)
    result = aligner("train-actor", *settings, generator.setting, "trainer.devices=2", layout)
    assert result.returncode == 0, result.stderr
    vllm.assert_on_schedule(tmp_path, steps_ahead=0)
    assert abs(runs.metrics(tmp_path)[-1]["rollout/kl"]) > 0.05  # the weights have moved


def test_a_generator_that_does_not_suit_the_run_is_refused_before_step_1(
    train, generator, judge, vllm_models, tmp_path
):
    other = shutil.copytree(vllm_models.policy, tmp_path / "other")
    config = json.loads((other / "config.json").read_text())
    (other / "config.json").write_text(json.dumps(config | {"rms_norm_eps": 0.1}))
    with pytest.raises(UserError, match=r"has rms_norm_eps=1e-06, and the policy has 0\.1"):
        train(f"pretrained_checkpoint.restore_from_path={other}", folder=tmp_path / "run")
    with pytest.raises(UserError, match="is not a generator of aligner's|token is wrong"):
        train(f"model.ppo.generation.urls=[{judge.server.address}]", folder=tmp_path / "run")
    assert not (tmp_path / "run/run.json").exists()


def test_a_second_run_cannot_take_a_generator_that_is_in_use(train, tmp_path):
    def start_another(row, pause):
        if row["step"] == 1:
            with pytest.raises(UserError, match=f"Another run is using .* the one in {tmp_path}/first"):
                train(folder=tmp_path / "second")

    train(folder=tmp_path / "first", on_step=start_another)
    vllm.assert_on_schedule(tmp_path / "first", steps_ahead=0)


EPISODES = episodes.factory("Letters"), "model.ppo.length_params.max_length=5"


def test_greedy_episodes_equal_the_built_in_engines(train, tmp_path):
    settings = ONE_STEP, *EPISODES, "model.ppo.sampling_params={use_greedy:true,repetition_penalty:1.5}"
    train(*settings, "environment.max_episodes=5", folder=tmp_path / "vllm")
    train(*settings, BUILTIN, folder=tmp_path / "builtin")
    for ours, theirs in zip(runs.dump(tmp_path / "vllm", 1), runs.dump(tmp_path / "builtin", 1), strict=True):
        for name in ("tokens", "mask", "turn_rewards", "finish_reason"):
            assert ours[name] == theirs[name]
        np.testing.assert_allclose(ours["sampler_logprobs"], theirs["logprobs"], atol=1e-4)
    assert max(row["turns"] for row in runs.dump(tmp_path / "vllm", 1)) == 3


def test_no_episode_waits_for_anothers_turn(train, tmp_path, monkeypatch):
    """Episode 5 gets its first turn only after all the others have had their last."""
    sample = VllmSampler.sample
    last_turns = set()

    async def hold_one_back(self, replica, request):
        *_, rollout, turn = request.seed
        if (rollout, turn) == (5, 0):
            await asyncio.to_thread(wait_until, lambda: len(last_turns) == vllm.ROLLOUTS - 1, 30)
        completion = await sample(self, replica, request)
        last_turns.update([rollout] if turn == 3 else [])
        return completion

    monkeypatch.setattr(VllmSampler, "sample", hold_one_back)
    train(ONE_STEP, episodes.factory("Steady"), "environment.max_turns=4", EPISODES[1])
    assert [row["turns"] for row in runs.dump(tmp_path, 1)] == [4] * vllm.ROLLOUTS


def test_episodes_stay_on_schedule_through_a_lost_worker_and_a_kill(train, tmp_path):
    faults = episodes.plan_faults(tmp_path / "faults", "kill")
    settings = *EPISODES, episodes.factory("Letters", faults=faults), "model.ppo.buffer.steps_ahead=1"
    with pytest.raises(runs.Killed):
        train(*settings, folder=tmp_path / "run", on_step=runs.kill_after(3))
    before = {path: path.read_bytes() for path in (tmp_path / "run/rollouts").iterdir()}
    train(*settings, folder=tmp_path / "run")
    assert {path: path.read_bytes() for path in before} == before and (tmp_path / "faults/0-kill.fired").exists()
    vllm.assert_on_schedule(tmp_path / "run", steps_ahead=1)
