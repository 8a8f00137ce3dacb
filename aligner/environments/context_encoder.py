"""Encodes what stands between two turns. If an observation spells a control token, that stays plain text."""

import json
import re
from collections.abc import Callable, Sequence
from functools import cached_property

import tokenizers

from aligner.models.tokenizer import Tokenizer

_HIDDEN = re.compile(r"zqspelled(\d+)qz")  # letters and digits, which no template escapes or trims


class ContextEncoder:
    """As in transformers, a control token is one that is special, or an added one that the chat template writes."""

    def __init__(self, tokenizer: Tokenizer) -> None:
        self._tokenizer = tokenizer
        self._control_ids = {
            token.content: token_id
            for token_id, token in tokenizer.hf.added_tokens_decoder.items()
            if token.special or (not token.content.isspace() and tokenizer.template_mentions(token.content))
        }
        self._spellings = list(self._control_ids)
        longest_first = sorted(self._spellings, key=len, reverse=True)
        self._control = re.compile("(" + ("|".join(map(re.escape, longest_first)) or "(?!)") + ")")

    def hide_control_tokens(self, text: str) -> str:
        """For text that goes through a template. `encode_rendered` brings the spellings back."""
        return self._control.sub(lambda match: f"zqspelled{self._spellings.index(match[0])}qz", text)

    def encode_rendered(self, before: Sequence[int], text: str) -> list[int]:
        """The template's own control tokens become tokens."""
        if not _HIDDEN.search(text):
            return self._encode_after(before, text, self._encode)
        first, *rest = self._control.split(text)
        ids = self.encode_text(before, self._restore(first))
        for control, run in zip(rest[::2], rest[1::2], strict=True):
            if _HIDDEN.search(run):
                ids.append(self._control_ids[control])
                ids += self.encode_text(ids, self._restore(run))
            else:
                ids += self._encode(control + run)
        return ids

    def encode_text(self, before: Sequence[int], text: str) -> list[int]:
        """With no control token at all."""
        return self._encode_after(before, text, self._encode_plainly if self._control.search(text) else self._encode)

    def cut(self, text: str, max_tokens: int) -> str:
        ids = self.encode_text([], text)
        if len(ids) <= max_tokens:
            return text
        return self._tokenizer.decode(ids[:max_tokens], special_tokens=True).rstrip("\ufffd")

    def _restore(self, text: str) -> str:
        spellings = dict(enumerate(self._spellings))
        return _HIDDEN.sub(lambda match: spellings.get(int(match[1][:9]), match[0]), text)

    def _encode_after(self, before: Sequence[int], text: str, encode: Callable[[str], list[int]]) -> list[int]:
        """SentencePiece puts a space before a text that it encodes alone. After a newline it does not."""
        ids = encode(text)
        if self._control.match(text) and encode == self._encode:
            return ids
        if self._tokenizer.decode_after(before, ids, special_tokens=True) == text:
            return ids
        in_the_middle = encode("\n" + text)[len(encode("\n")) :]
        is_exact = self._tokenizer.decode_after(before, in_the_middle, special_tokens=True) == text
        return in_the_middle if is_exact else ids

    def _encode(self, text: str) -> list[int]:
        return self._tokenizer.encode_samples([text], templated=True)[0]

    def _encode_plainly(self, text: str) -> list[int]:
        if self._without_added_tokens is None:
            return self._tokenizer.hf.encode(text, add_special_tokens=False, split_special_tokens=True)
        ids = self._without_added_tokens.encode(text, add_special_tokens=False).ids
        unknown = self._tokenizer.hf.unk_token_id
        if len(text) > 1 and set(ids) & set(self._control_ids.values()) - {unknown}:  # a unigram model has them too
            middle = match.start() + 1 if (match := self._control.search(text)) else len(text) // 2
            return self._encode_plainly(text[:middle]) + self._encode_plainly(text[middle:])
        return ids

    @cached_property
    def _without_added_tokens(self) -> tokenizers.Tokenizer | None:
        """`split_special_tokens` would miss the control tokens that are not special, such as Qwen's <tool_response>."""
        backend = getattr(self._tokenizer.hf, "backend_tokenizer", None)
        if backend is None:
            return None
        bare = json.loads(backend.to_str()) | {"added_tokens": [], "truncation": None, "padding": None}
        return tokenizers.Tokenizer.from_str(json.dumps(bare))
