"""Formats rollouts for the terminal: at the end of a run, and for `aligner rollouts`."""

import json
import textwrap
from collections.abc import Iterator, Sequence
from itertools import groupby
from pathlib import Path
from statistics import fmean

from aligner.errors import UserError, counted, printable
from aligner.models.messages import Messages, message_text
from aligner.rollouts.rollout import Rollout
from aligner.storage.dumps import RolloutDumps

_MAX_PAIRS = 4
_MAX_EXCERPT_CHARACTERS = 200


def before_and_after(folder: Path) -> str:
    """Responses to the same prompts from the first and the last validation.

    A run without validation shows rollouts of its first and last step instead, whose prompts differ.
    """
    ends = RolloutDumps(folder / "validation").first_and_last() or RolloutDumps(folder / "rollouts").first_and_last()
    if not ends:
        return ""
    first = _one_for_each_prompt(ends[min(ends)])[:_MAX_PAIRS]
    last = _one_for_each_prompt(ends[max(ends)])
    lines = []
    for before, after in zip(first, last, strict=False):
        lines.append(_prompt_line(before.prompt))
        lines.append(_response_line("before", before))
        if after.prompt != before.prompt:
            lines.append(_prompt_line(after.prompt))
        lines.append(_response_line("after", after))
    return "\n".join(["", *lines, ""])


def _one_for_each_prompt(rollouts: Sequence[Rollout]) -> list[Rollout]:
    return [next(group) for _, group in groupby(rollouts, lambda r: r.id if r.group is None else r.group)]


def _prompt_line(prompt: str) -> str:
    if len(prompt) > _MAX_EXCERPT_CHARACTERS:
        prompt = "..." + prompt[-_MAX_EXCERPT_CHARACTERS:]
    return _on_one_line(prompt)


def _response_line(label: str, rollout: Rollout) -> str:
    response = rollout.response
    if len(response) > _MAX_EXCERPT_CHARACTERS:
        response = response[:_MAX_EXCERPT_CHARACTERS] + "..."
    score = f"{rollout.reward:+z6.2f}" if rollout.has_reward else score_of(rollout)
    return f"  {label:6} {score}  {_on_one_line(response)}"


def _on_one_line(text: str) -> str:
    return printable(" ".join(text.split()))


def show_rollouts(folder: Path, step: int | None, kind: str, best: int, worst: int, ids: Sequence[int]) -> str:
    """`kind` names a folder of dumps, and `best` and `worst` are counts. With no `step`, the last one is shown."""
    dumps = RolloutDumps(folder / kind)
    step = _choose_step(dumps, step)
    rollouts = dumps.read(step)
    ranked = best_first(rollouts)
    groups = {"Best": ranked[:best], "Worst": ranked[::-1][:worst], "Chosen": _find_by_id(rollouts, ids, step)}
    heading = f"Step {step}: {len(rollouts)} rollouts"
    if any(rollout.has_reward for rollout in rollouts):
        heading += f", mean reward {fmean(rollout.reward or 0 for rollout in rollouts):z.3f}"
    blocks = [heading]
    for title, group in groups.items():
        if group:
            blocks.append(f"{title}\n" + "\n\n".join(_format_rollout(rollout) for rollout in group))
    return "\n\n".join(blocks)


def _choose_step(dumps: RolloutDumps, wanted: int | None) -> int:
    steps = dumps.steps()
    if not steps:
        raise UserError(f"{dumps.folder} has no dumps yet.")
    if wanted is None:
        return steps[-1]
    if wanted not in steps:
        raise UserError(
            f"--step {wanted}: there is no such dump in {dumps.folder}, whose steps span {steps[0]} to {steps[-1]}."
        )
    return wanted


def _find_by_id(rollouts: Sequence[Rollout], ids: Sequence[int], step: int) -> list[Rollout]:
    by_id = {rollout.id: rollout for rollout in rollouts}
    for rollout_id in ids:
        if rollout_id not in by_id:
            message = f"--id {rollout_id}: step {step} has the ids {min(by_id)} to {max(by_id)}."
            if min(by_id) < rollout_id < max(by_id):
                message += " Dynamic sampling left gaps among them: --dropped shows the groups that did not train."
            raise UserError(message)
    return [by_id[rollout_id] for rollout_id in ids]


def best_first(rollouts: Sequence[Rollout]) -> list[Rollout]:
    """By reward. If none has a reward, those closest to the teacher come first."""
    if any(rollout.has_reward for rollout in rollouts):
        return sorted(rollouts, key=lambda rollout: -(rollout.reward or 0))
    return sorted(rollouts, key=lambda rollout: (rollout.kl or 0) / max(1, rollout.sampled_length))


def score_of(rollout: Rollout) -> str:
    if rollout.has_reward:
        return f"reward {rollout.reward:z.2f}"
    return "no reward" if rollout.kl is None else f"KL {rollout.kl:z.2f}"


def rollout_facts(rollout: Rollout) -> list[str]:
    """What the terminal and the page say of a rollout, beside its text."""
    facts = []
    if rollout.has_reward:
        parts = rollout.reward_parts or {}
        listed = ", ".join(f"{name} {value:z.3f}" for name, value in parts.items())
        facts.append(f"reward {rollout.reward:z.3f}" + (f" ({listed})" if len(parts) > 1 else ""))
    if rollout.kl is not None:
        facts.append(f"KL {rollout.kl:z.2f}")
    facts.append(counted(rollout.sampled_length, "token"))
    facts += _episode_facts(rollout) if rollout.is_episode else ["finished" if rollout.finished else "cut off"]
    if rollout.source is not None:
        facts.append(f"row {rollout.row} of {rollout.source}")
    return facts


def _episode_facts(episode: Rollout) -> list[str]:
    turns = counted(episode.turns, "turn")
    if len(episode.turn_rewards):
        turns += f" (earning {', '.join(f'{reward:g}' for reward in episode.turn_rewards)})"
    facts = [turns]
    if episode.tool_calls is not None:
        facts.append(counted(episode.tool_calls, "tool call"))
    if episode.errors:
        facts.append(counted(episode.errors, "error"))
    if episode.cut_turns:
        facts.append(counted(episode.cut_turns, "cut turn"))
    endings = {"length": "cut off", "max_turns": "ended by max_turns"}
    return [*facts, endings.get(episode.finish_reason or "", "finished")]


def _message_lines(messages: Messages) -> Iterator[str]:
    turn = 0
    for message in messages:
        if message["role"] != "assistant":
            yield _labelled(_on_one_line(message["role"]), message_text(message))
            continue
        turn += 1
        if message["content"] or "tool_calls" not in message:
            yield _labelled(f"turn {turn}", message["content"])
        for call in message.get("tool_calls", ()):
            arguments = json.dumps(call["function"]["arguments"], ensure_ascii=False)
            yield _labelled(f"turn {turn}", f"calls {call['function']['name']} with {arguments}")


def _format_rollout(rollout: Rollout) -> str:
    heading = f"id {rollout.id}: " + _on_one_line(", ".join(rollout_facts(rollout)))
    messages = rollout.split_messages()
    response = _message_lines(messages[1]) if messages else [_labelled("response", rollout.response)]
    lines = [heading, _labelled("prompt", rollout.prompt), *response]
    return textwrap.indent("\n".join(lines), "  ")


def _labelled(label: str, text: str) -> str:
    """The text, with a bar before each of its lines and the label before the first bar."""
    return f"{label:8} | " + printable(text).replace("\n", "\n         | ")
