"""The router as an ASGI application. It serves only the routes named here."""

import logging
import traceback
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass, field
from time import monotonic
from typing import Any

from prometheus_client import CONTENT_TYPE_PLAIN_0_0_4

from warmroute.protos.trust import PRIVATE, Trust
from warmroute.router import dashboard
from warmroute.router.admin import leases, prewarm, workers
from warmroute.router.asgi import Receive, Scope, Send, read_body, respond
from warmroute.router.core.job import QueueLimits, Upkeep
from warmroute.router.diagnosis.journal import Journal
from warmroute.router.diagnosis.miss_metrics import MissMetrics
from warmroute.router.dialects import anthropic, anthropic_reply, gemini, openai, responses
from warmroute.router.errors import ApiError
from warmroute.router.fleet import Fleet
from warmroute.router.gateway import Gateway
from warmroute.router.metrics import Metrics
from warmroute.router.money import usage
from warmroute.router.regions import RegionsSettings
from warmroute.router.routes import Route, Routes, Visit
from warmroute.router.status import fleet_status
from warmroute.router.store import Store, StoreSettings
from warmroute.router.team import TeamSettings
from warmroute.router.team.member import Member
from warmroute.router.tenants import Tenants, TenantsSettings
from warmroute.router.trace import read_trace
from warmroute.router.upkeep_metrics import UpkeepMetrics

logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class RouterSettings:
    region: str = "local"
    max_body_bytes: int = 32 << 20
    queue: QueueLimits = field(default_factory=QueueLimits)
    upkeep: Upkeep = field(default_factory=Upkeep)
    # Template text by model name, for engines that do not use the model's own.
    chat_templates: Mapping[str, str] = field(default_factory=dict)
    # A marker that covers less gets no lease.
    min_lease_tokens: int = 512
    tenants: TenantsSettings = field(default_factory=TenantsSettings)
    store: StoreSettings = field(default_factory=StoreSettings)
    trust: Trust = PRIVATE
    # None for a region's only router.
    team: TeamSettings | None = None
    regions: RegionsSettings | None = None


def _error_body_for(path: str, headers: Mapping[bytes, bytes]) -> Callable[[ApiError], bytes]:
    """In the dialect that the caller of an unknown route seems to speak."""
    if anthropic.VERSION_HEADER in headers:
        return anthropic_reply.error_body
    if gemini.KEY_HEADER in headers or path.startswith("/v1beta/"):
        return gemini.error_body
    return openai.error_body


class Router:
    """Use it from one event loop, between `start` and `close`."""

    def __init__(self, settings: RouterSettings) -> None:
        self._settings = settings

    async def start(self, more_routes: Sequence[Route] = ()) -> None:
        settings = self._settings
        self.store = Store(settings.store)
        self.store.start()
        self.tenants = Tenants(settings.tenants, self.store.count)
        self.fleet = Fleet(settings.queue, settings.upkeep, settings.chat_templates, settings.trust)
        self._metrics = Metrics(self.fleet)
        self._metrics.registry.register(UpkeepMetrics(self.fleet))
        self.journal = Journal(self.fleet.pools)
        self.fleet.witnesses.append(self.journal)
        self._metrics.registry.register(MissMetrics(self.fleet, self.journal))
        self.gateway = Gateway(
            self.fleet, self._metrics, settings.region, settings.min_lease_tokens
        )
        if settings.regions:
            # Its imports are a cost to every start.
            from warmroute.router.regions.regions import Regions

            self.gateway.regions = Regions(
                settings.regions, self.gateway, self.tenants, self.store, settings.max_body_bytes
            )
        self._caches = gemini.NamedCaches(self.gateway, self.store, self.tenants)
        self.team = self.fleet.team
        self.member = Member(self, self.fleet, self.tenants, self._metrics.registry)
        self._routes = Routes(
            [
                *openai.ROUTES,
                *anthropic.ROUTES,
                *responses.routes(self.store),
                *gemini.routes(self._caches),
                *leases.ROUTES,
                *prewarm.routes(lambda path, headers: self._routes.at(path, headers), self.tenants),
                *workers.ROUTES,
                *usage.routes(self.store),
                *dashboard.routes(self.journal, self._describe),
                *more_routes,
                Route("GET", "/health", self._health, openai.error_body, "anyone"),
                Route("GET", "/metrics", self._scrape, openai.error_body, "admin"),
                Route("GET", "/status", self._status, openai.error_body, "admin"),
            ]
        )
        if settings.team:
            await self.member.join(settings.team)
        if self.gateway.regions:
            await self.gateway.regions.start()

    @property
    def peer_address(self) -> str:
        """Where the region's other routers reach this one."""
        return self.team.address

    def set_peers(self, addresses: Collection[str]) -> None:
        self.team.set_peers(addresses)

    def set_agents(self, addresses: Collection[str]) -> None:
        """Follow these agents, each given as `host:port`. Any others are drained, then dropped."""
        self.fleet.set_agents(addresses)

    async def close(self) -> None:
        if self.gateway.regions:
            await self.gateway.regions.close()
        await self._caches.close()
        await self.fleet.close()
        await self.store.close()

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] != "http":
            return
        path, headers = scope["path"], dict(scope["headers"])
        method = "GET" if scope["method"] == "HEAD" else scope["method"]
        found = self._routes.at(path, headers)
        for route, parameters in found:
            if route.method == method:
                visit = Visit(self.gateway, scope, receive, send, headers, monotonic(), parameters)
                await self._serve(route, visit)
                return
        if not found:
            error = ApiError(404, f"There is no route {method} {path}.", code="unknown_url")
            body = _error_body_for(path, headers)(error)
            await respond(send, 404, body, read_trace(headers, path).headers)
            return
        allowed = ", ".join(sorted({route.method for route, _ in found}))
        error = ApiError(405, f"{path} takes {allowed}, not {method}.")
        reply_headers = [(b"allow", allowed.encode()), *read_trace(headers, path).headers]
        await respond(send, 405, found[0][0].error_body(error), reply_headers)

    async def _serve(self, route: Route, visit: Visit) -> None:
        try:
            # Before the body, so that a stranger cannot make the router hold one.
            if route.access == "tenant":
                visit.tenant = self.tenants.identify(visit.scope)
                if route.method == "POST":
                    visit.tenant.admit()
            elif route.access == "admin":
                self.tenants.check_admin(visit.scope)
            body = await read_body(visit.headers, visit.receive, self._settings.max_body_bytes)
            if body is not None:
                visit.body = body
                if route.access == "tenant" and self.fleet.joining:
                    await self.fleet.joined()
                if not (route.access == "admin" and await self.member.passed_on(visit)):
                    await route.handle(visit)
        except ApiError as error:
            await visit.fail(error, route.error_body)
        except Exception as error:
            # The message is left out, and the error goes no further: it may quote a prompt.
            frames = "".join(traceback.format_tb(error.__traceback__))
            logger.error("A request failed with %s:\n%s", type(error).__name__, frames)
            failure = ApiError(500, "The router failed. Its log says where.")
            await visit.fail(failure, route.error_body)
        finally:
            if route.access == "tenant" and route.method == "POST":
                self._metrics.requests(visit.model_name, visit.status).inc()

    async def _health(self, visit: Visit) -> None:
        if not self.fleet.ready:
            raise ApiError(503, "No model is ready.", retry_after_s=1)
        await visit.respond({"ready": True})

    async def _scrape(self, visit: Visit) -> None:
        text = await self.member.metrics()
        await respond(visit.send, 200, text, content_type=CONTENT_TYPE_PLAIN_0_0_4.encode())

    async def _status(self, visit: Visit) -> None:
        await visit.respond(self._describe())

    def _describe(self) -> dict[str, Any]:
        status = fleet_status(self._settings.region, self.fleet)
        status |= {"routers": self.team.status(), "store_problem": self.store.problem}
        return status | (self.gateway.regions.status() if self.gateway.regions else {})
