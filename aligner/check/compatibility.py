"""Checks across roles: that the critic and the reward model can take the policy's rollouts."""

import logging

import numpy as np

from aligner.algorithm.readout import HeadReadout
from aligner.config.actor import ActorConfig
from aligner.config.critic import CriticConfig
from aligner.config.reward import RewardConfig
from aligner.data.prompts import Prompt
from aligner.data.training_prompts import PromptData
from aligner.errors import UserError
from aligner.models.model_files import ModelFiles
from aligner.serving.protocol import ModelDescription, ScoringOptions
from aligner.serving.request_checks import BadRequest
from aligner.serving.reward_requests import SHORTEST_RESPONSE, RewardFormat, shares_vocabulary
from aligner.serving.reward_rows import reward_rows
from aligner.serving.served_model import describe_model
from aligner.storage.replay import ReplayData

log = logging.getLogger(__name__)


def check_critic_model(
    model: ModelDescription | None, server: str, policy: ModelFiles, data: PromptData | ReplayData | None
) -> None:
    """The critic needs the policy's vocabulary, and a context that holds the longest rollout."""
    if model is None or not shares_vocabulary(model, policy):
        raise UserError(
            f"The tokenizer of {server} has another vocabulary than the policy's, so it cannot value the policy's "
            "tokens. Start the critic from the policy, or from a reward model with the policy's tokenizer."
        )
    if not data:
        return
    longest = data.max_rollout_tokens_against(model.context)
    if longest > model.context:
        raise UserError(
            f"The longest prompt and its response take {longest} tokens, and the limit of {server} is {model.context}. "
            f"Set the actor's model.encoder_seq_length={model.context} so that such prompts are skipped."
        )


def check_critic_request_size(actor: ActorConfig, critic: CriticConfig, data: PromptData | ReplayData | None) -> None:
    """The actor sends all of a step's rollouts to the critic in one request."""
    limits = critic.trainer.ppo
    rows = actor.model.ppo.num_rollout_samples
    longest = data.max_rollout_tokens if data else 1
    padded_length = max(longest, actor.remote_critic_rm.pad_to_length or 0)
    if rows > limits.max_request_rows or rows * padded_length > limits.max_request_tokens:
        raise UserError(
            f"A step of {rows} rollouts is too large a request. "
            "Raise trainer.ppo.max_request_rows and max_request_tokens."
        )


def check_reward_is_scalar(config: RewardConfig, files: ModelFiles) -> None:
    attributes = HeadReadout.of(config.model, files.num_attributes, files.metadata).width
    if attributes > 1:
        raise UserError(
            f"PPO needs one reward, and the model gives {attributes} attributes. Give a weight for each, such as "
            "model.regression.attribute_weights=[0,1] for the second of two labels."
        )


def check_prompts_fit_reward_model(reward: ModelFiles, policy: ModelFiles, data: PromptData) -> None:
    """If the reward model tokenizes the text itself, a response's length is unknown, so only the prompt must fit."""
    reward_format = RewardFormat(describe_model(reward), policy)
    if (data.max_episode_tokens or 0) > reward.context_length:
        log.warning(
            "An episode may have %d tokens, and the reward model reads only %d. A longer one is cut for it. Lower the "
            "actor's model.encoder_seq_length to avoid that.",
            data.max_episode_tokens,
            reward.context_length,
        )
    for prompt in data.longest_and_validation():
        _, length = _model_input(reward, reward_format, prompt, SHORTEST_RESPONSE)
        if reward_format.is_policy_format(prompt):
            length = len(prompt.tokens) + data.max_new_tokens
        if length > reward.context_length:
            raise UserError(
                f"{prompt.record.place}: with a response, this prompt takes {length} tokens on the reward model, whose "
                f"limit is {reward.context_length}. Remove it, or lower the actor's model.encoder_seq_length so that "
                "such prompts are skipped."
            )


def warn_if_prompt_format_differs(reward: ModelFiles, data: PromptData) -> None:
    # Only a model from `aligner train-reward` records what it was trained on.
    if not reward.ending or not data.train[0].text:
        return
    trained_on = "plain text" if reward.tokenizer.template is None else "conversations"
    prompts_are = "plain text" if data.train[0].messages is None else "conversations"
    if trained_on != prompts_are:
        log.warning(
            "The reward model was trained on %s, and the prompts are %s. `aligner check` shows both.",
            trained_on,
            prompts_are,
        )


def reward_model_input(reward: ModelFiles, policy: ModelFiles, prompt: Prompt, response: str) -> tuple[np.ndarray, int]:
    """The token ids that the reward model reads for a finished response, and their count before any truncation.

    They are made by the same code that the actor and the reward server use in a run.
    """
    return _model_input(reward, RewardFormat(describe_model(reward), policy), prompt, response)


def _model_input(
    reward: ModelFiles, reward_format: RewardFormat, prompt: Prompt, response: str
) -> tuple[np.ndarray, int]:
    sample = reward_format.stand_in(prompt, response)
    request = reward_format.request(reward_format.form_of(sample), [sample])
    try:
        rows, lengths = reward_rows(request, reward, ScoringOptions(overlong="keep_end"))
    except BadRequest as error:
        raise UserError(f"{prompt.record.place}: {error}. Give another model, or fix the prompts.") from None
    return rows[0].tokens, lengths[0]
