"""Prefixes in the order of their last use, at a cost for each request and not for each block.

A span is a run of one prompt's blocks. Every block is in at most one span: that of the last prompt
which had it. So a new prompt takes the heads of earlier spans, and leaves them their tails.
"""

from collections import OrderedDict
from collections.abc import Iterable, Iterator, Sequence
from itertools import islice, takewhile
from math import inf

import msgspec

from warmroute.router.core.job import Job
from warmroute.router.core.spliced import Spliced

# A span keeps its whole prompt alive, however little of it is its own. This bounds those prompts,
# as a multiple of the blocks that the spans stand for.
MAX_PROMPT_BLOCKS = 8
# What keeping a job takes besides its content.
_JOB_BYTES = 1024


def common_blocks(one: Sequence[int], other: Sequence[int], known: int = 0) -> int:
    """How many leading blocks two prompts share, given that they share the first `known`."""
    low, high = known, min(len(one), len(other))
    if low < high and one[high - 1] == other[high - 1]:
        return high
    while low < high:
        middle = (low + high) // 2
        if one[middle] == other[middle]:
            low = middle + 1
        else:
            high = middle
    return low


def longest_shared(digests: Sequence[int], others: Iterable[Sequence[int]], shared: int = 0) -> int:
    """The most leading blocks that a prompt shares with any of `others`, if more than `shared`."""
    for other in others:
        if shared == len(digests):
            break
        if shared < len(other) and other[shared] == digests[shared]:
            shared = common_blocks(digests, other, shared)
    return shared


# A large fleet has so many that the garbage collector's walk over them would stall streams. So none
# may be part of a cycle.
class Span(msgspec.Struct, eq=False, gc=False):
    """Blocks `start` to `end` of `digests`."""

    digests: Sequence[int]
    start: int
    end: int
    used_s: float
    # The blocks of the reply, which leave the cache first.
    output_blocks: int = 0
    # Set once a later prompt has gone on from most of this span, so that nothing will return to it.
    superseded: bool = False
    # In a worker's cache: the same prompt in the fleet's history, and the job that left it.
    use: "Span | None" = None
    job: Job | None = None


class Spans:
    def __init__(self) -> None:
        self.blocks = 0
        self._prompt_blocks = 0
        self._by_head: dict[int, Span] = {}
        self._order: OrderedDict[Span, None] = OrderedDict()
        # The spans that have their jobs, and the memory that those take.
        self._job_sizes: OrderedDict[Span, int] = OrderedDict()
        self._job_bytes = 0

    def __len__(self) -> int:
        return len(self._order)

    def __iter__(self) -> Iterator[Span]:
        """The least recently used first."""
        return iter(self._order)

    def __reversed__(self) -> Iterator[Span]:
        return reversed(self._order)

    def sample(self, most: int) -> tuple[Iterator[Span], int]:
        """Some of the spans, and how many each stands for."""
        step = len(self._order) // most + 1
        return islice(self._by_head.values(), 0, None, step), step

    def take(self, digests: Sequence[int], start: int = 0) -> list[tuple[Span, int]]:
        """Remove a prompt's blocks from `start` on. Returns who lost them, and how many each."""
        taken = []
        while start < len(digests) and (span := self._by_head.pop(digests[start], None)):
            end = min(common_blocks(digests, span.digests, start), span.end)
            taken.append((span, end - start))
            self.blocks -= end - start
            span.start = start = end
            if end < span.end:
                self._index(span)
            else:
                self._forget(span)
        return taken

    def add(self, span: Span) -> None:
        if span.start < span.end:
            self.take(span.digests[: span.end], span.start)
            self._index(span)
            order, later = self._order, []
            if order and next(reversed(order)).used_s > span.used_s:
                later = list(takewhile(lambda other: other.used_s > span.used_s, reversed(order)))
            self._count(span)
            for other in reversed(later):
                order.move_to_end(other)

    def restore(self, span: Span, end: int) -> None:
        """Undo the trimming of a span that is or was the oldest, as far as `end`."""
        if span in self._order:
            self.blocks += max(end - span.end, 0)
            span.end = max(end, span.end)
        elif span.start < end and span.digests[span.start] not in self._by_head:
            span.end = end
            self._index(span)
            self._count(span)
            self._order.move_to_end(span, last=False)

    def drop_jobs(self, most_bytes: float) -> None:
        """The oldest spans lose their jobs, and can then be neither moved nor handed over.

        What their prompts share with newer ones is from then on kept only once.
        """
        while self._job_bytes > most_bytes:
            span, size = self._job_sizes.popitem(last=False)
            span.job = None
            if span.start > len(span.digests) / 4 and not isinstance(span.digests, Spliced):
                span.digests = Spliced(span.digests, span.start)
            self._job_bytes -= size

    def drop(self, span: Span) -> None:
        del self._by_head[span.digests[span.start]]
        self._forget(span)

    def trim(self, room_blocks: int, capacity_blocks: int, most_spans: float = inf) -> list[Span]:
        """Evict down to `room_blocks`, oldest and tail first. Returns the spans that are gone."""
        gone = []
        for_prompts = MAX_PROMPT_BLOCKS * capacity_blocks
        while self._order and (
            self.blocks > room_blocks
            or self._prompt_blocks > for_prompts
            or len(self._order) > most_spans
        ):
            span = next(iter(self._order))
            over = self.blocks - room_blocks
            if 0 < over < span.end - span.start + span.output_blocks:
                output = min(over, span.output_blocks)
                span.output_blocks -= output
                span.end -= over - output
                self.blocks -= over
            else:
                self.drop(span)
                gone.append(span)
        return gone

    def _index(self, span: Span) -> None:
        head = span.digests[span.start]
        # A span whose prefix was dropped cannot be reached, so its blocks may have come again.
        if stranded := self._by_head.get(head):
            self._forget(stranded)
        self._by_head[head] = span

    def _count(self, span: Span) -> None:
        self._order[span] = None
        self.blocks += span.end - span.start + span.output_blocks
        self._prompt_blocks += len(span.digests)
        if span.job:
            size = self._job_sizes[span] = _JOB_BYTES + span.job.body_bytes
            self._job_bytes += size

    def _forget(self, span: Span) -> None:
        del self._order[span]
        if span.job:
            self._job_bytes -= self._job_sizes.pop(span)
        self.blocks -= span.end - span.start + span.output_blocks
        self._prompt_blocks -= len(span.digests)
