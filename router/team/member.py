"""A router's membership of its team, and the admin calls that go through it."""

import asyncio
from collections.abc import Awaitable, Callable, Iterable, Mapping
from contextlib import suppress
from typing import Any

from prometheus_client import CollectorRegistry, Metric, generate_latest
from prometheus_client.core import GaugeMetricFamily
from prometheus_client.registry import Collector

from warmroute.router.asgi import Receive, Scope, Send
from warmroute.router.errors import ApiError
from warmroute.router.fleet import Fleet
from warmroute.router.routes import Visit
from warmroute.router.team.duties import Duties
from warmroute.router.team.limits import share_limits
from warmroute.router.team.team import TICK_S, TeamSettings
from warmroute.router.tenants import Tenants
from warmroute.router.tenants.access import VOUCHED

App = Callable[[Scope, Receive, Send], Awaitable[None]]

_SCOPE_KEYS = ("type", "method", "path", "query_string", "headers", "server", "client", "scheme")
# A call that changes nothing is made again if the leader is lost meanwhile.
_READ_TRIES = 3


class Member:
    def __init__(
        self, app: App, fleet: Fleet, tenants: Tenants, registry: CollectorRegistry
    ) -> None:
        self._app = app
        self._team = fleet.team
        self._tenants = tenants
        self._registry = registry
        self.duties = Duties(fleet)
        self._team.serve("admin", self._answer)
        self._team.serve("counts", self._counts)

    async def join(self, settings: TeamSettings) -> None:
        share_limits(self._team, self._tenants)
        await self._team.listen(settings)

    async def passed_on(self, visit: Visit) -> bool:
        """Has the leader answer an admin call that is allowed, unless this router is the leader."""
        if self._team.leads or (visit.scope["path"] == "/status" and "own" in visit.query):
            return False
        if VOUCHED in visit.scope:
            raise ApiError(503, "The routers are choosing a leader.", retry_after_s=1)
        scope = {key: visit.scope[key] for key in _SCOPE_KEYS if key in visit.scope}
        tries = _READ_TRIES if scope["method"] in ("GET", "HEAD") else 1
        for _ in range(tries - 1):
            with suppress(ApiError):
                messages = await self._team.ask_leader("admin", scope, visit.body)
                break
            await asyncio.sleep(TICK_S)
        else:
            messages = await self._team.ask_leader("admin", scope, visit.body)
        for message in messages:
            await visit.send(message)
        return True

    async def metrics(self) -> bytes:
        """The leader's gauges, and what every router has counted.

        Counts are not added up: the sum would fall when a router left, which reads as a reset.
        """
        team = self._team
        families = {family.name: family for family in self._registry.collect()}
        routers = GaugeMetricFamily("warmroute_routers", "Routers that are in touch.")
        routers.add_metric([], len(team.peers) + 1)
        if team.address:
            peers = team.peers
            asked = (wire.ask("counts") for wire in peers.values())
            answers = await asyncio.gather(*asked, return_exceptions=True)
            counts = {team.address: _counted(families.values())}
            counts |= {at: a for at, a in zip(peers, answers, strict=True) if isinstance(a, dict)}
            for name in counts[team.address]:
                family = families[name]
                family.samples = []
                for address, counted in counts.items():
                    for sample, labels, value in counted.get(name, ()):
                        family.add_sample(sample, labels | {"router": address}, value)
        return generate_latest(_Collected([*families.values(), routers]))

    def _counts(self) -> dict[str, list[Any]]:
        return _counted(self._registry.collect())

    async def _answer(self, scope: dict[str, Any], body: bytes) -> list[dict[str, Any]]:
        if not self._team.leads:
            raise ApiError(503, "The routers are choosing a leader.", retry_after_s=1)
        inbox: asyncio.Queue[Mapping[str, Any]] = asyncio.Queue()
        inbox.put_nowait({"type": "http.request", "body": body})
        sent: list[dict[str, Any]] = []

        async def send(message: dict[str, Any]) -> None:
            sent.append(message)

        await self._app(scope | {VOUCHED: True}, inbox.get, send)
        return sent


class _Collected(Collector):
    def __init__(self, families: list[Metric]) -> None:
        self._families = families

    def collect(self) -> list[Metric]:
        return self._families


def _counted(families: Iterable[Metric]) -> dict[str, list[Any]]:
    return {
        family.name: [(sample.name, sample.labels, sample.value) for sample in family.samples]
        for family in families
        if family.type != "gauge"
    }
