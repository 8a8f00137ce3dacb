"""Keeps each episode's KV cache between its turns, so that only the new tokens go through the model."""

from collections.abc import Collection

import numpy as np

from aligner.backends.decoder import ResumableDecoder, RowCache


class KeptCaches:
    """By the episode's index. A cache that does not fit is dropped, and that episode is prefilled again."""

    def __init__(self, max_bytes: int) -> None:
        self.is_in_use = max_bytes > 0
        self._caches: dict[int, RowCache] = {}
        self._free_bytes = max_bytes

    def has(self, episode: int) -> bool:
        return episode in self._caches

    def peek(self, episode: int) -> RowCache:
        return self._caches[episode]

    def keep(self, episode: int, decoder: ResumableDecoder, row: int, tokens: np.ndarray) -> None:
        cache = decoder.cache_of(row, tokens)
        if cache.bytes <= self._free_bytes:
            self._caches[episode] = cache
            self._free_bytes -= cache.bytes

    def drop(self, episodes: Collection[int]) -> None:
        for episode in episodes:
            self._free_bytes += self._caches.pop(episode).bytes

    def drop_unless_continued(self, prompts: dict[int, np.ndarray]) -> None:
        """`prompts` are the next round's. An episode may be over, or have started again."""
        self.drop([i for i, cache in self._caches.items() if i not in prompts or not _continues(prompts[i], cache)])


def _continues(prompt: np.ndarray, cache: RowCache) -> bool:
    return len(prompt) > len(cache.tokens) and np.array_equal(prompt[: len(cache.tokens)], cache.tokens)
