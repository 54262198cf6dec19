"""The store as the event loop sees it: calls run on threads, and a failure is a 503."""

import asyncio
import logging
import threading
from collections.abc import Awaitable, Callable, Coroutine, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path
from time import time
from typing import TYPE_CHECKING, Any, Protocol, TypeVar

from warmroute.router.errors import ApiError
from warmroute.router.store.errors import StoreDown
from warmroute.router.store.records import (
    Change,
    Copy,
    HourOfUsage,
    NamedCache,
    StoredResponse,
    Tally,
)

if TYPE_CHECKING:
    from warmroute.router.store.queries import Queries

logger = logging.getLogger(__name__)

# How often usage is written and expired content removed.
TICK_S = 2.0
CALL_TIMEOUT_S = 20.0

_T = TypeVar("_T")


@dataclass(frozen=True)
class StoreSettings:
    # A SQLite file, a PostgreSQL URL, or None to keep nothing past this process.
    place: Path | str | None = field(default=None, repr=False)
    response_lifetime_s: float = 30 * 86400


class Abroad(Protocol):
    """The stores of a tenant's other regions, as far as they answer in time."""

    async def find(self, tenant: str, look: Callable[[], Awaitable[_T | None]]) -> _T | None:
        """Catches up with them until `look` finds something here."""

    async def catch_up(self, tenant: str) -> None: ...

    async def announce(self, tenant: str) -> None:
        """Has them catch up with this one."""


class Store:
    """A write has reached the disk when its call returns. Another tenant's record, an expired one
    and a missing one look alike. Calls raise ApiError while the database cannot be used."""

    def __init__(self, settings: StoreSettings) -> None:
        self._settings = settings
        # Why the last call failed, if it did.
        self.problem: str | None = None
        self.abroad: Abroad | None = None
        # A database in memory has one connection.
        self._threads = ThreadPoolExecutor(4 if settings.place else 1, "store")
        self._opening = threading.Lock()
        self._queries: Queries | None = None
        self._usage: dict[tuple[str, str, int], Tally] = {}
        self._writing_usage = asyncio.Lock()
        self._writing_responses = asyncio.Lock()
        self._next_batch: tuple[list[StoredResponse], asyncio.Task[None]] | None = None
        self._closing = asyncio.Event()

    def start(self) -> None:
        """Opens the database in the background."""
        self._upkeep = asyncio.create_task(self._keep_up())

    async def close(self) -> None:
        self._closing.set()
        await self._upkeep
        with suppress(ApiError):
            await self._flush_usage()
        # Closing the one connection to memory under a query would crash. Others stay open for it.
        self._threads.shutdown(wait=self._settings.place is None, cancel_futures=True)
        if self._queries:
            self._queries.database.close()

    async def add_cache(self, cache: NamedCache, content: bytes) -> None:
        await self._call(lambda sql: sql.add_cache(cache, content))

    async def cache(self, tenant: str, id: str) -> NamedCache | None:
        return await self._find(tenant, lambda sql: sql.cache(tenant, id))

    async def cache_content(self, tenant: str, id: str) -> bytes | None:
        return await self._find(tenant, lambda sql: sql.cache_content(tenant, id))

    async def caches(self, tenant: str, after_id: str = "", limit: int = 100) -> list[NamedCache]:
        if self.abroad and not after_id:
            await self.abroad.catch_up(tenant)
        return await self._call(lambda sql: sql.caches(tenant, after_id, limit))

    async def all_caches(self) -> list[NamedCache]:
        return await self._call(lambda sql: sql.all_caches())

    async def use_cache(self, cache: NamedCache, region: str) -> None:
        await self._call(lambda sql: sql.use_cache(cache, region))

    async def cache_uses(self) -> dict[str, dict[str, float]]:
        """By cache id and region, when `use_cache` was last called."""
        return await self._call(lambda sql: sql.cache_uses())

    async def set_cache_expiry(self, tenant: str, id: str, expires_s: float) -> NamedCache | None:
        return await self._change(tenant, lambda sql: sql.set_cache_expiry(tenant, id, expires_s))

    async def delete_cache(self, tenant: str, id: str) -> bool:
        return bool(await self._change(tenant, lambda sql: sql.delete_cache(tenant, id) or None))

    async def add_response(
        self, tenant: str, id: str, previous_id: str | None, content: bytes, body: bytes = b""
    ) -> None:
        """Also renews the turns before it. Responses that arrive during a commit share the next."""
        if self._next_batch is None:
            added: list[StoredResponse] = []
            self._next_batch = added, _detached(self._write_responses(added))
        added, written = self._next_batch
        expires_s = time() + self._settings.response_lifetime_s
        added.append(StoredResponse(tenant, id, previous_id, expires_s, content, body))
        await asyncio.shield(written)

    async def response(self, tenant: str, id: str) -> StoredResponse | None:
        return await self._find(tenant, lambda sql: sql.response(tenant, id))

    async def conversation(self, tenant: str, id: str) -> list[StoredResponse] | None:
        """The turns up to this one, oldest first, or None if any of them is gone."""
        return await self._find(tenant, lambda sql: sql.conversation(tenant, id))

    async def delete_response(self, tenant: str, id: str) -> bool:
        return bool(await self._change(tenant, lambda sql: sql.delete_response(tenant, id) or None))

    async def changes_after(self, number: int) -> tuple[list[Change], int, bool]:
        """A page of changes, the number to go on from, and whether there may be more."""
        return await self._call(lambda sql: sql.changes.after(number, time()))

    async def merge(self, changes: Sequence[Change]) -> list[Change]:
        """Takes in another region's changes. Returns those whose records are lacking here."""
        return await self._call(lambda sql: sql.merge(changes))

    async def copies(self, wanted: Sequence[Change]) -> tuple[list[Copy], Sequence[Change]]:
        """A batch of those records that are still here, and what is left for the next."""
        return await self._call(lambda sql: sql.copies(wanted))

    async def adopt(self, copies: Sequence[Copy]) -> None:
        await self._call(lambda sql: sql.changes.adopt(copies))

    async def cursor(self, source: str) -> int:
        return await self._call(lambda sql: sql.changes.cursor(source))

    async def set_cursor(self, source: str, number: int) -> None:
        await self._call(lambda sql: sql.changes.set_cursor(source, number))

    def count(self, tenant: str, model: str, tally: Tally) -> None:
        """Adds to this hour's usage, in memory until the next tick."""
        self._add_usage((tenant, model, int(time()) // 3600 * 3600), tally)

    async def usage(self, since_s: float, until_s: float) -> list[HourOfUsage]:
        """The hours that begin in this period, oldest first."""
        await self._flush_usage()
        return await self._call(lambda sql: sql.usage(since_s, until_s))

    async def usage_totals(self, since_s: float, until_s: float) -> dict[tuple[str, str], Tally]:
        """The sums of the same hours, by tenant and model."""
        await self._flush_usage()
        return await self._call(lambda sql: sql.usage_totals(since_s, until_s))

    async def _find(self, tenant: str, work: Callable[["Queries"], _T | None]) -> _T | None:
        """What is missing here may have been made in another region a moment ago."""
        found = await self._call(work)
        if found is None and self.abroad:
            return await self.abroad.find(tenant, lambda: self._call(work))
        return found

    async def _change(self, tenant: str, work: Callable[["Queries"], _T | None]) -> _T | None:
        changed = await self._find(tenant, work)
        if changed and self.abroad:
            await self.abroad.announce(tenant)
        return changed

    def _add_usage(self, key: tuple[str, str, int], tally: Tally) -> None:
        if key not in self._usage:
            self._usage[key] = Tally(requests=0)
        self._usage[key].add(tally)

    async def _flush_usage(self) -> None:
        # The write is never given up: it might still land, and a second one would count twice.
        await self._in_time(asyncio.shield(_detached(self._write_usage())))

    async def _write_usage(self) -> None:
        async with self._writing_usage:
            taken, self._usage = self._usage, {}
            hours = [HourOfUsage(*key, tally) for key, tally in taken.items()]
            try:
                if hours:
                    await self._run(lambda sql: sql.add_usage(hours))
            except ApiError:
                for key, tally in taken.items():
                    self._add_usage(key, tally)
                raise

    async def _write_responses(self, added: list[StoredResponse]) -> None:
        async with self._writing_responses:
            self._next_batch = None
            await self._call(lambda sql: sql.add_responses(added))

    async def _keep_up(self) -> None:
        while not self._closing.is_set():
            more = False
            with suppress(ApiError):
                more = await self._call(lambda sql: sql.purge())
                await self._flush_usage()
            with suppress(TimeoutError):
                await asyncio.wait_for(self._closing.wait(), 0 if more else TICK_S)

    async def _call(self, work: Callable[["Queries"], _T]) -> _T:
        return await self._in_time(self._run(work))

    async def _in_time(self, waiting: Awaitable[_T]) -> _T:
        try:
            async with asyncio.timeout(CALL_TIMEOUT_S):
                return await waiting
        except TimeoutError:
            raise self._down(f"it did not answer in {CALL_TIMEOUT_S:g} s") from None

    async def _run(self, work: Callable[["Queries"], _T]) -> _T:
        try:
            result = await asyncio.wrap_future(self._threads.submit(lambda: work(self._open())))
        except StoreDown as error:
            raise self._down(str(error)) from None
        if self.problem:
            logger.warning("The store works again.")
            self.problem = None
        return result

    def _open(self) -> "Queries":
        with self._opening:
            if self._queries is None:
                # Imported on this thread so that the router serves meanwhile.
                from warmroute.router.store.database import Database
                from warmroute.router.store.queries import Queries

                self._queries = Queries(Database(self._settings.place))
            return self._queries

    def _down(self, cause: str) -> ApiError:
        if not self.problem:
            logger.error("The store cannot be used: %s", cause)
        self.problem = cause
        message = "The store of named caches and responses is unavailable."
        return ApiError(503, message, code="store_unavailable", retry_after_s=TICK_S)


def _detached(work: Coroutine[Any, Any, None]) -> asyncio.Task[None]:
    """A task that may fail after all who waited for it have left."""
    task = asyncio.create_task(work)
    task.add_done_callback(lambda done: done.cancelled() or done.exception())
    return task
