import pytest

from aligner.environments.tool_calls import ToolCallParser
from aligner.models.tokenizer import Tokenizer
from tests.support import chat

CALL = {"name": "heat", "arguments": {"place": "Oslo"}}
JSON = '{"name": "heat", "arguments": {"place": "Oslo"}}'
# A format that only the tokenizer knows.
RESPONSE_TEMPLATE = {
    "defaults": {"role": "assistant"},
    "start_anchor": "[assistant]",
    "fields": {
        "tool_calls": {
            "open": "<<",
            "close": ">>",
            "repeats": True,
            "content": "json",
            "transform": {"type": "function", "function": "{content}"},
        },
        "content": {"close": "</s>", "content": "text"},
    },
}


def parse(text, prompt="[assistant]", response_template=None):
    hf = chat.tokenizer()
    hf.response_template = response_template
    return ToolCallParser(Tokenizer(hf), [chat.tool("heat", "place")]).parse(hf.encode(prompt), hf.encode(text), text)


@pytest.mark.parametrize(
    ("text", "content", "calls"),
    [
        (f"Let me see.\n<tool_call>\n{JSON}\n</tool_call>\n<tool_call>{JSON}", "Let me see.", [CALL, CALL]),
        ("<tool_call>\n<function=heat>\n<parameter=place>\nOslo\n</parameter>\n</function>", "", [CALL]),
        ('<tool_call>{"name": "heat", "arguments": "{\\"place\\": \\"Oslo\\"}"}</tool_call>', "", [CALL]),
        ('{"name": "heat", "parameters": {"place": "Oslo"}}', "", [CALL]),
        (f"<|python_tag|>{JSON}; {JSON}", "", [CALL, CALL]),
        (f'[TOOL_CALLS] [{JSON[:-1]}, "id": "abc123XYZ"}}]', "", [CALL | {"id": "abc123XYZ"}]),
        ('[TOOL_CALLS]heat[ARGS]{"place": "Oslo"}[TOOL_CALLS]heat[ARGS]{"place": "Oslo"}', "", [CALL, CALL]),
        ('{"name": "Ada", "age": 36}', '{"name": "Ada", "age": 36}', []),
        (f"<think><tool_call>{JSON}</think>No.", f"<think><tool_call>{JSON}</think>No.", []),
        (f"<think>Yes.</think><tool_call>{JSON}", "<think>Yes.</think>", [CALL]),
    ],
)
def test_each_format(text, content, calls):
    parsed = parse(text)
    assert (parsed.content, parsed.calls) == (content, calls)


@pytest.mark.parametrize(
    "text",
    [
        "<tool_call>",
        f"<tool_call>{JSON[:-3]}",
        '<tool_call>{"arguments": {}}',
        '<tool_call>{"name": "heat", "arguments": [1]}',
        '<tool_call>{"name": "heat", "arguments": {"place": "\\ud800"}}',
        "<tool_call>" + "[" * 100_000,
        "[TOOL_CALLS][]",
        '{"name": "heat", "parameters": {place: Oslo}}',
    ],
    ids=lambda text: text[:50],
)
def test_a_malformed_call_is_a_call_with_a_problem_and_its_turn_stays_text(text):
    parsed = parse(text)
    assert [list(call) for call in parsed.calls] == [["problem"]]
    assert parsed.message() == {"role": "assistant", "content": text}


def test_a_thought_that_the_template_opened_holds_no_call():
    assert parse(f"<tool_call>{JSON}", prompt="[assistant]<think>\n").calls == []


def test_the_tokenizers_own_response_template_comes_first():
    parsed = parse(f"Well.<<{JSON}>>", response_template=RESPONSE_TEMPLATE)
    assert (parsed.content, parsed.calls) == ("Well.", [CALL])
    assert parse(f"<tool_call>{JSON}", response_template=RESPONSE_TEMPLATE).calls == []
    assert "problem" in parse("<<{oops>>", response_template=RESPONSE_TEMPLATE).calls[0]
