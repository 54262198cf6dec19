"""A router, agents and sim engines in this process, joined by real sockets and without Ray."""

import asyncio
import json
import socket
from contextlib import AsyncExitStack, asynccontextmanager, nullcontext
from dataclasses import dataclass, replace
from itertools import count

import aiohttp
import anthropic
import openai
import uvicorn
from aiohttp import web
from prometheus_client.parser import text_string_to_metric_families

from tests.support.builtin import MODEL, sim_engine
from tests.support.watching import eventually
from warmroute.router.app import Router, RouterSettings
from warmroute.workers.agent import run_agents
from warmroute.workers.discovery import discover

CHAT = "/v1/chat/completions"
_texts = count()


def new_text(words=200):
    """Text that shares no block with any other from here."""
    return f"Text {next(_texts)}:" + " word" * words


def chat(text="Hello", **options):
    messages = [{"role": "user", "content": text}]
    return {"model": MODEL, "messages": messages, "max_tokens": 2, **options}


@dataclass(frozen=True)
class Served:
    worker: str
    predicted_tokens: int
    cached_tokens: int
    prompt_tokens: int


class Tap:
    """Stands in front of an engine. It records requests, and lets a test answer in its place."""

    def __init__(self, session, engine_url):
        self.session = session
        self.engine_url = engine_url
        self.requests = []
        # By path: a handler that answers instead of the engine, or an edit to the engine's text.
        self.handlers = {}
        self.edits = {}
        self.open_generations = 0

    @property
    def last_body(self):
        return json.loads(self.requests[-1][1])

    async def start(self):
        self._runner = web.ServerRunner(
            web.Server(self._handle, handler_cancellation=True), shutdown_timeout=0.01
        )
        await self._runner.setup()
        await web.TCPSite(self._runner, "127.0.0.1", 0, backlog=1024).start()
        self.url = f"http://127.0.0.1:{self._runner.addresses[0][1]}"

    async def kill(self):
        """As if the engine's process had died."""
        if self._runner.server:
            for connection in self._runner.server.connections:
                if connection.transport:
                    connection.transport.abort()
            await self._runner.cleanup()

    async def _handle(self, request):
        body = await request.content.read()
        generates = request.path.endswith(("/completions", "/embeddings"))
        if generates:
            self.requests.append((request.headers, body))
        self.open_generations += generates
        try:
            if request.path in self.handlers:
                return await self.handlers[request.path](request)
            return await self._forward(request, body)
        except (aiohttp.ClientError, ConnectionError):
            request.protocol.force_close()
            return web.Response()
        finally:
            self.open_generations -= generates

    async def _forward(self, request, body):
        url, headers = self.engine_url + request.path, {"Content-Type": "application/json"}
        async with self.session.request(request.method, url, data=body, headers=headers) as reply:
            if request.path in self.edits:
                return web.Response(text=self.edits[request.path](await reply.text()))
            response = web.StreamResponse(status=reply.status)
            response.content_type = reply.content_type
            await response.prepare(request)
            async for data in reply.content.iter_any():
                await response.write(data)
            return response


@dataclass
class Worker:
    name: str
    tap: Tap
    # Closing it stops the engine.
    engine: AsyncExitStack

    async def engine_requests(self):
        load = (await discover(self.tap.session, self.tap.engine_url)).loads[0]
        return load.running + load.waiting


class Fleet:
    """The fleet as seen through one of its routers."""

    def __init__(self, stack, settings, router, url, http):
        self.stack = stack
        self.settings = settings
        self.router = router
        self.url = url
        self.http = http
        self.client = openai.AsyncOpenAI(base_url=f"{url}/v1", api_key="any", max_retries=0)
        self.anthropic = anthropic.AsyncAnthropic(base_url=url, api_key="any", max_retries=0)
        # These two are shared by all the fleet's routers.
        self.addresses = set()
        self.routers = [router]

    async def add_router(self, *, meet=True, **changed_settings):
        """The same fleet through one more router. Closing the result's `stack` stops that.

        It needs `run_fleet(team=TeamSettings())`."""
        settings = replace(self.settings, **changed_settings)
        stack = await self.stack.enter_async_context(AsyncExitStack())
        other = await _start_router(stack, settings)
        other.addresses, other.routers = self.addresses, self.routers
        self.routers.append(other.router)
        stack.callback(self.routers.remove, other.router)
        other.router.set_agents(self.addresses)
        if meet:
            await self.meet()
        return other

    async def meet(self):
        """Waits until all the routers are in touch, and follow one of them."""
        for router in self.routers:
            router.set_peers([each.peer_address for each in self.routers])

        def agreed():
            teams = [router.team for router in self.routers]
            views = [team.status() for team in teams]
            led = all(team.leads or team.leader for team in teams)
            one = sum(each["leads"] for each in views[0]) == 1 and len(views[0]) == len(teams)
            return led and one and all(view == views[0] for view in views)

        await eventually(agreed)

    async def add_worker(self, name, *, attach=True, **engine_settings):
        engine = await self.stack.enter_async_context(AsyncExitStack())
        tap = Tap(self.http, await engine.enter_async_context(sim_engine(**engine_settings)))
        await tap.start()
        self.stack.push_async_callback(tap.kill)
        if attach:
            await self.attach(name, tap.url)
        return Worker(name, tap, engine)

    async def attach(self, name, engine_url):
        """Starts an engine's agents. Closing the result stops them without telling the router."""
        running = await self.stack.enter_async_context(AsyncExitStack())
        agents = await running.enter_async_context(run_agents(name, engine_url))
        self.addresses |= {agent.address for agent in agents}
        for router in self.routers:
            router.set_agents(self.addresses)

        def joined(router):
            pools = [pool for pool in router.fleet.pools.values() if pool.ready]
            known = [view.info for pool in pools for view in pool.usable()]
            return all(agent.info in known for agent in agents)

        await eventually(lambda: all(map(joined, self.routers)), wait_s=120)
        return running

    @property
    def pool(self):
        (pool,) = self.router.fleet.pools.values()
        return pool

    def view(self, name):
        return self.pool.workers[name]

    def in_flight(self):
        return sum(view.in_flight for view in self.pool.workers.values())

    async def holds(self, blocks):
        """Waits until heartbeats have reported at least this many blocks."""
        views = self.pool.workers.values()
        await eventually(lambda: sum(view.resident_blocks for view in views) >= blocks)

    async def drained(self):
        """Waits until every count that a request adds to is back at zero."""
        scheduler = self.pool.dispatcher.scheduler
        await eventually(lambda: not (self.in_flight() or scheduler.queued or self.pool.calls))

    async def serve(self, **request):
        """Sends a chat or a completion through the SDK, and says how it was served."""
        api = self.client.chat.completions if "messages" in request else self.client.completions
        if request.get("stream"):
            request["stream_options"] = {"include_usage": True}
        raw = await api.with_raw_response.create(**request)
        reply = raw.parse()
        if request.get("stream"):
            reply = [chunk async for chunk in reply][-1]
        return Served(
            raw.headers["x-warmroute-worker"],
            int(raw.headers["x-warmroute-predicted-cached-tokens"]),
            reply.usage.prompt_tokens_details.cached_tokens,
            reply.usage.prompt_tokens,
        )

    async def get(self, path):
        async with self.http.get(self.url + path) as reply:
            return reply.status, await reply.text()

    async def metric(self, name, **labels):
        """The sum of the samples that have these labels."""
        families = text_string_to_metric_families((await self.get("/metrics"))[1])
        return sum(
            sample.value
            for family in families
            for sample in family.samples
            if sample.name == f"warmroute_{name}" and labels.items() <= sample.labels.items()
        )


@asynccontextmanager
async def run_fleet(**router_settings):
    """A router with no workers yet."""
    async with AsyncExitStack() as stack:
        yield await _start_router(stack, RouterSettings(**router_settings))


async def _start_router(stack, settings):
    router = Router(settings)
    await router.start()
    stack.push_async_callback(router.close)
    listener = stack.enter_context(socket.create_server(("127.0.0.1", 0), backlog=1024))
    # asyncio sets this only on sockets of its own, and without it each reply waits 40 ms.
    listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    config = uvicorn.Config(
        router, lifespan="off", ws="none", log_config=None, timeout_graceful_shutdown=1
    )
    server = uvicorn.Server(config)
    server.capture_signals = nullcontext
    serving = asyncio.create_task(server.serve([listener]))

    @stack.push_async_callback
    async def stop_serving():
        server.should_exit = True
        await serving

    http = await stack.enter_async_context(
        aiohttp.ClientSession(connector=aiohttp.TCPConnector(limit=0))
    )
    fleet = Fleet(stack, settings, router, f"http://127.0.0.1:{listener.getsockname()[1]}", http)
    stack.push_async_callback(fleet.client.close)
    stack.push_async_callback(fleet.anthropic.close)
    return fleet
