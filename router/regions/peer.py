"""This router's connection to one other region: kept up, measured, and given up on a cut."""

import asyncio
import logging
import re
import secrets
from collections import Counter
from collections.abc import Awaitable, Callable, Sequence
from contextlib import suppress
from itertools import cycle
from time import monotonic

import grpc

from warmroute.protos.regions_pb2 import Empty, Padding, Terms
from warmroute.protos.regions_pb2_grpc import RegionStub
from warmroute.router.fleet import Fleet
from warmroute.router.regions import RegionsSettings, tls
from warmroute.router.regions.gauge import Gauge
from warmroute.router.regions.terms import Agreement
from warmroute.router.regions.wire import shrink

logger = logging.getLogger(__name__)

BEAT_S = 0.5
# How long a router that is stopping goes on with other regions' requests.
FAREWELL_S = 15.0
# Silence is counted in beats and not in seconds, so that a router which was itself stalled does
# not blame the other region.
MAX_SILENT_BEATS = 6
_PING_S = 1.0
_PROBE_BYTES = 256 << 10
_RETRY_S = 0.5
_CAUSE = re.compile(r"last error: (?:[A-Z_]+: )?(?:ipv[46]:\S+: )?(.*)", re.DOTALL)


class _Silence(Exception):
    pass


class _Farewell(Exception):
    pass


class Line:
    """Two connections to one address, so that no token waits behind stored content."""

    def __init__(self, settings: RegionsSettings, region: str, address: str) -> None:
        self._channels = [tls.open_channel(settings, region, address) for _ in range(2)]
        self.calls, self.store = map(RegionStub, self._channels)
        self.trips = 0
        self.silent_beats = 0

    async def close(self, wait_s: float = 0) -> None:
        """Cancels every call, once the trips have ended or had `wait_s` to."""
        try:
            until_s = monotonic() + wait_s
            while self.trips and monotonic() < until_s:
                await asyncio.sleep(BEAT_S)
        finally:
            for channel in self._channels:
                await channel.close()


# Runs while the line is the peer's. It must look, since gRPC can swallow a cancellation.
Duty = Callable[["Peer", Line], Awaitable[None]]


class Peer:
    def __init__(
        self, name: str, settings: RegionsSettings, agreement: Agreement, fleet: Fleet
    ) -> None:
        self.name = name
        self.agreement = agreement
        self.address = settings.addresses[name][0]
        # None while the region cannot be reached.
        self.line: Line | None = None
        # Those whose requests and content may pass, by name.
        self.tenants: frozenset[str] = frozenset()
        self.models: list[str] = []
        self.problem: str | None = None
        self.gauge = Gauge()
        self.counts: Counter[str] = Counter()
        self._settings = settings
        self._fleet = fleet

    async def run(self, duties: Sequence[Duty]) -> None:
        leaving: set[asyncio.Task[None]] = set()
        try:
            for self.address in cycle(self._settings.addresses[self.name]):  # noqa: B020
                line, ending = Line(self._settings, self.name, self.address), None
                try:
                    ending = await self._hold(line, duties)
                finally:
                    wait_s = FAREWELL_S if isinstance(ending, _Farewell) else 0
                    leaving = {task for task in leaving if not task.done()}
                    leaving.add(asyncio.create_task(line.close(wait_s)))
                await asyncio.sleep(_RETRY_S)
        finally:
            await asyncio.gather(*leaving)

    async def _hold(self, line: Line, duties: Sequence[Duty]) -> BaseException | None:
        """Returns what ended the line. It is no TaskGroup, which forgets that it was cancelled if
        a task fails at the same moment."""
        connected = asyncio.Event()

        async def once_connected(duty: Duty) -> None:
            await connected.wait()
            await duty(self, line)

        work = [self._watch(line, connected), _end_on_silence(line)]
        work += map(once_connected, (Peer._measure, *duties))
        tasks = list(map(asyncio.create_task, work))
        try:
            done, _ = await asyncio.wait(tasks, return_when=asyncio.FIRST_COMPLETED)
            first = min(done, key=tasks.index)
            ending = None if first.cancelled() else first.exception()
            # The causes of one outage may take turns, so only the first is logged.
            self._report(self._cause(ending), is_news=connected.is_set() or not self.problem)
            return ending
        finally:
            self.line, self.tenants = None, frozenset()
            for task in tasks:
                task.cancel()
            await asyncio.gather(*tasks, return_exceptions=True)

    async def _watch(self, line: Line, connected: asyncio.Event) -> None:
        async for beat in line.calls.Watch(Empty()):
            line.silent_beats = 0
            if beat.HasField("terms"):
                self._adopt(beat.terms)
            self.line = line
            connected.set()
        raise _Farewell

    def _adopt(self, terms: Terms) -> None:
        self.tenants = self.agreement.shared(terms.tenants)
        self.models = [offer.models[0] for offer in terms.offers]
        self._report(self.agreement.problem(terms.tenants), is_news=True)
        if self.tenants:
            self._fleet.offer(self.name, list(terms.offers))

    async def _measure(self, line: Line) -> None:
        while self.line is line:
            # A router that is stopping refuses new calls before its last beat arrives.
            with suppress(grpc.aio.AioRpcError):
                began_s = monotonic()
                await line.calls.Ping(Padding())
                self.gauge.pinged(monotonic() - began_s)
                if self.gauge.needs_upload(began_s := monotonic()):
                    # It shrinks to about half, where prose and code do somewhat better.
                    probe, _ = await shrink(secrets.token_hex(_PROBE_BYTES // 2).encode())
                    await line.calls.Ping(Padding(data=probe))
                    self.gauge.uploaded(_PROBE_BYTES, monotonic() - began_s, monotonic())
            await asyncio.sleep(_PING_S)

    def _cause(self, error: BaseException | None) -> str:
        if isinstance(error, _Farewell):
            return "its router is stopping"
        if problem := tls.date_problem(self._settings):
            return problem
        if isinstance(error, _Silence):
            return f"no answer from {self.address}"
        if not isinstance(error, grpc.aio.AioRpcError):
            # Without the message, which may quote a prompt.
            return f"the connection failed with {type(error).__name__}"
        details = error.details() or error.code().name
        if "Hostname Verification" in details:
            wanted = tls.certified_name(self.name)
            return f"the certificate at {self.address} is not for this region: it lacks {wanted}"
        return f"{self.address}: {found[1] if (found := _CAUSE.search(details)) else details}"

    def _report(self, problem: str | None, is_news: bool) -> None:
        if is_news and problem != self.problem:
            logger.warning("The region %s: %s", self.name, problem or "connected")
        self.problem = problem


async def _end_on_silence(line: Line) -> None:
    while line.silent_beats < MAX_SILENT_BEATS:
        line.silent_beats += 1
        await asyncio.sleep(BEAT_S)
    raise _Silence
