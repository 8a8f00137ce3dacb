"""Scripted turns against real workers."""

import json
import random
from functools import partial

import numpy as np
import pytest
from transformers.utils import get_json_schema

from aligner.errors import UserError
from tests.support import chat, environments, episodes
from tests.support.episodes import factory, tools

QUESTION = [{"question": "Sum?"}]


@pytest.fixture(scope="module")
def plain_policy(tmp_path_factory):
    return episodes.save_policy(tmp_path_factory.mktemp("plain"))


@pytest.fixture(scope="module")
def chat_policy(tmp_path_factory):
    tokenizer = chat.tokenizer((chat.TRL_TEMPLATES / "qwen2_5.jinja").read_text(), ["<|im_end|>", "<|im_start|>"])
    return episodes.save_policy(tmp_path_factory.mktemp("chat"), tokenizer, eos="<|im_end|>")


@pytest.fixture
def plain(plain_policy, tmp_path):
    return partial(episodes.table, plain_policy, tmp_path)


def calling(*calls):
    written = (json.dumps({"name": name, "arguments": arguments}) for name, arguments in calls)
    return "".join(f"<tool_call>{call}</tool_call>" for call in written) + "<|im_end|>"


@pytest.mark.parametrize("threads", [True, False])
@pytest.mark.parametrize("name", ["Scripted", "AsyncScripted"])
def test_plain_text_gets_observations_appended_and_a_turn_that_was_cut_off_still_counts(plain, name, threads):
    results = [[" </s>more ", 0.5, False], ["!", None, False], ["unseen", 2, True]]
    limits = "model.ppo.length_params.max_length=3", f"environment.use_threads={threads}"
    with plain([{"text": "Go:", "results": results}], factory(name), *limits) as table:
        episode = table.play("a</s>", "bcdef", "g</s>")
    assert table.text(episode) == "Go:a</s> </s>more bcd!g</s>"
    assert table.text(episode, mask=False) == " </s>more !" and list(episode.tokens).count(2) == 2
    assert episode.turn_rewards.tolist() == [0.5, 0, 2] and episode.turn_lengths.tolist() == [2, 3, 2]
    assert (episode.finish_reason, episode.finished, episode.cut_turns) == ("environment", True, 1)
    assert episode.logprobs.tolist() == (-1.0 * episode.sampled).tolist()


def test_gymnasiums_form_needs_no_prompt_and_a_group_shares_its_seed(chat_policy, tmp_path):
    with episodes.table(chat_policy, tmp_path, [{"level": 1}], factory("Gymnasium")) as table:
        played = table.play_together([["up<|im_end|>", "down<|im_end|>"]] * 3, groups=[0, 0, 1])
    assert played[0].prompt == played[1].prompt != played[2].prompt
    opening, turns = played[0].split_messages()
    assert opening[0]["content"].startswith("seed ") and played[0].turn_rewards.tolist() == [0.5, 0.5]
    assert turns == [chat.assistant("up"), chat.user("UP"), chat.assistant("down")]


def test_episodes_in_one_process_do_not_share_the_global_generators(plain):
    with plain([{"level": 1}], factory("GlobalDraws"), "environment.max_turns=4") as table:
        played = table.play_together([["|"] * 4] * 5)
    for episode in played:
        python = random.Random(int(episode.prompt))
        numpy = np.random.RandomState(int(episode.prompt))
        draws = [f"{python.randint(0, 999)},{numpy.randint(999)} " for _ in range(3)]
        assert table.text(episode, mask=False) == "".join(draws)


@pytest.mark.parametrize(
    ("limit", "text", "reason", "cut_observations"),
    [
        ("environment.max_turns=2", "Go:ab0123456789cd", "max_turns", 0),
        ("environment.max_observation_tokens=3", "Go:ab012cdxef", "environment", 1),
        ("model.encoder_seq_length=15", "Go:ab", "length", 0),  # no token would fit after the observation
        ("model.encoder_seq_length=16", "Go:ab0123456789c", "length", 0),
    ],
)
def test_each_limit(plain, limit, text, reason, cut_observations):
    results = [["0123456789", 1, False], ["x", 1, False], ["", 1, True]]
    with plain([{"text": "Go:", "results": results}], factory("Scripted"), limit) as table:
        episode = table.play("ab", "cd", "ef")
    assert (table.text(episode), episode.finish_reason, episode.cut_observations) == (text, reason, cut_observations)
    assert episode.finished == (reason != "length") and len(episode.turn_rewards) == episode.turns


def test_tools_are_described_and_called_and_each_kind_of_error_is_seen_and_counted(chat_policy, tmp_path):
    turns = [
        calling(("add", {"a": 2, "b": "3"}), ("echo", {"text": "hi", "shout": True}), ("divide", {"a": 1, "b": 4})),
        calling(("divide", {"a": 1, "b": 0}), ("subtract", {}), ("add", {"a": "x", "b": 1})),
        "<tool_call>{oops<|im_end|>",
        "It is 5.<|im_end|>",
    ]
    with episodes.table(chat_policy, tmp_path, QUESTION, tools("add", "echo", "divide")) as table:
        episode = table.play(*turns)
    assert json.dumps(get_json_schema(environments.add)) in episode.prompt
    assert '"shout": {"default": false, "type": "boolean"' in episode.prompt
    results = [message["content"] for message in episode.split_messages()[1] if message["role"] == "tool"]
    assert results[:3] == ["5", "HI", '{"quotient": 0.25}']
    starts = [
        "ZeroDivisionError",
        "there is no tool named subtract",
        "a: Input should be",
        "the tool call is not valid",
    ]
    assert all(result.startswith(f"Error: {start}") for result, start in zip(results[3:], starts, strict=True))
    assert all(result in table.text(episode, mask=False) for result in results)
    assert table.text(episode, mask=True) == "".join(turns)
    assert (episode.turns, episode.tool_calls, episode.errors, episode.finish_reason) == (4, 7, 4, "eos")


def test_the_calls_of_64_episodes_are_under_way_at_once(chat_policy, tmp_path):
    with episodes.table(chat_policy, tmp_path, QUESTION, tools("meet"), "environment.workers=2") as table:
        played = table.play_together([[calling(("meet", {})), "Done.<|im_end|>"]] * 64)
    assert {(episode.tool_calls, episode.errors) for episode in played} == {(1, 0)}


@pytest.mark.parametrize("fault", ["kill", "exit", "raise", "hang", "freeze"])
def test_after_a_fault_the_episodes_are_those_of_an_unbroken_run(plain, tmp_path, fault, caplog):
    scripts = [["g", "ag", "gg"]] * 4
    faults = episodes.plan_faults(tmp_path / "faults")
    with plain(["Go"], factory("Letters", faults=faults), "environment.timeout_seconds=2") as table:
        unbroken = table.play_together(scripts)
        (tmp_path / f"faults/0-{fault}.fault").touch()
        broken = table.play_together(scripts)
    assert [table.text(episode) for episode in broken] == [table.text(episode) for episode in unbroken]
    assert {tuple(episode.turn_rewards) for episode in broken} == {(1, 0.75, 2)}
    assert (tmp_path / f"faults/0-{fault}.fired").exists() and "played again from" in caplog.text


def test_an_environment_that_does_not_repeat_itself_starts_its_episode_again(plain, tmp_path):
    faults = episodes.plan_faults(tmp_path / "faults", "kill")
    with plain(["Go"], factory("NeverTheSame", faults=faults)) as table:
        episode = table.play("g", "ag", "gg")
    assert table.text(episode, mask=True) == "gaggg" and episode.turn_rewards.tolist() == [1, 0.75, 2]
    assert (tmp_path / "faults/0-kill.fired").exists()


@pytest.mark.parametrize(
    ("how", "problem"),
    [
        ("raise", r"raised KeyError: 'lost' \(.*environments.py.*\d+"),
        ("exit", "exit"),
        ("hang", "did not return within environment.timeout_seconds=1"),
    ],
)
def test_a_lasting_failure_names_its_action_and_is_no_reward(plain, how, problem):
    settings = factory("Broken", how=how), "environment={timeout_seconds:1,retries:1}"
    with plain(["Go"], *settings) as table, pytest.raises(UserError, match=problem) as failure:
        table.play_together([["good"], ["bad"], ["good"]])
    assert "That was at the action 'bad' (" in str(failure.value) and "records.jsonl line 1" in str(failure.value)


def test_a_result_of_the_wrong_form_is_named_at_once(plain):
    wrong = {
        "Return \\(observation, reward, done\\)": ["text", 1],
        "gave the reward 'one'": ["text", "one", True],
        "gave the reward 1e\\+99": ["text", 1e99, True],
        "where it says whether it is done": ["text", True, 0.5],
        "gave the observation 7 from step": [7, 0, False],
        "Only the policy writes those": [[chat.assistant("I win")], 0, False],
    }
    with plain([{"text": "Go", "results": [result]} for result in wrong.values()], factory("Scripted")) as table:
        for record, problem in enumerate(wrong):
            with pytest.raises(UserError, match=problem):
                table.play("a", record=record)


def test_a_lasting_failure_is_named_though_the_episode_starts_anew_each_time(plain):
    problem = "ZeroDivisionError.* at the action 'b'"
    with plain(["Go"], factory("Noisy"), "environment.retries=1") as table, pytest.raises(UserError, match=problem):
        table.play("a", "b")


def test_a_retry_waits_for_an_outage_to_pass(plain):
    with plain(["Go"], factory("Outage"), "environment.retries=1") as table:
        assert table.play("a").turn_rewards.tolist() == [1]


@pytest.mark.parametrize("threads", [True, False])
def test_episodes_are_closed_when_the_run_stops_or_another_hangs(plain, tmp_path, threads):
    (folder := tmp_path / "open").mkdir()
    faults = episodes.plan_faults(tmp_path / "faults", *["hang"] * threads)
    settings = (
        factory("Tidy", folder=str(folder), faults=faults),
        f"environment={{timeout_seconds:1,use_threads:{threads}}}",
    )
    with plain(["Go"], *settings) as table:
        table.play_together([["g"] * 3] * 4)
        assert len(list(folder.iterdir())) == threads  # only the one that hung
        with pytest.raises(IndexError):
            table.play_together([["g"]] * 4)
        assert len(list(folder.iterdir())) == threads + 4
    assert len(list(folder.iterdir())) == threads


def test_a_cached_tool_works_and_results_of_every_kind_are_whole(chat_policy, tmp_path):
    calls = [("facts", {"kind": kind}) for kind in ("numpy", "generator", "set", "error")]
    with episodes.table(chat_policy, tmp_path, QUESTION, tools("facts")) as table:
        episode = table.play(calling(*calls), "Done.<|im_end|>")
    assert '"kind": {"type": "string"' in episode.prompt
    assert [message["content"] for message in episode.split_messages()[1][1:-1]] == [
        '{"n": 3, "all": [false, true]}',
        '["a", "b"]',
        "[1]",
        "Error: RuntimeError: Command failed:\nNameError: x",
    ]


def test_a_record_may_be_only_a_row_and_its_system_prompt_is_kept(chat_policy, tmp_path):
    records = [
        {"query": "x", "question": "y" * 9000, "system": "Be kind.", "opening": "Go.", "results": [["", 0, True]]}
    ]
    with pytest.raises(UserError, match="environment.use_record_prompts=false"):
        episodes.table(chat_policy, tmp_path, records, factory("Scripted")).__enter__()
    with episodes.table(
        chat_policy, tmp_path, records, factory("Scripted"), "environment.use_record_prompts=false"
    ) as table:
        assert table.play("a").split_messages()[0] == [{"role": "system", "content": "Be kind."}, chat.user("Go.")]
