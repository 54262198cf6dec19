"""Connects a region's routers, and settles which of them leads.

A router starts by leading, so it can always serve. It follows any leader that outranks it: one of a
higher term, or of the same term that began sooner. When the leader is lost, the router that has run
longest takes over. The term rises only once such a successor has a follower, so neither new routers
nor one that was cut off alone depose the leader in office.

Two leaders at once cost only the quality of placements, which is why no majority is needed.
"""

import asyncio
import logging
import os
import ssl
from collections.abc import Callable, Collection
from dataclasses import dataclass
from functools import partial
from time import time
from typing import Any

import msgspec

from warmroute.protos.addresses import host_port
from warmroute.protos.trust import Trust
from warmroute.router.team.wire import Handler, Wire, call

logger = logging.getLogger(__name__)

TICK_S = 0.25
# Counted in ticks and not in seconds, so that a router which was itself stalled blames no other.
_MAX_SILENT_TICKS = 5
# The router that should take over may still be hearing from the old leader.
_MAX_LEADERLESS_TICKS = 3
_CONNECT_S = 3.0


@dataclass(frozen=True)
class TeamSettings:
    # The address at which the other routers reach this one.
    host: str = "127.0.0.1"


class Stance(msgspec.Struct):
    """What a router tells the others of itself. Its times only break ties."""

    address: str
    pid: int
    started_s: float
    term: int = 0
    # None unless it leads.
    leads_since_s: float | None = None

    @property
    def rank(self) -> tuple[int, float, str]:
        return self.term, -(self.leads_since_s or 0), self.address


class Team:
    """Until `listen` is called this router leads alone, and nothing here runs."""

    def __init__(self, trust: Trust) -> None:
        self.leads = True
        # The way to the leader, if another router is known to be it.
        self.leader: Wire | None = None
        # Called after `leads` has changed; after it or `leader` has; with each router that is met;
        # and with each that begins to follow this one, and that ceases to.
        self.on_change: list[Callable[[], None]] = []
        self.on_leader: list[Callable[[], None]] = []
        self.on_meet: list[Callable[[Wire], None]] = []
        self.on_follow: list[Callable[[Wire], None]] = []
        self.on_leave: list[Callable[[Wire], None]] = []
        self._trust = trust
        now_s = time()
        self._own = Stance("", os.getpid(), now_s, leads_since_s=now_s)
        self._highest_term = 0
        self._awaits_follower = False
        self._followed_since_s: float | None = None
        self._leaderless_ticks = 0
        self._led = asyncio.Event()
        self._led.set()
        self._handlers: dict[str, Handler] = {}
        self._wires: set[Wire] = set()
        self._stances: dict[Wire, Stance] = {}
        self._followers: set[Wire] = set()
        self._listed: set[str] = set()
        self._strangers: set[str] = set()
        self._dials: dict[str, asyncio.Task[None]] = {}
        self._server: asyncio.Server | None = None

    @property
    def address(self) -> str:
        return self._own.address

    @property
    def peers(self) -> dict[str, Wire]:
        """By address. Two routers that dial each other at once have two connections."""
        return {stance.address: wire for wire, stance in self._stances.items()}

    async def listen(self, settings: TeamSettings) -> None:
        self._server = await asyncio.get_running_loop().create_server(
            self._new_wire,
            settings.host,
            0,
            ssl=self._trust.server_context,
            ssl_handshake_timeout=_CONNECT_S,
        )
        self._own.address = host_port(settings.host, self._server.sockets[0].getsockname()[1])
        self._ticking = asyncio.create_task(self._tick())

    def set_peers(self, addresses: Collection[str]) -> None:
        """The routers to connect to. One that is left out stays for as long as it answers."""
        self._listed = set(addresses) - {self.address}
        self._dial_missing()

    async def close(self) -> None:
        if server := self._server:
            self._server = None
            server.close()
            self._led.set()
            tasks = [self._ticking, *self._dials.values()]
            for task in tasks:
                task.cancel()
            for wire in list(self._wires):
                wire.close()
            await asyncio.wait(tasks)

    def status(self) -> list[dict[str, Any]]:
        stances = {each.address: each for each in (*self._stances.values(), self._own)}
        return [
            {"address": address or None, "pid": each.pid, "leads": each.leads_since_s is not None}
            for address, each in sorted(stances.items())
        ]

    def serve(self, name: str, handler: Handler) -> None:
        """Its arguments and its result are values that MessagePack can hold."""
        self._handlers[name] = handler

    def tell_all(self, name: str, *arguments: Any) -> None:
        """Every other router, that is."""
        for wire in self.peers.values():
            wire.tell(name, *arguments)

    def tell_leader(self, name: str, *arguments: Any) -> None:
        """The message is lost if there is no leader."""
        if self.leads:
            self._handlers[name](*arguments)
        elif self.leader:
            self.leader.tell(name, *arguments)

    async def ask_leader(self, name: str, *arguments: Any) -> Any:
        """Raises the handler's ApiError, or a 503 if the leader goes before it has answered."""
        while not self._led.is_set():
            await self._led.wait()
        if self.leader:
            return await self.leader.ask(name, *arguments)
        return await call(self._handlers[name], *arguments)

    async def _tick(self) -> None:
        while True:
            await asyncio.sleep(TICK_S)
            for wire in list(self._wires):
                wire.silent_ticks += 1
                if wire.silent_ticks > _MAX_SILENT_TICKS:
                    wire.close()
            self._announce()
            self._dial_missing()
            self._leaderless_ticks += not self._led.is_set()
            self._elect()

    def _dial_missing(self) -> None:
        if self._server:
            for address in self._listed - self.peers.keys() - self._dials.keys():
                self._dials[address] = asyncio.create_task(self._dial(address))

    async def _dial(self, address: str) -> None:
        host, _, port = address.rpartition(":")
        try:
            async with asyncio.timeout(_CONNECT_S):
                _, wire = await asyncio.get_running_loop().create_connection(
                    self._new_wire, host.strip("[]"), int(port), ssl=self._trust.client_context
                )
            while not (wire.closed or wire in self._stances):
                await asyncio.sleep(TICK_S)
        except ssl.SSLCertVerificationError:
            if address not in self._strangers:
                self._strangers.add(address)
                logger.warning("The router at %s has another `secret`.", address)
        except OSError:
            pass  # The next tick tries again.
        finally:
            del self._dials[address]

    def _new_wire(self) -> Wire:
        return Wire(self._handlers, self._opened, self._closed)

    def _opened(self, wire: Wire) -> None:
        self._wires.add(wire)
        wire.handlers |= {
            "stance": partial(self._heard, wire),
            "follow": partial(self._followed, wire),
            "leave": partial(self._left, wire),
        }
        if self._server:
            wire.tell("stance", self._own)
        else:
            wire.close()

    def _closed(self, wire: Wire) -> None:
        self._wires.discard(wire)
        self._left(wire)
        if stance := self._stances.pop(wire, None):
            if twin := self.peers.get(stance.address):
                twin.close()
            self._dial_missing()
            self._elect()

    def _announce(self) -> None:
        for wire in self._wires:
            wire.tell("stance", self._own)

    def _heard(self, wire: Wire, fields: dict[str, Any]) -> None:
        stance, before = msgspec.convert(fields, Stance), self._stances.get(wire)
        if stance == before:
            return
        self._stances[wire] = stance
        self._highest_term = max(self._highest_term, stance.term)
        if before is None:
            _call_all(self.on_meet, wire)
        self._elect()

    def _followed(self, wire: Wire, since_s: float) -> None:
        if since_s != self._own.leads_since_s:
            return  # It will hear that this router has stood down.
        if self._awaits_follower:
            self._awaits_follower = False
            self._own.term = self._highest_term = self._highest_term + 1
            self._announce()
        self._followers.add(wire)
        _call_all(self.on_follow, wire)

    def _left(self, wire: Wire) -> None:
        if wire in self._followers:
            self._followers.remove(wire)
            _call_all(self.on_leave, wire)

    def _elect(self) -> None:
        if self._server is None:
            return
        stances, own = self._stances, self._own
        claims = [wire for wire, each in stances.items() if each.leads_since_s is not None]
        best = max(claims, key=lambda wire: stances[wire].rank, default=None)
        followed = stances.get(self.leader) if self.leader else None
        if self.leads:
            if best and stances[best].rank > own.rank:
                self._follow(best)
        elif followed and followed.leads_since_s == self._followed_since_s:
            other = stances[best] if best else followed
            if other.address != followed.address and other.rank > followed.rank:
                self._follow(best)
        elif best:
            self._follow(best)
        elif self._leaderless_ticks > _MAX_LEADERLESS_TICKS or own is min(
            (own, *stances.values()), key=lambda each: (each.started_s, each.address)
        ):
            self._lead()
        elif self.leader:
            self._follow(None)

    def _lead(self) -> None:
        logger.info("This router now leads.")
        self._own.term, self._own.leads_since_s = self._highest_term, time()
        self._awaits_follower = True
        self._turn_to(None)

    def _follow(self, wire: Wire | None) -> None:
        if wire:
            logger.info("The router at %s now leads.", self._stances[wire].address)
        self._own.leads_since_s = None
        for follower in list(self._followers):
            self._left(follower)
        self._turn_to(wire)

    def _turn_to(self, wire: Wire | None) -> None:
        if self.leader:
            self.leader.tell("leave")
        led, self.leads, self.leader = self.leads, self._own.leads_since_s is not None, wire
        self._leaderless_ticks = 0
        self._announce()
        if wire:
            self._followed_since_s = self._stances[wire].leads_since_s
            wire.tell("follow", self._followed_since_s)
        if wire or self.leads:
            self._led.set()
        else:
            self._led.clear()
        _call_all(self.on_leader)
        if led != self.leads:
            _call_all(self.on_change)


def _call_all(hooks: Collection[Handler], *arguments: Any) -> None:
    for hook in hooks:
        try:
            hook(*arguments)
        except Exception:
            # The election must go on.
            logger.exception("A duty of this router to the others failed")
