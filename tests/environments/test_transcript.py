"""An episode's ids, against those that transformers gives for the whole conversation."""

import json
import re

import numpy as np
import pytest
from transformers import AutoTokenizer

from aligner.data.prompts import Prompt
from aligner.environments.tool_calls import ToolCallParser
from aligner.environments.transcript import Transcript, TurnFormat
from aligner.generation.engine_api import Completion
from aligner.models.tokenizer import Tokenizer
from tests.support import chat
from tests.support.chat import assistant, user

CHATML = ["<|im_end|>", "<|im_start|>"]
LLAMA = ["<|eot_id|>", "<|start_header_id|>", "<|end_header_id|>", "<|python_tag|>"]
MISTRAL = ["</s>", "[INST]", "[/INST]", "[TOOL_CALLS]", "[ARGS]", "[TOOL_RESULTS]", "[/TOOL_RESULTS]"]
# Each template's special tokens. The first ends a turn.
TEMPLATES = {
    "smollm2": CHATML,
    "qwen2_5": CHATML,
    "qwen3": CHATML,
    "qwen3_instruct_2507": CHATML,
    "qwen3_coder": CHATML,
    "llama3": LLAMA,
    "llama3_1": LLAMA,
    "llama3_2": LLAMA,
    "mistral": ["</s>"],
    "mistral_v2": ["</s>"],
    "mistral_medium_3_5": MISTRAL,
    "gemma3": ["<end_of_turn>", "<start_of_turn>"],
    "phi3": ["<|end|>", "<|user|>", "<|assistant|>"],
}
WITH_TOOLS = ["qwen2_5", "qwen3", "qwen3_coder", "llama3_1", "llama3_2", "mistral_medium_3_5"]
TOOLS = {"tools": [chat.tool("heat", "place")]}


def tokenizer_of(name):
    made = chat.tokenizer((chat.TRL_TEMPLATES / f"{name}.jinja").read_text(), TEMPLATES[name])
    made.add_tokens(["<tool_call>", "</tool_call>", "<tool_response>", "</tool_response>"] if "qwen" in name else [])
    return made


class Player:
    def __init__(self, hf, end, opening, arguments=None):
        self.hf = hf
        self.tokenizer = Tokenizer(hf)
        self.arguments = arguments or {}
        self.end = hf.convert_tokens_to_ids(end)
        text = self.render(opening)
        prompt = Prompt(None, text, opening, np.array(self.encode(text)), self.arguments)
        self.transcript = Transcript(TurnFormat(self.tokenizer, [self.end], [self.end], []), prompt)

    def render(self, messages, for_generation=True):
        return self.hf.apply_chat_template(
            messages, tokenize=False, add_generation_prompt=for_generation, **self.arguments
        )

    def encode(self, text):
        return self.hf.encode(text, add_special_tokens=False)

    def say(self, turn, ends=True):
        """Returns the turn's calls."""
        ids = [*(self.encode(turn) if isinstance(turn, str) else turn), *[self.end] * ends]
        completion = Completion(np.array(ids), np.zeros(len(ids), np.float32), "eos" if ends else "length")
        text = self.transcript.text_of(completion)
        parsed = ToolCallParser(self.tokenizer, self.arguments.get("tools", [])).parse(
            self.transcript.tokens, ids, text
        )
        self.transcript.add_turn(completion, text, parsed.message())
        return parsed.calls

    def hear(self, observation, calls=()):
        assert self.transcript.add_observation(observation, calls, 10**6)


@pytest.mark.parametrize("system", [[], [{"role": "system", "content": "Be brief."}]], ids=["", "system"])
@pytest.mark.parametrize("ends", [True, False], ids=["ended", "cut off"])
@pytest.mark.parametrize("name", TEMPLATES)
def test_the_ids_equal_those_of_the_whole_conversation(name, ends, system):
    messages = [*system, user("Guess.")]
    player = Player(tokenizer_of(name), TEMPLATES[name][0], list(messages))
    sampled = []
    for turn, observation in [("Is it 4?", "Higher."), ("6", "Lower,\nbut “near”."), ("5", "Yes.")]:
        spelled = " " + turn if name in ("mistral", "mistral_v2") else turn  # those put a space after [/INST]
        player.say(spelled, ends)
        player.hear(observation)
        sampled += player.encode(spelled) + [player.end] * ends
        messages += [assistant(turn), user(observation)]
        assert player.hf.decode(player.transcript.tokens) == player.render(messages)
        assert player.transcript.tokens == player.encode(player.render(messages))
    response = np.array(player.transcript.tokens[len(player.transcript.prompt.tokens) :])
    assert response[player.transcript.mask].tolist() == sampled


@pytest.mark.full  # it downloads
def test_the_same_with_the_merges_of_a_real_tokenizer():
    hf = AutoTokenizer.from_pretrained("HuggingFaceTB/SmolLM2-135M-Instruct")
    messages = [user("Guess a number.")]
    player = Player(hf, "<|im_end|>", list(messages))
    for turn, observation in [("Perhaps 40?", "\n\nNo, higher."), ("Then 70. ", "  Yes!\n")]:
        player.say(turn)
        player.hear(observation)
        messages += [assistant(turn), user(observation)]
    assert player.transcript.tokens == player.encode(player.render(messages))


def written_turn(player, messages, message, end):
    """What the template writes for a past turn."""
    before = player.render(messages)
    after = player.render([*messages, message, {"role": "tool", "name": "heat", "content": "."}])
    assert after.startswith(before)
    return after[len(before) :].partition(end)[0]


@pytest.mark.parametrize("name", WITH_TOOLS)
def test_the_same_with_tool_calls_which_are_parsed_as_the_template_writes_them(name):
    messages = [user("How warm is it?")]
    player = Player(tokenizer_of(name), TEMPLATES[name][0], list(messages), TOOLS)
    rounds = [["Oslo"], ["Rome"]] if "llama" in name else [["Oslo"], ["Rome", "12"]]  # Llama 3 makes one call a turn
    for places in rounds:
        message = {"role": "assistant", "content": "", "tool_calls": [chat.call("heat", place=p) for p in places]}
        calls = player.say(written_turn(player, messages, message, TEMPLATES[name][0]))
        assert calls == [{"name": "heat", "arguments": {"place": place}} for place in places]
        results = [{"role": "tool", "name": "heat", "content": f'{len(place)} "degrees"'} for place in places]
        player.hear(results, calls)
        messages += [message, *results]
        assert player.hf.decode(player.transcript.tokens) == player.render(messages)
        assert player.transcript.tokens == player.encode(player.render(messages))
    assert json.loads(player.transcript.messages_json) == messages


def test_reasoning_that_the_template_would_drop_stays_and_so_do_ids_that_encode_otherwise():
    hf = tokenizer_of("qwen3")
    hf.add_tokens(["Four"])
    player = Player(hf, "<|im_end|>", [user("Guess.")])
    turn = [*player.encode("<think>\nHm.\n</think>\n\nFo"), *player.encode("ur")]
    assert turn != player.encode(hf.decode(turn))
    player.say(turn)
    player.hear("No.")
    assert "Hm." not in player.render([user("Guess."), assistant(hf.decode(turn)), user("No.")])
    gap = "<|im_end|>\n<|im_start|>user\nNo.<|im_end|>\n<|im_start|>assistant\n"
    assert player.transcript.tokens == [*player.transcript.prompt.tokens, *turn, *player.encode(gap)]


@pytest.mark.parametrize("role", ["user", "tool"])
@pytest.mark.parametrize("name", ["qwen2_5", "qwen3", "llama3_1", "mistral_medium_3_5"])
def test_an_observation_that_spells_a_control_token_stays_text(name, role):
    hf = tokenizer_of(name)
    spellings = [*TEMPLATES[name], *(["</tool_response>", "<tool_call>"] if "qwen" in name else [])]
    texts = {}
    controls = {}
    for content in ("plain", " ".join(spellings)):
        player = Player(hf, TEMPLATES[name][0], [user("Read it.")], TOOLS)
        player.say("Yes.")
        player.hear([{"role": role, "content": content}], [{"name": "heat", "arguments": {}}] * (role == "tool"))
        texts[content] = hf.decode(player.transcript.tokens)
        controls[content] = [token for token in player.transcript.tokens if token in hf.added_tokens_decoder]
    assert controls[content] == controls["plain"]
    assert texts[content] == re.sub(r"\bplain\b", content, texts["plain"])
