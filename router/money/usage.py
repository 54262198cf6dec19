"""`GET /admin/usage`: the store's totals for a period."""

from dataclasses import asdict
from functools import partial

from warmroute.router.dialects.openai import error_body
from warmroute.router.errors import ApiError
from warmroute.router.routes import Route, Visit
from warmroute.router.store import Store

_LAST_S = 1 << 40


def _bound_s(visit: Visit, name: str, default: int) -> int:
    given = visit.query.get(name, str(default))
    if not (given.isascii() and given.isdigit() and len(given) < 20):
        raise ApiError(400, f"`{name}` must be a Unix time, in whole seconds.", field=name)
    return min(int(given), _LAST_S)


async def _totals(store: Store, visit: Visit) -> None:
    period = _bound_s(visit, "since_s", 0), _bound_s(visit, "until_s", _LAST_S)
    totals = await store.usage_totals(*period)
    rows = [
        {"tenant": tenant, "model": model} | asdict(totals[tenant, model])
        for tenant, model in sorted(totals)
    ]
    await visit.respond({"usage": rows})


def routes(store: Store) -> list[Route]:
    return [Route("GET", "/admin/usage", partial(_totals, store), error_body, "admin")]
