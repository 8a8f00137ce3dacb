"""Chooses the form in which a reward model is sent a rollout, and builds that request."""

import json
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal, get_args

import numpy as np

from aligner.data.prompts import Prompt
from aligner.digests import digest
from aligner.models.messages import Messages, with_response
from aligner.models.model_files import ModelFiles
from aligner.models.tokenizer import TemplateError
from aligner.serving.protocol import ModelDescription, Tensors, text_column, token_inputs

RequestForm = Literal["tokens", "messages", "text"]
REQUEST_FORMS: tuple[RequestForm, ...] = get_args(RequestForm)
SHORTEST_RESPONSE = "a"  # for measuring prompts; some chat templates refuse an empty response


@dataclass(frozen=True, eq=False)
class RewardSample:
    prompt: Prompt
    response: str
    tokens: np.ndarray  # of the prompt and the response, as the policy saw and sampled them
    finished: bool
    conversation: Messages | None = None  # an episode's, prompt included


def shares_vocabulary(model: ModelDescription, policy: ModelFiles) -> bool:
    """Whether every id that the policy can read or write means the same token to the server's model."""
    has_every_embedding = model.embeddings >= min(policy.tokenizer.size, policy.vocab_size)
    return has_every_embedding and model.vocabulary.covers(policy.tokenizer.vocabulary)


class RewardFormat:
    """How one policy's rollouts are put to one server. docs/algorithm.md has the table."""

    def __init__(self, model: ModelDescription | None, policy: ModelFiles) -> None:
        """`model` is None for a server that has only a reward function."""
        self._model = model
        self._tokenizer = policy.tokenizer
        self._end_tokens = policy.end_tokens()
        self._added_tokens = {token_id: text for text, token_id in policy.tokenizer.hf.get_added_vocab().items()}
        self._reads_policy_ids = model is not None and _reads_ids(model) and shares_vocabulary(model, policy)

    def is_policy_format(self, prompt: Prompt) -> bool:
        """Whether the model reads this prompt and its response in the policy's own vocabulary and chat template."""
        if self._model is None or not self._reads_policy_ids:
            return False
        return prompt.messages is None or self._model.template in (None, digest(self._tokenizer.template))

    def form_of(self, sample: RewardSample) -> RequestForm:
        """A conversation goes through the model's template wherever it can.

        The sampled ids are not what a template makes of it. They lack what follows the end token, and a template may
        trim the response, or write a finished turn differently from one that is still to be generated.
        """
        if sample.prompt.messages is None:
            return "tokens" if self.is_policy_format(sample.prompt) else "text"
        if self.is_policy_format(sample.prompt) and not self._server_can_render(sample):
            return "tokens"
        return "messages"

    def request(self, form: RequestForm, samples: Sequence[RewardSample], width: int | None = None) -> Tensors:
        """Token ids are padded to at least `width`."""
        if form == "tokens":
            return token_inputs([sample.tokens for sample in samples], width)
        if form == "messages":
            return {"messages": text_column([self._conversation_json(sample) for sample in samples])}
        return {
            "prompts": text_column([sample.prompt.text for sample in samples]),
            "responses": text_column([sample.response for sample in samples]),
        }

    def stand_in(self, prompt: Prompt, response: str) -> RewardSample:
        """A finished sample with this response, for the checks before a run."""
        (response_ids,) = self._tokenizer.encode_samples([response], templated=True)
        tokens = np.array([*prompt.tokens, *response_ids, *self._end_tokens[:1]], np.int64)
        return RewardSample(prompt, response, tokens, finished=bool(self._end_tokens))

    def _server_can_render(self, sample: RewardSample) -> bool:
        """For a model with the policy's template or none. Some templates refuse a response, such as an empty one."""
        assert self._model is not None and sample.prompt.messages is not None
        arguments = sample.prompt.template_arguments
        if self._model.template is None or (arguments and not self._model.takes_template_arguments):
            return False
        try:
            self._tokenizer.render(self._conversation(sample), for_generation=False, arguments=arguments)
        except TemplateError:
            return False
        return True

    def _conversation(self, sample: RewardSample) -> Messages:
        return sample.conversation or with_response(sample.prompt.messages or [], self._content(sample))

    def _conversation_json(self, sample: RewardSample) -> str:
        messages = self._conversation(sample)
        arguments = sample.prompt.template_arguments
        if arguments and self._model and self._model.takes_template_arguments:
            return json.dumps({"messages": messages, "chat_template_kwargs": arguments})
        return json.dumps(messages)

    def _content(self, sample: RewardSample) -> str:
        """The response as a message's content. The token that ended it is left out, since a template writes its own.

        A model with the policy's format gets every other special token that was sampled, because it can read them.
        """
        end_marker = self._end_marker(sample)
        if not self.is_policy_format(sample.prompt):
            return sample.response.removesuffix(end_marker)
        prompt_ids = sample.prompt.tokens.tolist()
        response_ids = sample.tokens[len(prompt_ids) : -1 if end_marker else None].tolist()
        return self._tokenizer.decode_after(prompt_ids, response_ids, special_tokens=True)

    def _end_marker(self, sample: RewardSample) -> str:
        """The text of the added token that ended the response, or "". An end string such as </answer> is content."""
        last_token = int(sample.tokens[-1])
        if not sample.finished or last_token not in self._added_tokens:
            return ""
        text = self._added_tokens[last_token]
        is_content = last_token not in self._end_tokens and sample.response.endswith(text)
        return "" if is_content else text


def _reads_ids(model: ModelDescription) -> bool:
    return model.is_decoder and not model.retokenizes and not model.reads_pairs
