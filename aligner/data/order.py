"""Which prompt each rollout answers."""

import numpy as np


class PromptOrder:
    """Epoch after epoch, each a seeded shuffle of all prompts. It is a function of the rollout's id, with no state."""

    def __init__(self, prompts: int, rollouts_per_prompt: int, seed: int) -> None:
        self._prompts, self._rollouts_per_prompt, self._seed = prompts, rollouts_per_prompt, seed
        self._shuffled: tuple[int, np.ndarray] | None = None

    def __getitem__(self, rollout_id: int) -> int:
        epoch, position = divmod(rollout_id // self._rollouts_per_prompt, self._prompts)
        if self._shuffled is None or self._shuffled[0] != epoch:
            self._shuffled = epoch, np.random.default_rng([self._seed, 1, epoch]).permutation(self._prompts)
        return int(self._shuffled[1][position])
