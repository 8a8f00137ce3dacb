"""The workloads that `versus_trl.py` runs on both aligner and TRL."""

from dataclasses import dataclass, replace
from itertools import product
from typing import TYPE_CHECKING, NotRequired, TypedDict

if TYPE_CHECKING:
    from transformers import PreTrainedTokenizerBase

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"  # policy, reference, critic and reward model all have this shape
ROLLOUTS = 16  # per PPO step, which is also one optimizer step
LEARNING_RATE = 1e-6
TEXT = (
    "The ferry left before sunrise, and most of its passengers slept on the benches with their coats pulled over them. "
    "A nurse on her way home from a night shift counted the buoys as they slid past the window, as she did every week. "
    "Below deck two mechanics argued about a pump that had been making the same noise since the winter before last. "
    "When the island came into view, someone opened the door, and cold air carried in the smell of diesel and seaweed. "
    "Nobody hurried, because the bus always waited for the boat and its driver knew every one of them by name. "
    "The road climbed past the old cannery, which had been sold twice and was now a store for other people's boats. "
    "At the school a teacher was carrying chairs into the hall, where the council would meet tonight about a bridge. "
    "Half of the island wanted it, for the sake of the hospital and the shops, and the other half feared the traffic. "
    "The baker had stopped giving her opinion, since she sold bread to both sides and could not afford to lose either. "
    "By noon the wind had turned, the afternoon crossing was cancelled, and the engineer from the city was stranded. "
    "He took a room above the post office, borrowed a pair of boots, and walked out to look at the narrowest part of "
    "the sound. A fisherman told him that the current there had moved the sandbank forty metres in his own lifetime. "
    "That night he spoke for ten minutes instead of an hour, and asked for another year in which to measure the tides."
)
TASKS = ["Summarize this.", "Who is mentioned here?", "Give this a title.", "What happens next?"]
QUESTIONS = [
    "A ferry has 14 benches, and each bench seats 6 people. On Monday every seat was taken and 9 more people stood. On "
    "Tuesday only two thirds of the seats were taken. How many passengers did the ferry carry on the two days?",
    "A baker makes 120 rolls. She sells 45 in the morning and a third of the rest at noon. How many rolls are left?",
]


class PromptRecord(TypedDict):
    """A line of the prompt file. It has one of these fields."""

    text: NotRequired[str]
    messages: NotRequired[list[dict[str, str]]]


@dataclass(frozen=True)
class Workload:
    new_tokens: int
    # In tokens. The prompts' lengths are spread evenly between these two.
    shortest_prompt: int = 16
    longest_prompt: int = 64
    samples_per_prompt: int = 1
    chat: bool = False  # prompts use the chat template
    may_end: bool = False  # responses may end early, at EOS
    reasoning: bool = False  # GRPO on QUESTIONS, with a function as the reward, and no KL term. Otherwise PPO
    rollouts: int = ROLLOUTS
    bf16: bool = False
    on_gpu: bool = False  # every model is on the first GPU

    @property
    def fewest_new_tokens(self) -> int:
        """TRL's PPO also computes on the positions after EOS, so a fixed length gives both sides the same work."""
        return 1 if self.may_end else self.new_tokens

    def records(self, tokenizer: "PreTrainedTokenizerBase", steps: int = 1) -> list[PromptRecord]:
        """Each prompt starts at a different place in TEXT, so that prompts share no prefix beyond the template."""
        if self.reasoning:
            return [user_message(question) for question in QUESTIONS] * steps
        prompts_per_step = self.rollouts // self.samples_per_prompt
        spread = self.longest_prompt - self.shortest_prompt
        ids = tokenizer(f"{TEXT} {TEXT}").input_ids
        records = []
        for step, i in product(range(steps), range(prompts_per_step)):
            start = 5 * i + step % 5 + 80 * (step // 5)
            length = round(self.shortest_prompt + spread * i / (prompts_per_step - 1))
            if self.chat:
                records.append(_chat_record(ids[start:], length, TASKS[i % len(TASKS)], tokenizer))
            else:
                records.append(_text_record(ids[start:], length, tokenizer))
        return records


def _text_record(ids: list[int], length: int, tokenizer: "PreTrainedTokenizerBase") -> PromptRecord:
    record = PromptRecord(text=tokenizer.decode(ids[:length]))
    assert len(tokens_of(record, tokenizer)) == length
    return record


def _chat_record(ids: list[int], length: int, task: str, tokenizer: "PreTrainedTokenizerBase") -> PromptRecord:
    """A passage and a task, which together with the chat template take about `length` tokens."""
    passage_length = length - len(tokens_of(user_message(f"\n\n{task}"), tokenizer))
    if passage_length <= 0:
        return user_message("Hello")
    return user_message(f"{tokenizer.decode(ids[:passage_length])}\n\n{task}")


def user_message(content: str) -> PromptRecord:
    return PromptRecord(messages=[{"role": "user", "content": content}])


def tokens_of(record: PromptRecord, tokenizer: "PreTrainedTokenizerBase") -> list[int]:
    if "text" in record:
        text = record["text"]
    else:
        text = tokenizer.apply_chat_template(record["messages"], add_generation_prompt=True, tokenize=False)
    return tokenizer(text).input_ids


def length_reward(prompts: list[str], responses: list[str], rows: list[object]) -> list[float]:
    """It differs within every group, so that no advantage is 0."""
    return [len(response) / 100 for response in responses]


_REASONING = Workload(new_tokens=192, samples_per_prompt=8, reasoning=True)
WORKLOADS = {
    "reasoning": _REASONING,
    "natural": replace(_REASONING, new_tokens=1024, may_end=True),
    "bf16": replace(_REASONING, bf16=True),
    "standard": Workload(new_tokens=32),
    "grouped": Workload(new_tokens=32, samples_per_prompt=4),
    "chat": Workload(new_tokens=128, shortest_prompt=30, longest_prompt=300, chat=True, may_end=True),
}
GPU_WORKLOADS = {
    "gpu": Workload(new_tokens=512, shortest_prompt=32, longest_prompt=128, rollouts=64, bf16=True, on_gpu=True),
    "small": WORKLOADS["standard"],
}
