"""The ways in which writers keep messages, tools and pairs, and the prompt that each gives."""

import csv
import json
from pathlib import Path

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from aligner.data.columns import ColumnFinder
from aligner.data.preferences import read_pairs
from aligner.data.prompt_dataset import load_prompts
from aligner.data.prompts import PromptEncoder
from aligner.data.record import Record
from aligner.errors import UserError
from aligner.models.messages import with_response
from aligner.models.tokenizer import Tokenizer
from tests.support import chat, tiny
from tests.support.chat import assistant, user

TOOLS = [chat.tool("depth", "place")]
BARE_TOOLS = [TOOLS[0]["function"]]
CALL = chat.call("depth", place="lake")
FUNCTION = CALL["function"]
CALL_WITH_TEXT = {"id": "c1", "type": "function", "function": {"name": "depth", "arguments": '{"place":"lake"}'}}
RESULT = {"role": "tool", "content": "3"}
DEFINITIONS = "T" + json.dumps(TOOLS)
TOOL_PROMPT = f"[user]q;[assistant]C{json.dumps(FUNCTION)};[tool]3;[assistant]"


def encoder(template=chat.TEMPLATE, context=2000, **settings):
    finder = ColumnFinder(has_template=template is not None, **settings)
    return PromptEncoder(Tokenizer(chat.tokenizer(template)), None, context, max_new_tokens=8, finder=finder)


def prompt(fields, **settings):
    return encoder(**settings).tokenize([Record.of(Path("a.jsonl"), 1, fields)])[0]


def calling(**fields):
    return [user("q"), {"role": "assistant", **fields}, RESULT]


def sharegpt(call):
    turns = [("human", "q"), ("function_call", call), ("observation", "3"), ("gpt", "a")]
    return [{"from": role, "value": value} for role, value in turns]


@pytest.mark.parametrize(
    "fields",
    [
        {"conversations": sharegpt(json.dumps(FUNCTION)), "tools": json.dumps(BARE_TOOLS)},
        {"conversations": sharegpt(json.dumps([FUNCTION])), " Tools ": BARE_TOOLS},
        {"conversations": sharegpt(f"<tool_call>\n{json.dumps(FUNCTION)}\n</tool_call>"), "tools": TOOLS},
        {"prompt": calling(content=None, tool_calls=[CALL]), "tools": TOOLS},
        {"prompt": calling(tool_calls=[CALL_WITH_TEXT]), "tools": [json.dumps(TOOLS[0])]},
        {"prompt": calling(content="", tool_calls=json.dumps([FUNCTION])), "tools": repr(TOOLS)},
        {"messages": calling(content=None, function_call=CALL_WITH_TEXT["function"]), "functions": TOOLS},
        {"messages": json.dumps(calling(tool_calls=[CALL])), "chat_template_kwargs": {"tools": TOOLS}},
        {"messages": [json.dumps(message) for message in calling(tool_calls=[CALL])], "tools": TOOLS[0]},
        {"messages": [*calling(tool_calls=[CALL])[:2], {"role": "function", "content": 3}], "tools": TOOLS},
    ],
)
def test_definitions_calls_and_results_all_reach_the_prompt(fields, caplog):
    assert prompt(fields).text == DEFINITIONS + TOOL_PROMPT
    assert not caplog.text


@pytest.mark.parametrize(
    ("fields", "expected"),
    [
        ({"messages": [{"Role": " USER ", "Content": "q"}]}, "[user]q;"),
        ({"messages": [{"role": None, "content": None, "from": "Human", "value": "q"}]}, "[user]q;"),
        ({"messages": [user([{"type": "input_text", "text": "q"}, {"text": "r", "image": None}, "s"])]}, "[user]qrs;"),
        ({"messages": json.dumps([{"name": "Ann"} | user("q")])}, "[user]q;"),
        ({"messages": [user("q") | {"tool_calls": []}], "tools": "", "chat_template_kwargs": None}, "[user]q;"),
        ({"prompt": user("q"), "SYSTEM ": "s", "tools": "[]"}, "[system]s;[user]q;"),
        ({"prompt": [{"role": "Developer", "content": "s"}, user("q")]}, "[developer]s;[user]q;"),
        ({"question": "r", "History": [user("q"), assistant("a")]}, "[user]q;[assistant]a;[user]r;"),
        ({"question": "r", "history": "[('q', 'a')]"}, "[user]q;[assistant]a;[user]r;"),
        ({"instruction": "", "input": "x"}, "[user]x;"),
        ({" Instruction": "Double it.", "INPUT": 21}, "[user]Double it.\n\n21;"),
        ({"\ufeffQuestion\u00a0": "q", "tools": BARE_TOOLS}, DEFINITIONS + "[user]q;"),
        ({"prompt": [user("q")], "tools": BARE_TOOLS}, f"T{json.dumps(BARE_TOOLS)}[user]q;"),
    ],
)
def test_a_conversation_is_read_however_it_is_spelled(fields, expected, caplog):
    assert prompt(fields).text == expected + "[assistant]"
    assert not caplog.text


def test_reasoning_stays_with_its_message():
    parts = [{"type": "thinking", "thinking": "hm"}, {"type": "text", "text": "a"}]
    for message in (assistant(parts), assistant("a") | {"reasoning_content": "hm"}):
        messages = prompt({"prompt": [user("q"), message, user("r")]}).messages
        assert messages[1] == assistant("a") | {"reasoning_content": "hm"}
    thought = "<think>\nhm\n</think>\n\n"
    messages = prompt({"conversations": sharegpt(thought + json.dumps(FUNCTION))}).messages
    assert messages[1] == assistant(thought) | {"tool_calls": [CALL]}


def test_parquet_and_csv_give_the_prompts_of_json(tmp_path):
    """Parquet gives each struct the fields of all the others, as nulls."""
    other_call = chat.call("height", hill="alp")
    rows = [
        {"prompt": calling(tool_calls=[CALL]), "tools": TOOLS, "chat_template_kwargs": {"mood": "sad"}},
        {
            "prompt": calling(content="x", tool_calls=[other_call]),
            "tools": [chat.tool("height", "hill")],
            "chat_template_kwargs": {"effort": "low"},
        },
    ]
    pq.write_table(pa.Table.from_pylist(rows), tmp_path / "a.parquet")
    assert pq.read_table(tmp_path / "a.parquet").to_pylist() != rows
    with (tmp_path / "a.csv").open("w", newline="") as file:
        writer = csv.DictWriter(file, list(rows[0]))
        writer.writeheader()
        writer.writerows(rows)
    paths = [tiny.write_prompts(tmp_path / "a.jsonl", rows), tmp_path / "a.parquet", tmp_path / "a.csv"]
    texts = [loaded.text for loaded in load_prompts(paths, encoder(default_arguments={"mood": "calm"}))]
    assert texts[0] == DEFINITIONS + TOOL_PROMPT + "(sad)" and texts[1].endswith("(calm)")
    assert texts == texts[:2] * 3


def test_a_null_that_json_holds_is_kept():
    tool = {"name": "f", "parameters": {"properties": {"x": {"default": None}}}}
    text = prompt({"prompt": calling(tool_calls=[chat.call("f", x=None)]), "tools": [tool]}).text
    assert '{"default": null}' in text and '{"x": null}' in text


def test_an_opening_in_the_prompt_column_is_continued(caplog):
    opened = prompt({"Prompt": [user("q"), assistant("It is")], "answer": "3"})
    assert opened.text == "[user]q;[assistant]It is"
    assert with_response(opened.messages, " 3.") == [user("q"), assistant("It is 3.")]
    assert not caplog.text


@pytest.mark.parametrize(
    ("fields", "template", "warning"),
    [
        ({"messages": [user("q"), assistant("a")]}, chat.TEMPLATE, "the assistant's final message is cut"),
        ({"prompt": calling(tool_calls=[CALL])[:2]}, chat.TEMPLATE, "the assistant's final message is cut"),
        ({"prompt": "q", "tools": TOOLS}, chat.TEMPLATE, "no model sees 'tools'"),
        ({"question": "q", "chat_template_kwargs": {"a": 1}}, None, "no model sees 'chat_template_kwargs'"),
        ({"question": "q", "tools": ["hammer"]}, chat.TEMPLATE, "no model sees 'tools'"),
        ({"messages": [user("q")], "history": [["q", "a"]]}, chat.TEMPLATE, "no model sees 'history'"),
        ({"question": "q", "tools": TOOLS}, tiny.TEMPLATE, "the chat template leaves out the definitions in 'tools'"),
        ({"question": "q", "chat_template_kwargs": {"mode": 1}}, chat.TEMPLATE, "leaves out the argument 'mode'"),
        ({"question": "q", "system": "s"}, "{{ messages[-1].content }}", "leaves out messages with the role 'system'"),
        ({"prompt": calling(tool_calls=[CALL])}, chat.TEMPLATE.replace("c.function", "1"), "leaves out the tool calls"),
    ],
)
def test_what_does_not_reach_the_prompt_is_named_once(tmp_path, caplog, fields, template, warning):
    load_prompts([tiny.write_prompts(tmp_path / "a.jsonl", [fields] * 3)], encoder(template))[:]
    (message,) = caplog.messages
    assert "a.jsonl line 1: " in message and warning in message


def test_an_unused_column_is_named_in_the_first_row_that_fills_it(tmp_path, caplog):
    rows = [{"prompt": "q", "system": ""}, {"prompt": "q", "system": "s"}]
    load_prompts([tiny.write_prompts(tmp_path / "a.jsonl", rows)], encoder())
    assert "line 2: no model sees 'system'" in caplog.text


@pytest.mark.parametrize(
    ("fields", "message"),
    [
        ({"question": "q", "tools": '[{"name": "f"'}, '"tools" looks like the definitions of tools, but'),
        ({"question": "q", "chat_template_kwargs": "off"}, "is not an object"),
        ({"question": "q", "chat_template_kwargs": {"chat_template": "x"}}, "sets 'chat_template', which cannot"),
        ({"conversations": sharegpt("depth(lake)")}, "has a tool call that cannot be read"),
        ({"messages": [user([{"type": "image"}])]}, r"a part that is not text \(image\)"),
        ({"messages": [user("q"), assistant(None), user("r")]}, "in message 2"),
        ({"prompt": [assistant("a")]}, "holds only answers"),
        ({"chosen": "good", "rejected": "great"}, "share no prompt"),
    ],
)
def test_a_malformed_record_is_refused_by_line(fields, message):
    with pytest.raises(UserError, match=f"a.jsonl line 1: .*{message}"):
        prompt(fields)


def test_tools_count_towards_the_length_of_a_prompt_far_down_its_file(tmp_path, monkeypatch, caplog):
    monkeypatch.setattr("aligner.data.prompt_dataset._ALWAYS_TOKENIZED", 2)
    rows = [{"question": "q"}] * 3 + [{"question": "q", "tools": TOOLS}]
    assert len(load_prompts([tiny.write_prompts(tmp_path / "a.jsonl", rows)], encoder(context=100))) == 3
    assert "skipped 1 too long: line 4" in caplog.text


@pytest.mark.parametrize(
    ("start", "chosen", "rejected", "expected"),
    [
        ("The sky is ", "blue.", "green.", "The sky is"),
        ("The sky is ", "blue.", "black.", "The sky is"),
        ("The sky is", " blue.", ", I think, blue.", "The sky is"),
        ("Is it blue?\n", "Yes.", "No.", "Is it blue?\n"),
        ("Is it blue?", "Yes.", "No.", "Is it blue?"),
        ("天空是", "蓝色", "绿色", "天空是"),
        ("Human: q\r\n\r\nAssistant: It is ", "a", "b", "Human: q\r\n\r\nAssistant:"),
    ],
)
@pytest.mark.parametrize("blank_prompt", [{}, {"Prompt": ""}, {"prompt": None}])
def test_a_pair_without_a_prompt_gives_what_its_texts_share(start, chosen, rejected, expected, blank_prompt):
    assert prompt(blank_prompt | {" Chosen": start + chosen, "REJECTED ": start + rejected}).text == expected


WHOLE = {"chosen": [user("q"), assistant("a")], "rejected": [user("q"), assistant("b")]}
ANSWERED = ("[user]q;[assistant]a;", "[user]q;[assistant]b;")
CALLED = f"{DEFINITIONS}[user]q;[assistant]C{json.dumps(FUNCTION)};"


@pytest.mark.parametrize(
    ("fields", "expected"),
    [
        ({"prompt": "", "Chosen": "good", " rejected": "bad"}, ("good", "bad")),
        ({"prompt": None} | WHOLE, ANSWERED),
        ({"prompt": "q", "messages": WHOLE["chosen"]} | WHOLE, ANSWERED),
        ({"prompt": "2+2=", "chosen": 4, "rejected": 0}, ("2+2=4", "2+2=0")),
        (
            {"question": "q", "chosen": json.dumps(assistant("a")), "rejected": "{'from': 'gpt', 'value': 'b'}"},
            ANSWERED,
        ),
        (
            {"prompt": "q", "chosen": '{"from": "x", "value": "y"}', "rejected": "b"},
            ('q{"from": "x", "value": "y"}', "qb"),
        ),
        ({"prompt": [user("q"), assistant("")], "chosen": "a", "rejected": "b"}, ANSWERED),
        (WHOLE | {"chat_template_kwargs": {"mood": "sad"}}, tuple(text + "(sad)" for text in ANSWERED)),
        (
            {"conversations": sharegpt("")[:1], "tools": json.dumps(BARE_TOOLS), "rejected": "b"}
            | {"chosen": {"from": "function_call", "value": json.dumps(FUNCTION)}},
            (CALLED, DEFINITIONS + ANSWERED[1]),
        ),
    ],
)
def test_a_pair_is_read_however_it_is_spelled(tmp_path, fields, expected):
    path = tiny.write_prompts(tmp_path / "a.jsonl", [fields])
    (pair,) = read_pairs([path], ColumnFinder(), Tokenizer(chat.tokenizer()))
    assert pair.texts == expected


def test_a_pair_that_lost_its_prompt_is_named(tmp_path, caplog):
    pair = {"chosen": "a", "rejected": "b"}
    path = tiny.write_prompts(tmp_path / "a.jsonl", [pair | {"prompt": "q"}, pair])
    assert len(list(read_pairs([path], ColumnFinder(), Tokenizer(chat.tokenizer())))) == 2
    assert "line 2: this pair has no prompt" in caplog.text


@pytest.mark.parametrize("value", [{" TOPIC": "q"}, '{"Topic": "q"}'])
def test_a_nested_prompt_key_matches_in_any_case(value):
    assert prompt({"More ": value}, prompt_key="more.topic", as_chat=False).text == "q"


@pytest.mark.parametrize("missing", [float("nan"), "null"], ids=["pandas", "JSON as text"])
def test_a_missing_value_in_an_optional_field_is_neither_refused_nor_warned_of(missing, caplog):
    optional = dict.fromkeys(("tools", "chat_template_kwargs", "history", "context"), missing)
    assert prompt({"question": "q"} | optional).text == "[user]q;[assistant]"
    messages = [user("q"), assistant("a") | {"tool_calls": missing}, user("r")]
    assert prompt({"messages": messages}).text == "[user]q;[assistant]a;[user]r;[assistant]"
    assert not caplog.text
