"""Decides which waiting jobs go now, and where.

Jobs choose in the queue's order. Each takes the worker that costs least, counting the wait for it.
If that worker is ready the job goes; if not, it keeps its place here and claims the worker, so that
the jobs behind it count on a longer wait. No plan outlives the round that made it.
"""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from math import inf
from operator import attrgetter

from warmroute.router.core.cost import Costs, Weights
from warmroute.router.core.rates import Rates
from warmroute.router.core.slot import Slot, survey
from warmroute.router.core.ticket import Ticket
from warmroute.router.core.view import WorkerView

# A prefill is recalled only if what is left of it is this many times the job that would pass.
PASSING = 3.0
# In a calm fleet it must also be this many times the usual prefill.
_CALM_PASSING = 6.0
# The part of that rest which counts as a delay to the passing job's reply.
_INTERLEAVING = 0.6
# Once this many jobs have found no room, the longer ones behind them are not tried. As many again
# are, if the guard must yield to them.
_MOST_WITHOUT_ROOM = 6
# The guard yields to a job that has waited this many times its own prefill.
_PATIENCE = 12.0
_BEFORE_ROOM = attrgetter("cost_s")
_SHOWN_OFFERS = 8

# A worker, its cached tokens, and the cost of the wait, of running and of room.
ShownOffer = tuple[str, int, float, float, float | None]


@dataclass(eq=False, slots=True)
class Offer:
    """What one worker would cost a job."""

    view: WorkerView
    cached_tokens: int
    work: float
    # The job that must make way first.
    recalled: Ticket | None
    wait_s: float
    # With the wait, and without the room.
    cost_s: float
    # Reckoned only while the offer could still win.
    room_s: float | None = None
    fits: bool = True
    let_in: bool = True


def shown_offers(ticket: Ticket) -> list[ShownOffer]:
    """What a placed job weighed: the cheapest, its own worker, and the one with most cached."""
    offers = ticket.offers
    if len(offers) > _SHOWN_OFFERS:
        most = max(offer.cached_tokens for offer in offers)
        warmest = next(offer for offer in offers if offer.cached_tokens == most)
        offers = sorted(offers, key=lambda o: (o.view is not ticket.view, o is not warmest))
    return [
        (o.view.info.name, o.cached_tokens, o.wait_s, o.cost_s - o.wait_s, o.room_s)
        for o in offers[:_SHOWN_OFFERS]
    ]


class Round:
    def __init__(
        self,
        views: Iterable[WorkerView],
        costs: Costs,
        weights: Weights,
        rates: Rates,
        now_s: float,
    ) -> None:
        self._costs, self._weights, self._rates, self._now_s = costs, weights, rates, now_s
        # When a job that must wait might be able to go, though nothing else has happened.
        self.wake_at_s = inf
        # The workers that a job is waiting for.
        self.wanted: set[WorkerView] = set()
        # What the last job to choose has weighed.
        self.offers: list[Offer] = []
        self._slots: dict[WorkerView, Slot] = {}
        # The workers that some job could go to now.
        self._open: dict[WorkerView, None] = {}
        self._no_room = 0
        self._most_without_room = _MOST_WITHOUT_ROOM
        ready, pinned_share = 0, 0.0
        for view in views:
            ready += self.survey(view).ready
            pinned_share += view.pinned_blocks / view.capacity_blocks
        self._judge_calm(len(self._slots), ready, pinned_share)

    @property
    def over(self) -> bool:
        return not self._open or self._no_room >= 2 * self._most_without_room

    def survey(self, view: WorkerView) -> Slot:
        """Called again whenever a worker has been sent something."""
        slot = self._slots[view] = survey(view, self._weights, self._rates, self._now_s)
        if slot.opens_at_s < self.wake_at_s:
            self.wake_at_s = slot.opens_at_s
        if slot.ready or slot.spare_work > 0 or slot.long:
            self._open[view] = None
        else:
            self._open.pop(view, None)
        return slot

    def close(self, view: WorkerView) -> None:
        self._open.pop(view, None)

    def candidates(self, ticket: Ticket) -> Sequence[WorkerView] | None:
        """The workers that a job should weigh: none, unless one could take it now.

        None ends the round.
        """
        views = self._takers(ticket, self._open)
        if not views:
            return ()
        if len(views) == len(self._slots):
            return views
        # The busy worker that will be free first may be worth waiting for.
        slots = self._slots
        busy = [view for view, slot in slots.items() if not slot.ready]
        soonest = [min(busy, key=lambda view: slots[view].wait_s)] if busy else []
        return list(dict.fromkeys((*views, *ticket.holders, *soonest)))

    def choose(self, ticket: Ticket, views: Iterable[WorkerView]) -> Offer | None:
        """None if the job is to wait."""
        best = self._weigh(ticket, views)
        if best is None:
            return None
        view, slot = best.view, self._slots[best.view]
        let_in = (best.let_in and not slot.guarded) or self._is_overdue(ticket)
        ready = view in self._open and (slot.ready or best.recalled or best.work <= slot.spare_work)
        if (best.fits and let_in and ready) or not self._weights.late_binding:
            return best
        self._claim(ticket, best, bool(ready))
        return None

    def _weigh(self, ticket: Ticket, views: Iterable[WorkerView]) -> Offer | None:
        job, held, costs, now_s = ticket.job, ticket.held, self._costs, self._now_s
        offers = self.offers = []
        for view in views:
            if view in held:
                slot = self._slots[view]
                blocks = held[view] = view.match(view.digests(job), held[view])
                cached_tokens, work = view.quote(job, blocks)
                wait_s, recalled = slot.wait_s, None
                if slot.long and self._may_pass(ticket, work, slot):
                    # The long job waits for this one and is sent again, then stalls its reply.
                    passing_s = slot.recall_s + (work + 3 * self._rates.fixed_work) * view.token_s
                    passing_s += _INTERLEAVING * slot.long_work * view.token_s
                    if passing_s < wait_s:
                        wait_s, recalled = passing_s, slot.long
                cost_s = wait_s + costs.running_s(ticket, view, work, now_s)
                offers.append(Offer(view, cached_tokens, work, recalled, wait_s, cost_s))

        # Room is dear to reckon and can only add to a cost, so most offers never need it.
        offers.sort(key=_BEFORE_ROOM)
        best_s, best = inf, None
        for offer in offers:
            if offer.cost_s >= best_s:
                break
            view = offer.view
            offer.room_s, offer.fits, offer.let_in = costs.room_s(
                ticket, view, held[view], offer.work, self._slots[view].claimed_blocks, now_s
            )
            if offer.cost_s + offer.room_s < best_s:
                best_s, best = offer.cost_s + offer.room_s, offer
        return best

    def _claim(self, ticket: Ticket, offer: Offer, ready: bool) -> None:
        """The job waits for a worker. If that is `ready`, it waits for room."""
        view, slot = offer.view, self._slots[offer.view]
        self.wanted.add(view)
        self._no_room += ready
        if offer.fits and ready:
            # What the guard protects grows older, so it is asked again.
            slot.guarded = True
            self.wake_at_s = min(self.wake_at_s, self._now_s + self._own_s(ticket) / 4)
        else:
            self.close(view)
            slot.long = None
        slot.wait_s += offer.work * view.token_s
        slot.claimed_blocks += view.blocks_for(ticket.job)

    def _judge_calm(self, workers: int, ready: int, pinned_share: float) -> None:
        # A reply that has passed a prefill is then stalled by it. In a calm fleet, where waits are
        # rare, only a very long prefill is worth that.
        calm = 2 * ready >= workers > 4 * pinned_share
        self._least_long_work = _CALM_PASSING * self._rates.request_work.value if calm else 0.0

    def _own_s(self, ticket: Ticket) -> float:
        return max(ticket.work, self._rates.request_work.value) * self._rates.pace.token_s

    def _is_overdue(self, ticket: Ticket) -> bool:
        return self._now_s - ticket.arrived_s > _PATIENCE * self._own_s(ticket)

    def _takers(self, ticket: Ticket, views: Iterable[WorkerView]) -> list[WorkerView]:
        """Those of the open `views` that could take a job, were its work the least that it can."""
        # Only a job that has found no room can have set a guard.
        overdue = self._no_room and self._is_overdue(ticket)
        if self._no_room >= (2 if overdue else 1) * self._most_without_room:
            return []
        work, slots = ticket.work, self._slots
        return [
            view
            for view in views
            if (slot := slots[view]).ready
            or work <= slot.spare_work
            or (slot.long and self._may_pass(ticket, work, slot))
            if overdue or not slot.guarded
        ]

    def _may_pass(self, ticket: Ticket, work: float, slot: Slot) -> bool:
        return (
            slot.long is not None
            and slot.long_work > self._least_long_work
            and PASSING * (work + self._rates.fixed_work) < slot.long_work
            # A priority orders only its own tenant's jobs.
            and (
                ticket.job.priority <= slot.long.job.priority
                or ticket.job.share != slot.long.job.share
            )
        )
