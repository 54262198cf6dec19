"""Brings a prefix from another region, once its requests have come to enter this one for good."""

from collections.abc import Sequence

from cachetools import LRUCache

from warmroute.router.core.cost import Costs
from warmroute.router.core.errands import Errands, Wish, patience_s
from warmroute.router.core.rates import Rates
from warmroute.router.core.rebalancer import SPARE_PRICE
from warmroute.router.core.ticket import Ticket
from warmroute.router.core.view import WorkerView

_REMEMBERED = 16_384
# A visit of fewer turns than this is never a move.
_LEAST_TRIPS = 3


class Homing:
    def __init__(self, errands: Errands, costs: Costs, rates: Rates) -> None:
        self._errands, self._costs, self._rates = errands, costs, rates
        # By the first block that this region lacks: the trips made for it, and what they lost.
        self._trips: LRUCache[int, tuple[int, float]] = LRUCache(_REMEMBERED)

    def note(
        self, ticket: Ticket, views: Sequence[WorkerView], lost_s: float, now_s: float
    ) -> None:
        """A job has gone where its prefix is, and would be `lost_s` sooner were that here.

        One of `views` computes it, in spare time, once the trips have cost as much as that will.
        """
        job, key = ticket.job, ticket.missing
        if key is None or job.content is None:
            return
        trips, regret_s = self._trips.pop(key, (0, 0.0))
        trips, regret_s = trips + 1, max(regret_s + lost_s, 0)
        if trips >= _LEAST_TRIPS:
            wish = Wish(job, job.prompt_tokens, "move")
            costs_s = {view: self._cost_s(wish, view, now_s) for view in views}
            if costs_s and costs_s[view := min(costs_s, key=costs_s.__getitem__)] < regret_s:
                wish.deadline_s = now_s + patience_s(view, self._rates)
                self._errands.wishes[view].append(wish)
                return
        self._trips[key] = trips, regret_s

    def _cost_s(self, wish: Wish, view: WorkerView, now_s: float) -> float:
        digests = wish.digests(view)
        held = view.match(digests)
        saving, turnover_s = self._costs.evicted(view, digests, len(digests) - held, now_s)
        spare_work = SPARE_PRICE * (1 + view.in_flight) * view.quote(wish.job, held)[1]
        return (spare_work + saving * turnover_s) * view.token_s
