"""A job's life: wait for a worker, relay its answer, and go again if it is recalled or fails."""

from asyncio import CancelledError
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from functools import partial
from time import monotonic

from warmroute.protos.heartbeat_pb2 import UNCERTAIN
from warmroute.router import marks
from warmroute.router.asgi import header_value
from warmroute.router.connections import Connection
from warmroute.router.core.job import Job, Placement, Refusal
from warmroute.router.dialects import PATHS, Reply, Request, Usage
from warmroute.router.dialects.engine_reply import EventStream, read_usage
from warmroute.router.dialects.engine_request import engine_body
from warmroute.router.dispatcher import Standing
from warmroute.router.errors import ApiError
from warmroute.router.fleet import Model
from warmroute.router.metrics import Metrics
from warmroute.router.outlet import Outlet
from warmroute.router.relay import Relay, WorkerFailed
from warmroute.router.store import Tally
from warmroute.router.tenants import Tenant

# A request that itself brings engines down must not be offered to the whole fleet.
MAX_ATTEMPTS = 3


@dataclass(slots=True)
class Exchange:
    metrics: Metrics
    region: str
    tenant: Tenant
    model: Model
    salt: str | None
    request: Request
    # The tokens that each of the request's markers covers.
    marked_tokens: Sequence[int | None]
    reply: Reply
    outlet: Outlet
    arrived_s: float

    # The latest, and what became of each marker in it.
    placement: Placement = field(init=False)
    fates: Sequence[str] = ()
    # As the client is told it. None until the engine has finished.
    usage: Usage | None = None
    _engine_usage: Usage | None = None
    # Whether the client has been sent any output, after which there can be no second try.
    _started: bool = False
    # Against the tenant's limit, from the first placement on.
    _reserved_tokens: int | None = None
    # Reads of the engine's stream, each of which held at least one token.
    _reads: int = 0

    async def run(self, job: Job) -> bytes:
        """Returns, once the engine is done, the bytes that end the reply. Raises ApiError."""
        (pool, adapter), reply = self.model, self.reply
        spent = None
        try:
            rest = await self._retrying(job)
            spent = self.usage = usage = self._count(job)
        except CancelledError:
            # Otherwise a client could dodge its limit by leaving just before the end.
            spent = Usage(self._reserved_tokens or 0, 0, self._reads)
            raise
        finally:
            if self._reserved_tokens is not None:
                tally = _tally(spent) if spent else None
                self.tenant.settle(adapter or pool.name, self._reserved_tokens, tally)
        if not self.request.streams:
            return await reply.whole(rest, usage)
        if reply.failure:
            await self.outlet.send({"type": "http.response.body", "body": rest, "more_body": True})
            raise reply.failure
        return rest + await reply.end(usage)

    def _count(self, job: Job) -> Usage:
        model, placement = self.model.pool.name, self.placement
        counted = self._engine_usage or Usage(job.prompt_tokens, None, self._reads)
        usage = marks.as_reported(counted, placement)
        if self._engine_usage:
            predicted_tokens = placement.predicted_cached_tokens
            self.metrics.count_usage(model, placement.worker, predicted_tokens, usage)
        for fate in self.fates:
            self.metrics.markers(model, fate).inc()
        return usage

    async def _retrying(self, job: Job) -> bytes:
        while True:
            try:
                return await self._attempt(job)
            except WorkerFailed as failure:
                job = replace(job, avoid=job.avoid | {failure.worker})
                usable = {view.info.name for view in self.model.pool.usable()}
                if self._started or len(job.avoid) == MAX_ATTEMPTS or usable <= job.avoid:
                    raise failure.error from None

    async def _attempt(self, job: Job) -> bytes:
        pool, metrics = self.model.pool, self.metrics
        queued_s = monotonic()
        standing = pool.dispatcher.submit(job)
        try:
            while True:
                decision = standing.decision or await standing.decided()
                if isinstance(decision, Refusal):
                    wait_s = decision.retry_after_s
                    raise ApiError(decision.status, decision.reason, retry_after_s=wait_s)
                metrics.queue_wait(pool.name).observe(monotonic() - queued_s)
                try:
                    return await self._call(standing, decision)
                except WorkerFailed as failure:
                    if standing.decision is decision:
                        metrics.count_failure(pool.name, failure.worker)
                        if not failure.answered:
                            pool.dispatcher.suspect(failure.worker)
                        raise
                metrics.count_recall(pool.name, decision.worker)
                queued_s = monotonic()
        finally:
            # A whole reply that outran its recall says nothing of where the job now stands.
            stands = self._engine_usage and standing.decision is self.placement
            pool.dispatcher.finish(job, self._engine_usage if stands else None)

    async def _call(self, standing: Standing, placement: Placement) -> bytes:
        request, (pool, adapter) = self.request, self.model
        if self._reserved_tokens is None:
            new_tokens = placement.job.prompt_tokens - placement.predicted_cached_tokens
            self._reserved_tokens = self.tenant.reserve(new_tokens)
        view = pool.workers[placement.worker]
        self._announce(placement, view.info.block_size)
        relearn = request.kind is not None and view.knowledge == UNCERTAIN
        body = engine_body(request, adapter or pool.name, self.salt, relearn)
        path = request.path or PATHS[request.kind or "chat"]
        relay = Relay(pool, view.info)
        standing.on_recall = relay.abort
        if request.streams:
            return await relay.post(path, body, partial(self._stream, standing, relay))
        whole = await relay.post(path, body)
        self._engine_usage = read_usage(whole)
        return whole

    def _announce(self, placement: Placement, block_size: int) -> None:
        self.placement = placement
        self.outlet.headers = headers = [
            (b"x-warmroute-worker", header_value(placement.worker)),
            (b"x-warmroute-region", header_value(self.region)),
            (b"x-warmroute-predicted-cached-tokens", b"%d" % placement.predicted_cached_tokens),
        ]
        if markers := self.request.markers:
            self.fates = marks.fates(markers, self.marked_tokens, placement, block_size)
            headers.append((b"x-warmroute-markers", ", ".join(self.fates).encode()))

    async def _stream(self, standing: Standing, relay: Relay, connection: Connection) -> bytes:
        reported = partial(marks.as_reported, placement=self.placement)
        stream, call = EventStream(self.reply.keeps_usage, reported), relay.call
        read, feed, word, send = connection.read, stream.feed, self.reply.feed, self.outlet.send
        while data := await read():
            call.silent_ticks = 0
            if not (events := feed(data)):
                continue
            self._reads += 1
            if self._started:
                events = word(events)
            elif standing.decision is self.placement:
                events = self._first_token(stream.opening_usage) + word(events)
                await self.outlet.open()
            else:
                # The scheduler has given this call's place away. The next call starts warm.
                raise EOFError
            if stream.complete:
                break
            if events:
                await send({"type": "http.response.body", "body": events, "more_body": True})
        else:
            raise EOFError
        self._engine_usage = stream.usage
        # Reading to the end keeps the connection for the next request.
        with suppress(ConnectionError):
            await connection.read_all()
        return events

    def _first_token(self, counted: Usage | None) -> bytes:
        pool, placement = self.model.pool, self.placement
        self._started = True
        pool.dispatcher.first_token(placement.job)
        self.metrics.ttft(pool.name).observe(monotonic() - self.arrived_s)
        expected = Usage(placement.job.prompt_tokens, placement.predicted_cached_tokens, 0)
        return self.reply.begin(marks.as_reported(counted or expected, placement))


def _tally(usage: Usage) -> Tally:
    read, written = usage.cached_tokens or 0, sum(usage.written_tokens.values())
    return Tally(read, written, usage.prompt_tokens - read - written, usage.output_tokens)
