"""A pool of KV blocks that caches and evicts as vLLM's does.

Blocks that no sequence holds stay cached. New blocks come first from those with no content, then
from the least recently released. A sequence releases its tail first, so a prefix outlives what
follows it. Two sequences that compute the same block at once leave two copies of its digest.
"""

from collections import OrderedDict
from collections.abc import Iterable, Sequence


class BlockPool:
    def __init__(self, capacity_blocks: int) -> None:
        self.capacity_blocks = capacity_blocks
        self._holders = [0] * capacity_blocks
        self._digests: list[int | None] = [None] * capacity_blocks
        self._copies: dict[int, list[int]] = {}
        self._blank = list(range(capacity_blocks))
        self._released: OrderedDict[int, int] = OrderedDict()

    def __contains__(self, digest: int) -> bool:
        return digest in self._copies

    @property
    def free_blocks(self) -> int:
        """Blocks that no sequence holds, cached or not."""
        return len(self._blank) + len(self._released)

    def match(self, digests: Iterable[int]) -> list[int]:
        """The blocks of the longest cached prefix."""
        blocks = []
        for digest in digests:
            copies = self._copies.get(digest)
            if copies is None:
                break
            blocks.append(copies[0])
        return blocks

    def count_free(self, blocks: Iterable[int]) -> int:
        return sum(map(self._released.__contains__, blocks))

    def hold(self, blocks: Iterable[int]) -> None:
        for block in blocks:
            self._released.pop(block, None)
            self._holders[block] += 1

    def allocate(self, count: int) -> tuple[list[int], list[int]]:
        """Hold `count` empty blocks. Returns them, and the digests evicted to make room."""
        blocks, evicted = [], []
        for _ in range(count):
            if self._blank:
                block = self._blank.pop()
            else:
                block, digest = self._released.popitem(last=False)
                evicted.append(digest)
                self._digests[block] = None
                copies = self._copies[digest]
                copies.remove(block)
                if not copies:
                    del self._copies[digest]
            self._holders[block] = 1
            blocks.append(block)
        return blocks, evicted

    def store(self, blocks: Iterable[int], digests: Iterable[int]) -> None:
        for block, digest in zip(blocks, digests, strict=True):
            self._digests[block] = digest
            self._copies.setdefault(digest, []).append(block)

    def release(self, blocks: Sequence[int]) -> None:
        for block in reversed(blocks):
            self._holders[block] -= 1
            if not self._holders[block]:
                digest = self._digests[block]
                if digest is None:
                    self._blank.append(block)
                else:
                    self._released[block] = digest
