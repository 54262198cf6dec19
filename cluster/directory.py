"""How a fleet's routers learn of the agents and of each other: a list on Ray's head.

Members enter themselves, renew their entries, and remove them when they want to be drained. While
the head is down, everyone keeps the list as they last read it.
"""

import asyncio
import logging
import secrets
from collections.abc import AsyncIterator, Callable, Collection
from contextlib import asynccontextmanager, suppress
from itertools import count

import msgspec

from warmroute.cluster.member import RENEW_S, Member
from warmroute.cluster.ray_internals import HeadDown, HeadTable
from warmroute.workers.tasks import cancel

logger = logging.getLogger(__name__)

_READ_S = 0.25
_READS_PER_RENEWAL = round(RENEW_S / _READ_S)
# Counted in reads that succeed, so that neither clocks nor the head's absence can expire anyone.
_MAX_MISSED_RENEWALS = 6


class Directory:
    def __init__(self, application: str) -> None:
        self.members: list[Member] = []
        # A member is all in its key, so that reading the keys is enough to follow the list.
        self._table = HeadTable(f"{application}/members/")
        self._keys: set[bytes] = set()
        self._renewals: dict[bytes, tuple[bytes, int]] = {}

    async def enter(self, member: Member) -> None:
        await self._table.put(msgspec.json.encode(member), secrets.token_bytes(8))

    async def remove(self, member: Member) -> None:
        await self._table.delete(msgspec.json.encode(member))

    @asynccontextmanager
    async def listing(self, members: Collection[Member]) -> AsyncIterator[None]:
        async def renew() -> None:
            while True:
                with suppress(HeadDown):
                    for member in members:
                        await self.enter(member)
                await asyncio.sleep(RENEW_S)

        renewing = asyncio.create_task(renew())
        try:
            yield
        finally:
            await cancel(renewing)
            with suppress(HeadDown):
                for member in members:
                    await self.remove(member)

    async def read(self) -> bool:
        """Returns whether `members` has changed."""
        keys = set(await self._table.keys())
        if keys == self._keys:
            return False
        self._keys = keys
        self.members = [msgspec.json.decode(key, type=Member) for key in sorted(keys)]
        return True

    async def follow(self, on_change: Callable[[], None]) -> None:
        is_down = False
        for reads in count():
            await asyncio.sleep(_READ_S)
            try:
                if await self.read():
                    on_change()
                if not reads % _READS_PER_RENEWAL:
                    await self._expire()
                is_down = False
            except HeadDown:
                if not is_down:
                    logger.warning("Ray's head does not answer. Serving with the workers there are")
                is_down = True
            except Exception:
                logger.exception("Cannot follow the list of routers and agents")

    async def _expire(self) -> None:
        earlier, self._renewals = self._renewals, {}
        for key, renewal in (await self._table.get(self._keys)).items():
            last, missed = earlier.get(key, (b"", 0))
            self._renewals[key] = renewal, missed + 1 if renewal == last else 0
            if self._renewals[key][1] >= _MAX_MISSED_RENEWALS:
                await self._table.delete(key)
