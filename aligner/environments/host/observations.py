"""Checks what an environment gave as an observation, and makes it fit to be sent."""

import json

from aligner.environments.host_messages import Observation
from aligner.workers.user_failures import BadFunction


def checked_observation(observation: object, method: str, max_characters: int) -> Observation:
    if isinstance(observation, str):
        return _valid_unicode(observation[:max_characters])
    messages = [observation] if isinstance(observation, dict) else observation
    if not (isinstance(messages, list) and messages and all(map(_is_message, messages))):
        raise BadFunction(
            f"gave the observation {observation!r:.80} from {method}. Give text, or a list of messages that each have "
            'text under "role" and "content".'
        )
    if method == "step" and any(message["role"] == "assistant" for message in messages):
        raise BadFunction('gave a message with the role "assistant" from step. Only the policy writes those.')
    cut = [message | {"content": (message.get("content") or "")[:max_characters]} for message in messages]
    return json.loads(_valid_unicode(json.dumps(cut, ensure_ascii=False, default=str)))


def _is_message(message: object) -> bool:
    if not isinstance(message, dict) or not isinstance(message.get("role"), str):
        return False
    content = message.get("content")
    return isinstance(content, str) or (content is None and bool(message.get("tool_calls")))


def _valid_unicode(text: str) -> str:
    """A tokenizer refuses a lone surrogate, such as one in a file's name."""
    return text.encode(errors="replace").decode()
