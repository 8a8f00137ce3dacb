"""Turns a scoring request into what a model or a reward function reads, whichever form it came in."""

from __future__ import annotations

from dataclasses import dataclass
from typing import TYPE_CHECKING

import numpy as np

from aligner.models.ending import SampleEnding
from aligner.models.tokenizer import TemplateError
from aligner.serving.conversation_input import Conversation, conversations_in
from aligner.serving.function_context import with_context
from aligner.serving.protocol import ScoringOptions, Tensors
from aligner.serving.request_checks import BadRequest, check_ids, column, json_values, texts, token_rows, too_long_error
from aligner.workers.function_input import FunctionInput

if TYPE_CHECKING:
    from aligner.models.model_files import ModelFiles

_MAX_CHARACTERS_PER_TOKEN = 256  # a text that is too long even at this rate is refused before it is tokenized


@dataclass(frozen=True)
class _RequestTexts:
    """Each row's prompt and response as one text."""

    input_name: str  # the request's input that an error names
    texts: list[str]
    templated: bool  # whether a chat template wrote them


def check_form(request: Tensors) -> None:
    for first, second in (("tokens", "sequence_lengths"), ("prompts", "responses")):
        if (first in request) != (second in request):
            raise BadRequest(f"{first} and {second} go together, and only one of them was sent")
    forms = [name for name in ("tokens", "sentences", "messages") if name in request]
    if len(forms) > 1:
        raise BadRequest(f"send either {forms[0]} or {forms[1]}, not both")
    if not forms and "prompts" not in request:
        raise BadRequest("send sentences, tokens with sequence_lengths, messages, or prompts with responses")


def model_input(
    request: Tensors, files: ModelFiles, options: ScoringOptions, ending: SampleEnding | None = None
) -> tuple[list[np.ndarray], list[int]]:
    """Each row's token ids, and its length before any truncation.

    With `ending`, the rows are encoded as the samples were that the model was trained on.
    """
    refuse_overlong = refuses_overlong(options)
    if "tokens" in request:
        name = "tokens"
        rows = token_rows(request["tokens"], column(request, "sequence_lengths"), files.vocab_size)
        if ending:
            rows = _retokenize(rows, files, ending)
    else:
        samples = _request_texts(request, files)
        name = samples.input_name
        rows = _tokenize(samples, files, ending, refuse_overlong)
    counts = [len(row) for row in rows]
    for i, count in enumerate(counts):
        if count == 0:
            raise BadRequest(f"{name} row {i}: the text has no tokens")
        if count > files.context_length:
            if refuse_overlong:
                raise too_long_error(name, i, f"{count} tokens", files.context_length)
            keep_end = options.overlong == "keep_end"
            rows[i] = np.array(files.tokenizer.shorten(rows[i].tolist(), files.context_length, keep_end))
    return rows, counts


def refuses_overlong(options: ScoringOptions) -> bool:
    return options.overlong == "refuse" and options.outputs != "token_counts"


def check_text(name: str, row: int, text: str, files: ModelFiles, refuse_overlong: bool) -> None:
    if not text:
        raise BadRequest(f"{name} row {row}: the text is empty")
    if refuse_overlong and len(text) > _MAX_CHARACTERS_PER_TOKEN * files.context_length:
        raise too_long_error(name, row, f"a text of {len(text)} characters", files.context_length)


def prompts_and_responses(request: Tensors, name: str) -> tuple[list[str], list[str]]:
    """As plain text, from the input `name`: "messages", or "responses" with its prompts."""
    if name == "responses":
        return texts(request, "prompts"), texts(request, "responses")
    conversations = conversations_in(request)
    prompts = [conversation.prompt for conversation in conversations]
    return prompts, [conversation.response for conversation in conversations]


def function_input(request: Tensors, files: ModelFiles | None, ids: list[np.ndarray]) -> FunctionInput:
    """If a request does not say where its prompts end, each whole text counts as the response."""
    if "prompts" in request:
        prompts, responses = prompts_and_responses(request, "responses")
    elif "messages" in request:
        prompts, responses = prompts_and_responses(request, "messages")
    elif "sentences" in request:
        responses = texts(request, "sentences")
        prompts = [""] * len(responses)
    elif files is not None:
        responses = [files.tokenizer.decode_response([], row.tolist(), end_tokens=row[-1:].tolist()) for row in ids]
        prompts = [""] * len(responses)
    else:
        raise BadRequest("tokens: this server has only a reward function, and no tokenizer. Send text.")
    records = json_values(request, "rows") if "rows" in request else [{} for _ in prompts]
    for i, record in enumerate(records):
        if not isinstance(record, dict):
            raise BadRequest(f"rows row {i}: not a JSON object")
    return with_context(FunctionInput(prompts, responses, records), request)


def _retokenize(rows: list[np.ndarray], files: ModelFiles, ending: SampleEnding) -> list[np.ndarray]:
    """Decode the ids and encode them again, since sampled ids need not be those that their text would get."""
    tokenizer = files.tokenizer
    templated = tokenizer.template is not None  # a model that we trained has a template only if it was trained with it
    prefixes: list[list[int]] = []
    samples = []
    for row in rows:
        ids = row.tolist()
        bos = ids[:1] if len(ids) > 1 and ids[0] == tokenizer.bos else []
        samples.append(ending(tokenizer.decode(ids[len(bos) :], special_tokens=True)))
        prefixes.append(bos if templated else [])  # with no template, the tokenizer adds its own special tokens
    encoded = tokenizer.encode_samples(samples, templated)
    return [np.array(prefix + ids, np.int64) for prefix, ids in zip(prefixes, encoded, strict=True)]


def _tokenize(
    samples: _RequestTexts, files: ModelFiles, ending: SampleEnding | None, refuse_overlong: bool
) -> list[np.ndarray]:
    name = samples.input_name
    for i, text in enumerate(samples.texts):
        check_text(name, i, text, files, refuse_overlong)
    ended_texts = [ending(text) for text in samples.texts] if ending else samples.texts
    rows = [np.array(ids, np.int64) for ids in files.tokenizer.encode_samples(ended_texts, samples.templated)]
    check_ids(name, rows, files.vocab_size)
    return rows


def _request_texts(request: Tensors, files: ModelFiles) -> _RequestTexts:
    if "sentences" in request:
        return _RequestTexts("sentences", texts(request, "sentences"), templated=False)
    if "messages" not in request:
        pairs = zip(texts(request, "prompts"), texts(request, "responses"), strict=True)
        return _RequestTexts("responses", [prompt + response for prompt, response in pairs], templated=False)
    conversations = conversations_in(request)
    if files.tokenizer.template is None:
        joined = [_join_without_template(conversation, files.ending) for conversation in conversations]
        return _RequestTexts("messages", joined, templated=False)
    rendered = []
    for i, conversation in enumerate(conversations):
        try:
            text = files.tokenizer.render(conversation.messages, for_generation=False, arguments=conversation.arguments)
        except TemplateError as error:
            raise BadRequest(f"messages row {i}: the chat template refuses it: {error}") from None
        rendered.append(text)
    return _RequestTexts("messages", rendered, templated=True)


def _join_without_template(conversation: Conversation, ending: SampleEnding | None) -> str:
    prompt = conversation.prompt
    response = conversation.response
    separator = ending.before_reply if ending else "\n\n"
    return prompt + separator + response if prompt else response
