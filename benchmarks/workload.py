"""The workloads that both sides of `versus_trl.py` run."""

from dataclasses import dataclass
from itertools import product
from typing import Any

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"  # the shape of policy, reference, critic and reward model alike
ROLLOUTS = 16  # in a step, which is one optimizer step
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


@dataclass(frozen=True)
class Workload:
    shortest: int  # prompt, in tokens; the others are evenly spread up to the longest
    longest: int
    new_tokens: int
    samples: int = 1  # of each prompt
    chat: bool = False  # templated prompts, and responses that end when the model ends them

    def records(self, tokenizer: Any, steps: int = 1) -> list[dict[str, Any]]:
        """Each prompt starts at another place in the text, so that they share no more than their template."""
        count, ids = ROLLOUTS // self.samples, tokenizer(" ".join([TEXT] * 2)).input_ids
        records: list[dict[str, Any]] = []
        for step, i in product(range(steps), range(count)):
            start = 5 * i + step % 5 + 80 * (step // 5)
            length = round(self.shortest + (self.longest - self.shortest) * i / (count - 1))
            if self.chat:
                task = TASKS[i % len(TASKS)]
                length -= len(tokens_of({"messages": [{"role": "user", "content": f"\n\n{task}"}]}, tokenizer))
                text = f"{tokenizer.decode(ids[start : start + length])}\n\n{task}" if length > 0 else "Hello"
                records.append({"messages": [{"role": "user", "content": text}]})
            else:
                records.append({"text": tokenizer.decode(ids[start : start + length])})
                assert len(tokens_of(records[-1], tokenizer)) == length
        return records


def tokens_of(record: dict[str, Any], tokenizer: Any) -> list[int]:
    if "text" in record:
        return tokenizer(record["text"]).input_ids
    return tokenizer(
        tokenizer.apply_chat_template(record["messages"], add_generation_prompt=True, tokenize=False)
    ).input_ids


WORKLOADS = {
    "standard": Workload(16, 64, 32),
    "grouped": Workload(16, 64, 32, samples=4),
    "chat": Workload(30, 300, 128, chat=True),
}
