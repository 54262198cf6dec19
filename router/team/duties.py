"""What a router does for its team: as a follower, as the leader, and as it changes between them."""

import asyncio
from contextlib import suppress
from functools import partial
from time import monotonic
from typing import Any

import msgspec

from warmroute.router.core.leases import Lease
from warmroute.router.errors import ApiError
from warmroute.router.fleet import Fleet
from warmroute.router.tasks import Tasks
from warmroute.router.team.follower import Following
from warmroute.router.team.leader import Leading
from warmroute.router.team.ledger import Bookkeeper, Copy, Ledger, copy_of, lasting, restore
from warmroute.router.team.team import TICK_S
from warmroute.router.team.wire import Wire

# The longest that a new leader waits to hear what the other routers have in flight.
_REPORT_S = 1.0


class _Orders(msgspec.Struct):
    """What the leader has decided about workers. The last two are by pool."""

    agents: list[str] = []
    ejected: dict[str, list[str]] = {}
    draining: dict[str, list[str]] = {}


class Duties:
    def __init__(self, fleet: Fleet) -> None:
        self._fleet = fleet
        team = self._team = fleet.team
        self._leads = True
        self._followers: dict[Wire, tuple[Leading, asyncio.Task[None]]] = {}
        self.following: Following | None = None
        # These two outlast the leader that sent them.
        self.ledger: Ledger | None = None
        self._orders = _Orders()
        self._tasks = Tasks()
        self._unheard: set[str] = set()
        team.on_follow.append(self._welcome)
        team.on_leave.append(self._see_off)
        team.on_leader.append(self._turn)
        team.serve("take_lease", self._take_lease)
        team.serve("reported", self._hear_from)

    def _welcome(self, wire: Wire) -> None:
        leading = Leading(wire, self._fleet)
        self._followers[wire] = leading, self._tasks.spawn(self._keep_informed(wire, leading))

    def _see_off(self, wire: Wire) -> None:
        leading, informing = self._followers.pop(wire)
        informing.cancel()
        leading.close()

    async def _keep_informed(self, wire: Wire, leading: Leading) -> None:
        # Apart, because copying a lease may wait for a tokenizer or for a router that hangs.
        copying = self._tasks.spawn(self._keep_ledger(wire))
        sent = None
        try:
            while True:
                if (orders := self._current_orders()) != sent:
                    wire.tell("orders", sent := orders)
                leading.release()
                await asyncio.sleep(TICK_S)
        finally:
            copying.cancel()

    async def _keep_ledger(self, wire: Wire) -> None:
        bookkeeper = Bookkeeper(wire)
        while True:
            await bookkeeper.update(lasting(self._fleet))
            await asyncio.sleep(TICK_S)

    def _current_orders(self) -> _Orders:
        orders = _Orders(self._fleet.agents)
        for name, pool in self._fleet.pools.items():
            orders.ejected[name] = [worker for worker, v in pool.workers.items() if v.ejected]
            orders.draining[name] = [worker for worker, v in pool.workers.items() if v.draining]
        return orders

    def _obey(self, fields: Any) -> None:
        orders = self._orders = msgspec.convert(fields, _Orders)
        self._fleet.leaders_agents = set(orders.agents)
        for name, pool in self._fleet.pools.items():
            pool.dispatcher.set_ejected(frozenset(orders.ejected.get(name, ())))

    def _turn(self) -> None:
        if self.following:
            self.following.close()
            self.following = None
        led, self._leads = self._leads, self._team.leads
        if self._leads:
            self._take_over()
            return
        if wire := self._team.leader:
            self.following, self.ledger = Following(wire, self._fleet), Ledger(wire)
            wire.handlers["orders"] = partial(self._obey_if_leader, wire)
        self._fleet.follow(self.following)
        self._team.tell_leader("reported", self._team.address)
        if led:
            self._stand_down()

    def _obey_if_leader(self, wire: Wire, fields: Any) -> None:
        if wire is self._team.leader:
            self._obey(fields)

    def _take_over(self) -> None:
        for copy, expires_s in self.ledger.copies.values() if self.ledger else ():
            restore(self._fleet, copy, expires_s)
        # Until they report, their workers would seem idle, and be sent the whole queue.
        self._unheard = set(self._team.peers)
        asyncio.get_running_loop().call_later(_REPORT_S, self._hear_from, *self._unheard)
        for name, pool in self._fleet.pools.items():
            pool.dispatcher.paused = bool(self._unheard)
            pool.dispatcher.set_ejected(frozenset())
            pool.dispatcher.drain(pool.workers.keys() & self._orders.draining.get(name, ()))
        self.ledger, self._orders = None, _Orders()
        self._fleet.lead()

    def _hear_from(self, *addresses: str) -> None:
        self._unheard.difference_update(addresses)
        for pool in self._fleet.pools.values() if not self._unheard else ():
            pool.dispatcher.paused = False
            pool.dispatcher.poll()

    def _stand_down(self) -> None:
        """The new leader may have been leading another part of the region, without these leases."""
        self._tasks.spawn(self._hand_over(list(lasting(self._fleet))))
        self._fleet.leaders_agents = self._fleet.agents
        for pool in self._fleet.pools.values():
            for lease in pool.dispatcher.scheduler.leases:
                pool.dispatcher.scheduler.end_lease(lease.key)
            pool.dispatcher.resume([name for name, view in pool.workers.items() if view.draining])

    async def _hand_over(self, leases: list[tuple[str, Lease]]) -> None:
        for pool, lease in leases:
            with suppress(ApiError):
                copy = await copy_of(pool, lease)
                await self._team.ask_leader("take_lease", copy)

    def _take_lease(self, fields: Any) -> None:
        if self._team.leads:
            copy = msgspec.convert(fields, Copy)
            restore(self._fleet, copy, monotonic() + copy.left_s)
