"""Named caches: the store says which exist, and the leading router keeps a lease on each.

Among several regions, the lease is kept wherever the cache is in use, and where it was used last.
"""

import asyncio
import logging
from collections.abc import Iterator, Mapping, Set
from contextlib import suppress
from dataclasses import replace
from itertools import count
from secrets import token_hex
from time import time
from typing import NoReturn

from cachetools import TTLCache
from msgspec.json import encode

from warmroute.router.dialects import Marker, Request
from warmroute.router.dialects.engine_request import chat_fields
from warmroute.router.dialects.gemini.request import PREAMBLE, Fields, prompt_fields
from warmroute.router.dialects.gemini.wire import top_level
from warmroute.router.errors import ApiError
from warmroute.router.exchange import Exchange
from warmroute.router.gateway import Gateway
from warmroute.router.prompt.prompt import TOOLS
from warmroute.router.store import NamedCache, Store
from warmroute.router.tenants import Tenant, Tenants

logger = logging.getLogger(__name__)

PREFIX = "cachedContents/"
# How soon a router learns of what another has created, changed or deleted.
SYNC_S = 5.0
# Re-warming waits in the queue behind everything that a user is waiting for.
_LAST = 2**31 - 1
# A cache is in use in a region whose router is asked for it this often in IN_USE_S. Fewer requests
# can go to the region that has it.
USES = 3
IN_USE_S = 600.0
# A cache is leased before it is stored, so a lease without one may only be early.
STRAY_S = 600.0


class NamedCaches:
    def __init__(self, gateway: Gateway, store: Store, tenants: Tenants) -> None:
        self._gateway = gateway
        self._store = store
        self._tenants = tenants
        # By id, each cache as it was when this router last asked for its lease.
        self._leased: dict[str, NamedCache] = {}
        # By id, since when each lease has had no cache that belongs here.
        self._strays_s: dict[str, float] = {}
        self._uses: TTLCache[str, Iterator[int]] = TTLCache(1 << 16, IN_USE_S)
        self._changed = asyncio.Event()
        gateway.fleet.team.on_change.append(self._start_over)
        self._syncing = asyncio.create_task(self._keep_in_sync())

    async def close(self) -> None:
        self._syncing.cancel()
        await asyncio.wait([self._syncing])

    async def create(
        self, tenant: Tenant, model: str, display_name: str, expires_s: float, fields: Fields
    ) -> NamedCache:
        now_s = time()
        cache = NamedCache(
            tenant.name, token_hex(16), model, display_name, 0, now_s, now_s, expires_s
        )
        kept = {key: fields[key] for key in ("contents", *PREAMBLE) if key in fields}
        content = encode(kept | {"model": model})
        try:
            # First, so that a cache which no engine would take is never stored.
            exchange = await self._warm(tenant, cache, content)
            assert exchange.usage
            cache = replace(cache, tokens=exchange.marked_tokens[0] or exchange.usage.prompt_tokens)
            if self._store.abroad:
                # Before the cache, or other regions could find it with no holder and warm it.
                await self._store.use_cache(cache, exchange.served_in)
            await self._store.add_cache(cache, content)
        except BaseException:
            self._end_lease(cache.id)
            raise
        if exchange.served_in == self._gateway.region and self._gateway.fleet.team.leads:
            self._leased[cache.id] = cache
        return cache

    async def get(self, tenant: Tenant, id: str) -> NamedCache:
        return await self._store.cache(tenant.name, id) or _refuse()

    async def page(self, tenant: Tenant, after_id: str, limit: int) -> list[NamedCache]:
        return await self._store.caches(tenant.name, after_id, limit)

    async def content(self, tenant: Tenant, id: str) -> bytes:
        """JSON of the fields that the cache was made from, with `model`."""
        content = await self._store.cache_content(tenant.name, id) or _refuse()
        if self._store.abroad and next(self._uses.setdefault(id, count(1))) == USES:
            cache = await self.get(tenant, id)
            if self._can_warm(cache):
                await self._store.use_cache(cache, self._gateway.region)
                self._changed.set()
        return content

    async def set_expiry(self, tenant: Tenant, id: str, expires_s: float) -> NamedCache:
        cache = await self._store.set_cache_expiry(tenant.name, id, expires_s) or _refuse()
        self._changed.set()
        return cache

    async def delete(self, tenant: Tenant, id: str) -> None:
        if not await self._store.delete_cache(tenant.name, id):
            _refuse()
        self._end_lease(id)

    def _start_over(self) -> None:
        self._leased.clear()
        self._changed.set()

    async def _keep_in_sync(self) -> None:
        while True:
            self._changed.clear()
            try:
                if self._gateway.fleet.team.leads:
                    await self._sync()
            except ApiError:
                pass  # The store logs its own trouble.
            except Exception as error:
                # Without the message, which may quote a prompt.
                logger.error("Warming named caches failed with %s.", type(error).__name__)
            # After a restart, the caches should not wait long for a fleet that is still joining.
            wait_s = SYNC_S if self._gateway.fleet.ready else SYNC_S / 10
            with suppress(TimeoutError):
                async with asyncio.timeout(wait_s):
                    await self._changed.wait()

    async def _sync(self) -> None:
        # Taken first: a cache that is created during the query is not a deleted one.
        known = set(self._leased)
        live = await self._store.all_caches()
        if self._store.abroad:
            uses = await self._store.cache_uses()
            live = [cache for cache in live if self._belongs_here(uses.get(cache.id, {}))]
        for id in known - {cache.id for cache in live}:
            self._end_lease(id)
        self._end_strays({cache.id for cache in live})
        for cache in live:
            if self._leased.get(cache.id) != cache and self._can_warm(cache):
                await self._rewarm(cache)

    def _end_strays(self, live: Set[str]) -> None:
        """Another router or region may have made a cache here and deleted it, between two looks."""
        pools, now_s = self._gateway.fleet.pools.values(), time()
        names = (lease.name or "" for pool in pools for lease in pool.dispatcher.scheduler.leases)
        ids = {name.removeprefix(PREFIX) for name in names if name.startswith(PREFIX)} - live
        self._strays_s = {id: self._strays_s.get(id, now_s) for id in ids}
        for id, since_s in self._strays_s.items():
            if now_s > since_s + STRAY_S:
                self._end_lease(id)

    def _belongs_here(self, used_s: Mapping[str, float]) -> bool:
        """One from before there were regions is kept by all, until one of them uses it."""
        own_s = used_s.get(self._gateway.region, 0)
        # A region that goes on using it says so again only in its next period.
        return own_s >= min(max(used_s.values(), default=0), time() - 2 * IN_USE_S)

    def _can_warm(self, cache: NamedCache) -> bool:
        fleet, tenant = self._gateway.fleet, self._tenants.named(cache.tenant)
        pool = model.pool if (model := fleet.models.get(cache.model)) else None
        # A database that regions share also has the caches of tenants that may not be served here.
        allowed = tenant and tenant.allows(self._gateway.region)
        return bool(allowed and pool and pool.ready and any(pool.usable()))

    async def _rewarm(self, cache: NamedCache) -> None:
        tenant = self._tenants.named(cache.tenant)
        content = tenant and await self._store.cache_content(cache.tenant, cache.id)
        if not (tenant and content):
            return
        try:
            await self._warm(tenant, cache, content, _LAST)
        except ApiError as error:
            if error.status == 429 or error.status >= 500:
                return  # The next round tries again.
            logger.warning("%s%s cannot be warmed: status %d", PREFIX, cache.id, error.status)
        self._leased[cache.id] = cache

    async def _warm(
        self, tenant: Tenant, cache: NamedCache, content: bytes, priority: int = 0
    ) -> Exchange:
        request = await asyncio.to_thread(_warming, cache, content, priority)
        return await self._gateway.prewarm(tenant, request)

    def _end_lease(self, id: str) -> None:
        self._leased.pop(id, None)
        for pool in self._gateway.fleet.pools.values():
            pool.dispatcher.end_lease(PREFIX + id)


def _warming(cache: NamedCache, content: bytes, priority: int) -> Request:
    chat = prompt_fields(top_level(content))
    messages = chat["messages"]
    if not (messages or "tools" in chat):
        raise ApiError(400, "A cache needs `contents`, `systemInstruction` or `tools`.")
    last, part = len(messages) - 1 if messages else TOOLS, None
    if messages and messages[-1]["role"] == "user":
        # A request's own parts will join this message, so its end is not part of the prefix.
        part = len(messages[-1]["content"]) - 1
    else:
        messages.append({"role": "user", "content": ""})  # Many templates need one.
    marker = Marker(max(cache.expires_s - time(), 0), last, part, PREFIX + cache.id)
    return Request(
        "chat",
        cache.model,
        chat_fields(chat, streams=False),
        len(content),
        priority=priority,
        markers=[marker],
        conversation=cache.id.encode(),
    )


def _refuse() -> NoReturn:
    raise ApiError(403, "The cached content has expired, does not exist, or is not this key's.")
