"""Listing leases and ending them."""

import re
from collections.abc import Iterator
from time import monotonic

from warmroute.router.core.leases import Lease
from warmroute.router.dialects.openai import error_body
from warmroute.router.errors import ApiError
from warmroute.router.fleet import Fleet
from warmroute.router.pool import Pool
from warmroute.router.routes import Route, Visit


def live_leases(pool: Pool, now_s: float) -> Iterator[Lease]:
    """The scheduler clears away expired ones only now and then."""
    return (lease for lease in pool.dispatcher.scheduler.leases if now_s < lease.expires_s)


def _by_id(fleet: Fleet, now_s: float) -> Iterator[tuple[str, Pool, Lease]]:
    for pool in fleet.pools.values():
        for lease in live_leases(pool, now_s):
            yield lease.name or f"{lease.key:016x}", pool, lease


async def _list(visit: Visit) -> None:
    now_s = monotonic()
    leases = [
        {
            "id": lease_id,
            "model": lease.job.adapter or pool.name,
            "tenant": lease.tenant,
            "worker": lease.worker,
            "tokens": lease.tokens,
            "cached": lease.view.usable and lease.view.has(lease.digests),
            "lifetime_s": lease.lifetime_s,
            "left_s": round(lease.expires_s - now_s, 3),
        }
        for lease_id, pool, lease in _by_id(visit.gateway.fleet, now_s)
    ]
    await visit.respond({"leases": leases})


async def _end(visit: Visit) -> None:
    wanted = visit.parameters["lease"]
    for lease_id, pool, lease in _by_id(visit.gateway.fleet, monotonic()):
        if lease_id == wanted:
            pool.dispatcher.end_lease(lease.key)
            await visit.respond({"ended": lease_id})
            return
    raise ApiError(404, f"There is no lease {wanted}. It may have expired.")


ROUTES = [
    Route("GET", "/admin/leases", _list, error_body, "admin"),
    Route("DELETE", re.compile("/admin/leases/(?P<lease>.+)"), _end, error_body, "admin"),
]
