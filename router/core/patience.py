"""Which waiting jobs to refuse: those that have waited too long, or that would have to."""

from collections import OrderedDict
from collections.abc import Iterator
from itertools import takewhile
from math import inf

from warmroute.router.core.job import QueueLimits
from warmroute.router.core.queue import Queue
from warmroute.router.core.rates import Rates
from warmroute.router.core.ticket import Ticket

_MOST_RETRY_AFTER_S = 60


class Patience:
    """Each ticket that is yielded, with its reason, must leave before the next is asked for."""

    def __init__(self, limits: QueueLimits, queue: Queue, rates: Rates) -> None:
        self._limits, self._queue, self._rates = limits, queue, rates
        self._arrivals: OrderedDict[Ticket, None] = OrderedDict()

    @property
    def next_expiry_s(self) -> float:
        oldest = next(iter(self._arrivals), None)
        return oldest.arrived_s + self._limits.max_wait_s if oldest else inf

    def arrive(self, ticket: Ticket) -> None:
        self._arrivals[ticket] = None
        # Any later, and it might be refused for a wait that its recall has caused.
        ticket.recallable_until_s = ticket.arrived_s + self._limits.max_wait_s / 2

    def come_back(self, ticket: Ticket) -> None:
        """A recalled job's wait counts from its first arrival."""
        older = list(takewhile(lambda other: other.arrived_s < ticket.arrived_s, self._arrivals))
        self._arrivals[ticket] = None
        for other in (ticket, *reversed(older)):
            self._arrivals.move_to_end(other, last=False)

    def leave(self, ticket: Ticket) -> None:
        self._arrivals.pop(ticket, None)

    def retry_after_s(self, workers: int) -> float:
        return min(self._backlog_s(workers), _MOST_RETRY_AFTER_S)

    def excess(self, workers: int) -> Iterator[tuple[Ticket, str]]:
        """Those to refuse now, since they could only be refused later."""
        queue, limits = self._queue, self._limits
        while len(queue) > 1:
            if queue.body_bytes > limits.max_bytes:
                yield queue.last(by_bytes=True), "The queue is full."
            elif self._backlog_s(workers) > limits.max_wait_s:
                yield queue.last(by_bytes=False), "The fleet is overloaded."
            else:
                return

    def expired(self, now_s: float) -> Iterator[tuple[Ticket, str]]:
        while self.next_expiry_s <= now_s:
            reason = f"no worker came free in {self._limits.max_wait_s:g} s"
            yield next(iter(self._arrivals)), f"The fleet is overloaded: {reason}."

    def _backlog_s(self, workers: int) -> float:
        return self._queue.work * self._rates.pace.token_s / max(workers, 1)
