"""A large fleet's workers in the order of their promise, so that a job need weigh only a few.

A worker is ranked again only when something has happened to it, so the cost for each request does
not grow with the fleet.
"""

from bisect import bisect_left, insort
from collections.abc import Container, Iterator, Sequence
from itertools import islice
from math import inf

from warmroute.router.core.cost import Costs, Weights
from warmroute.router.core.groups import Group
from warmroute.router.core.holders import Holders, landmarks
from warmroute.router.core.job import Job
from warmroute.router.core.planner import PASSING
from warmroute.router.core.rates import Mean, Rates
from warmroute.router.core.slot import survey
from warmroute.router.core.ticket import Ticket
from warmroute.router.core.view import WorkerView

# A job looks at this many lengths of its prefix, and at this many holders of each.
_DEPTHS = 3
_EACH_DEPTH = 2
# Sorting so few workers is quicker than looking for them in a ranking.
_FEW = 16


class Ranking:
    """Workers by a key, the least first."""

    def __init__(self) -> None:
        self.keys: dict[WorkerView, float] = {}
        self._entries: list[tuple[float, int, WorkerView]] = []

    @property
    def least(self) -> float:
        return self._entries[0][0] if self._entries else inf

    def put(self, view: WorkerView, key: float | None) -> None:
        """Without a key, the worker is left out."""
        if (old := self.keys.pop(view, None)) is not None:
            del self._entries[bisect_left(self._entries, (old, view.bit))]
        if key is not None:
            self.keys[view] = key
            insort(self._entries, (key, view.bit, view))

    def among(self, bits: int, start: float = -inf) -> Iterator[WorkerView]:
        entries = islice(self._entries, bisect_left(self._entries, (start,)), None)
        return (view for _, bit, view in entries if bit & bits)


class Board:
    def __init__(self, costs: Costs, weights: Weights, rates: Rates) -> None:
        self.holders = Holders()
        # The workers to which something has happened since they were ranked.
        self.touched: dict[WorkerView, None] = {}
        # Those that can take any job, by what a usual one would cost.
        self.ready = Ranking()
        # The others by when they should be free; and if they can take a small job, the largest
        # first.
        self.busy = Ranking()
        self.ajar = Ranking()
        # By when they open or close, though nothing else has happened.
        self.turning = Ranking()
        self.pinned_share = 0.0
        self._costs, self._weights, self._rates = costs, weights, rates
        self._prompt_tokens = Mean(1000.0)
        # For each worker that takes jobs, in the order in which they were ranked.
        self._pinned_shares: dict[WorkerView, float] = {}
        self._by_bit: dict[int, WorkerView] = {}

    def __len__(self) -> int:
        return len(self._pinned_shares)

    def regroup(self, views: Sequence[WorkerView]) -> None:
        shares, self._by_bit = self._pinned_shares, {view.bit: view for view in views}
        for view in shares.keys() - views:
            self.pinned_share -= shares.pop(view)
            for ranking in (self.ready, self.busy, self.ajar, self.turning):
                ranking.put(view, None)
        for view in views:
            if view not in shares:
                shares[view], self.touched[view] = 0.0, None

    def refresh(self, now_s: float) -> None:
        touched, turning = self.touched, self.turning
        for view in turning.among(-1) if turning.least <= now_s else ():
            if turning.keys[view] > now_s:
                break
            touched[view] = None
        for view in list(touched):
            if view in self._pinned_shares:
                self._rank(view, now_s)
        touched.clear()

    def candidates(self, ticket: Ticket, group: Group, now_s: float) -> list[WorkerView]:
        """The best of those that have some of a job's prompt, its home, and the best of all."""
        job = ticket.job
        self._prompt_tokens.add(job.prompt_tokens)
        # Costs also drift with time and with what is learned, so every worker has a turn.
        self.touched[next(iter(self._pinned_shares))] = None
        self.refresh(now_s)
        ticket.holding = [
            bits
            for size, digests in job.digests.items()
            for bits in self.holders.find(landmarks(digests, size), group.bits, _DEPTHS)
        ]
        views = [view for bits in ticket.holding for view in self._best(bits, _EACH_DEPTH)]
        if ticket.home and ticket.home.bit & group.bits:
            views.append(ticket.home)
        # What a job needs there tells how much its holders save it.
        others = group.settled_bits & ~sum(ticket.holding)
        views += self._best(others or group.settled_bits, 1)
        return list(dict.fromkeys(views))

    def open(self, bits: int, most: int, closed: Container[WorkerView]) -> list[WorkerView]:
        """The best of some workers that could take a job now."""
        found: list[WorkerView] = []
        for ranking in (self.ready, self.ajar):
            if len(found) < most:
                views = (view for view in self._among(ranking, bits) if view not in closed)
                found += islice(views, most - len(found))
        return found

    def _best(self, bits: int, most: int) -> list[WorkerView]:
        if bits in self._by_bit:
            return [self._by_bit[bits]]
        found = list(islice(self._among(self.ready, bits), most))
        if len(found) < most:
            found += islice(self._among(self.busy, bits), most - len(found))
        return found

    def _among(self, ranking: Ranking, bits: int) -> Iterator[WorkerView]:
        if bits.bit_count() > _FEW:
            return ranking.among(bits)
        views = []
        while bits:
            bits ^= (lowest := bits & -bits)
            if (view := self._by_bit.get(lowest)) and view in ranking.keys:
                views.append(view)
        return iter(sorted(views, key=ranking.keys.__getitem__))

    def _rank(self, view: WorkerView, now_s: float) -> None:
        slot = survey(view, self._weights, self._rates, now_s)
        share = view.pinned_blocks / view.capacity_blocks
        self.pinned_share += share - self._pinned_shares.pop(view)
        self._pinned_shares[view] = share
        most_work = max(slot.spare_work, slot.long_work / PASSING - self._rates.fixed_work)
        turns_at_s = min(slot.opens_at_s, slot.closes_at_s)
        self.ready.put(view, slot.wait_s + self._usual_s(view, now_s) if slot.ready else None)
        self.busy.put(view, None if slot.ready else view.free_at_s)
        self.ajar.put(view, -most_work if most_work > 0 and not slot.ready else None)
        self.turning.put(view, turns_at_s if turns_at_s < inf else None)

    def _usual_s(self, view: WorkerView, now_s: float) -> float:
        work = self._rates.request_work.value
        job = Job(int(self._prompt_tokens.value), {}, 0)
        ticket = Ticket(job, now_s, held={view: 0}, work=work)
        room_s = self._costs.room_s(ticket, view, 0, work, 0, now_s)[0]
        return self._costs.running_s(ticket, view, work, now_s) + room_s
