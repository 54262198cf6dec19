"""Draining a worker, and undoing that."""

import re
from collections.abc import Collection

from warmroute.router.dialects.openai import error_body
from warmroute.router.errors import ApiError
from warmroute.router.fleet import Fleet
from warmroute.router.pool import Pool
from warmroute.router.routes import Route, Visit


def named(pool: Pool, names: Collection[str]) -> list[str]:
    """The workers with these names. An engine's name stands for all its data-parallel ranks."""
    known = (view.info.name for view in pool.present())
    return [name for name in known if name in names or re.sub(r"-dp\d+$", "", name) in names]


def check_can_leave(fleet: Fleet, names: Collection[str]) -> None:
    """Raises ApiError if requests would fail without these workers."""
    for pool in fleet.pools.values():
        leaving = named(pool, names)
        views = [view for view in pool.usable() if not view.draining]
        staying = [view.info for view in views if view.info.name not in leaving]
        for info in (view.info for view in views if view.info.name in leaving):
            for served in (pool.name, *info.adapters):
                if not any(served in (pool.name, *other.adapters) for other in staying):
                    message = f"No other worker could serve {served} in place of {info.name}."
                    raise ApiError(409, f"{message} Add or resume one first.")


def _find(visit: Visit) -> tuple[Pool, list[str]]:
    name = visit.parameters["worker"]
    for pool in visit.gateway.fleet.pools.values():
        if workers := named(pool, [name]):
            return pool, workers
    raise ApiError(404, f"There is no worker {name}. `warmroute status` lists those there are.")


async def _drain(visit: Visit) -> None:
    pool, workers = _find(visit)
    check_can_leave(visit.gateway.fleet, workers)
    pool.dispatcher.drain(workers)
    await visit.respond({"workers": workers})


async def _resume(visit: Visit) -> None:
    pool, workers = _find(visit)
    pool.dispatcher.resume(workers)
    await visit.respond({"workers": workers})


_PATH = re.compile("/admin/workers/(?P<worker>.+)/drain")
ROUTES = [
    Route("POST", _PATH, _drain, error_body, "admin"),
    Route("DELETE", _PATH, _resume, error_body, "admin"),
]
