"""The examples of docs/verl-and-trl.md, as they are written there."""

import re
import runpy
import shlex
from pathlib import Path

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from aligner import api
from tests.support import runs, tiny
from tests.support.processes import aligner

PAGE = (Path(__file__).parents[2] / "docs/verl-and-trl.md").read_text()

REWARD_FILE = """
def compute_score(data_source, solution_str, ground_truth, extra_info=None):
    assert data_source == "letters"
    return {"score": solution_str.count(ground_truth) + extra_info["index"] / 8, "acc": ground_truth in solution_str}
"""


def code_block(language):
    (block,) = re.findall(rf"```{language}\n(.*?)```", PAGE, re.DOTALL)
    return block


def write_verl_file(path, letters):
    records = [
        {
            "data_source": "letters",
            "prompt": [{"role": "user", "content": tiny.PROMPTS[index]}],
            "ability": "spelling",
            "reward_model": {"style": "rule", "ground_truth": letter},
            "extra_info": {"split": path.stem, "index": index},
        }
        for index, letter in enumerate(letters)
    ]
    path.parent.mkdir(parents=True, exist_ok=True)
    pq.write_table(pa.Table.from_pylist(records), path)


def test_the_verl_command_trains_on_verls_files_with_a_reward_function_of_verls(tmp_path):
    letters = {"train.parquet": "abcdefgh", "test.parquet": "hgf"}
    for name, own in letters.items():
        write_verl_file(tmp_path / "data/gsm8k" / name, own)
    (tmp_path / "reward.py").write_text(REWARD_FILE)
    program, *arguments = shlex.split(code_block("bash").replace("\\\n", "").replace("$HOME", str(tmp_path)))
    smaller = [
        *code_block("text").split(),
        f"actor.pretrained_checkpoint.restore_from_path={tiny.save_model(tmp_path / 'tiny')}",
        "actor.model.encoder_seq_length=48",
        "actor.trainer.ppo.max_steps=2",
    ]
    result = aligner(*arguments, *smaller, cwd=tmp_path)
    assert program == "aligner" and result.returncode == 0, result.stdout + result.stderr

    actor = tmp_path / "runs/verl-gsm8k/actor"
    trained = runs.dump(actor, 1) + runs.dump(actor, 2)
    validated = runs.dump(actor, 2, "validation")
    assert [row["source"] for row in trained + validated] == ["train.parquet"] * 16 + ["test.parquet"] * 3
    for row in trained + validated:
        letter = letters[row["source"]][row["row"]]
        assert row["prompt"].endswith(f"h:{tiny.PROMPTS[row['row']]}.a:")
        assert row["reward"] == row["response"].count(letter) + row["row"] / 8
        assert dict(row["reward_parts"])["compute_score/acc"] == (letter in row["response"])
    assert any(row["reward"] >= 1 for row in trained)
    last = runs.metrics(actor)[-1]
    assert last["actor/grad_norm"] > 0 and last["actor/kl_loss"] > 0 and last["actor/lr"] == 1e-6


def test_the_trl_script_gives_trls_settings(tmp_path, monkeypatch):
    datasets = pytest.importorskip("datasets")
    split = datasets.Dataset.from_list([{"question": "What is 40 times 30?", "answer": "40 * 30\n#### 1,200"}])
    monkeypatch.setattr(datasets, "load_dataset", lambda *_: datasets.DatasetDict(train=split, test=split))

    class Launched(Exception):
        pass

    def stop_at_launch(config, launched_at):
        raise Launched(config)

    monkeypatch.setattr(api, "run", stop_at_launch)
    monkeypatch.chdir(tmp_path)
    Path("script.py").write_text(code_block("python"))
    with pytest.raises(Launched) as launch:
        runpy.run_path("script.py", run_name="__main__")

    (config,) = launch.value.args
    weights = {name: entry.get("weight", 1) for name, entry in config.reward.reward_functions.items()}
    assert weights == {"correct": 1, "has_marker": 0.2}
    trainer = config.actor.trainer.ppo
    assert (trainer.advantage_estimator, trainer.initial_policy_kl_penalty) == ("grpo", 0)
    assert trainer.train_on_unfinished
    ppo = config.actor.model.ppo
    assert (ppo.num_rollouts_per_prompt, ppo.num_rollout_samples, config.actor.model.global_batch_size) == (8, 64, 64)
    assert (ppo.loss_aggregation, ppo.kl_loss_coef, ppo.dual_clip) == ("token_mean", 0, None)
    optim = config.actor.model.optim
    assert (optim.lr, optim.weight_decay, list(optim.betas)) == (1e-6, 0, [0.9, 0.999])
    assert (optim.sched.name, optim.sched.warmup_steps, optim.sched.min_lr) == ("WarmupAnnealing", 0, 0)
