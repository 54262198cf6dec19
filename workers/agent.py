"""The agent, which mirrors one cache of an engine and tells routers about it."""

import asyncio
import logging
from collections.abc import AsyncIterator
from contextlib import AsyncExitStack, asynccontextmanager, closing, suppress

import aiohttp
import grpc

from warmroute.protos.addresses import host_port
from warmroute.protos.heartbeat_pb2 import BLIND, EXACT, UNCERTAIN, Knowledge, Load, WorkerInfo
from warmroute.protos.heartbeat_pb2_grpc import add_AgentServicer_to_server
from warmroute.protos.trust import PRIVATE, Trust
from warmroute.workers.discovery import Cache, Engine, EventSource, discover
from warmroute.workers.errors import EngineError
from warmroute.workers.events import decode_batch
from warmroute.workers.feed import Feed
from warmroute.workers.guard import key_headers
from warmroute.workers.heartbeats import Heartbeats
from warmroute.workers.mirror import Changes, Mirror, Unmirrorable
from warmroute.workers.tasks import cancel

logger = logging.getLogger(__name__)

# vLLM renders /metrics on the event loop that streams its tokens, so it is asked sparingly.
_POLL_S = 1.0
_HTTP_WAIT_S = 10.0
_CONNECT_WAIT_S = 3.0
_RELEASE_POLL_S = 0.05


class Agent:
    def __init__(self, name: str, url: str, rank: int, shares_url: bool, api_key: str = "") -> None:
        self.address = ""
        # Why the worker is BLIND, worded to follow "Worker NAME is routed by the ring alone: ".
        self.blind_reason: str | None = None
        self._name = f"{name}-dp{rank}" if shares_url else name
        self._url = url
        self._api_key = api_key
        self._rank = rank
        self._shares_url = shares_url
        self._heartbeats = Heartbeats()
        self._cache: Cache | None = None
        self._following: asyncio.Task[None] | None = None
        # Set once the first attempt to read the engine's events has an outcome.
        self._settled = asyncio.Event()

    @property
    def info(self) -> WorkerInfo:
        return self._heartbeats.info

    @property
    def knowledge(self) -> Knowledge:
        return self._heartbeats.knowledge

    async def released(self) -> None:
        """Waits until no router watches. One that is told to drop a worker drains it first."""
        while self._heartbeats.watched:
            await asyncio.sleep(_RELEASE_POLL_S)

    async def _observe(self, engine: Engine | None) -> None:
        """Takes the outcome of a poll: None if the engine did not answer."""
        cache = engine.caches.get(self._rank) if engine else None
        if engine and cache:
            if cache != self._cache:
                await self._stop_following()
                self._cache = cache
                self._go_blind("its KV events have not been read yet")
                self._following = asyncio.create_task(self._follow(cache))
            self._heartbeats.load = engine.loads.get(self._rank, Load())
            self._heartbeats.info = WorkerInfo(
                name=self._name,
                url=self._url,
                api_key=self._api_key,
                models=engine.models,
                model_source=engine.model_source,
                adapters=engine.adapters,
                block_size=cache.block_size,
                capacity_blocks=cache.capacity_blocks,
                context_tokens=engine.context_tokens,
                copies_kv=engine.copies_kv,
                data_parallel_rank=self._rank if self._shares_url else None,
            )
        self._heartbeats.serving = cache is not None
        self._heartbeats.announce()

    async def _stop_following(self) -> None:
        if self._following is not None:
            await cancel(self._following)

    async def _follow(self, cache: Cache) -> None:
        if isinstance(cache.events, str):
            self._give_up(cache.events)
            return
        while True:
            try:
                with closing(Feed(cache.events)) as feed:
                    await self._connect(feed, cache.events)
                    await self._mirror(feed, cache)
            except Exception as error:
                logger.exception("Worker %s failed to read its KV events", self._name)
                self._give_up(f"its KV events cannot be read: {error}")
                await asyncio.sleep(10 * _POLL_S)
            else:
                # Most likely the engine has died. The next poll tells.
                self._heartbeats.serving = False
                self._go_blind("its KV events have stopped")

    async def _connect(self, feed: Feed, source: EventSource) -> None:
        reason = (
            f"nothing answers at {source.endpoint}, where its KV events should be "
            "(vLLM listens only on tcp://*:PORT and ipc://PATH)"
        )
        timer = asyncio.get_running_loop().call_later(_CONNECT_WAIT_S, self._give_up, reason)
        try:
            await feed.connect()
        finally:
            timer.cancel()

    async def _mirror(self, feed: Feed, cache: Cache) -> None:
        """Returns when the connection breaks."""
        mirror = Mirror(cache.model, cache.block_size, cache.capacity_blocks)
        mirror.start_over(exact=False)
        expected = 0

        def apply(sequence: int, payload: bytes) -> Changes:
            nonlocal expected
            # An engine's first batch finds its cache empty.
            if sequence == 0 or sequence != expected:
                mirror.start_over(exact=sequence == 0)
            expected = sequence + 1
            try:
                events = decode_batch(payload)
            except ValueError:
                mirror.start_over(exact=False)
                return {}
            return mirror.apply(events)

        try:
            # Routers hear nothing of the history, only where it ends.
            async for batch in feed.replay():
                apply(*batch)
            if feed.replayed and not expected:
                mirror.start_over(exact=True)
            self.blind_reason = None
            self._publish(mirror, None)
            self._settled.set()
            async for batch in feed.follow():
                generation = mirror.generation
                changes = apply(*batch)
                is_new = mirror.generation != generation
                self._publish(mirror, None if is_new else changes)
        except Unmirrorable as error:
            self._give_up(f"{error}, so its KV events do not tell what a request would hit")
            async for _ in feed.follow():
                pass

    def _publish(self, mirror: Mirror, changes: Changes | None) -> None:
        """Sends `changes`, or without them a snapshot."""
        knowledge = EXACT if mirror.exact else UNCERTAIN
        if changes is None:
            self._heartbeats.open_epoch(mirror.resident)
        elif changes or knowledge != self.knowledge:
            self._heartbeats.announce(changes, mirror.prefilled)
        self._heartbeats.knowledge = knowledge

    def _go_blind(self, reason: str) -> None:
        self.blind_reason = reason
        self._heartbeats.knowledge = BLIND
        self._heartbeats.open_epoch({})

    def _give_up(self, reason: str) -> None:
        # At the start, whoever started the agent reports the reason.
        if self._settled.is_set() and self._heartbeats.serving:
            logger.warning("Worker %s is routed by the ring alone: %s", self._name, reason)
        self._go_blind(reason)
        self._settled.set()


@asynccontextmanager
async def run_agents(
    name: str,
    engine_url: str,
    host: str = "127.0.0.1",
    trust: Trust = PRIVATE,
    api_key: str = "",
    first_port: int = 0,
) -> AsyncIterator[list[Agent]]:
    """One agent for each data-parallel rank of a running engine, each listening on `host`: at
    free ports, or from `first_port` up. They tell routers the engine's `api_key`.

    Raises EngineError if no engine answers. Once started, agents outlast the engine's restarts.
    """
    url = engine_url.rstrip("/").removesuffix("/v1")
    async with AsyncExitStack() as stack:
        session = await stack.enter_async_context(
            aiohttp.ClientSession(
                timeout=aiohttp.ClientTimeout(total=_HTTP_WAIT_S), headers=key_headers(api_key)
            )
        )
        engine = await discover(session, url)
        agents = [Agent(name, url, rank, len(engine.caches) > 1, api_key) for rank in engine.caches]
        for agent in agents:
            stack.push_async_callback(agent._stop_following)
            await agent._observe(engine)
        for index, agent in enumerate(agents):
            await agent._settled.wait()
            server = grpc.aio.server(options=[("grpc.so_reuseport", 0)])
            add_AgentServicer_to_server(agent._heartbeats, server)
            wanted = host_port(host, first_port and first_port + index)
            try:
                agent.address = host_port(host, trust.listen(server, wanted))
            except RuntimeError:
                raise EngineError(f"The agent cannot listen at {wanted}") from None
            await server.start()
            stack.push_async_callback(server.stop, None)
        stack.push_async_callback(cancel, asyncio.create_task(_poll(session, url, agents)))
        yield agents


async def _poll(session: aiohttp.ClientSession, url: str, agents: list[Agent]) -> None:
    while True:
        await asyncio.sleep(_POLL_S)
        engine = None
        with suppress(EngineError):
            engine = await discover(session, url)
        for agent in agents:
            await agent._observe(engine)
