"""All that a router does with other regions, started and stopped as one."""

import asyncio
from dataclasses import replace
from itertools import chain
from typing import Any

from cachetools import TTLCache

from warmroute.protos.regions_pb2_grpc import add_RegionServicer_to_server
from warmroute.router.core.job import Forward
from warmroute.router.dialects import Request
from warmroute.router.dialects.responses.history import MAX_HISTORY_BYTES
from warmroute.router.gateway import Gateway
from warmroute.router.regions import RegionsSettings, tls
from warmroute.router.regions.peer import BEAT_S, FAREWELL_S, Peer
from warmroute.router.regions.report import COUNTS, RegionMetrics, peer_status
from warmroute.router.regions.service import Service
from warmroute.router.regions.sharing import Sharing
from warmroute.router.regions.summaries import SummaryExchange
from warmroute.router.regions.terms import Agreement
from warmroute.router.regions.trip import Trip
from warmroute.router.store import Store
from warmroute.router.tasks import Tasks
from warmroute.router.tenants import Tenant, Tenants

_TELL = "region_counts"
_MAX_ROUTERS = 1024


class Regions:
    def __init__(
        self,
        settings: RegionsSettings,
        gateway: Gateway,
        tenants: Tenants,
        store: Store,
        max_body_bytes: int,
    ) -> None:
        here, fleet = gateway.region, gateway.fleet
        self.peers = {
            name: Peer(name, settings, Agreement(tenants, here, name), fleet)
            for name in sorted(settings.addresses)
        }
        self._expires_s = tls.validity(settings)[1].timestamp()
        gateway.metrics.registry.register(RegionMetrics(self.peers.values(), self._expires_s))
        self._team, self._tasks = fleet.team, Tasks()
        # On the leader, which answers `/status`: what each other router's would show.
        self._reports: TTLCache[str, list[dict[str, Any]]] = TTLCache(_MAX_ROUTERS, 10 * BEAT_S)
        fleet.team.serve(_TELL, self._reports.__setitem__)
        summaries = SummaryExchange(fleet)
        store.abroad = sharing = Sharing(here, self.peers.values(), store, lambda: fleet.team.leads)
        self._duties = summaries.follow, sharing.keep_up
        # A request grows by the named cache or the stored turns that it continues.
        max_bytes = 2 * max_body_bytes + MAX_HISTORY_BYTES
        self._service = Service(self.peers, gateway, tenants, store, summaries, sharing, max_bytes)
        self._server = tls.new_server(settings, max_bytes)
        add_RegionServicer_to_server(self._service, self._server)

    async def start(self) -> None:
        await self._server.start()
        for peer in self.peers.values():
            self._tasks.spawn(peer.run(self._duties))
        self._tasks.spawn(self._keep_reporting())

    async def close(self) -> None:
        self._service.stopping = True
        stopping = asyncio.create_task(self._server.stop(FAREWELL_S))
        while self._service.guests and not stopping.done():
            await asyncio.sleep(BEAT_S)
        # A region that is cut off would never take its leave.
        await asyncio.gather(stopping, self._server.stop(2 * BEAT_S))
        await self._tasks.close()

    def open_to(self, tenant: Tenant) -> frozenset[str]:
        """The other regions that a request may go to now. One that came from there stays here."""
        if tenant.is_guest:
            return frozenset()
        return frozenset(name for name, peer in self.peers.items() if tenant.name in peer.tenants)

    def trip(self, forward: Forward, tenant: Tenant, request: Request, model: str) -> Trip:
        peer = self.peers[forward.region]
        return Trip(peer, forward.job, tenant.name, replace(request, model=model))

    def status(self) -> dict[str, Any]:
        regions = list(map(peer_status, self.peers.values()))
        by_name = {region["name"]: region for region in regions}
        for theirs in chain.from_iterable(self._reports.values()):
            if region := by_name.get(theirs["name"]):
                region |= {key: region[key] + theirs[key] for key in ("in_flight", *COUNTS)}
        return {"regions": regions, "certificate_expires_s": self._expires_s}

    async def _keep_reporting(self) -> None:
        while True:
            await asyncio.sleep(BEAT_S)
            if not self._team.leads:
                report = list(map(peer_status, self.peers.values()))
                self._team.tell_leader(_TELL, self._team.address, report)
