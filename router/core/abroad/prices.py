"""What one more job would cost in a region, by its work. Regions compare themselves on this."""

from bisect import bisect_left
from collections.abc import Iterable, Sequence
from math import inf

from warmroute.router.core.cost import Costs
from warmroute.router.core.job import Job
from warmroute.router.core.rates import Rates
from warmroute.router.core.ticket import Ticket
from warmroute.router.core.view import WorkerView

WORKS: list[int] = [256 * 4**step for step in range(6)]
# While a worker's jobs stay the same, its costs change only as its cache grows older.
_KEPT_S = 2.0


def price_s(prices_s: Sequence[float], work: float) -> float:
    upper = min(max(bisect_left(WORKS, work), 1), len(WORKS) - 1)
    part = (work - WORKS[upper - 1]) / (WORKS[upper] - WORKS[upper - 1])
    return prices_s[upper - 1] + part * (prices_s[upper] - prices_s[upper - 1])


def shared_work(work: float, others: Iterable[float]) -> float:
    """With the shortest served first, of any two jobs one waits for the lesser work."""
    return sum(min(work, other) for other in others)


class Prices:
    def __init__(self, costs: Costs, rates: Rates) -> None:
        self._costs, self._rates = costs, rates
        # By worker: the blocks in flight, the time of the quote, and the cost of each of WORKS.
        self._quotes: dict[WorkerView, tuple[int, float, list[float]]] = {}

    def quote(
        self, views: Iterable[WorkerView], waiting: Sequence[Ticket], weight: float, now_s: float
    ) -> list[float]:
        """For each of WORKS: a cold prompt's cost on the best of `views`, and to the queue.

        Each of `waiting` stands for `weight` jobs on every worker.
        """
        offers = [self._offer_s(view, now_s) for view in views]
        if not offers:
            return [inf] * len(WORKS)
        prices_s = [min(each) for each in zip(*offers, strict=True)]
        for index, work in enumerate(WORKS if waiting else ()):
            queued_s = shared_work(work, (t.work for t in waiting)) * self._rates.pace.token_s
            # Jobs also wait for memory, which only their waiting shows.
            waited_s = sum(now_s - t.arrived_s for t in waiting if t.work <= 2 * work)
            prices_s[index] += (queued_s + waited_s) * weight
        return prices_s

    def _offer_s(self, view: WorkerView, now_s: float) -> list[float]:
        blocks, quoted_s, costs_s = self._quotes.get(view, (0, -inf, []))
        if blocks != view.context_blocks or now_s > quoted_s + _KEPT_S:
            costs_s = [self._cold_s(view, work, now_s) for work in WORKS]
            self._quotes[view] = view.context_blocks, now_s, costs_s
        if not view.prefilling:
            return costs_s
        return [cost_s + abs(view.free_at_s - now_s) for cost_s in costs_s]

    def _cold_s(self, view: WorkerView, work: float, now_s: float) -> float:
        # The inverse of `rates.work`.
        tokens = int(2 * work / (1 + (1 + 2 * self._rates.attention * work) ** 0.5))
        ticket = Ticket(Job(tokens, {}, 0), now_s, held={view: 0}, work=work)
        room_s = self._costs.room_s(ticket, view, 0, work, 0, now_s)[0]
        return self._costs.running_s(ticket, view, work, now_s) + room_s
