"""Decides which prefixes are worth moving or copying, and where to."""

from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from itertools import chain, islice
from math import inf

from warmroute.protos.heartbeat_pb2 import BLIND
from warmroute.router.core.cost import Costs
from warmroute.router.core.demand import Demand, Hot
from warmroute.router.core.errands import Errands, Wish, patience_s
from warmroute.router.core.job import Job, Mark, Upkeep
from warmroute.router.core.keeper import Keeper
from warmroute.router.core.leases import Leases
from warmroute.router.core.rates import Rates
from warmroute.router.core.returns import HORIZON, Returns
from warmroute.router.core.reuse import Reuse
from warmroute.router.core.ring import Ring
from warmroute.router.core.spans import Span
from warmroute.router.core.ticket import Ticket
from warmroute.router.core.view import WorkerView

# What a second of errands costs each reply under way, and whoever comes next, against a second
# that a user waits.
SPARE_PRICE = 0.08
# Each copy of a prefix must be due this many of its recent hits, or it would lapse unused.
_HITS_A_COPY = 3
# These bound the router's own time: the homes that are weighed for a prefix, and the prefixes that
# a drain hands over besides its leases.
_HOMES = 8
_HANDED_OVER = 256


class Rebalancer:
    def __init__(self, upkeep: Upkeep, rates: Rates, reuse: Reuse, costs: Costs) -> None:
        self.leases = Leases(rates)
        self.errands = Errands(upkeep.time_share, rates)
        self._keeper = Keeper(self.leases, self.errands, rates, self._homes)
        self._rates, self._costs = rates, costs
        self._returns = Returns(reuse)
        self._enabled = upkeep.enabled
        self._demand = Demand()
        self._ring = Ring([])
        # The workers whose caches can be filled and checked.
        self._targets: dict[WorkerView, None] = {}

    def regroup(self, views: Sequence[WorkerView], ring: Ring) -> None:
        self._ring = ring
        self._targets = {v: None for v in views if v.knowledge != BLIND and not v.draining}
        self.leases.regroup(views)
        for view in self.errands.wishes.keys() - self._targets:
            self.errands.call_off(view)

    def protect(self, ticket: Ticket, view: WorkerView, now_s: float) -> bool:
        """Touch the leases that a job would evict. If there are any, it waits for that, once."""
        if not view.leased_blocks or ticket.protected is view:
            return False
        new_blocks = view.blocks_for(ticket.job) - ticket.held[view]
        if self._keeper.protect(view, view.digests(ticket.job), new_blocks, now_s):
            ticket.protected = view
        return ticket.protected is view

    def placed(self, ticket: Ticket, view: WorkerView, now_s: float) -> list[Mark]:
        """Returns the marks that were granted."""
        job, shed, view.shed, ticket.protected = ticket.job, view.shed, [], None
        if self._enabled:
            if ticket.most_cached_tokens is None:
                self._returns.note(job, now_s)
            for span in shed:
                self._returns.evicted(span, now_s)
                self._consider_move(span, view, now_s)
            self._demand.forget(now_s - patience_s(view, self._rates))
            if job.content is not None and ticket.cached_tokens:
                self._note_hit(ticket, view, now_s)
        if not (job.marks or self.leases):
            return []
        return self.leases.use(ticket, view, self._returns.conversation(job).continued, now_s)

    def keep_up(self, spare: Iterable[WorkerView], now_s: float) -> float:
        """Give the time of `spare` workers to errands. Returns when to look again."""
        wake_at_s = self._keeper.review(now_s)
        if any(self.errands.wishes.values()):
            wake_at_s = min(wake_at_s, self.errands.advance(spare, self._keeper.protect, now_s))
        return wake_at_s

    def hand_over(self, view: WorkerView, now_s: float) -> None:
        """Wish a draining worker's leases and live prefixes onto their next homes."""
        if not self._enabled:
            return
        for lease in list(self.leases.on(view)):
            self._keeper.rewarm(lease, "drain", now_s)
        wait_s, size = patience_s(view, self._rates), view.block_size
        planned: Counter[WorkerView] = Counter()
        for job, span in islice(_live(view, now_s), _HANDED_OVER):
            wish = Wish(job, span.end * size, "drain", view, span.use, now_s + wait_s)
            # A request under way has no history yet, and is the likeliest to be followed.
            chance = self._returns.chance_within(span, wait_s, now_s) if span.use else 1.0
            saved = chance * self._rates.work(span.start * size, span.end * size)
            offers = {}
            for home in self._candidates(job):
                digests = wish.digests(home)
                held = self.errands.expected(home, digests)
                blocks = len(digests) - held
                lost = self._lost(home, digests, blocks, wait_s, now_s, planned[home])
                if lost <= saved:
                    # Homes work side by side, so the one with the least to do is done first.
                    todo = blocks + planned[home] / 2 if blocks else 0
                    offers[home] = lost + todo * home.block_size, blocks
            home = min(offers, key=offers.__getitem__, default=view)
            if offers and offers[home][1]:
                planned[home] += offers[home][1]
                self.errands.wishes[home].append(wish)

    def warm(self, view: WorkerView, now_s: float) -> None:
        """Wish the hot prefixes onto a worker that has just joined."""
        if view not in self._targets:
            return
        wait_s, room = patience_s(view, self._rates), view.capacity_blocks // 2
        self._demand.forget(now_s - wait_s)
        for hot in self._demand.hottest():
            wish = Wish(hot.job, hot.tokens, "join", deadline_s=now_s + wait_s)
            wish.source = next((v for v in self._targets if v.match(wish.digests(v))), None)
            digests = wish.digests(view)
            blocks = len(digests) - self.errands.expected(view, digests)
            if wish.source and view.serves(hot.job) and 0 < blocks <= room:
                room -= blocks
                self.errands.wishes[view].append(wish)
                view.warming = True

    def _homes(self, job: Job) -> Iterator[WorkerView]:
        return (v for v in self._ring.walk(job) if v in self._targets and v.digests(job))

    def _candidates(self, job: Job) -> list[WorkerView]:
        """A prefix's first homes, and the workers with the most unused room."""
        homes = list(islice(self._homes(job), 4 * _HOMES))
        emptiest = sorted(homes[_HOMES:], key=lambda v: v.resident_blocks - v.capacity_blocks)
        return homes[:_HOMES] + emptiest[:2]

    def _lost(
        self,
        view: WorkerView,
        digests: Sequence[int],
        blocks: int,
        stay_s: float,
        now_s: float,
        ahead: int = 0,
    ) -> float:
        """The work that is lost by giving a prompt's new `blocks` room for `stay_s`.

        Other wishes take `ahead` blocks first.
        """
        taken = max(view.pinned_blocks, view.leased_blocks) + ahead + blocks
        if blocks and taken > view.capacity_blocks:
            return inf
        size, work = view.block_size, 0.0
        for sign, new_blocks in ((1, ahead + blocks), (-1, ahead)):
            for span, lost in view.victims(digests, new_blocks):
                lost_work = self._rates.work((span.end - lost) * size, span.end * size)
                work += sign * lost_work * self._returns.chance_within(span, stay_s, now_s)
        return work

    def _consider_move(self, span: Span, view: WorkerView, now_s: float) -> None:
        """`view` is evicting `span`. Another worker may have only older things to lose."""
        use, job = span.use, span.job
        if use is None or job is None or job.content is None:
            return
        conversation = self._returns.conversation(job)
        chance, idle_s = self._returns.chance(span, now_s), now_s - use.used_s
        if conversation.moved or chance <= SPARE_PRICE:
            return
        wish = Wish(job, job.prompt_tokens, "move", view, use, now_s + idle_s)
        best_gain, best = 0.0, None
        for home in self._candidates(job):
            if home is not view and not self.errands.wishes.get(home):
                digests = wish.digests(home)
                held = home.match(digests)
                worth = chance - SPARE_PRICE * (1 + len(home.running))
                gain = worth * home.quote(job, held)[1]
                blocks = len(digests) - held
                # Between workers that are about as full, a move only passes the eviction on.
                if (
                    gain <= best_gain
                    or _age_s(home, digests, blocks, now_s) < (1 + HORIZON) * idle_s
                ):
                    continue
                gain -= self._lost(home, digests, blocks, HORIZON * idle_s, now_s)
                if gain > best_gain:
                    best_gain, best = gain, home
        if best:
            conversation.moved = True
            self.errands.wishes[best].append(wish)

    def _note_hit(self, ticket: Ticket, view: WorkerView, now_s: float) -> None:
        tokens = ticket.cached_tokens
        copy_s = self._rates.work(0, tokens) * view.token_s
        digest = ticket.digests[tokens // view.block_size - 1]
        half_life_s = 10 * copy_s + self._rates.decode_s.value
        hot = self._demand.hit(digest, ticket.job, tokens, half_life_s, now_s)
        if hot and (lacking := self._lacking(hot, ticket)):
            self._consider_copy(hot, ticket, view, lacking, copy_s, now_s)

    def _lacking(self, hot: Hot, ticket: Ticket) -> list[WorkerView]:
        """Where another copy could go. Copies at most double, since the first may be enough."""
        wished = {view for view, wish in self.errands.pending() if wish.job is hot.job}
        others = [v for v in ticket.held if v in self._targets and v not in wished]
        lacking = [v for v in others if 2 * ticket.held[v] * v.block_size < hot.tokens]
        holders = len(others) - len(lacking)
        in_demand = hot.hits >= _HITS_A_COPY * (holders + len(wished) + 1)
        return lacking if in_demand and len(wished) < holders else []

    def _consider_copy(
        self,
        hot: Hot,
        ticket: Ticket,
        view: WorkerView,
        lacking: Sequence[WorkerView],
        copy_s: float,
        now_s: float,
    ) -> None:
        """Copy a shared prefix once going without has cost as much as the copy will."""
        decoding_s, job = self._costs.decoding_s, ticket.job
        costs_s = {v: max(v.free_at_s - now_s, 0) + decoding_s(job, v) for v in lacking}
        best = min(costs_s, key=costs_s.__getitem__)
        hot.regret_s += max(now_s - ticket.arrived_s + decoding_s(job, view) - costs_s[best], 0)
        if hot.regret_s > copy_s:
            deadline_s = now_s + patience_s(best, self._rates)
            wish = Wish(hot.job, hot.tokens, "replicate", view, deadline_s=deadline_s)
            digests = wish.digests(best)
            blocks = len(digests) - best.match(digests)
            lost = self._lost(best, digests, blocks, self._rates.decode_s.value, now_s)
            if hot.regret_s > copy_s + lost * view.token_s:
                hot.regret_s = 0.0
                self.errands.wishes[best].appendleft(wish)


def _age_s(view: WorkerView, digests: Sequence[int], blocks: int, now_s: float) -> float:
    """How long the youngest of what a prompt's new `blocks` would evict has been idle."""
    if view.resident_blocks + blocks <= view.capacity_blocks:
        return inf
    # After a recall the engine holds more than the view knows the order of.
    return min((now_s - span.used_s for span, _ in view.victims(digests, blocks)), default=0.0)


def _live(view: WorkerView, now_s: float) -> Iterator[tuple[Job, Span]]:
    """The prompts on a worker that may return and can be sent again, the newest first."""
    running = (ticket for ticket in view.running if not ticket.errand)
    spans = (Span(t.digests, 0, len(t.digests), now_s, job=t.job) for t in running)
    for span in chain(spans, reversed(view.idle)):
        if span.job and span.job.content is not None and not (span.use and span.use.superseded):
            yield span.job, span
