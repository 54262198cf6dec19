"""Keeps a tenant that floods the fleet off the few workers that the other tenants need.

Turns in the queue are not enough: under a flood every worker is always in the middle of a long
step, and its cache is soon flushed.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from math import ceil, exp, inf

from warmroute.router.core.job import Job
from warmroute.router.core.queue import Queue
from warmroute.router.core.rates import Rates
from warmroute.router.core.ticket import Ticket
from warmroute.router.core.view import WorkerView

_REVIEW_S = 1.0
# A tenant's demand is its mean over about this long, and it counts as gone after as long a pause.
_MEMORY_S = 30.0
# A tenant floods the fleet when it has this many jobs waiting for each worker.
_FLOOD_JOBS = 2
# The other tenants get enough workers that their prefills take this part of the time.
_UTILIZATION = 0.2


@dataclass(slots=True)
class _Tenant:
    weight: float
    seen_s: float
    # What it has sent lately, faded.
    work: float = 0.0
    floods_until_s: float = -inf


class Shelter:
    def __init__(self, rates: Rates) -> None:
        self._rates = rates
        self._tenants: dict[str, _Tenant] = {}
        self._flooding: set[str] = set()
        self._views: Sequence[WorkerView] = []
        self._review_at_s = -inf

    def note(self, ticket: Ticket, now_s: float) -> None:
        share = ticket.job.share
        tenant = self._tenants.get(share.tenant)
        if tenant is None:
            tenant = self._tenants[share.tenant] = _Tenant(share.weight, now_s)
        tenant.work = tenant.work * exp((tenant.seen_s - now_s) / _MEMORY_S) + ticket.work
        tenant.seen_s = now_s

    def floods(self, job: Job) -> bool:
        return job.share.tenant in self._flooding

    def outside(self, views: list[WorkerView]) -> list[WorkerView]:
        """Those of `views` that a flood may use."""
        sheltered = set(self._views)
        return [view for view in views if view not in sheltered] or views

    def review(self, queue: Queue, views: Sequence[WorkerView], now_s: float) -> bool:
        """Returns whether what is allowed has changed."""
        if len(self._tenants) < 2 or now_s < self._review_at_s:
            return False
        self._review_at_s = now_s + _REVIEW_S
        for name, jobs in queue.lengths().items():
            if jobs > _FLOOD_JOBS * len(views):
                self._tenants[name].floods_until_s = now_s + _MEMORY_S / 3
        flooding = {name for name, tenant in self._tenants.items() if now_s < tenant.floods_until_s}
        others = [
            tenant
            for name, tenant in self._tenants.items()
            if name not in flooding and now_s < tenant.seen_s + _MEMORY_S
        ]
        sheltered: Sequence[WorkerView] = []
        if flooding and others:
            weight = sum(tenant.weight for tenant in others)
            share = weight / (weight + sum(self._tenants[name].weight for name in flooding))
            busy = sum(tenant.work for tenant in others) / _MEMORY_S * self._rates.pace.token_s
            needed = busy / _UTILIZATION
            # A worker that is given back is flushed, so one is kept until it is clearly spare.
            count = max(ceil(needed), min(len(self._views), ceil(2 * needed)))
            # By name, so that routers agree.
            staying = sorted((v for v in views if not v.draining), key=lambda v: v.info.name)
            sheltered = staying[: min(count, int(share * len(staying)))]
        before = self._flooding, self._views
        self._flooding, self._views = flooding if sheltered else set(), sheltered
        return before != (self._flooding, self._views)
