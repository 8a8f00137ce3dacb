"""Validation with named sets and several samples, what it decides, and `validate_only`."""

import itertools
import shutil
import statistics

import numpy as np
import pytest
import torch
from transformers import AutoModelForCausalLM

from aligner.actor.early_stopping import early_stop_reason
from aligner.cli import main
from aligner.config.actor import ActorConfig
from aligner.config.load import load_config
from aligner.errors import UserError
from aligner.storage.run_status import read_status
from tests.support import runs, tiny
from tests.support.episodes import factory

NO_CRITIC = "trainer.ppo.advantage_estimator=reinforce_plus_plus"
EVALUATE = "trainer.ppo.validate_only=true"
SAMPLES = "model.ppo.validation={samples_per_prompt:4,pass_threshold:0}"


@pytest.fixture
def train(models, reward_server, tmp_path):
    def train(name, *overrides, **options):
        runs.train(models, tmp_path / name, reward_server, None, NO_CRITIC, *overrides, **options)
        return tmp_path / name

    return train


@pytest.fixture
def two_sets(tmp_path):
    short = tiny.write_prompts(tmp_path / "short.jsonl", ["a", "be"])
    long = tiny.write_prompts(tmp_path / "long.jsonl", ["a bad deed", "a big egg", "a faded bag"])
    return f"model.data.data_prefix.validation={{short:{short},long:{long}}}"


def outcomes(folder, step, source=None):
    rows = runs.dump(folder, step, "validation")
    return [(row["tokens"], row["reward"]) for row in rows if source in (None, row["source"])]


@pytest.mark.parametrize(
    "settings",
    [
        [],
        ["trainer.precision=bf16"],
        ["model.peft.peft_scheme=lora", "model.peft.lora_tuning.adapter_dim=2"],
        ["model.data.data_prefix.validation=null"],
        [factory("Letters"), "environment.workers=1", "model.ppo.length_params.max_length=5"],
    ],
    ids=["float32", "bf16", "LoRA", "held out", "episodes"],
)
def test_an_evaluation_repeats_the_last_validation_with_no_optimizer(train, tmp_path, monkeypatch, settings):
    if "validation=null" in str(settings):
        prompts = tiny.write_prompts(tmp_path / "many.jsonl", map("".join, itertools.product("abcde", repeat=2)))
        settings = [*settings, f"model.data.data_prefix.train={prompts}"]
    settings = [SAMPLES, "trainer.ppo={max_steps:2,train_on_unfinished:true}", *settings]
    run = train("run", *settings)
    assert outcomes(run, 2) != outcomes(run, 0)
    monkeypatch.setattr(torch.optim.Optimizer, "__init__", None)
    for name, model in (("run", run), ("checkpoint", run / "checkpoints/step_000002")):
        model_key = f"pretrained_checkpoint.restore_from_path={model}"
        evaluation = train(f"of the {name}", *settings, EVALUATE, model_key, "trainer.ppo.advantage_estimator=gae")
        assert outcomes(evaluation, 0) == outcomes(run, 2)
        (row,) = runs.metrics(evaluation)
        last = runs.metrics(run)[-1]
        assert all(value == last[key] for key, value in row.items() if key.startswith(("val/reward", "val/pass")))
        assert "val/kl" not in row and not (evaluation / "model").exists()


def test_pass_at_k_and_standard_errors_equal_counts_from_the_dump(train, two_sets):
    first = runs.dump(train("first", EVALUATE, two_sets, SAMPLES), 0, "validation")
    threshold = statistics.median(row["reward"] for row in first)
    own = "model.ppo.validation.sets.long={samples_per_prompt:6}"
    folder = train("second", EVALUATE, two_sets, SAMPLES, own, f"model.ppo.validation.pass_threshold={threshold}")
    (metrics,) = runs.metrics(folder)
    rows = runs.dump(folder, 0, "validation")
    assert [row["id"] for row in rows] == list(range(26))
    for prefix, sources, ks in (
        ("val/short", ["short"], [1, 2, 4]),
        ("val/long", ["long"], [1, 2, 4, 6]),
        ("val", ["short", "long"], [1, 2, 4]),
    ):
        chosen = [row for row in rows if row["source"] in sources]
        groups = [[row["reward"] for row in group] for _, group in itertools.groupby(chosen, lambda row: row["group"])]
        by_prompt = {"reward": [np.mean(group) for group in groups]}
        for k in ks:
            by_prompt[f"pass@{k}"] = [
                np.mean([max(drawn) >= threshold for drawn in itertools.combinations(group, k)]) for group in groups
            ]
        for name, values in by_prompt.items():
            assert metrics[f"{prefix}/{name}"] == pytest.approx(np.mean(values))
            assert metrics[f"{prefix}/{name}_stderr"] == pytest.approx(np.std(values, ddof=1) / len(values) ** 0.5)
    assert 0 < metrics["val/pass@1"] < metrics["val/pass@4"] and "val/pass@6" not in metrics


def test_a_set_has_its_own_sampling_and_does_not_depend_on_the_others(train, models, two_sets, tmp_path):
    own = "model.ppo.validation.sets.short={samples_per_prompt:1,sampling_params:{use_greedy:true}}"
    cold = "model.ppo.validation.sampling_params.temperature=0.25"
    both = train("both", EVALUATE, two_sets, SAMPLES, cold, own)
    only_long = f"model.data.data_prefix.validation={tmp_path}/long.jsonl"
    alone = train("alone", EVALUATE, only_long, SAMPLES, "model.ppo.sampling_params.temperature=0.25")
    assert outcomes(both, 0, "long") == outcomes(alone, 0) != outcomes(train("warm", EVALUATE, only_long, SAMPLES), 0)

    model = AutoModelForCausalLM.from_pretrained(models.policy)
    for row in runs.dump(both, 0, "validation"):  # the log-probs stay those of the training temperature
        tokens = torch.tensor(row["tokens"])
        logprobs = model(tokens[None]).logits[0, row["prompt_length"] - 1 : -1].log_softmax(-1).detach()
        response = tokens[row["prompt_length"] :]
        np.testing.assert_allclose(row["logprobs"], logprobs.gather(1, response[:, None])[:, 0], atol=1e-5)
        assert row["source"] == "long" or response[1:].tolist() == logprobs.argmax(-1)[1:].tolist()


def test_an_evaluation_takes_every_prompt_and_needs_no_training_data(train, models):
    folder = train(
        "all", EVALUATE, "model.ppo={num_val_samples:null,num_rollout_samples:2}", "model.data.data_prefix.train=null"
    )
    assert len(outcomes(folder, 0)) == len(models.prompts.read_text().splitlines()) > 2


def test_an_evaluation_and_a_run_never_overwrite_each_other(train, generations):
    run = train("run", "trainer.ppo.max_steps=1")
    evaluation = train("evaluation", EVALUATE)
    before = runs.snapshot(run) | runs.snapshot(evaluation)
    with pytest.raises(UserError, match=f"holds a training run.*restore_from_path={run}"):
        train("run", EVALUATE)
    with pytest.raises(UserError, match="holds an evaluation"):
        train("evaluation")
    with pytest.raises(UserError, match="initial weights .* changed"):
        train("evaluation", EVALUATE, f"pretrained_checkpoint.restore_from_path={run}")
    with pytest.raises(UserError, match="samples_per_prompt=1, and now it is 4"):
        train("evaluation", EVALUATE, SAMPLES)
    assert runs.snapshot(run) | runs.snapshot(evaluation) == before
    generations.clear()
    train("evaluation", EVALUATE)
    assert generations == []
    assert len(outcomes(train("evaluation", EVALUATE, SAMPLES, "exp_manager.accept_changes=true"), 0)) == 12


@pytest.mark.parametrize(
    ("settings", "scores", "last_step"),
    [
        ("patience:2", [0, 1, 1, 2, 2, 1, 5], 5),
        ("patience:2", [3, 1, 2, 5], 2),
        ("patience:2,min_delta:0.5", [0, 0.4, 0.6, 0.9, 1.0, 5], 4),
        ("patience:1,monitor:val/length,mode:min", [3, 2, 1, 1.5, 0], 3),
        ("stopping_threshold:2", [2, 1, 2, 3], 2),
        ("stopping_threshold:1,monitor:val/length,mode:min", [3, 2, 1, 0], 2),
        ("patience:3", [0, 1, 2, 1, 1], None),
    ],
)
def test_the_step_at_which_a_run_stops(settings, scores, last_step):
    config = load_config(ActorConfig, [f"exp_manager.early_stopping_callback_params={{{settings}}}"])
    rows = [{"step": step, "val/reward": score, "val/length": score} for step, score in enumerate(scores)]
    assert next((step for step in range(len(rows)) if early_stop_reason(rows[: step + 1], config)), None) == last_step


@pytest.mark.parametrize(("own", "stops"), [("", True), (",monitor:val/reward", False), (",mode:max", False)])
def test_early_stopping_takes_the_checkpoints_mode_only_for_their_metric(own, stops):
    overrides = [
        "exp_manager.checkpoint_callback_params={monitor:val/length,mode:min}",
        f"exp_manager.early_stopping_callback_params={{patience:1{own}}}",
    ]
    rising = [{"step": step, "val/reward": step, "val/length": step} for step in range(2)]
    assert bool(early_stop_reason(rising, load_config(ActorConfig, overrides))) == stops


def test_a_critics_warm_up_uses_no_patience():
    overrides = ["exp_manager.early_stopping_callback_params.patience=2", "trainer.ppo.critic_warmup_steps=3"]
    rows = [{"step": step, "val/reward": 1, "val/length": 1} for step in range(6)]
    reasons = [early_stop_reason(rows[: step + 1], load_config(ActorConfig, overrides)) for step in (3, 4, 5)]
    assert [bool(reason) for reason in reasons] == [False, False, True]


def test_a_run_stops_early_at_the_same_step_after_a_kill_and_keeps_its_best_by_the_metric(train, two_sets, tmp_path):
    common = two_sets, "trainer.ppo={max_steps:12,val_check_interval:1}", "model.ppo.buffer.steps_ahead=1"
    monitor = "exp_manager.checkpoint_callback_params={monitor:val/long/reward,mode:min}"
    settings = *common, monitor, "exp_manager.early_stopping_callback_params.patience=3"
    run = train("run", *settings)
    scores = [row["val/long/reward"] for row in runs.metrics(run)]
    last_step = len(scores) - 1
    assert last_step == np.argmin(scores) + 3 < 12
    assert f"Stopped early at step {last_step}: val/long/reward" in read_status(run).message
    assert not (run / "pending").exists()

    with pytest.raises(runs.Killed):
        train("killed", *settings, on_step=runs.kill_after(last_step))
    assert main(["compare", str(run), str(train("killed", *settings))]) == 0
    before = runs.snapshot(run)
    assert runs.snapshot(train("run", *settings)) == before

    best = 1 + int(np.argmin(scores[1:]))
    assert main(["export", str(run), str(tmp_path / "best")]) == 0
    kept = run / f"checkpoints/step_{best:06d}/model"
    torch.testing.assert_close(runs.weights_of(tmp_path / "best"), runs.weights_of(kept), atol=0, rtol=0)
    shutil.rmtree(tmp_path / "best")
    assert main(["compare", str(train("run", *common, monitor)), str(train("whole", *common))]) == 0


@pytest.mark.parametrize(
    ("override", "message"),
    [
        ("exp_manager.checkpoint_callback_params.monitor=val/pass@4", "no such metric. Choose from .*val/pass@1"),
        ("exp_manager.checkpoint_callback_params.monitor=val/aime/reward", "no such metric"),
        ("exp_manager.checkpoint_callback_params.monitor=val/reward/typo", "no such metric"),
        ("exp_manager.checkpoint_callback_params.mode=min", "needs a metric"),
        ("model.ppo.validation.sets.aime.samples_per_prompt=2", "sets.aime: there is no such set"),
        ("model.ppo.validation.sets.aime.sampling_params.temp=2", "sampling_params.temp: there is no such key"),
        ("model.ppo.validation.sampling_params.temperature=0", "use_greedy=true"),
        ("model.ppo.validation.pass_at=[8]", "Raise samples_per_prompt=1"),
    ],
)
def test_a_mistake_is_refused_before_step_1(train, tmp_path, override, message):
    with pytest.raises(UserError, match=message):
        train("run", override)
    assert not (tmp_path / "run/rollouts").exists()


def test_each_source_of_a_mixture_has_its_share_and_its_metrics(train, tmp_path, two_sets):
    mixture = f"{{short:{{path:{tmp_path}/short.jsonl,weight:3}},long:{{path:{tmp_path}/long.jsonl,weight:2}}}}"
    folder = train("run", f"model.data.data_prefix.train={mixture}", "model.ppo.num_rollout_samples=5")
    for row in runs.metrics(folder)[1:]:
        assert (row["rollout/short/share"], row["rollout/long/share"]) == (0.6, 0.4)
        rewards = [own["reward"] for own in runs.dump(folder, row["step"]) if own["source"] == "long"]
        assert row["rollout/long/reward"] == pytest.approx(np.mean(rewards))
    with pytest.raises(UserError, match="prompts or samples .* changed"):
        train(
            "run",
            f"model.data.data_prefix.train={mixture.replace('weight:3', 'weight:1')}",
            "model.ppo.num_rollout_samples=5",
        )
