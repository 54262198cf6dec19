"""A prompt's digests, of which the opening is shared with every other that has it."""

from array import array
from collections.abc import Sequence
from typing import overload
from weakref import WeakValueDictionary

# By their last digest, which stands for all of them.
_HEADS: "WeakValueDictionary[int, array[int]]" = WeakValueDictionary()


class Spliced(Sequence[int]):
    __slots__ = ("head", "tail")

    def __init__(self, digests: Sequence[int], head_blocks: int) -> None:
        key = digests[head_blocks - 1]
        self.head = _HEADS.get(key) or _HEADS.setdefault(key, array("Q", digests[:head_blocks]))
        self.tail = array("Q", digests[head_blocks:])

    def __len__(self) -> int:
        return len(self.head) + len(self.tail)

    @overload
    def __getitem__(self, index: int) -> int: ...
    @overload
    def __getitem__(self, index: slice) -> Sequence[int]: ...
    def __getitem__(self, index: int | slice) -> int | Sequence[int]:
        if isinstance(index, slice) or index < 0:
            return (self.head + self.tail)[index]
        return self.head[index] if index < len(self.head) else self.tail[index - len(self.head)]
