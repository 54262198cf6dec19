"""A set of digests at eight bytes each, where Python's own takes over a hundred."""

from bisect import bisect_left
from collections.abc import Iterator, Sequence, Set
from typing import Any

import numpy as np
from numpy.typing import NDArray

Digests = NDArray[np.uint64]

# Changes gather in Python sets until they are this many, or this part of the whole.
_LEAST_PENDING = 1024
_PENDING_PART = 32
_NONE: Digests = np.empty(0, np.uint64)


class DigestSet(Set[int]):
    """A sorted array, and the changes that have yet to be merged into it."""

    __slots__ = ("_added", "_count", "_gone", "_items", "_sorted")

    def __init__(self) -> None:
        self._added: set[int] = set()
        self._gone: set[int] = set()
        self._count = 0
        self._start_from(_NONE)

    def __len__(self) -> int:
        return self._count

    def __contains__(self, digest: Any) -> bool:
        if digest in self._added:
            return True
        items = self._items
        index = bisect_left(items, digest)
        return index < len(items) and items[index] == digest and digest not in self._gone

    def __iter__(self) -> Iterator[int]:
        yield from self.array().tolist()

    def array(self) -> Digests:
        return self._merged(_NONE, _NONE)

    def change(self, stored: Sequence[int], removed: Sequence[int]) -> None:
        """Removals go first. It is quickest when both are sorted."""
        added, gone, settled = self._added, self._gone, len(self._items)
        pending = len(added) + len(gone) + len(stored) + (settled and len(removed))
        if pending >= max(_LEAST_PENDING, settled // _PENDING_PART):
            self._start_from(self._merged(as_array(stored), as_array(removed)))
            return
        if removed:
            # A slice of a protobuf's field is a list, which is quicker to go through.
            added.difference_update(removed := removed[:])
            if settled:
                gone.update(removed)
        added.update(stored[:])
        # Agents send only real changes. From others, the count is put right at the next merge.
        self._count = max(self._count + len(stored) - len(removed), 0) if settled else len(added)

    def _start_from(self, digests: Digests) -> None:
        self._sorted, self._items, self._count = digests, digests.data, len(digests)
        self._added.clear()
        self._gone.clear()

    def _merged(self, stored: Digests, removed: Digests) -> Digests:
        kept = self._sorted
        if self._added:
            added = self._added.difference(removed.tolist())
            stored = np.concatenate((stored, np.fromiter(added, np.uint64, len(added))))
        if self._gone:
            removed = np.concatenate((removed, np.fromiter(self._gone, np.uint64, len(self._gone))))
        if len(kept) and len(removed):
            places = np.minimum(kept.searchsorted(removed), len(kept) - 1)
            kept = np.delete(kept, places[kept[places] == removed])
        merged = np.concatenate((kept, stored))
        # This kind of sort only merges the runs that are in order already.
        merged.sort(kind="stable")
        repeats = merged[1:] == merged[:-1]
        return np.delete(merged, repeats.nonzero()[0]) if repeats.any() else merged


def as_array(digests: Sequence[int] | Digests) -> Digests:
    return np.asarray(digests, np.uint64)
