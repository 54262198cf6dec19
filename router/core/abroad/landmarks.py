"""A sample of a region's residency, small enough to send to other regions.

A digest is a landmark if its low bits are zero, so both ends agree on the sample without knowing a
block's place in its prompt. A digest stands for all before it, so a prompt is cached at least as
far as its last landmark that is held.
"""

from collections import Counter
from collections.abc import Callable, Container, Sequence
from weakref import WeakSet

from warmroute.protos.heartbeat_pb2 import GPU, Heartbeat
from warmroute.protos.summary_pb2 import Summary
from warmroute.router.core.digest_set import Digests
from warmroute.router.core.holders import landmark_mask, landmarks
from warmroute.router.core.view import WorkerView

# How often a region sends its summary.
SUMMARY_S = 0.1


def _sample(digests: Sequence[int] | Digests, block_size: int) -> set[int]:
    return {digest >> 32 for digest in landmarks(digests, block_size)}


def marked_blocks(digests: Sequence[int], block_size: int, held: Container[int]) -> int:
    """A prompt's blocks up to its last landmark in `held`."""
    mask, low, high = landmark_mask(block_size), 0, len(digests)
    while low < high:
        middle = index = (low + high) // 2
        while index < high and digests[index] & mask:
            index += 1
        if index < high and digests[index] >> 32 in held:
            low = index + 1
        else:
            high = middle
    return low


class Landmarks:
    """Those of the workers that take jobs."""

    def __init__(self) -> None:
        self.holders: Counter[int] = Counter()
        self.readers: WeakSet[Summaries] = WeakSet()
        self._by_view: dict[WorkerView, set[int]] = {}

    def regroup(self, views: Sequence[WorkerView]) -> None:
        for view in self._by_view.keys() - views:
            self._count(self._by_view.pop(view), -1)
        for view in views:
            if view not in self._by_view:
                self._by_view[view] = set()
                self._resample(view)

    def observe(self, view: WorkerView, heartbeat: Heartbeat) -> None:
        """Called once the view has taken the heartbeat in."""
        own = self._by_view.get(view)
        if own is None:
            return
        if heartbeat.snapshot:
            self._resample(view)
            return
        for change in heartbeat.changes:
            if change.tier == GPU:
                gone = own & _sample(change.removed, view.block_size)
                self._change(own, _sample(change.stored, view.block_size) - own, gone)

    def _resample(self, view: WorkerView) -> None:
        own, now = self._by_view[view], _sample(view.residency.blocks.array(), view.block_size)
        self._change(own, now - own, own - now)

    def _change(self, own: set[int], come: set[int], gone: set[int]) -> None:
        own -= gone
        own |= come
        self._count(gone, -1)
        self._count(come, 1)

    def _count(self, changed: set[int], step: int) -> None:
        holders = self.holders
        for landmark in changed:
            holders[landmark] += step
            if not holders[landmark]:
                del holders[landmark]
        for reader in self.readers if changed else ():
            reader.changed |= changed


class Summaries:
    """One reader's stream. Drop it when the reader leaves, since it gathers changes until read."""

    def __init__(self, source: Landmarks, load: Callable[[float], Summary]) -> None:
        self.changed = set(source.holders)
        self._held = source.holders
        self._load = load
        self._sequence = 0
        source.readers.add(self)

    def next(self, now_s: float) -> Summary:
        summary, changed, held = self._load(now_s), self.changed, self._held
        summary.sequence, summary.snapshot = self._sequence, not self._sequence
        summary.stored.extend(landmark for landmark in changed if landmark in held)
        summary.removed.extend(landmark for landmark in changed if landmark not in held)
        self._sequence, self.changed = self._sequence + 1, set()
        return summary
