"""Keeps this region's store up with the others', for the tenants that they share.

A region only ever pulls: every second, at once when a record is missing, and when another region
has deleted or changed one. It first lists changes, and then fetches the content that it lacks, so
regions on one database copy nothing.
"""

import asyncio
from collections import defaultdict
from collections.abc import Awaitable, Callable, Collection
from contextlib import suppress
from hashlib import sha256
from math import inf
from time import monotonic
from typing import Any, TypeVar

import grpc
from msgspec.msgpack import Decoder, encode

from warmroute.protos.regions_pb2 import ChangesWanted, Empty, RecordsWanted
from warmroute.router.errors import ApiError
from warmroute.router.regions.peer import Line, Peer
from warmroute.router.store import Store
from warmroute.router.store.records import Change, Copy

PULL_S = 1.0
# How long a client waits for other regions before it is answered from what is here.
WAIT_S = 4.0
# A store's connection carries no beats, so nothing else would end a call that it has lost.
_LIST_TIMEOUT_S = 30.0
_FETCH_TIMEOUT_S = 300.0

CHANGES = Decoder(list[Change])
_COPIES = Decoder(list[Copy])
_T = TypeVar("_T")


class Sharing:
    def __init__(
        self, region: str, peers: Collection[Peer], store: Store, leads: Callable[[], bool]
    ) -> None:
        self._region = region
        self._peers = peers
        self._store = store
        self._leads = leads
        self._turns: defaultdict[Peer, asyncio.Lock] = defaultdict(asyncio.Lock)
        # When the last pull that reached the end began.
        self._whole_at_s: defaultdict[Peer, float] = defaultdict(lambda: -inf)

    async def keep_up(self, peer: Peer, line: Line) -> None:
        while peer.line is line:
            if self._leads():
                await self.pull(peer)
            await asyncio.sleep(PULL_S)

    async def find(self, tenant: str, look: Callable[[], Awaitable[_T | None]]) -> _T | None:
        return await self._with_each(tenant, self.pull, look)

    async def catch_up(self, tenant: str) -> None:
        await self._with_each(tenant, self.pull)

    async def announce(self, tenant: str) -> None:
        async def tell(peer: Peer) -> None:
            if peer.line:
                with suppress(grpc.aio.AioRpcError):
                    await peer.line.calls.CatchUp(Empty())

        await self._with_each(tenant, tell)

    async def pull(self, peer: Peer) -> None:
        """Reads all that had changed there when it was called, or what it can of that."""
        asked_s = monotonic()
        async with self._turns[peer]:
            if self._whole_at_s[peer] < asked_s and peer.line and peer.tenants:
                began_s = monotonic()
                # A store that is down logs its own trouble.
                with suppress(grpc.aio.AioRpcError, ApiError):
                    await self._pull(peer, peer.line, peer.tenants)
                    self._whole_at_s[peer] = began_s

    async def _pull(self, peer: Peer, line: Line, shared: frozenset[str]) -> None:
        store, tenants = self._store, {name: peer.agreement.own[name] for name in shared}
        # With other tenants it starts over, as their earlier changes were passed by.
        source = f"{self._region} {peer.name} {sha256(encode(sorted(shared))).hexdigest()[:16]}"
        after, more = await store.cursor(source), True
        while more:
            page = await line.store.ListChanges(
                ChangesWanted(tenants=tenants, after=after), timeout=_LIST_TIMEOUT_S
            )
            if page.last == after:
                return
            changes = [c for c in CHANGES.decode(page.changes) if c.tenant in shared]
            if lacking := await store.merge(changes):
                wanted = RecordsWanted(tenants=tenants, changes=encode(lacking))
                call = line.store.Fetch(wanted, timeout=_FETCH_TIMEOUT_S)
                try:
                    async for packed in call:
                        copies = _COPIES.decode(packed.copies)
                        await store.adopt([copy for copy in copies if copy.change.tenant in shared])
                finally:
                    call.cancel()
            after, more = page.last, page.more
            await store.set_cursor(source, after)

    async def _with_each(
        self,
        tenant: str,
        work: Callable[[Peer], Any],
        look: Callable[[], Awaitable[_T | None]] | None = None,
    ) -> _T | None:
        """Works with the tenant's regions at once, until all are done or `look` finds something."""
        tasks = {asyncio.create_task(work(p)) for p in self._peers if tenant in p.tenants}
        until_s = monotonic() + WAIT_S
        try:
            while tasks and (left_s := until_s - monotonic()) > 0:
                _, tasks = await asyncio.wait(tasks, timeout=left_s, return_when="FIRST_COMPLETED")
                if look and (found := await look()):
                    return found
            return None
        finally:
            for task in tasks:
                task.cancel()
