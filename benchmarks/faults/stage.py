"""The fleet of the fault run: a region with several routers and engines, and a smaller one.

Each region is a real `warmroute up`. Its engines are attached, so that an engine and its agent are
different processes.
"""

import asyncio
import json
import secrets
import subprocess
import tempfile
from collections.abc import AsyncIterator, Awaitable, Callable, Sequence
from contextlib import AsyncExitStack, asynccontextmanager, suppress
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from time import monotonic
from typing import Any, TypeVar

import aiohttp
import psutil

from warmroute.benchmarks.faults.cable import Cable
from warmroute.benchmarks.faults.engine import Engine
from warmroute.benchmarks.local_fleet import WARMROUTE, LocalFleet, free_port, local_fleet

_T = TypeVar("_T")

HOME, FAR = "home", "far"
# By tenant. The second may be served at home only.
KEYS = {"open": secrets.token_hex(16), "confined": secrets.token_hex(16)}
_ADMIN_KEY = secrets.token_hex(16)
_ROUTERS, _ENGINES = {HOME: 2, FAR: 1}, {HOME: 3, FAR: 1}
_MAX_WAIT_S = 90.0


class NeverHappened(Exception):
    """The message completes "Waited in vain until ..."."""


async def until(what: str, look: Callable[[], Awaitable[_T | None]]) -> _T:
    deadline_s = monotonic() + _MAX_WAIT_S
    while monotonic() < deadline_s:
        with suppress(aiohttp.ClientError, TimeoutError):
            if seen := await look():
                return seen
        await asyncio.sleep(0.1)
    raise NeverHappened(what)


@dataclass
class Region:
    fleet: LocalFleet
    engines: list[Engine]
    session: aiohttp.ClientSession

    async def status(self) -> dict[str, Any]:
        """The own view of whichever router gets the call."""
        url = f"{self.fleet.url}/status?own=1"
        async with self.session.get(url, raise_for_status=True) as reply:
            status: dict[str, Any] = await reply.json()
        status["workers"] = {w["url"]: w for model in status["models"] for w in model["workers"]}
        return status

    async def shows(self, what: str, holds: Callable[[dict[str, Any]], object]) -> dict[str, Any]:
        # By router, the last.
        seen: dict[int, object] = {}

        async def look() -> dict[str, Any] | None:
            status = await self.status()
            seen[status["pid"]] = {
                key: status.get(key) for key in ("workers", "routers", "regions")
            }
            return status if holds(status) else None

        try:
            return await until(what, look)
        except NeverHappened:
            raise NeverHappened(f"{what}. The routers said {json.dumps(seen)}") from None

    def is_whole(self, status: dict[str, Any]) -> bool:
        workers = [status["workers"].get(engine.url) for engine in self.engines]
        return status["ready"] and all(
            each and each["usable"] and not each["ejected"] and each["knowledge"] != "blind"
            for each in workers
        )

    def process(self, title: str) -> psutil.Process:
        """The one of its own whose program's name has `title` in it."""
        for process in self.fleet.processes():
            with suppress(psutil.NoSuchProcess):
                if title in "".join(process.cmdline()[:1]):
                    return process
        raise NeverHappened(f"a process named {title} ran")


@dataclass
class Stage:
    home: Region
    # None in a run with one region.
    far: Region | None
    cables: Sequence[Cable]


@asynccontextmanager
async def set_stage(with_far: bool) -> AsyncIterator[Stage]:
    names = [HOME, FAR] if with_far else [HOME]
    async with AsyncExitStack() as stack:
        folder = Path(stack.enter_context(tempfile.TemporaryDirectory()))
        session = await stack.enter_async_context(
            aiohttp.ClientSession(
                connector=aiohttp.TCPConnector(force_close=True),
                headers={"Authorization": f"Bearer {_ADMIN_KEY}"},
                timeout=aiohttp.ClientTimeout(total=5),
            )
        )
        engines = {name: [Engine(free_port()) for _ in range(_ENGINES[name])] for name in names}
        everyone = [engine for name in names for engine in engines[name]]
        for engine in everyone:
            stack.push_async_callback(engine.kill)
        await asyncio.gather(*(engine.start() for engine in everyone))

        ports = {name: free_port() for name in names} if with_far else {}
        cables = {name: Cable(port) for name, port in ports.items()}
        for cable in cables.values():
            stack.callback((await cable.listen()).close)
        if with_far:
            command = [*WARMROUTE, "regions", "certify", *names, "--folder", str(folder)]
            subprocess.run(command, check=True, capture_output=True)
        regions, secret = {}, secrets.token_hex(32)
        for name in names:
            config = _config(name, engines[name], secret)
            if with_far:
                config["regions"] = {
                    "listen": f"127.0.0.1:{ports[name]}",
                    "addresses": {other: cable.address for other, cable in cables.items()},
                    "authority": "authority.pem",
                    "certificate": f"{name}.pem",
                    "key": f"{name}.key",
                }
            (path := folder / f"{name}.yaml").write_text(json.dumps(config))
            fleet = stack.enter_context(local_fleet(str(path), wait=False))
            regions[name] = Region(fleet, engines[name], session)
        for name, region in regions.items():
            await asyncio.to_thread(region.fleet.wait_for_output, "Ready at")
            await region.shows("its routers had met", partial(_has_routers, _ROUTERS[name]))
        if with_far:
            await regions[HOME].shows("the regions had met", is_connected)
        yield Stage(regions[HOME], regions.get(FAR), list(cables.values()))


def _has_routers(count: int, status: dict[str, Any]) -> bool:
    return len(status["routers"]) == count


def is_connected(status: dict[str, Any]) -> bool:
    return all(region["connected"] for region in status["regions"])


def _config(name: str, engines: Sequence[Engine], secret: str) -> dict[str, Any]:
    return {
        "region": name,
        "routers": _ROUTERS[name],
        "secret": secret,
        "admin_key": _ADMIN_KEY,
        "tenants": [
            {"name": "open", "keys": KEYS["open"]},
            {"name": "confined", "keys": KEYS["confined"], "regions": [HOME]},
        ],
        "models": [{"attach": [engine.url for engine in engines]}],
    }
