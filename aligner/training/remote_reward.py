"""Has rollouts scored, in the form that the reward server's model was trained on."""

import json
import logging
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from aligner.backends.model_files import ModelFiles
from aligner.data.prompts import Prompt
from aligner.data.vocabulary import digest
from aligner.errors import UserError
from aligner.rollouts.record import Rollout
from aligner.serving.client import checked_rewards
from aligner.serving.protocol import ModelDescription, Options, Tensors, text_column, token_inputs
from aligner.training.remote import Remote, reads_ids_of

log = logging.getLogger(__name__)
_PROMPTS_TO_MEASURE = 64


@dataclass(frozen=True)
class Scores:
    rewards: list[float]
    truncated: int


def form_for(model: ModelDescription | None, policy: ModelFiles, chat: bool) -> str:
    """What a reward model is sent for a prompt that is plain text, or a conversation."""
    same_ids = model is not None and model.is_decoder and not model.retokenizes and reads_ids_of(model, policy)
    if model and same_ids and (not chat or model.template in (None, digest(policy.tokenizer.template))):
        return "tokens"
    return "messages" if chat else "text"


def model_inputs(form: str, samples: Sequence[tuple[Prompt, str, np.ndarray]], width: int | None) -> Tensors:
    """`samples` are prompts with a response, as text and as all the ids."""
    if form == "tokens":
        return token_inputs([tokens for _, _, tokens in samples], width)
    if form == "messages":
        chats = ([*(p.messages or []), {"role": "assistant", "content": response}] for p, response, _ in samples)
        return {"messages": text_column([json.dumps(chat) for chat in chats])}
    prompts, responses = [prompt.text for prompt, _, _ in samples], [response for _, response, _ in samples]
    return {"prompts": text_column(prompts), "responses": text_column(responses)}


class RemoteReward:
    def __init__(self, remote: Remote, policy: ModelFiles, exclusive: bool) -> None:
        self._remote, self._model, self._exclusive = remote, remote.description.model, exclusive
        width = remote.description.reward_width
        if width == 0:
            raise UserError(
                f"remote_critic_rm.combine_rm_and_critic_server=true, but {remote.connection} gives no rewards. "
                "Start it with trainer.ppo.combine_rm_and_critic_server=true."
            )
        if width > 1:
            raise UserError(
                f"PPO needs one reward, and {remote.connection} gives {width} attributes. Give that server a weight "
                "for each, such as model.regression.attribute_weights=[0,1] for the second of two labels."
            )
        self._forms = {chat: form_for(self._model, policy, chat) for chat in (False, True)}
        self._warned = False

    def check_lengths(self, prompts: Sequence[Prompt], max_new_tokens: int) -> None:
        """Refuse before step 1 what is bound to be too long. Another tokenizer's count of a response is unknown."""
        if self._model is None:
            return
        limit = self._model.context
        for form in ("tokens", "messages", "text"):
            longest = sorted((p for p in prompts if self._form(p) == form), key=lambda p: -len(p.tokens))
            longest = longest[: 1 if form == "tokens" else _PROMPTS_TO_MEASURE]
            if form == "tokens":
                counts = [len(prompt.tokens) + max_new_tokens for prompt in longest]
            else:
                pairs = [(prompt, "", prompt.tokens) for prompt in longest]
                replies = self._ask(form, pairs, Options(outputs="token_counts"))
                counts = [int(count) + 1 for _, reply in replies for count in reply["token_counts"].flat]
            for prompt, count in zip(longest, counts, strict=True):
                if count > limit:
                    raise UserError(
                        f"{prompt.record.place}: with a response, this prompt takes {count} tokens on "
                        f"{self._remote.connection}, whose limit is {limit}. Remove it, or lower the actor's "
                        "model.encoder_seq_length so that such prompts are skipped."
                    )

    def score(self, rollouts: Sequence[Rollout], prompts: Sequence[Prompt]) -> Scores:
        rewards, truncated = np.empty(len(rollouts), np.float32), 0
        options = Options(self._exclusive, overlong=self._remote.config.reward_model.overlong, outputs="rewards")
        for form in ("tokens", "messages", "text"):
            members = [i for i, prompt in enumerate(prompts) if self._form(prompt) == form]
            replies = self._ask(
                form, [(prompts[i], rollouts[i].response, rollouts[i].tokens) for i in members], options
            )
            if members:
                parts = [checked_rewards(reply, count, self._remote.connection)[:, 0] for count, reply in replies]
                rewards[members] = np.concatenate(parts)
            if self._model:
                truncated += sum(int((reply["token_counts"] > self._model.context).sum()) for _, reply in replies)
        if truncated and not self._warned:
            self._warned = True
            log.warning(
                "%d texts were too long for the reward model, and cut by remote_critic_rm.reward_model.overlong=%s. "
                "The metric rollout/reward_truncated counts them.",
                truncated,
                options.overlong,
            )
        return Scores(rewards.tolist(), truncated)

    def _form(self, prompt: Prompt) -> str:
        return self._forms[prompt.messages is not None]

    def _ask(
        self, form: str, samples: Sequence[tuple[Prompt, str, np.ndarray]], options: Options
    ) -> list[tuple[int, Tensors]]:
        """Each request's row count and reply."""
        if not samples:
            return []
        inputs = model_inputs(form, samples, self._remote.config.pad_to_length)
        if self._remote.description.has_function:
            inputs |= model_inputs("text", samples, None)
            inputs["rows"] = text_column([prompt.record.source for prompt, _, _ in samples])
        sizes = (max(map(len, array.flat)) if array.dtype == object else array.shape[1] for array in inputs.values())
        size = self._remote.rows_per_request(max(256, *sizes))
        parts = [{name: array[i : i + size] for name, array in inputs.items()} for i in range(0, len(samples), size)]
        return [(len(next(iter(part.values()))), self._remote.score(part, options)) for part in parts]
