"""The actor's side of the reward server. It sends each rollout in the form that the server's model was trained on."""

import logging
from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np

from aligner.actor.remote_server import RemoteServer
from aligner.actor.reward_context import RewardContext
from aligner.data.prompts import Prompt
from aligner.errors import UserError
from aligner.models.model_files import ModelFiles
from aligner.rollouts.rollout import Rollout
from aligner.serving.client import checked_parts, checked_rewards
from aligner.serving.protocol import ModelDescription, ScoringOptions, Tensors, has_score, text_column
from aligner.serving.reward_requests import REQUEST_FORMS, SHORTEST_RESPONSE, RequestForm, RewardFormat, RewardSample
from aligner.storage.pending import Reward, StepRewards

log = logging.getLogger(__name__)
_PROMPTS_TO_MEASURE = 64  # under another tokenizer, any of the longest few prompts may be the longest
_MAX_PARALLEL_REQUESTS = 64  # for one step
_MIN_ROW_SIZE = 256  # leaves room for the `options` that are added to each row


@dataclass(frozen=True, eq=False)
class RewardRequest:
    members: list[int]  # the indices of its rows among the rollouts
    inputs: Tensors


class RemoteReward:
    def __init__(
        self, server: RemoteServer, policy: ModelFiles, exclusive: bool, context: RewardContext | None = None
    ) -> None:
        """If `exclusive`, the server batches these rows with no other client's, so timing cannot change a reward.

        `context` is None for a server that takes none.
        """
        _check_gives_one_reward(server)
        self._server = server
        self._model = server.description.model
        self._exclusive = exclusive
        self._format = RewardFormat(self._model, policy)
        self._context = context
        self._warned_of_truncation = False
        self._requests_with_unscored_rows = 0

    @property
    def parallel_requests(self) -> int:
        """How many requests at once keep the server's functions busy. It is 0 if a step's rows must go together.

        A model's scores depend on the shape of its batch, so they would depend on which rows had arrived in time.
        """
        return 0 if self._model else min(self._server.description.function_workers, _MAX_PARALLEL_REQUESTS)

    def check_lengths(self, prompts: Sequence[Prompt], max_new_tokens: int) -> None:
        """Before step 1, refuse a prompt that will certainly be too long for the reward model."""
        if self._model is None:
            return
        self._warn_if_arguments_are_lost(self._model, prompts)
        for prompt, length in self._longest_with_response(prompts, max_new_tokens):
            if length > self._model.context:
                raise UserError(
                    f"{prompt.record.place}: with a response, this prompt takes {length} tokens on "
                    f"{self._server.connection}, whose limit is {self._model.context}. Remove it, or lower the "
                    "actor's model.encoder_seq_length so that such prompts are skipped."
                )

    def score(self, rollouts: Sequence[Rollout], prompts: Sequence[Prompt], rewards: StepRewards) -> None:
        """Add what `rewards` lacks, one request at a time.

        A batch's shape changes a model's bits, so the split into requests does not depend on what is stored already.
        """
        samples = [_sample_of(rollout, prompt) for rollout, prompt in zip(rollouts, prompts, strict=True)]
        contexts = self._context.of_rollouts(rollouts, prompts) if self._context else []
        context_size = self._context.max_row_size(contexts, rewards) if self._context else 0
        for request in self._split(samples, context_size):
            members = [rollouts[i] for i in request.members]
            if rewards.cover(members):
                continue
            if self._context:
                texts = self._context.of_request([contexts[i] for i in request.members], rewards)
                request.inputs["context"] = text_column(texts)
            arrived = self._send(request)
            rewards.add(members, arrived)
            self._warn_if_nothing_applies(arrived, [prompts[i] for i in request.members])

    def _send(self, request: RewardRequest) -> list[Reward]:
        overlong = self._server.config.reward_model.overlong
        options = ScoringOptions(self._exclusive, overlong=overlong, outputs="rewards")
        reply = self._with_time_for_functions(len(request.members)).score(request.inputs, options)
        values = checked_rewards(reply, len(request.members), self._server.connection)[:, 0]
        is_cut = reply["token_counts"].ravel() > self._model.context if self._model else np.zeros(len(values), bool)
        truncated = int(is_cut.sum())
        if truncated and not self._warned_of_truncation:
            self._warned_of_truncation = True
            log.warning(
                "%d texts were too long for the reward model, and cut by remote_critic_rm.reward_model.overlong=%s. "
                "The metric rollout/reward_truncated counts them.",
                truncated,
                overlong,
            )
        parts = checked_parts(reply, len(values), self._server.connection)
        return [Reward(*row) for row in zip(values.tolist(), is_cut.tolist(), parts, strict=True)]

    def _with_time_for_functions(self, rows: int) -> RemoteServer:
        """Otherwise the actor could give up on a request while the server is still calling a function, or retrying."""
        server = self._server
        function_seconds = server.description.function_seconds + rows * server.description.function_row_seconds
        seconds = server.config.request_seconds + function_seconds
        return replace(server, config=replace(server.config, request_seconds=seconds))

    def _warn_if_nothing_applies(self, rewards: Sequence[Reward], prompts: Sequence[Prompt]) -> None:
        """The 1st, 2nd, 4th, 8th ... time, so that a long run neither hides it nor drowns in it."""
        unscored = [i for i, reward in enumerate(rewards) if reward.parts is not None and not has_score(reward.parts)]
        self._requests_with_unscored_rows += bool(unscored)
        if unscored and self._requests_with_unscored_rows.bit_count() == 1:
            log.warning(
                "Every reward function returned None for %d of %d responses, so their reward is 0. The first is to %s.",
                len(unscored),
                len(rewards),
                prompts[unscored[0]].record.place,
            )

    def _warn_if_arguments_are_lost(self, model: ModelDescription, prompts: Sequence[Prompt]) -> None:
        if model.takes_template_arguments or model.template is None:
            return
        if any(prompt.template_arguments and not self._format.is_policy_format(prompt) for prompt in prompts):
            log.warning(
                "The reward model's chat template gets no tools or chat_template_kwargs, because %s runs an earlier "
                "version of aligner. Upgrade it.",
                self._server.connection,
            )

    def _longest_with_response(self, prompts: Sequence[Prompt], max_new_tokens: int) -> list[tuple[Prompt, int]]:
        """The longest prompts, each with its length on the reward model once a response is added."""
        by_length = sorted(prompts, key=lambda prompt: -len(prompt.tokens))
        texts = [prompt for prompt in by_length if prompt.messages is None]
        conversations = [prompt for prompt in by_length if prompt.messages is not None]
        lengths = []
        to_measure = []
        for prompt in texts[:_PROMPTS_TO_MEASURE] + conversations[:_PROMPTS_TO_MEASURE]:
            if self._format.is_policy_format(prompt):
                lengths.append((prompt, len(prompt.tokens) + max_new_tokens))
            else:  # a response's length under another tokenizer cannot be foreseen
                to_measure.append(self._format.stand_in(prompt, SHORTEST_RESPONSE))
        for request in self._split(to_measure):
            server = self._with_time_for_functions(rows=0)  # it may be busy with another client's functions
            counts = server.score(request.inputs, ScoringOptions(outputs="token_counts"))["token_counts"]
            lengths += [(to_measure[i].prompt, int(n)) for i, n in zip(request.members, counts.flat, strict=True)]
        return lengths

    def _split(self, samples: Sequence[RewardSample], context_size: int = 0) -> list[RewardRequest]:
        """A request for each form, or several if the server's limits call for that."""
        forms = [self._format.form_of(sample) for sample in samples]
        requests = []
        for form in REQUEST_FORMS:
            members = [i for i, own_form in enumerate(forms) if own_form == form]
            if not members:
                continue
            inputs = self._inputs(form, [samples[i] for i in members])
            row_size = max(_MIN_ROW_SIZE, context_size, *(_row_size(array) for array in inputs.values()))
            size = self._server.rows_per_request(row_size)
            for start in range(0, len(members), size):
                rows = slice(start, start + size)
                requests.append(RewardRequest(members[rows], {name: array[rows] for name, array in inputs.items()}))
        return requests

    def _inputs(self, form: RequestForm, samples: Sequence[RewardSample]) -> Tensors:
        inputs = self._format.request(form, samples, self._server.config.pad_to_length)
        if self._server.description.has_function:
            inputs |= self._format.request("text", samples)
            inputs["rows"] = text_column([sample.prompt.record.source for sample in samples])
        return inputs


def _sample_of(rollout: Rollout, prompt: Prompt) -> RewardSample:
    """An episode's prompt may be the environment's, and not the record's."""
    conversation = None
    if rollout.is_episode:
        opening, turns = rollout.split_messages() or (None, [])
        prompt = replace(prompt, text=rollout.prompt, messages=opening, tokens=rollout.tokens[: rollout.prompt_length])
        conversation = None if opening is None else opening + turns
    return RewardSample(prompt, rollout.response, rollout.tokens, rollout.finished, conversation)


def _row_size(array: np.ndarray) -> int:
    """The bytes of the longest text, or the width of a table of numbers."""
    return max(len(text) for text in array.flat) if array.dtype == object else array.shape[1]


def _check_gives_one_reward(server: RemoteServer) -> None:
    width = server.description.reward_width
    if width == 0:
        raise UserError(
            f"remote_critic_rm.combine_rm_and_critic_server=true, but {server.connection} gives no rewards. "
            "Start it with trainer.ppo.combine_rm_and_critic_server=true."
        )
    if width > 1:
        raise UserError(
            f"PPO needs one reward, and {server.connection} gives {width} attributes. Give that server a weight "
            "for each, such as model.regression.attribute_weights=[0,1] for the second of two labels."
        )
