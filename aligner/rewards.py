"""Reward functions that ship with aligner, for `reward_function=aligner.rewards:NAME`."""

import re
from collections.abc import Mapping, Sequence
from fractions import Fraction
from typing import Any

_NUMBER = re.compile(
    r"(?P<sign>(?<![\w)])[-\u2212])?[$€£]?"
    r"(?P<value>(?:\d{1,3}(?:,\d{3})+(?!\d)|\d+)(?:\.\d+)?|(?<![\w.])\.\d+)(?:/(?P<under>\d+))?",
    re.ASCII,
)
_MARKERS = ("####", "\\boxed{")
_MOST_DIGITS = 1000  # int() refuses very long numbers, and a policy may well write one


def final_number(
    prompts: Sequence[str], responses: Sequence[str], rows: Sequence[Mapping[str, Any]], column: str = "answer"
) -> list[float]:
    """1 if a response's final number equals that of its row's `column` (or `outer.inner`), else 0.

    The final number is the first after the last `####` or `\\boxed{`; with neither, it is the last in the text.
    """
    rewards = []
    for i, (response, row) in enumerate(zip(responses, rows, strict=True)):
        answer: Any = row
        for name in [column] if column in row else column.split("."):
            if not isinstance(answer, Mapping) or name not in answer:
                raise ValueError(
                    f"row {i} has no column {column!r}, only {list(row)}; set reward_function_kwargs.column"
                )
            answer = answer[name]
        expected = Fraction(str(answer)) if type(answer) in (int, float) else _final(str(answer))
        if expected is None:
            raise ValueError(f"row {i} has no number in its column {column!r}: {str(answer)[:60]!r}")
        rewards.append(float(_final(response) == expected))
    return rewards


def _final(text: str) -> Fraction | None:
    text = re.sub(r"\\[dt]?frac\{(\d+)\}\{(\d+)\}", r"\1/\2", text).replace("{,}", ",")
    marker = max(text.rfind(marker) for marker in _MARKERS)
    marked = _NUMBER.search(text, marker) if marker >= 0 else None
    matches = [marked] if marked else list(_NUMBER.finditer(text))
    if not matches or len(matches[-1][0]) > _MOST_DIGITS:
        return None
    match = matches[-1]
    under = int(match["under"] or 1)
    return Fraction(match["value"].replace(",", "")) / under * (-1 if match["sign"] else 1) if under else None
