"""Patterns, data sets of the `datasets` library, and mixtures."""

import json
from collections import Counter

import pytest
from hypothesis import given
from hypothesis import strategies as st

from aligner.check.inspection import inspect_roles
from aligner.config.actor import ActorConfig
from aligner.config.load import load_config
from aligner.config.required import quick_problems
from aligner.config.run import RunConfig
from aligner.data.order import MixturePart, PromptOrder, prompts_per_epoch
from aligner.errors import UserError, raise_problems
from tests.support import tiny
from tests.support.processes import aligner

TEXTS = ["a bad deed", "a big egg", "a faded bag", "be", "dig"]
RECORDS = [{"text": text, "answer": i} for i, text in enumerate(TEXTS)]


@pytest.fixture
def read(models, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)

    def read(train, validation="null"):
        model = f"pretrained_checkpoint.restore_from_path={models.policy}", "model.ppo.length_params.max_length=4"
        data = f"model.data.data_prefix={{train:{train},validation:{validation}}}"
        config = load_config(ActorConfig, [*model, data])
        raise_problems(quick_problems(config))
        inspection = inspect_roles({"actor": config})
        raise_problems(inspection.problems)
        return inspection.data

    return read


@pytest.fixture
def datasets(tmp_path, monkeypatch):
    library = pytest.importorskip("datasets")
    monkeypatch.setattr(library.config, "HF_DATASETS_CACHE", tmp_path / "cache")
    return library


def test_a_pattern_gives_the_records_of_one_file(read, tmp_path):
    tiny.write_prompts(tmp_path / "whole.jsonl", RECORDS)
    (tmp_path / "shards").mkdir()
    tiny.write_prompts(tmp_path / "shards/train-1.jsonl", RECORDS[2:])
    tiny.write_prompts(tmp_path / "shards/train-0.jsonl", RECORDS[:2])
    tiny.write_prompts(tmp_path / "shards/test-0.jsonl", ["cab"])
    assert read("shards/train-*.jsonl").digests() == read("whole.jsonl").digests()
    named = read("{all:'**/train-*'}")
    assert [(prompt.record.dataset, prompt.record.index) for prompt in named.train] == [("all", i) for i in range(5)]


@pytest.mark.parametrize("pattern", ["shards/**", "shards/**/*", "shards/*", "shards/**/**/*.jsonl"])
def test_a_pattern_that_matches_a_folder_and_its_files_reads_each_once(read, tmp_path, pattern):
    (tmp_path / "shards/later").mkdir(parents=True)
    tiny.write_prompts(tmp_path / "shards/first.jsonl", RECORDS[:2])
    tiny.write_prompts(tmp_path / "shards/later/second.jsonl", RECORDS[2:])
    assert [prompt.text for prompt in read(f"'{pattern}'").train] == TEXTS


def test_a_saved_data_set_gives_the_records_of_its_split(read, datasets, tmp_path):
    tiny.write_prompts(tmp_path / "whole.jsonl", RECORDS)
    table = datasets.Dataset.from_list(RECORDS)
    table.save_to_disk("table", num_shards=2)
    datasets.DatasetDict(train=table, test=table.select([4, 3]), extra=table.select([1])).save_to_disk("splits")
    assert read("table").digests() == read("whole.jsonl").digests()
    both = read("splits", "splits")
    assert [prompt.text for prompt in both.train] == TEXTS and [p.text for p in both.validation] == ["dig", "be"]
    assert [prompt.text for prompt in read("{path:splits,split:extra}").train] == ["a big egg"]
    with pytest.raises(UserError, match="its splits are train, test, extra"):
        read("{path:splits,split:dev}")


def test_a_data_sets_repository_is_read_by_name_and_split(read, datasets, tmp_path):
    """`load_dataset` reads a folder as it does a repository on the Hub."""
    folder = tmp_path / "repository"
    (folder / "main").mkdir(parents=True)
    datasets.Dataset.from_list(RECORDS).to_parquet(folder / "main/train-0.parquet")
    datasets.Dataset.from_list(RECORDS[:1]).to_parquet(folder / "main/test-0.parquet")
    files = [{"split": split, "path": f"main/{split}-*"} for split in ("train", "test")]
    configs = [{"config_name": name, "data_files": files} for name in ("main", "other")]
    (folder / "README.md").write_text(f"---\nconfigs: {json.dumps(configs)}\n---\n")
    data = read("{path:repository,name:main,split:'train[1:3]'}", "{gsm:{path:repository,name:main}}")
    assert [prompt.text for prompt in data.train] == TEXTS[1:3]
    assert [prompt.text for prompt in data.validation_sets["gsm"]] == TEXTS[:1]
    assert data.train[0].record.place == "repository/main/train[1:3] row 1"
    with pytest.raises(UserError, match="'main', 'other'"):
        read("{path:repository,split:train}")


@pytest.mark.usefixtures("datasets")
def test_a_name_that_the_hub_does_not_give_is_a_clear_error(models, tmp_path):
    overrides = [f"pretrained_checkpoint.restore_from_path={models.policy}", "model.data.data_prefix.train=owner/name"]
    result = aligner("train-actor", *overrides, cwd=tmp_path, env={"HF_HUB_OFFLINE": "1"})
    assert result.returncode == 2 and "Traceback" not in result.stderr
    assert "train=owner/name: there is no such file or folder, and on the Hub it cannot be loaded" in result.stderr


@pytest.mark.parametrize(
    ("train", "message"),
    [
        ("none-*.jsonl", "none-\\*.jsonl matches no file"),
        ("owner/train.jsonl", "does not exist"),
        ("{a:{path:a.jsonl,weight:2},b:a.jsonl}", "train.b has no weight, and train.a has one"),
        ("{a:{path:a.jsonl,weight:0}}", "train.a.weight=0: expected a number above 0"),
        ("{a:{path:a.jsonl,wieght:2}}", "train.a.wieght: there is no such key"),
        ("{name:main,split:train}", "train.path is not set"),
        ("{rewards:a.jsonl}", 'do not start with "reward"'),
        ("{path:a.jsonl,split:train}", "is a file, which has no split"),
        ("{a:a.jsonl,b:empty.jsonl}", "empty.jsonl: no prompt to use"),
        ("images.jsonl", "images.jsonl line 2: this record has 'images', and aligner trains on text only"),
    ],
)
def test_a_mistake_in_the_sources_is_named(read, tmp_path, train, message):
    tiny.write_prompts(tmp_path / "a.jsonl", RECORDS)
    tiny.write_prompts(tmp_path / "empty.jsonl", [])
    tiny.write_prompts(
        tmp_path / "images.jsonl", [{"text": "a", "images": []}, {"text": "a", "images": [{"bytes": "x"}]}]
    )
    with pytest.raises(UserError, match=message):
        read(train)


@pytest.mark.parametrize("override", ["validation={a:a.jsonl}", "validation.a=a.jsonl"])
def test_names_take_the_place_of_a_tasks_list_and_the_reverse(override):
    def validation(*overrides):
        config = load_config(RunConfig, [f"actor.model.data.data_prefix.{own}" for own in overrides], "sentiment")
        return config.actor.model.data.data_prefix.validation

    assert validation(override) == {"a": "a.jsonl"}
    assert validation(override, "validation.b=b.jsonl") == {"a": "a.jsonl", "b": "b.jsonl"}
    assert validation(override, "validation=[c.jsonl]") == ["c.jsonl"]


@given(st.lists(st.tuples(st.integers(1, 40), st.floats(0.01, 10)), min_size=1, max_size=4), st.integers(1, 3))
def test_a_mixture_keeps_its_shares_in_every_stretch_and_repeats_no_prompt_early(parts, group_size):
    starts = [sum(size for size, _ in parts[:i]) for i in range(len(parts) + 1)]
    mixture = [MixturePart(range(starts[i], starts[i + 1]), weight) for i, (_, weight) in enumerate(parts)]
    total = starts[-1]
    order = PromptOrder(total, group_size, 1, mixture)
    drawn = [order[i * group_size] for i in range(3 * total)]
    assert drawn[::-1] == [order[i * group_size + group_size - 1] for i in reversed(range(3 * total))]
    for part, count in zip(mixture, prompts_per_epoch(mixture), strict=True):
        assert abs(count - total * part.weight / sum(weight for _, weight in parts)) < len(parts)
        for end in range(1, len(drawn)):
            own = Counter(index for index in drawn[:end] if index in part.indices)
            assert abs(own.total() - end * count / total) <= len(parts) / 2
            assert max(own[i] for i in part.indices) - min(own[i] for i in part.indices) <= 1
