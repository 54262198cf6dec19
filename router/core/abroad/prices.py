"""What one more job would cost in a region, by its work. Regions compare themselves on this."""

from bisect import bisect_left
from collections.abc import Iterable, Sequence
from heapq import nsmallest
from math import inf

from warmroute.router.core.cost import Costs
from warmroute.router.core.job import Job
from warmroute.router.core.rates import Rates
from warmroute.router.core.ticket import Ticket
from warmroute.router.core.view import WorkerView

WORKS = [256 * 4**step for step in range(6)]
# The least busy workers set the price, and weighing all of a large fleet would take too long.
_SAMPLED = 6
import os
K = lambda n, d: float(os.environ.get("K_" + n, d))
_AGE, _QUEUE, _ROOM = K("AGE", 1), K("QUEUE", 1), K("ROOM", 1)


def price_s(prices_s: Sequence[float], work: float) -> float:
    upper = min(max(bisect_left(WORKS, work), 1), len(WORKS) - 1)
    part = (work - WORKS[upper - 1]) / (WORKS[upper] - WORKS[upper - 1])
    return prices_s[upper - 1] + part * (prices_s[upper] - prices_s[upper - 1])


def shared_work(work: float, others: Iterable[float]) -> float:
    """With the shortest served first, of any two jobs one waits for the lesser work."""
    return sum(min(work, other) for other in others)


def quote_prices(
    views: Sequence[WorkerView], waiting: Sequence[Ticket], costs: Costs, rates: Rates, now_s: float
) -> list[float]:
    """For each of WORKS: a cold prompt's cost on its best worker, and its effect on the queue."""
    if not views:
        return [inf] * len(WORKS)
    sampled = nsmallest(_SAMPLED, views, key=lambda v: (bool(v.prefilling), v.pinned_blocks))
    prices_s = []
    for work in WORKS:
        ticket = Ticket(Job(_tokens_for(work, rates), {}, 0), now_s, work=work)
        ticket.held = dict.fromkeys(sampled, 0)
        best_s = min(
            (abs(view.free_at_s - now_s) if view.prefilling else 0.0)
            + costs.running_s(ticket, view, work, now_s)
            + _ROOM * costs.room_s(ticket, view, 0, work, 0, now_s)[0]
            for view in sampled
        )
        queued_s = shared_work(work, (other.work for other in waiting)) * rates.pace.token_s
        # Jobs also wait for memory, which only their waiting shows.
        ages_s = [now_s - other.arrived_s for other in waiting if other.work <= 2 * work]
        prices_s.append(best_s + (_QUEUE * queued_s + _AGE * sum(ages_s)) / len(views))
    return prices_s


def _tokens_for(work: float, rates: Rates) -> int:
    """The inverse of `rates.work` for a cold prompt."""
    return int(2 * work / (1 + (1 + 2 * rates.attention * work) ** 0.5))
