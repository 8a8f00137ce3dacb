"""`aligner.train`, `evaluate`, `sweep` and `open_run`, and the example notebook."""

import json
import signal
import sys

import pyarrow as pa
import pytest
from hydra import initialize_config_dir
from hydra.core.global_hydra import GlobalHydra

import aligner
from aligner.data.readers import read_records
from aligner.launch.python_inputs import PromptList, as_setting
from tests.support import runs
from tests.support.processes import ROOT, Child, wait_until

NOTEBOOK = ROOT / "examples/notebooks/sweep.ipynb"
RECORDS = [{"text": "a bad deed", "letter": "e"}, {"text": "a big egg", "letter": "g"}, {"text": "be", "letter": "a"}]
SCRIPT = """
import signal, sys
import aligner, psutil

def letters(prompts, responses, rows):
    return [response.count("e") for response in responses]

try:
    aligner.train(sys.argv[1:], reward=letters, data=["a bad deed", "a big egg"])
except KeyboardInterrupt as interrupt:
    print("interrupted:", interrupt, psutil.Process().children(), signal.getsignal(signal.SIGINT).__name__)
"""


def settings(models, run_dir):
    return {
        "run_dir": run_dir,
        "recipe": "grpo",
        "actor.pretrained_checkpoint.restore_from_path": models.policy,
        "actor.trainer.ppo": {"max_steps": 2, "max_epochs": 9999},
        "actor.model.ppo": {"num_rollout_samples": 8, "length_params": {"max_length": 8}},
        "actor.model.optim.lr": 0.01,
    }


def test_a_run_with_a_function_and_a_table_and_its_evaluation(models, tmp_path, capsys):
    bonus = 0.5

    def letters(completions, letter, **kwargs):
        return [text.count(own) + bonus for text, own in zip(completions, letter, strict=True)]

    inputs = {"reward": letters, "validation": {"own": RECORDS}}
    with initialize_config_dir(str(tmp_path), version_base="1.3"):
        run = aligner.train(settings(models, tmp_path / "run"), data=pa.Table.from_pylist(RECORDS), **inputs)
        assert GlobalHydra.instance().is_initialized()
    assert "step 2/2" in capsys.readouterr().out and signal.getsignal(signal.SIGINT) is signal.default_int_handler
    assert run.metrics == runs.metrics(tmp_path / "run/actor") == aligner.open_run(tmp_path / "run").metrics
    assert run.state == "finished" and run.model == tmp_path / "run/actor/model" and "val/own/reward" in run.metrics[0]
    for row in run.rollouts(2).to_pylist():
        assert row["reward"] == row["response"].count(RECORDS[row["row"]]["letter"]) + 0.5
    with pytest.raises(aligner.UserError, match="no dump of step 3"):
        run.rollouts(3)

    evaluation = aligner.evaluate(settings(models, tmp_path / "eval"), model=run.model, **inputs)
    columns = ["tokens", "reward"]
    assert evaluation.rollouts(0).select(columns).equals(run.rollouts(2, validation=True).select(columns))
    assert evaluation.model == run.model


def test_an_interrupt_saves_ends_every_process_and_the_same_script_resumes(models, tmp_path):
    overrides = [f"{key}={value}" for key, value in settings(models, tmp_path / "run").items() if "{" not in str(value)]
    overrides += [
        "actor.model.ppo={num_rollout_samples:8,length_params:{max_length:8}}",
        "actor.trainer.ppo.max_epochs=9999",
    ]
    with Child([sys.executable, "-c", SCRIPT, *overrides], tmp_path / "first.log") as child:
        wait_until(lambda: "step 2/" in child.output or child.process.poll() is not None)
        assert aligner.open_run(tmp_path / "run").state == "running"
        child.process.send_signal(signal.SIGINT)
        assert child.wait() == 0 and not child.family(), child.output
    assert "interrupted: Paused by Ctrl-C" in child.output and "[] default_int_handler" in child.output
    run = aligner.open_run(tmp_path / "run")
    assert run.state == "paused" and run.model is None

    last_step = run.metrics[-1]["step"] + 1
    command = [sys.executable, "-c", SCRIPT, *overrides, f"actor.trainer.ppo.max_steps={last_step}"]
    with Child(command, tmp_path / "second.log") as child:
        assert child.wait() == 0 and "Resuming" in child.output, child.output
    assert run.state == "finished" and run.metrics[-1]["step"] == last_step


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"overrides": ["actor.model.sede=1"]}, "Did you mean actor.model.seed"),
        ({"overrides": {"actor.model.seed": object()}}, "actor.model.seed: its type, object, cannot be a setting"),
        ({"overrides": [3]}, "neither a text"),
        ({"data": [{"text": "a"}, {"text": {1}}]}, r"train\[1\]: a set cannot be stored"),
        ({"data": {"prompt": ["a", "b"], "answer": ["c", "d"]}}, "prompt, answer look like the columns"),
        ({"validation": {"own": ["a.jsonl", "b.csv.gz"]}}, "validation.own: .* 'a.jsonl' looks like a file"),
        ({"reward": [lambda p, r, w: 0, lambda p, r, w: 1]}, "the same name"),
        ({"config_name": "sentiment", "data": "missing.jsonl"}, "missing.jsonl does not exist"),
    ],
)
def test_a_mistake_raises(tmp_path, monkeypatch, arguments, message):
    monkeypatch.chdir(tmp_path)
    with pytest.raises(aligner.UserError, match=message):
        aligner.train(**arguments)


def test_every_kind_of_table_gives_its_own_rows(tmp_path):
    datasets = pytest.importorskip("datasets")
    selected = datasets.Dataset.from_list([RECORDS[2], {"text": "left out"}, *RECORDS[:2]]).select([2, 3, 0])
    table = pa.Table.from_pylist(RECORDS)
    for data in (RECORDS, PromptList(RECORDS), table, table.to_pandas(), selected):
        path = as_setting("actor.model.data.data_prefix.train", data, tmp_path)
        assert [record.fields for record in read_records(tmp_path / path)] == RECORDS
        assert as_setting("actor.model.data.data_prefix.train", data, tmp_path) == path
    with pytest.raises(aligner.UserError, match="has the splits train, test"):
        as_setting("actor.model.data.data_prefix.train", datasets.DatasetDict(train=selected, test=selected), tmp_path)


@pytest.mark.parametrize("model", ["tiny", pytest.param("its own", marks=pytest.mark.full)])
def test_the_notebook_trains_sweeps_and_plots(models, tmp_path, model):
    nbclient = pytest.importorskip("nbclient")
    nbformat = pytest.importorskip("nbformat")
    notebook = nbformat.read(NOTEBOOK, as_version=4)
    if model == "tiny":
        (parameters,) = [cell for cell in notebook.cells if "parameters" in cell.metadata.get("tags", ())]
        parameters.source += (
            f"\nMODEL = {str(models.policy)!r}\nSTEPS = 2\nPROMPTS = ['a bad deed', 'be', 'a', 'dig'] * 6"
        )
    nbclient.NotebookClient(notebook, timeout=900, resources={"metadata": {"path": str(tmp_path)}}).execute()

    outputs = [output for cell in notebook.cells for output in cell.get("outputs", ())]
    assert sum("image/png" in output.get("data", ()) for output in outputs) == 1
    text = "".join(output.get("text", "") for output in outputs)
    assert "step 2/" in text and "\x1b" not in text
    swept = [aligner.open_run(path) for path in sorted(tmp_path.glob("runs/notebook/sweep/lr=*"))]
    assert [run.state for run in swept] == ["finished"] * 2
    assert len({run.config["model"]["optim"]["lr"] for run in swept}) == 2
    if model == "its own":
        rewards = [
            row["val/reward"]
            for row in aligner.open_run(tmp_path / "runs/notebook/first").metrics
            if "val/reward" in row
        ]
        print(text)
        assert rewards[-1] > rewards[0]


def test_the_notebook_is_stored_without_outputs():
    assert not any(cell.get("outputs") for cell in json.loads(NOTEBOOK.read_text())["cells"])
