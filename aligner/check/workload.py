"""The size of a run, as the memory and disk estimates see it."""

import math
from dataclasses import dataclass
from statistics import fmean

from aligner.config.actor import ActorConfig
from aligner.data.training_prompts import PromptData
from aligner.storage.replay import ReplayData

_MAX_PROMPTS_MEASURED = 256
_DUMP_BYTES_PER_TOKEN = 32


@dataclass(frozen=True)
class Workload:
    """It assumes that every response is as long as it may be."""

    steps: int
    rollouts_per_step: int
    mean_prompt_length: float  # this and the next two are in tokens
    response_length: int
    max_sequence_length: int  # of the longest prompt with its response

    @classmethod
    def of(cls, config: ActorConfig, data: PromptData | ReplayData) -> "Workload":
        per_step = config.model.ppo.num_rollout_samples
        steps = math.ceil(data.rollouts / per_step)
        if config.trainer.ppo.max_steps > 0:
            steps = min(steps, config.trainer.ppo.max_steps)
        if isinstance(data, ReplayData):  # only the longest rollout's length is known, so take half as its prompt
            prompt_length = data.max_rollout_tokens / 2
            response_length = data.max_rollout_tokens // 2
        else:
            stride = math.ceil(len(data.train) / _MAX_PROMPTS_MEASURED)
            prompt_length = fmean(len(prompt.tokens) for prompt in data.train[::stride])
            response_length = data.max_new_tokens
            if data.max_episode_tokens:
                response_length = data.max_episode_tokens - math.ceil(prompt_length)
        return cls(steps, per_step, prompt_length, response_length, max_sequence_length=data.max_rollout_tokens)

    @property
    def mean_sequence_length(self) -> float:
        return self.mean_prompt_length + self.response_length

    @property
    def dump_bytes(self) -> int:
        """A prompt's tokens count half, because a dump holds no log-probs, values or advantages for them."""
        tokens_per_rollout = self.mean_prompt_length / 2 + self.response_length
        return int(self.steps * self.rollouts_per_step * tokens_per_rollout * _DUMP_BYTES_PER_TOKEN)
