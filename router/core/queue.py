"""The jobs that wait for a worker, in the order in which they should get one.

Within a tenant that is by priority, then the least work first, which minimises the mean wait.
Tenants take turns by fair queueing: each has a clock that runs with the work done for it.
"""

from bisect import bisect_left, insort
from collections.abc import Iterator
from dataclasses import dataclass, field
from heapq import merge
from itertools import count, islice

from warmroute.router.core.ticket import Ticket

# A recalled job goes on soon, before what it has computed is evicted.
_RESUME = 0.1

_Entry = tuple[int, float, int, Ticket]


@dataclass(eq=False, slots=True)
class _Lane:
    """One tenant's jobs."""

    weight: float
    entries: list[_Entry] = field(default_factory=list)
    clock: float = 0.0
    work: float = 0.0
    body_bytes: int = 0

    def turns(self) -> Iterator[tuple[float, int, Ticket]]:
        clock = self.clock
        for _, work, order, ticket in self.entries:
            clock += work / self.weight
            yield clock, order, ticket


class Queue:
    def __init__(self) -> None:
        self.work = 0.0
        self.body_bytes = 0
        self._entries: dict[Ticket, _Entry] = {}
        self._lanes: dict[str, _Lane] = {}
        self._busy: set[_Lane] = set()
        self._clock = 0.0
        self._order = count()
        # By the first block that they miss.
        self._missing: dict[int | None, dict[Ticket, None]] = {}

    def __len__(self) -> int:
        return len(self._entries)

    def __contains__(self, ticket: Ticket) -> bool:
        return ticket in self._entries

    def __iter__(self) -> Iterator[Ticket]:
        return iter(self._entries)

    def first(self, limit: int) -> list[Ticket]:
        if len(self._busy) == 1:
            return [entry[3] for entry in next(iter(self._busy)).entries[:limit]]
        return [turn[2] for turn in islice(merge(*(lane.turns() for lane in self._busy)), limit)]

    def last(self, by_bytes: bool) -> Ticket:
        """The job to give up: the last one of the tenant that is furthest over its share."""
        return max(
            self._busy, key=lambda lane: (lane.body_bytes if by_bytes else lane.work) / lane.weight
        ).entries[-1][3]

    def lengths(self) -> dict[str, int]:
        """By tenant."""
        return {lane.entries[0][3].job.share.tenant: len(lane.entries) for lane in self._busy}

    def missing(self, digest: int, limit: int) -> list[Ticket]:
        return list(islice(self._missing.get(digest, ()), limit))

    def add(self, ticket: Ticket) -> None:
        """Its `work` and `missing` must not change until it is removed."""
        job = ticket.job
        lane = self._lanes.get(job.share.tenant)
        if lane is None:
            lane = self._lanes[job.share.tenant] = _Lane(job.share.weight)
        if not lane.entries:
            # A tenant cannot save up turns while it is idle.
            lane.clock = max(lane.clock, self._clock)
            self._busy.add(lane)
        rank = ticket.work if ticket.most_cached_tokens is None else _RESUME * ticket.work
        entry = self._entries[ticket] = (job.priority, rank, next(self._order), ticket)
        insort(lane.entries, entry)
        self._missing.setdefault(ticket.missing, {})[ticket] = None
        self._count(lane, ticket, 1)

    def remove(self, ticket: Ticket) -> None:
        lane = self._lanes[ticket.job.share.tenant]
        del lane.entries[bisect_left(lane.entries, self._entries.pop(ticket)[:3])]
        others = self._missing[ticket.missing]
        del others[ticket]
        if not others:
            del self._missing[ticket.missing]
        self._count(lane, ticket, -1)
        if not lane.entries:
            self._busy.remove(lane)

    def charge(self, tenant: str, work: float) -> None:
        lane = self._lanes[tenant]
        least = lane.clock
        for other in self._busy:
            least = min(least, other.clock)
        self._clock = max(self._clock, least)
        lane.clock += work / lane.weight

    def _count(self, lane: _Lane, ticket: Ticket, sign: int) -> None:
        work, body_bytes = sign * ticket.work, sign * ticket.job.body_bytes
        self.work += work
        lane.work += work
        self.body_bytes += body_bytes
        lane.body_bytes += body_bytes
