"""The faults. Each breaks something, sees that the fleet has noticed, and lets it heal."""

import asyncio
from collections.abc import Awaitable, Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from functools import partial
from signal import SIGCONT, SIGSTOP
from time import monotonic, sleep
from typing import Any

import psutil

from warmroute.benchmarks.faults.clients import Call
from warmroute.benchmarks.faults.engine import Engine
from warmroute.benchmarks.faults.stage import FAR, HOME, NeverHappened, Stage, is_connected, until

_DROP_S = 3.0


@dataclass
class Episode:
    name: str
    stage: Stage
    calls: Sequence[Call]
    started_s: float = field(default_factory=monotonic)
    # The calls that were using the part when it broke, and those that have to fail with it.
    caught: Sequence[Call] = ()
    doomed: Callable[[Call], bool] = lambda call: False
    # When the part was mended or, if the fleet mends it itself, broken; and when it served again.
    mended_s: float | None = None
    back_s: float | None = None

    async def streams(self, chosen: Callable[[Call], object]) -> list[Call]:
        """Waits for a stream that is in the middle of its text, and returns all such."""

        async def look() -> list[Call]:
            open_calls = [call for call in self.calls if call.ended_s is None and chosen(call)]
            is_young = any(0 < len(call.text) < 100 for call in open_calls)
            return [call for call in open_calls if call.text] if is_young else []

        return await until("a stream used the part to be broken", look)

    async def pick_engine(self) -> tuple[Engine, str]:
        """One at home that is streaming, and its worker's name."""
        home = self.stage.home
        workers = (await home.shows("every worker was up", home.is_whole))["workers"]
        streams = await self.streams(lambda call: call.region == HOME)
        name = min(streams, key=lambda call: len(call.text)).worker
        self.caught = [call for call in streams if call.worker == name]
        return next(e for e in home.engines if workers[e.url]["name"] == name), str(name)

    async def is_out(self, engine: Engine) -> None:
        def is_out(status: dict[str, Any]) -> bool:
            worker = status["workers"].get(engine.url)
            return not worker or not worker["usable"] or worker["ejected"]

        await self.stage.home.shows("the worker was left out", is_out)

    async def caught_have_ended(self) -> None:
        async def look() -> bool:
            return all(call.ended_s for call in self.caught)

        await until("the streams that were caught had ended", look)

    async def heal(self, mended_s: float | None = None) -> None:
        self.mended_s = mended_s or monotonic()
        await self.stage.home.shows("every worker was back", self.stage.home.is_whole)
        self.back_s = monotonic()


async def _nothing(episode: Episode) -> None:
    pass


async def _kill_engine(episode: Episode) -> None:
    engine, _ = await episode.pick_engine()
    await engine.kill()
    await episode.is_out(engine)
    await engine.start()
    await episode.heal()


async def _kill_agent(episode: Episode) -> None:
    engine, name = await episode.pick_engine()
    episode.stage.home.process(f"warmroute-{name}:worker").kill()
    killed_s = monotonic()
    await episode.is_out(engine)
    await episode.heal(killed_s)


async def _freeze(episode: Episode) -> None:
    engine, _ = await episode.pick_engine()
    engine.signal(SIGSTOP)
    await episode.is_out(engine)
    await episode.caught_have_ended()
    engine.signal(SIGCONT)
    await episode.heal()


async def _stick(episode: Episode) -> None:
    engine, _ = await episode.pick_engine()
    engine.become("stuck")
    await episode.is_out(engine)
    await episode.caught_have_ended()
    engine.become("well")
    await episode.heal()


async def _slow_down(episode: Episode) -> None:
    engine, _ = await episode.pick_engine()
    engine.become("slow")
    await episode.is_out(engine)
    engine.become("well")
    await episode.heal()


async def _drop_events(episode: Episode) -> None:
    engine, _ = await episode.pick_engine()
    engine.become("forgetful")
    await asyncio.sleep(_DROP_S)
    engine.become("well")
    await episode.heal()


async def _kill_router(leads: bool, episode: Episode) -> None:
    home = episode.stage.home

    def has_one_leader(status: dict[str, Any]) -> bool:
        return sorted(router["leads"] for router in status["routers"]) == [False, True]

    routers = (await home.shows("one router led another", has_one_leader))["routers"]
    victim = psutil.Process(next(each["pid"] for each in routers if each["leads"] == leads))
    port = int(home.fleet.url.rpartition(":")[2])

    def clients() -> set[str]:
        """A connection that no process has accepted yet may be waiting for this one."""
        return {
            each.raddr.ip
            for each in psutil.net_connections("tcp4")
            if each.laddr and each.raddr and each.laddr.port == port
            if each.status == psutil.CONN_ESTABLISHED and each.pid in (victim.pid, None)
        }

    def listeners() -> int:
        sockets = (each for each in psutil.net_connections("tcp4") if each.laddr)
        return sum(s.status == psutil.CONN_LISTEN and s.laddr[1:] == (port,) for s in sockets)

    await episode.streams(lambda call: call.address in clients())
    # It is stopped first, so that it takes no connection between the list and its death.
    victim.suspend()
    addresses = clients()
    listening = listeners()
    victim.kill()
    killed_s = monotonic()
    # No client moves until its socket has gone, which the kernel would go on connecting them to.
    while listeners() >= listening and monotonic() < killed_s + 5:
        sleep(0.001)
    episode.caught = [c for c in episode.calls if c.ended_s is None and c.address in addresses]
    episode.doomed = lambda call: call.disconnected and call in episode.caught
    known = {router["pid"] for router in routers}

    def is_new_and_whole(status: dict[str, Any]) -> bool:
        knows_caches = all(worker["resident_blocks"] for worker in status["workers"].values())
        return status["pid"] not in known and home.is_whole(status) and knows_caches

    await home.shows("a new router answered with every worker's cache", is_new_and_whole)
    episode.mended_s, episode.back_s = killed_s, monotonic()


async def _cut_region(episode: Episode) -> None:
    stage = episode.stage
    episode.caught = await episode.streams(lambda c: c.region == FAR and c.body["max_tokens"] > 1)
    for cable in stage.cables:
        cable.whole.clear()
    await stage.home.shows("the cut was noticed", lambda status: not is_connected(status))
    await episode.caught_have_ended()
    for cable in stage.cables:
        cable.whole.set()
    episode.mended_s = monotonic()
    await stage.home.shows("the regions had met again", is_connected)
    episode.back_s = monotonic()


async def _kill_all_engines(episode: Episode) -> None:
    """The other region takes over, but not for the tenant that may not go there."""
    engines = episode.stage.home.engines
    episode.caught = await episode.streams(lambda call: call.region == HOME)
    await asyncio.gather(*(engine.kill() for engine in engines))
    for engine in engines:
        await episode.is_out(engine)
    await asyncio.gather(*(engine.start() for engine in engines))
    await episode.heal()
    back_s = episode.back_s or 0
    episode.doomed = lambda call: call.tenant == "confined" and call.started_s < back_s


async def _kill_head(episode: Episode) -> None:
    episode.caught = await episode.streams(lambda call: True)
    home = episode.stage.home
    victims = {title: home.process(title) for title in ("gcs_server", "ServeController")}
    for victim in victims.values():
        victim.kill()
    episode.mended_s = monotonic()

    async def look() -> bool:
        with suppress(NeverHappened):
            return all(home.process(title) != victim for title, victim in victims.items())
        return False

    await until("Ray's head and Serve's controller ran again", look)
    episode.back_s = monotonic()


# The head comes early, so that later restarts show whether it has recovered.
FAULTS: dict[str, Callable[[Episode], Awaitable[None]]] = {
    "none": _nothing,
    "kill-engine": _kill_engine,
    "kill-head": _kill_head,
    "kill-agent": _kill_agent,
    "kill-follower": partial(_kill_router, False),
    "kill-leader": partial(_kill_router, True),
    "freeze-engine": _freeze,
    "stick-core": _stick,
    "slow-engine": _slow_down,
    "drop-events": _drop_events,
    "cut-region": _cut_region,
    "kill-all-engines": _kill_all_engines,
}
NEED_FAR = frozenset({"cut-region", "kill-all-engines"})
