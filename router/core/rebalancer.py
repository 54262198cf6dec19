"""Decides which prefixes are worth keeping, moving or copying, and where to."""

from collections.abc import Iterable, Sequence
from math import exp, inf

from warmroute.protos.heartbeat_pb2 import BLIND
from warmroute.router.core.cost import Costs
from warmroute.router.core.demand import Demand
from warmroute.router.core.errands import Errands, Wish
from warmroute.router.core.job import Mark, Upkeep
from warmroute.router.core.leases import Lease, Leases
from warmroute.router.core.rates import Rates
from warmroute.router.core.reuse import Reuse
from warmroute.router.core.ring import Ring
from warmroute.router.core.spans import Span
from warmroute.router.core.ticket import Ticket
from warmroute.router.core.view import WorkerView

# Leases are touched when one is this near the end of the cache, as a part of it. Those within the
# second distance go along, so that few jobs have to wait for touches.
_DUE, _SOON = 0.05, 0.15
# What a second of spare time is worth, against a second that a user waits.
_SPARE_PRICE = 0.4
# A hand-over or a warm-up may take this many times as long as computing a whole cache.
_PATIENCE = 4


class Rebalancer:
    def __init__(self, upkeep: Upkeep, rates: Rates, reuse: Reuse, costs: Costs) -> None:
        self.leases = Leases(rates)
        self.errands = Errands(upkeep.time_share, rates)
        self._rates, self._reuse, self._costs = rates, reuse, costs
        self._enabled = upkeep.enabled
        self._demand = Demand()
        self._ring = Ring([])
        # The workers whose caches can be filled and checked.
        self._targets: Sequence[WorkerView] = []
        self._review_at_s = -inf

    def regroup(self, views: Sequence[WorkerView], ring: Ring) -> None:
        self._ring = ring
        self._targets = [view for view in views if view.knowledge != BLIND and not view.draining]
        self.leases.budget_tokens = sum(view.lease_budget * view.block_size for view in views)
        for view in self.errands.wishes.keys() - self._targets:
            del self.errands.wishes[view]
        self._review_at_s = -inf

    def protect(self, ticket: Ticket, view: WorkerView, now_s: float) -> bool:
        """Touch the leases that a job would evict. If there are any, the job must wait for that."""
        if not view.leased_blocks or ticket.protected is view:
            return False
        digests, capacity = view.digests(ticket.job), view.capacity_blocks
        leases = [lease for lease in self.leases.on(view) if not lease.opens(digests)]
        room = view.blocks_for(ticket.job) - ticket.held[view] + int(_DUE * capacity)

        def within(blocks: int) -> dict[Lease, Span]:
            """Each touch takes its blocks out of the way, and so brings those behind it nearer."""
            found: dict[Lease, Span] = {}
            reach = blocks + view.leased_blocks
            blocks -= capacity - view.pinned_blocks - view.idle.blocks
            for span, _ in view.victims(digests, reach) if blocks > 0 else ():
                kept = span.start
                for lease in leases:
                    if span.start < len(lease.digests) <= span.end and lease.opens(span.digests):
                        if span.end + span.output_blocks - len(lease.digests) < blocks:
                            found[lease] = span
                        kept = max(kept, len(lease.digests))
                blocks -= span.end + span.output_blocks - kept
                if blocks <= 0:
                    break
            return {lease: span for lease, span in found.items() if now_s < lease.expires_s}

        if not within(room):
            return False
        ticket.protected = view
        for lease, span in within(room + int((_SOON - _DUE) * capacity)).items():
            if view.knowledge == BLIND or view.has(lease.digests):
                wish = Wish(lease.job, lease.tokens, "touch", use=span.use)
                self.errands.send(wish, view, len(lease.digests), now_s, copy=False)
        return bool(self.errands.started)

    def placed(self, ticket: Ticket, view: WorkerView, now_s: float) -> list[Mark]:
        """Returns the marks that were granted."""
        job, shed, view.shed = ticket.job, view.shed, []
        if self._enabled:
            for span in shed:
                self._consider_move(span, view, now_s)
            if job.content is not None and ticket.cached_tokens:
                self._consider_copy(ticket, view, now_s)
        return self.leases.use(ticket, view, now_s) if job.marks or self.leases else []

    def review(self, now_s: float) -> float:
        """End expired leases, and bring back the lost ones. Returns when to look again."""
        if not self.leases:
            return inf
        if now_s < self._review_at_s:
            return self._review_at_s
        # The more leases, the rarer the looks, so that they take a fixed part of the router's time.
        self._review_at_s = now_s + 1e-4 * (len(self.leases) + 100)
        self.leases.expire(now_s)
        wake_at_s = inf
        for lease in self.leases:
            view = lease.view
            if not view.usable or (view.knowledge != BLIND and not view.has(lease.digests)):
                if lease.rewarm_at_s <= now_s:
                    self._rewarm(lease, "rewarm", now_s)
                wake_at_s = min(wake_at_s, lease.rewarm_at_s)
        return wake_at_s

    def hand_over(self, view: WorkerView, now_s: float) -> None:
        """Wish a draining worker's leases and live prefixes onto their next homes."""
        if not self._enabled:
            return
        for lease in list(self.leases.on(view)):
            self._rewarm(lease, "drain", now_s)
        size, deadline_s = view.block_size, self._deadline_s(view, now_s)
        spans = [Span(t.digests, 0, len(t.digests), now_s, job=t.job) for t in view.running]
        for span in spans + list(reversed(view.idle)):
            if span.job and span.job.content is not None and not (span.use and span.use.superseded):
                wish = Wish(span.job, span.end * size, "drain", view, span.use, deadline_s)
                saving = self._saving(span, view, now_s) if span.use else inf
                for target in self._homes(wish):
                    if target.has(wish.digests(target)):
                        break
                    if self._displaced(wish, target, now_s) <= saving:
                        self.errands.wishes[target].append(wish)
                        break

    def warm(self, view: WorkerView, now_s: float) -> None:
        """Wish the hot prefixes onto a worker that has just joined."""
        if view not in self._targets:
            return
        for hot in self._demand:
            wish = Wish(hot.job, hot.tokens, "join", deadline_s=self._deadline_s(view, now_s))
            wish.source = next((v for v in self._targets if v.has(wish.digests(v))), None)
            blocks = self.errands.wished_blocks(view) + hot.tokens // view.block_size
            in_demand = now_s - hot.used_s < wish.deadline_s - now_s
            if (
                in_demand
                and wish.source
                and view.serves(hot.job)
                and 2 * blocks <= view.capacity_blocks
            ):
                self.errands.wishes[view].append(wish)
                view.warming = True

    def _homes(self, wish: Wish) -> Iterable[WorkerView]:
        return (view for view in self._ring.walk(wish.job) if view in self._targets)

    def _deadline_s(self, view: WorkerView, now_s: float) -> float:
        cache_s = view.capacity_blocks * view.block_size * view.token_s
        # A tiny cache still needs a trip for each of its prefixes.
        return now_s + _PATIENCE * (cache_s + 100 * self._rates.fixed_work * view.token_s)

    def _saving(self, span: Span, view: WorkerView, now_s: float) -> float:
        """The work that keeping a span saves each second."""
        work = self._rates.work(span.start * view.block_size, span.end * view.block_size)
        return self._reuse.hazard(span, now_s) * work

    def _displaced(self, wish: Wish, view: WorkerView, now_s: float) -> float:
        """The same, for what a wish would evict, after those that the worker has already."""
        digests, ahead = wish.digests(view), self.errands.wished_blocks(view)
        blocks = len(digests) - view.match(digests)
        if view.pinned_blocks + ahead + blocks > view.capacity_blocks:
            return inf
        before, after = (
            self._costs.evicted(view, digests, n, now_s)[0] for n in (ahead, ahead + blocks)
        )
        return after - before

    def _rewarm(self, lease: Lease, reason: str, now_s: float) -> None:
        old = lease.view
        wish = Wish(lease.job, lease.tokens, reason, old, deadline_s=self._deadline_s(old, now_s))
        lease.rewarm_at_s = now_s + lease.lifetime_s / 20
        if any(
            other.job is lease.job and other.tokens >= lease.tokens
            for view, other in self.errands.pending()
            if view is old
        ):
            return
        homes = [v for v in self._homes(wish) if v is old or self.leases.has_room(v, lease)]
        if homes:
            # Its home on the ring, unless another worker has more of it already.
            home = max(homes, key=lambda view: view.match(wish.digests(view)) * view.block_size)
            if home is not old:
                self.leases.move(lease, home)
            self.errands.wishes[home].append(wish)

    def _consider_move(self, span: Span, view: WorkerView, now_s: float) -> None:
        """`view` is evicting `span`. Another worker may have only older things to lose."""
        use, job = span.use, span.job
        if use is None or use.moved or job is None or job.content is None:
            return
        idle_s = now_s - use.used_s
        # The chance that it returns before it has been idle for three times as long.
        chance = 1 - exp(-self._reuse.hazard(span, now_s) * idle_s * 1.1)
        if chance <= _SPARE_PRICE:
            return
        wish = Wish(job, job.prompt_tokens, "move", view, use, now_s + idle_s)
        for target in self._homes(wish):
            if target is not view and not self.errands.wishes.get(target):
                digests = wish.digests(target)
                work = target.quote(job, target.match(digests))[1]
                lost = self._displaced(wish, target, now_s) * 2 * idle_s
                if lost < (chance - _SPARE_PRICE) * work:
                    use.moved = True
                    self.errands.wishes[target].append(wish)
                    return

    def _consider_copy(self, ticket: Ticket, view: WorkerView, now_s: float) -> None:
        """Copy a shared prefix once going without has cost as much as the copy will."""
        job, tokens = ticket.job, ticket.cached_tokens
        hot = self._demand.hit(ticket.digests[tokens // view.block_size - 1], job, tokens)
        if hot is None:
            return
        copy_s = self._rates.work(0, tokens) * view.token_s
        # Regret fades, so that a trickle of it never pays for a copy.
        hot.regret_s *= 0.5 ** ((now_s - hot.used_s) / (10 * copy_s + self._rates.decode_s.value))
        hot.used_s = now_s
        wished = [v for v, wish in self.errands.pending() if wish.job is hot.job]
        lacking = [
            other
            for other in self._targets
            if other in ticket.held
            and 2 * ticket.held[other] * other.block_size < tokens
            and other not in wished
        ]
        # Copies at most double at a time, since the first ones may be enough.
        if not lacking or 2 * len(set(wished)) + len(lacking) >= len(self._targets):
            return

        def cost_s(other: WorkerView) -> float:
            return max(other.free_at_s - now_s, 0) + self._costs.decoding_s(job, other)

        best = min(lacking, key=cost_s)
        here_s = now_s - ticket.arrived_s + self._costs.decoding_s(job, view)
        hot.regret_s += max(here_s - cost_s(best), 0)
        if hot.regret_s > copy_s:
            wish = Wish(hot.job, tokens, "replicate", view, None, self._deadline_s(best, now_s))
            lost_s = self._displaced(wish, best, now_s) * view.token_s * self._rates.decode_s.value
            if hot.regret_s > copy_s + lost_s:
                hot.regret_s = 0.0
                self.errands.wishes[best].appendleft(wish)
