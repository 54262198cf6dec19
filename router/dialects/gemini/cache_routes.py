"""The `cachedContents` resource."""

import re
from datetime import datetime
from functools import partial
from time import time
from typing import Annotated

from msgspec import Meta, Struct

from warmroute.router.asgi import while_connected
from warmroute.router.dialects.engine_request import Name
from warmroute.router.dialects.gemini.caches import PREFIX, NamedCaches
from warmroute.router.dialects.gemini.wire import (
    VERSIONS,
    Object,
    error_body,
    picked,
    read,
    timestamp,
    top_level,
)
from warmroute.router.errors import ApiError
from warmroute.router.routes import Route, Visit
from warmroute.router.store import NamedCache

_DEFAULT_LIFETIME_S = 3600.0
_MAX_LIFETIME_S = 10 * 365 * 86400
_MAX_PAGE = 1000
_DURATION = re.compile(r"[0-9]{1,12}(\.[0-9]{1,9})?s")


class _Settings(Struct):
    model: Name | None = None
    display_name: Annotated[str, Meta(max_length=128)] | None = None
    ttl: str | None = None
    expire_time: Annotated[datetime, Meta(tz=True)] | None = None


class _Paging(Struct):
    page_size: Annotated[int, Meta(ge=0)] = 0
    page_token: str = ""


def _expiry_s(settings: _Settings) -> float | None:
    now_s = time()
    if settings.ttl is not None and settings.expire_time:
        raise ApiError(400, "Set `ttl` or `expireTime`, not both.")
    if settings.expire_time:
        expires_s = settings.expire_time.timestamp()
    elif settings.ttl is None:
        return None
    elif _DURATION.fullmatch(settings.ttl):
        expires_s = now_s + float(settings.ttl[:-1])
    else:
        raise ApiError(400, "`ttl` must be a number of seconds followed by `s`, such as `3.5s`.")
    if not now_s < expires_s <= now_s + _MAX_LIFETIME_S:
        raise ApiError(400, "A cache must expire in the future, and within ten years.")
    return expires_s


def _shown(cache: NamedCache) -> Object:
    return {
        "name": PREFIX + cache.id,
        "displayName": cache.display_name,
        "model": f"models/{cache.model}",
        "createTime": timestamp(cache.created_s),
        "updateTime": timestamp(cache.updated_s),
        "expireTime": timestamp(cache.expires_s),
        "usageMetadata": {"totalTokenCount": cache.tokens},
    }


async def _create(caches: NamedCaches, visit: Visit) -> None:
    fields = await visit.parse(lambda: top_level(visit.body))
    settings = picked(_Settings, fields)
    if not settings.model:
        raise ApiError(400, "`model` is required.")
    model = settings.model.removeprefix("models/")
    visit.find(model)
    expires_s = _expiry_s(settings) or time() + _DEFAULT_LIFETIME_S
    creating = caches.create(visit.tenant, model, settings.display_name or "", expires_s, fields)
    if cache := await while_connected(visit.receive, creating):
        await visit.respond(_shown(cache))


async def _list(caches: NamedCaches, visit: Visit) -> None:
    paging = read(_Paging, dict(visit.query), "query")
    size = min(paging.page_size or 100, _MAX_PAGE)
    found = await caches.page(visit.tenant, paging.page_token, size + 1)
    page: Object = {"cachedContents": [_shown(cache) for cache in found[:size]]}
    if len(found) > size:
        page["nextPageToken"] = found[size - 1].id
    await visit.respond(page)


async def _get(caches: NamedCaches, visit: Visit) -> None:
    await visit.respond(_shown(await caches.get(visit.tenant, visit.parameters["id"])))


async def _patch(caches: NamedCaches, visit: Visit) -> None:
    expires_s = _expiry_s(await visit.parse(lambda: picked(_Settings, top_level(visit.body))))
    if expires_s is None:
        raise ApiError(400, "Set `ttl` or `expireTime`. Nothing else of a cache can change.")
    cache = await caches.set_expiry(visit.tenant, visit.parameters["id"], expires_s)
    await visit.respond(_shown(cache))


async def _delete(caches: NamedCaches, visit: Visit) -> None:
    await caches.delete(visit.tenant, visit.parameters["id"])
    await visit.respond({})


def cache_routes(caches: NamedCaches) -> list[Route]:
    every = re.compile(f"{VERSIONS}/cachedContents")
    one = re.compile(f"{VERSIONS}/{PREFIX}(?P<id>[^/]+)")
    table = [
        ("POST", every, _create),
        ("GET", every, _list),
        ("GET", one, _get),
        ("PATCH", one, _patch),
        ("DELETE", one, _delete),
    ]
    return [Route(method, path, partial(do, caches), error_body) for method, path, do in table]
