"""Keeps leased prefixes cached: touches them before their eviction, and brings back lost ones."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from math import inf

from warmroute.protos.heartbeat_pb2 import BLIND
from warmroute.router.core.errands import Errands, Wish, patience_s
from warmroute.router.core.job import Job
from warmroute.router.core.leases import Lease, Leases
from warmroute.router.core.rates import Rates
from warmroute.router.core.spans import Span, common_blocks
from warmroute.router.core.view import WorkerView

# Leases are touched when one is this near the end of the cache, as a part of it. Those within the
# second distance go along, so that few jobs have to wait for touches.
_DUE, _SOON = 0.05, 0.15
# A worker whose heartbeats have broken off is often back by then, with its cache.
_GRACE_S = 2.0
# The pause between attempts to bring a lease back doubles, from the first to the second.
_PAUSES_S = (2.0, 300.0)
# A lease that has stayed this long was brought back for good.
_SETTLED_S = 60.0


class Keeper:
    def __init__(
        self,
        leases: Leases,
        errands: Errands,
        rates: Rates,
        homes: Callable[[Job], Iterable[WorkerView]],
    ) -> None:
        self._leases, self._errands, self._rates, self._homes = leases, errands, rates, homes
        self._review_at_s = -inf
        self._lost_at_s: dict[WorkerView, float] = {}

    def protect(
        self, view: WorkerView, digests: Sequence[int], new_blocks: int, now_s: float
    ) -> bool:
        """Touch the leases that a prompt's `new_blocks` would evict. Tells if there were any."""
        if not view.leased_blocks or not self._errands.may_touch(view, now_s):
            return False
        due, soon = (new_blocks + part * view.capacity_blocks for part in (_DUE, _SOON))
        near = list(self._near_end(view, digests, soon, now_s))
        if not near or near[0][0] >= due:
            return False
        for _, lease, span in near:
            wish = Wish(lease.job, lease.tokens, "touch", use=span.use)
            self._errands.send(wish, view, len(lease.digests), now_s)
        return True

    def review(self, now_s: float) -> float:
        """End expired leases, and bring back the lost ones. Returns when to look again."""
        if not self._leases:
            return inf
        if now_s < self._review_at_s:
            return self._review_at_s
        # The more leases, the rarer the looks, so that they take a fixed part of the router's time.
        self._review_at_s = now_s + 1e-3 * (len(self._leases) + 100)
        self._leases.expire(now_s)
        lost = dict.fromkeys(lease.view for lease in self._leases if not lease.view.usable)
        self._lost_at_s = {view: self._lost_at_s.get(view, now_s) for view in lost}
        wake_at_s = inf
        for lease in self._leases:
            wake_at_s = min(wake_at_s, lease.expires_s)
            if _is_kept(lease):
                if lease.unranked and self._errands.may_touch(lease.view, now_s):
                    lease.unranked = False
                    touch = Wish(lease.job, lease.tokens, "touch")
                    self._errands.send(touch, lease.view, len(lease.digests), now_s)
                continue
            if lease.yields(now_s) and lease.view.usable and not lease.view.draining:
                self._leases.displace(lease)
                continue
            due_s = max(lease.rewarm_at_s, self._lost_at_s.get(lease.view, -inf) + _GRACE_S)
            if lease.wish and not lease.wish.over:
                due_s = max(due_s, lease.wish.deadline_s)
            if due_s <= now_s:
                self.rewarm(lease, "rewarm", now_s)
            wake_at_s = min(wake_at_s, max(due_s, lease.rewarm_at_s))
        return wake_at_s

    def rewarm(self, lease: Lease, reason: str, now_s: float) -> None:
        old = lease.view
        lease.tries = 1 if now_s > lease.rewarm_at_s + _SETTLED_S else lease.tries + 1
        lease.rewarm_at_s = now_s + min(_PAUSES_S[0] * 2 ** min(lease.tries - 1, 16), _PAUSES_S[1])
        homes = [view for view in self._homes(lease.job) if self._leases.has_room(view, lease)]
        if lease.tries > 2:
            # It does not stay where it has been brought.
            homes = [view for view in homes if view is not old] or homes
        if not homes:
            return
        # Its home on the ring, unless another worker has more of it already.
        home = max(
            homes, key=lambda v: self._errands.expected(v, lease.digests_on(v)) * v.block_size
        )
        self._leases.move(lease, home)
        deadline_s = now_s + patience_s(home, self._rates)
        lease.wish = Wish(lease.job, lease.tokens, reason, old, deadline_s=deadline_s)
        self._errands.wishes[home].append(lease.wish)

    def _near_end(
        self, view: WorkerView, digests: Sequence[int], reach: float, now_s: float
    ) -> Iterator[tuple[int, Lease, Span]]:
        """The leases that under `reach` new blocks of a prompt would evict, and how many would.

        Each touch takes its blocks out of the way, and so brings those behind it nearer.
        """
        distance = view.capacity_blocks - view.pinned_blocks - view.idle.blocks
        told = view.knowledge != BLIND
        if told:
            distance = min(distance, view.capacity_blocks - view.resident_blocks)
        for span in view.idle:
            if distance >= reach:
                return
            # Others' requests and old replies take room too, so the engine may be further along.
            end = min(view.match(span.digests, span.end), span.end) if told else span.end
            # What the prompt hits is not evicted.
            start = max(span.start, common_blocks(digests, span.digests))
            if end <= start:
                continue
            ending_here = (
                lease
                for lease in self._leases.opening(span.digests)
                if lease.view is view and now_s < lease.expires_s and not lease.yields(now_s)
                if start < len(lease.digests) <= end
            )
            lease = max(ending_here, key=lambda lease: lease.tokens, default=None)
            distance += end + span.output_blocks * (end == span.end)
            distance -= len(lease.digests) if lease else start
            if lease and distance < reach:
                yield distance, lease, span


def _is_kept(lease: Lease) -> bool:
    view = lease.view
    return (
        view.usable and not view.draining and (view.knowledge == BLIND or view.has(lease.digests))
    )
