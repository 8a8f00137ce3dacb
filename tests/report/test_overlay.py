import json

import numpy as np

from aligner.cli import main
from tests.report.made_runs import healthy_rows, make_run, rollout

# For each run, the share of the first chart that has its colour at full strength.
COLOUR_SHARES = """
    const canvas = document.querySelector("canvas");
    const copy = new OffscreenCanvas(canvas.width, canvas.height).getContext("2d");
    copy.drawImage(canvas, 0, 0);
    const pixels = copy.getImageData(0, 0, canvas.width, canvas.height).data;
    return [...document.querySelectorAll("#legend path")].map((swatch) => {
      const colour = getComputedStyle(swatch).stroke.match(/\\d+/g);
      let count = 0;
      for (let i = 0; i < pixels.length; i += 4) {
        count += pixels[i + 3] > 150 && colour.every((part, j) => Math.abs(pixels[i + j] - part) < 4);
      }
      return count / (pixels.length / 4);
    })"""


def test_a_sweep_has_a_legend_that_tells_its_runs_apart_and_picks_out_or_hides_one(page, tmp_path):
    names = [f"lr={number}" for number in range(14)]
    rows = [[{"step": step, "rollout/reward": number} for step in (1, 2, 3)] for number in range(14)]
    page.show(*(make_run(tmp_path / name, run_rows) for name, run_rows in zip(names, rows, strict=True)))
    assert page.texts("#legend button") == names
    styles = page.run("""return [...document.querySelectorAll("#legend path")]
        .map((swatch) => getComputedStyle(swatch).stroke + getComputedStyle(swatch).strokeDasharray)""")
    assert len(set(styles)) == 14 and all(page.run(COLOUR_SHARES))
    page.point_at("Reward", 2)
    assert page.readout() == ("Step 2", {f"{name}, training": name.removeprefix("lr=") for name in names})

    entry = page.find("#legend button:nth-child(5)")
    page.mouse("mouseMoved", page.position(entry))
    assert np.flatnonzero(page.run(COLOUR_SHARES)).tolist() == [4]
    entry.click()
    page.point_at("Reward", 2)
    assert [share > 0 for share in page.run(COLOUR_SHARES)] == [number != 4 for number in range(14)]
    assert "lr=4, training" not in page.readout()[1]


def test_an_overlay_shows_the_settings_that_differ_but_no_addresses_or_secrets(page, tmp_path):
    folders = []
    for number, name in enumerate("abc"):
        record = {"settings": {"critic.model.optim.lr": number}, "inputs": {"train": "x" if number else "y"}}
        folder = make_run(tmp_path / name, healthy_rows(2), **record)
        config = {"model": {"optim": {"lr": number / 10}, "seed": 1}, "exp_manager": {"explicit_log_dir": name}}
        config["remote_critic_rm"] = {"critic": {"ip": name, "port": number}}
        (folder / "config.yaml").write_text(json.dumps(config))
        if name != "c":
            kwargs = {"api_key": f"key-{name}"} | ({"strict": True} if number else {})
            servers = {"reward": {"kwargs": kwargs, "inference": {"host": name}}, "generator": {"urls": [name]}}
            (folder / "servers.yaml").write_text(json.dumps(servers))
        folders.append(folder)
    page.show(*folders)
    assert {key: values for key, *values in page.table("#settings table")} == {
        "Setting": ["a", "b", "c"],
        "model.optim.lr": ["0.0", "0.1", "0.2"],
        "critic.model.optim.lr": ["0", "1", "2"],
        "reward.kwargs.api_key": ["hidden"] * 3,
        "reward.kwargs.strict": ["not set", "true", "not recorded"],
        "digest of train": ["y", "x", "x"],
    }


def test_without_an_output_file_an_overlay_leaves_each_runs_report_alone(page, tmp_path, monkeypatch):
    for name in ("one/run", "two/run"):
        make_run(tmp_path / name, healthy_rows(2))
        assert main(["report", str(tmp_path / name)]) == 0
    own = {path: path.read_bytes() for path in tmp_path.rglob("report.html")}
    monkeypatch.chdir(tmp_path / "one/run")
    assert main(["report", ".", "../../two/run"]) == 0
    assert len(own) == 2 and own == {path: path.read_bytes() for path in tmp_path.rglob("report.html")}
    page.path = tmp_path / "one/run/overlay.html"
    page.load()
    assert page.texts("#legend button") == ["one/run", "two/run"]


def make_evaluation(run_dir, reward):
    row = {"step": 0, "val/reward": reward, "val/reward_stderr": 0.0312, "val/pass@1": reward, "val/length": 5}
    row |= {"val/math/reward": 1, "val/math/pass@4": 0.75, "val/math/pass@4_stderr": 0.1, "val/code/reward": 0}
    empty = {"advantages": np.empty(0, np.float32), "ref_logprobs": np.empty(0, np.float32)}
    batch = [rollout(i, i, f"{source} {i}", source=source, row=i, **empty) for i, source in enumerate(["math", "code"])]
    return make_run(run_dir, [row], validations={0: batch}, settings={"trainer.ppo.validate_only": True})


def test_an_evaluation_shows_its_figures_for_each_set_and_its_responses(page, tmp_path):
    page.show(make_evaluation(tmp_path / "a", 0.5))
    assert page.table("#validation table") == [
        ["Run", "Set", "Reward", "pass@1", "pass@4", "Length"],
        ["a", "all sets", "0.5 ± 0.031", "0.5", "", "5"],
        ["a", "code", "0", "", "", ""],
        ["a", "math", "1", "", "0.75 ± 0.1", ""],
    ]
    assert page.table("#summary")[1][:2] == ["a", "Evaluation"] and page.text("#findings") == ""
    page.select("choice", "Responses: code")
    assert page.texts("#rollouts .response") == ["code 1</s>"] and "log-prob" in page.text("#scale")


def test_an_overlay_of_evaluations_compares_them_set_by_set(page, tmp_path):
    page.show(make_evaluation(tmp_path / "a", 0.5), make_evaluation(tmp_path / "b", 0.25))
    assert [row[:3] for row in page.table("#validation table")[1:5]] == [
        ["a", "all sets", "0.5 ± 0.031"],
        ["b", "all sets", "0.25 ± 0.031"],
        ["a", "code", "0"],
        ["b", "code", "0"],
    ]
