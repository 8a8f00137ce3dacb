"""Our prompts and pairs against apply_chat_template's, with every chat template in TRL's package."""

import json
from datetime import datetime
from pathlib import Path
from unittest import mock

import pytest

from aligner.data.columns import ColumnFinder
from aligner.data.preferences import read_pairs
from aligner.data.prompts import PromptEncoder
from aligner.data.record import Record
from aligner.errors import UserError
from aligner.models.tokenizer import Tokenizer
from tests.support import chat, tiny
from tests.support.chat import assistant, user

COMMON = ["smollm2", "qwen2_5", "qwen3", "llama3", "llama3_1", "llama3_2", "mistral_v2", "mistral_medium_3_5"]
IN_PARTS = ("idefics", "llava", "smolvlm")  # these read only content that is a list of parts
OTHERS = sorted({path.stem for path in chat.TRL_TEMPLATES.glob("*.jinja")} - set(COMMON))
NAMES = [*COMMON, *(pytest.param(name, marks=pytest.mark.full) for name in OTHERS)]
START = datetime(2024, 3, 1, 7, 5)

TOOLS = [chat.tool("depth_of", "place"), chat.tool("height_of", "hill")]
SYSTEM = {"role": "system", "content": "Be brief."}
CALL = chat.call("depth_of", place="Léman")
TOOL_TURNS = [
    user("How deep?"),
    {"role": "assistant", "content": "", "tool_calls": [{"id": "a1b2c3d4e"} | CALL]},
    {"role": "tool", "content": "310 metres", "tool_call_id": "a1b2c3d4e"},
]
RECORDS = [
    {"prompt": [user("Hello.")]},
    {"prompt": [SYSTEM, user("Hello."), assistant("Hi."), user("Again.")]},
    {"prompt": [user("Hello.")], "tools": TOOLS},
    {"prompt": [SYSTEM, *TOOL_TURNS], "tools": TOOLS},
    {"prompt": [TOOL_TURNS[0], TOOL_TURNS[1] | {"content": None}, TOOL_TURNS[2]], "tools": TOOLS},
    {"prompt": [user("Hello.")], "chat_template_kwargs": {"enable_thinking": False, "reasoning_effort": "low"}},
    {"prompt": [user("Hello."), assistant("Hi.") | {"reasoning_content": "Hm."}, user("Again.")]},
    {"prompt": [SYSTEM | {"role": "developer"}, user("Hello.")]},
    {"prompt": [user("Count."), assistant("One, two")]},
]


@pytest.fixture
def tokenizer(name):
    path = chat.TRL_TEMPLATES / f"{name}.jinja"
    assert path.is_file(), "Run `make install`, which unpacks TRL's chat templates."
    return Tokenizer(chat.tokenizer(path.read_text(encoding="utf-8")))


def expected_ids(tokenizer, name, messages, record, for_generation):
    """As TRL calls apply_chat_template, with the clock at START. None if the template refuses the conversation."""
    if name.startswith(IN_PARTS):
        messages = [m | {"content": [{"type": "text", "text": m["content"]}]} if m["content"] else m for m in messages]
    # transformers 5.27 drops null fields, and aligner does so under 5.17 too.
    messages = [{key: value for key, value in m.items() if value is not None} for m in messages]
    continues = for_generation and messages[-1]["role"] == "assistant"
    with mock.patch("transformers.utils.chat_template_utils.datetime", now=lambda: START):
        try:
            return tokenizer.hf.apply_chat_template(
                messages,
                tools=record.get("tools"),
                add_generation_prompt=for_generation and not continues,
                continue_final_message=continues,
                **record.get("chat_template_kwargs", {}),
            )["input_ids"]
        except Exception:
            return None


def finder():
    return ColumnFinder(default_arguments={"strftime_now": START.isoformat()})


def prompt_of(tokenizer, fields):
    encoder = PromptEncoder(tokenizer, add_bos=None, context_length=10**5, max_new_tokens=8, finder=finder())
    return encoder.tokenize([Record.of(Path("a.jsonl"), 1, fields)])[0]


@pytest.mark.parametrize("name", NAMES)
def test_prompts_equal_those_of_apply_chat_template(tokenizer, name):
    compared = 0
    for record in RECORDS:
        if expected := expected_ids(tokenizer, name, record["prompt"], record, for_generation=True):
            assert prompt_of(tokenizer, record).tokens.tolist() == expected, record
            compared += 1
    assert compared >= (5 if name in COMMON else 1)


@pytest.mark.parametrize("name", NAMES)
def test_pairs_equal_those_of_apply_chat_template(tokenizer, name, tmp_path):
    compared = 0
    for record in RECORDS:
        replies = {"chosen": [assistant("Deep.")], "rejected": [assistant("No.")]}
        expected = [expected_ids(tokenizer, name, record["prompt"] + r, record, False) for r in replies.values()]
        if all(expected):
            path = tiny.write_prompts(tmp_path / "a.jsonl", [record | replies])
            (pair,) = read_pairs([path], finder(), tokenizer)
            assert tokenizer.encode_samples(pair.texts, pair.templated) == expected, record
            compared += 1
    assert compared >= (5 if name in COMMON else 1)


SHAREGPT = {
    "tools": json.dumps([tool["function"] for tool in TOOLS]),
    "conversations": [
        {"from": "human", "value": "How deep?"},
        {"from": "function_call", "value": json.dumps(CALL["function"])},
        {"from": "observation", "value": "310 metres"},
        {"from": "gpt", "value": "Very."},
    ],
}


@pytest.mark.parametrize("name", ["qwen2_5", "qwen3", "llama3_1", "llama3_2", "mistral_medium_3_5"])
def test_sharegpt_tool_data_gives_the_prompt_of_the_same_conversation_in_standard_form(tokenizer, name):
    expected = expected_ids(tokenizer, name, TOOL_TURNS, {"tools": TOOLS}, for_generation=True)
    prompt = prompt_of(tokenizer, SHAREGPT)
    assert prompt.tokens.tolist() == expected
    assert "height_of" in prompt.text and "310 metres" in prompt.text


@pytest.mark.parametrize("name", NAMES)
def test_no_part_of_tool_data_is_lost_in_silence(tokenizer, caplog):
    try:
        text = prompt_of(tokenizer, SHAREGPT).text
    except UserError as error:
        assert "a.jsonl line 1: the chat template refuses it" in str(error)
        return
    parts = {"height_of": "'tools'", "Léman": "the tool calls", "310 metres": "the role 'tool'"}
    for marker, warning in parts.items():
        assert (marker in text) != (warning in caplog.text), marker
