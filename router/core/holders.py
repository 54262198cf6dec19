"""Finds the workers that have a prompt's prefix, without asking each of them.

It knows only *landmarks*: the digests whose low bits are zero, about one in 256 tokens. That is
enough to name the workers, and their views then tell exactly how much they have. A set of workers
is an integer, in which each worker has one bit.
"""

from bisect import bisect_left
from collections.abc import Iterable, Sequence

from warmroute.router.core.digest_set import Digests, as_array

_SPACING_TOKENS = 256
# A dict that is changed without end is rebuilt now and then, and a large one would stall streams.
_SHARDS = 251


def landmark_mask(block_size: int) -> int:
    return (1 << max(_SPACING_TOKENS // block_size, 1).bit_length() - 1) - 1


def landmarks(digests: Sequence[int] | Digests, block_size: int) -> list[int]:
    array = as_array(digests)
    found: list[int] = array[array & landmark_mask(block_size) == 0].tolist()
    return found


class Holders:
    def __init__(self) -> None:
        self._shards: list[dict[int, int]] = [{} for _ in range(_SHARDS)]

    def __len__(self) -> int:
        return sum(map(len, self._shards))

    def add(self, bit: int, marks: Iterable[int]) -> None:
        shards = self._shards
        for mark in marks:
            shard = shards[mark % _SHARDS]
            # Most have one holder, and so share its integer.
            if (bits := shard.setdefault(mark, bit)) is not bit:
                shard[mark] = bits | bit

    def remove(self, bit: int, marks: Iterable[int]) -> None:
        shards = self._shards
        for mark in marks:
            shard = shards[mark % _SHARDS]
            if (bits := shard.pop(mark, bit)) != bit:
                shard[mark] = bits & ~bit

    def find(self, marks: Sequence[int], among: int, most: int) -> list[int]:
        """Up to `most` sets of workers, each with less of a prompt than the one before."""
        shards, end = self._shards, len(marks)
        found: list[int] = []

        def holding(mark: int) -> int:
            return shards[mark % _SHARDS].get(mark, 0) & among

        while len(found) < most and end and holding(marks[0]):
            end = bisect_left(marks, True, 1, end, key=lambda mark: not holding(mark)) - 1
            found.append(holding(marks[end]))
            among &= ~found[-1]
        return found
