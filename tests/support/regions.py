"""Regions in this process, joined by mutual TLS through links that a test can cut."""

import asyncio
import functools
import socket
import time
from contextlib import suppress

from tests.support.fleet import run_fleet
from tests.support.watching import eventually
from warmroute.cluster.region_certificates import certify, make_authority
from warmroute.router.regions import RegionsSettings
from warmroute.router.store import StoreSettings
from warmroute.router.tenants import TenantSettings, TenantsSettings

SECRET = "the same in every region"
authority = functools.cache(make_authority)


def tenant(name, *regions, **settings):
    """Its key is its name."""
    return TenantSettings(name, [name], regions=frozenset(regions) or None, **settings)


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as listener:
        return listener.getsockname()[1]


class Wire:
    """A TCP proxy. While it is cut it is a black hole: nothing passes, and nothing is closed."""

    def __init__(self, target_port):
        self.target_port = target_port
        self.up = asyncio.Event()
        self.up.set()
        self.carried_bytes = 0
        self._tasks = set()

    async def start(self):
        self._server = await asyncio.start_server(self._accept, "127.0.0.1", 0)
        self.address = f"127.0.0.1:{self._server.sockets[0].getsockname()[1]}"

    async def close(self):
        self._server.close()
        for task in self._tasks:
            task.cancel()
        await asyncio.gather(*self._tasks, return_exceptions=True)

    def _accept(self, reader, writer):
        self._tasks.add(asyncio.create_task(self._join(reader, writer)))

    async def _join(self, reader, writer):
        try:
            far_reader, far_writer = await asyncio.open_connection("127.0.0.1", self.target_port)
        except OSError:
            return writer.close()
        return await asyncio.gather(self._pump(reader, far_writer), self._pump(far_reader, writer))

    async def _pump(self, reader, writer):
        try:
            with suppress(OSError):
                while (data := await reader.read(1 << 16)) and await self.up.wait():
                    self.carried_bytes += len(data)
                    writer.write(data)
                    await writer.drain()
            await self.up.wait()
        finally:
            writer.close()


class World:
    def __init__(self, stack, names):
        self.stack = stack
        self.ports = {name: free_port() for name in names}
        # By who calls and who is called.
        self.wires = {(a, b): Wire(self.ports[b]) for a in names for b in names if a != b}
        self.fleets = {}

    async def start(self):
        for wire in self.wires.values():
            await wire.start()
            self.stack.push_async_callback(wire.close)
        return self

    def settings(self, name, pair=None):
        addresses = {b: [wire.address] for (a, b), wire in self.wires.items() if a == name}
        pair = pair or certify(name, authority(), 1)
        return RegionsSettings(f"127.0.0.1:{self.ports[name]}", addresses, authority()[0], *pair)

    def region(self, name, tenants=(), *, secret=SECRET, pair=None, place=None, **settings):
        """A context manager for the region's router, which has no workers yet."""
        return run_fleet(
            region=name,
            regions=self.settings(name, pair),
            tenants=TenantsSettings(tenants, secret, region=name),
            store=StoreSettings(place),
            **settings,
        )

    async def add(self, name, *arguments, **settings):
        running = self.region(name, *arguments, **settings)
        self.fleets[name] = await self.stack.enter_async_context(running)
        return self.fleets[name]

    def peer(self, a, b):
        """How `a` sees `b`."""
        return self.fleets[a].router.gateway.regions.peers[b]

    async def joined(self):
        """Waits until each region can forward to every other that has a worker."""

        def ready(a, b):
            if not self.peer(a, b).line:
                return False
            pools = self.fleets[a].router.fleet.pools
            for name, theirs in self.fleets[b].router.fleet.pools.items():
                if any(theirs.usable()):
                    seen = name in pools and pools[name].dispatcher.scheduler.regions.get(b)
                    if not (seen and seen.usable(time.monotonic()) and pools[name].reader):
                        return False
            return True

        pairs = [(a, b) for a, b in self.wires if {a, b} <= self.fleets.keys()]
        await eventually(lambda: all(ready(a, b) for a, b in pairs), wait_s=120)

    def cut(self, name):
        for pair, wire in self.wires.items():
            if name in pair:
                wire.up.clear()

    async def cut_and_noticed(self, name):
        self.cut(name)
        pairs = [pair for pair in self.wires if name in pair and set(pair) <= self.fleets.keys()]
        await eventually(lambda: not any(self.peer(*pair).line for pair in pairs))

    def heal(self):
        for wire in self.wires.values():
            wire.up.set()
