"""The prompts in flight on one worker."""

from array import array
from bisect import bisect_left
from collections.abc import Sequence

from warmroute.router.core.spans import longest_shared


class Pinned:
    """Kept sorted, so that the prompt which shares most with another is next to it."""

    def __init__(self) -> None:
        self._keys: list[bytes] = []
        self._prompts: list[Sequence[int]] = []

    def shared_blocks(self, digests: Sequence[int]) -> int:
        return self._around(digests, bisect_left(self._keys, _key(digests)))

    def add(self, digests: Sequence[int]) -> int:
        """Returns how many leading blocks it shares with the others."""
        key = _key(digests)
        index = bisect_left(self._keys, key)
        shared = self._around(digests, index)
        self._keys.insert(index, key)
        self._prompts.insert(index, digests)
        return shared

    def remove(self, digests: Sequence[int]) -> int:
        """Returns how many leading blocks the others still hold."""
        index = bisect_left(self._keys, _key(digests))
        del self._keys[index], self._prompts[index]
        return self._around(digests, index)

    def _around(self, digests: Sequence[int], index: int) -> int:
        return longest_shared(digests, self._prompts[index and index - 1 : index + 1])


def _key(digests: Sequence[int]) -> bytes:
    return array("Q", digests).tobytes()
