"""A job's life: wait for a worker, relay its answer, and go again if it is recalled or fails."""

from asyncio import CancelledError, create_task
from collections.abc import Awaitable, Callable, Iterable, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from functools import partial
from itertools import repeat
from time import monotonic
from typing import TYPE_CHECKING

from warmroute.protos.heartbeat_pb2 import UNCERTAIN
from warmroute.router import marks
from warmroute.router.asgi import header_value
from warmroute.router.connections import Connection
from warmroute.router.core.job import Forward, Job, Placement, Refusal
from warmroute.router.diagnosis.verdict import set_reason
from warmroute.router.dialects import PATHS, Reply, Request, Usage
from warmroute.router.dialects.engine_reply import EventStream, read_usage
from warmroute.router.dialects.engine_request import engine_body
from warmroute.router.dispatcher import Standing
from warmroute.router.errors import ApiError
from warmroute.router.fleet import Model
from warmroute.router.metrics import Metrics
from warmroute.router.outlet import Outlet
from warmroute.router.regions import RegionFailed
from warmroute.router.relay import Relay, WorkerFailed
from warmroute.router.resume.resumption import resume
from warmroute.router.resume.sequel import NoSequel
from warmroute.router.resume.splice import Diverged, Splice
from warmroute.router.resume.transcript import Transcript
from warmroute.router.store import Tally
from warmroute.router.tenants import Tenant

if TYPE_CHECKING:
    from warmroute.router.regions.regions import Regions
    from warmroute.router.regions.trip import Trip

# A request that itself brings engines down must not be offered to the whole fleet.
MAX_ATTEMPTS = 3
# An engine's front keeps a stream alive with comments even while its core is stuck.
_COMMENT = ord(":")
# A shorter stream would not repay the making of a task.
_FEW_READS = 8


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
    regions: "Regions | None" = None

    # The one that began the reply, its region, and what became of each marker in it.
    placement: Placement = field(init=False)
    served_in: str = field(init=False)
    fates: Sequence[str] = ()
    # As the client is told it. None until the engine has finished.
    usage: Usage | None = None
    # The engines' counts for the whole reply, and those of its last call alone.
    _reply_usage: Usage | None = None
    _call_usage: Usage | None = None
    # From the first token on: what the client has been sent, and what was known of the prompt.
    _said: Transcript | None = None
    _opening_usage: Usage = field(init=False)
    # Set while another engine continues the stream.
    _splice: Splice | None = None
    # Against the tenant's limit, from the first placement on.
    _reserved_tokens: int | None = None
    # Reads of the engine's stream, each of which held at least one token.
    _reads: int = 0

    async def run(self, job: Job) -> bytes:
        """Returns, once the engine is done, the bytes that end the reply. Raises ApiError."""
        (pool, adapter), reply = self.model, self.reply
        self.outlet.exchange = self
        spent = None
        try:
            try:
                rest = await self._attempt(job, self.request)
            except (WorkerFailed, RegionFailed) as failure:
                rest = await self._recover(job, failure)
            counted = self._reply_usage or Usage(job.prompt_tokens, None, self._reads)
            spent = self.usage = usage = marks.as_reported(counted, self.placement)
        except CancelledError:
            # Otherwise a client could dodge its limit by leaving just before the end.
            spent = Usage(self._reserved_tokens or 0, 0, self._reads)
            raise
        finally:
            self.outlet.exchange = None
            if self._reserved_tokens is not None:
                tally = self._tally(spent) if spent else None
                self.tenant.settle(adapter or pool.name, self._reserved_tokens, tally)
        if self.served_in == self.region:
            for fate in self.fates:
                self.metrics.markers(pool.name, fate).inc()
        if not self.request.streams:
            return await reply.whole(rest, usage)
        if reply.failure:
            await self.outlet.send({"type": "http.response.body", "body": rest, "more_body": True})
            raise reply.failure
        return rest + await reply.end(usage)

    async def _recover(self, job: Job, failure: Exception) -> bytes:
        """Tries other workers and regions until one has finished the reply."""
        attempts, heals = 0, True
        while True:
            if isinstance(failure, WorkerFailed):
                job, error = replace(job, avoid=job.avoid | {failure.worker}), failure.error
                attempts += failure.reached
            elif isinstance(failure, RegionFailed):
                job, error = replace(job, regions=job.regions - {failure.region}), failure.error
            else:
                heals = False
            if attempts == MAX_ATTEMPTS:
                raise error from None
            try:
                if self._said is None:
                    return await self._attempt(job, self.request, error)
                return await self._continue(job, self._said, heals, error)
            except (WorkerFailed, RegionFailed, Diverged) as again:
                failure = again

    async def _continue(self, job: Job, said: Transcript, heals: bool, error: ApiError) -> bytes:
        try:
            sequel, job = await resume(said, self.request, job, self.model, self.salt, heals)
        except NoSequel as obstacle:
            self.metrics.continuations(self.model.pool.name, "impossible").inc()
            message = f"{error.message} The reply cannot be continued, since it has {obstacle}."
            raise ApiError(error.status, message, code=error.code) from None
        self.metrics.continuations(self.model.pool.name, "continued").inc()
        splice = self._splice = Splice(
            said, sequel, self.request.kind == "chat", self._opening_usage
        )
        if sequel.request:
            return await self._attempt(job, sequel.request, error)
        stream = self._event_stream()
        events = stream.feed(splice.ending(None if said.finished else "length"))
        self._reply_usage = stream.usage
        return self.reply.feed(events)

    async def _may_move(self, job: Job) -> bool:
        """Whether breaking off a stream that is still moving would do its client no harm."""
        others = (view for view in self.model.pool.usable() if not view.ejected)
        if len(job.avoid) + 1 >= MAX_ATTEMPTS or not any(view.serves(job) for view in others):
            return False
        if not (said := self._said):
            return True
        with suppress(NoSequel):
            await resume(said, self.request, job, self.model, self.salt, heals=False)
            said.catch_up()
            return not said.obstacle
        return False

    async def _attempt(self, job: Job, request: Request, cause: ApiError | None = None) -> bytes:
        """`cause` is why an earlier attempt failed."""
        pool, metrics = self.model.pool, self.metrics
        queued_s = monotonic()
        standing = pool.dispatcher.submit(job)
        decision = None
        try:
            while True:
                decision = standing.decision or await standing.decided()
                if isinstance(decision, Refusal):
                    if cause and decision.status == 503:
                        raise cause
                    wait_s = decision.retry_after_s
                    raise ApiError(decision.status, decision.reason, retry_after_s=wait_s)
                metrics.queue_wait(pool.name).observe(monotonic() - queued_s)
                if self._reserved_tokens is None:
                    new_tokens = job.prompt_tokens - decision.predicted_cached_tokens
                    self._reserved_tokens = self.tenant.reserve(new_tokens)
                if isinstance(decision, Forward):
                    return await self._forward(standing, decision, request)
                try:
                    return await self._call(standing, decision, request)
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
            stands = standing.decision is decision
            pool.dispatcher.finish(job, self._call_usage if stands else None)

    async def _call(self, standing: Standing, placement: Placement, request: Request) -> bytes:
        pool, adapter = self.model
        view = pool.workers[placement.worker]
        if self._said is None:
            self._announce(placement, view.info.block_size)
        relearn = request.kind is not None and view.knowledge == UNCERTAIN
        body = engine_body(request, adapter or pool.name, self.salt, relearn)
        path = request.path or PATHS[request.kind or "chat"]
        relay = Relay(pool, view.info, request.trace.engine_lines())
        standing.on_recall = relay.abort
        if request.streams:
            stream = partial(self._stream, standing, placement, relay)
            relay.may_move = partial(self._may_move, placement.job)
            rest = await relay.post(path, body, stream)
        else:
            rest = await relay.post(path, body)
            self._reply_usage = self._call_usage = read_usage(rest)
            self._correct_reason(self._call_usage)
        if self._call_usage:
            usage = marks.as_reported(self._call_usage, placement)
            predicted_tokens = placement.predicted_cached_tokens
            self.metrics.count_usage(pool.name, placement.worker, predicted_tokens, usage)
        return rest

    async def _forward(self, standing: Standing, forward: Forward, request: Request) -> bytes:
        """The other region keeps the workers' metrics, and retries among its own."""
        assert self.regions
        pool, adapter = self.model
        async with self.regions.trip(forward, self.tenant, request, adapter or pool.name) as trip:
            if self._said is None:
                self.placement, self.served_in = trip.placement, forward.region
                self.fates, self.marked_tokens = trip.fates, trip.marked_tokens
                self.outlet.headers = list(trip.headers)
                self.reply.finding = forward.finding
            if not request.streams:
                whole = await trip.read_all()
                self._reply_usage = self._call_usage = read_usage(whole)
                return whole
            try:
                return await self._stream(standing, forward, None, trip)
            except EOFError:
                message = f"The region {forward.region} broke off its reply."
                error = ApiError(502, message, code="region_lost")
                raise RegionFailed(forward.region, error) from None

    def _announce(self, placement: Placement, block_size: int) -> None:
        self.placement, self.served_in = placement, self.region
        self.outlet.headers = headers = [
            (b"x-warmroute-worker", header_value(placement.worker)),
            (b"x-warmroute-region", header_value(self.region)),
            (b"x-warmroute-predicted-cached-tokens", b"%d" % placement.predicted_cached_tokens),
        ]
        self.reply.finding = placement.finding
        set_reason(headers, placement.finding, placement.predicted_cached_tokens)
        if markers := self.request.markers:
            self.fates = marks.fates(markers, self.marked_tokens, placement, block_size)
            headers.append((b"x-warmroute-markers", ", ".join(self.fates).encode()))

    def _correct_reason(self, counted: Usage | None) -> None:
        placement = self.placement
        if counted and counted.cached_tokens != placement.predicted_cached_tokens:
            cached_tokens = marks.as_reported(counted, placement).cached_tokens
            set_reason(self.outlet.headers, placement.finding, cached_tokens)

    def _event_stream(self) -> EventStream:
        reported = partial(marks.as_reported, placement=self.placement)
        return EventStream(self.reply.keeps_usage, reported)

    async def _stream(
        self,
        standing: Standing,
        decision: Placement | Forward,
        relay: Relay | None,
        source: "Connection | Trip",
    ) -> bytes:
        stream, splice = self._event_stream(), self._splice
        read: Callable[[], Awaitable[bytes]] = source.read
        if splice:
            read = partial(splice.read, read)
        said = self._said or Transcript()
        said.failure = None
        feed, keep, word, send = stream.feed, said.keep, self.reply.feed, self.outlet.send
        has_begun = False

        async def pass_on(reads: Iterable[object]) -> bytes | None:
            """The stream's last events, if they come within so many reads."""
            nonlocal has_begun
            for _ in reads:
                if not (data := await read()):
                    raise EOFError
                if not (events := feed(data)):
                    continue
                if relay and events[0] != _COMMENT:
                    relay.silent_ticks = 0
                self._reads += 1
                if has_begun:
                    events = word(keep(events))
                elif standing.decision is not decision:
                    # The scheduler has given this call's place away. The next call starts warm.
                    raise EOFError
                elif events := keep(events):
                    has_begun = True
                    self.model.pool.dispatcher.first_token(decision.job)
                    events = self._begin(said, stream.opening_usage) + word(events)
                    await self.outlet.open()
                if stream.complete and not said.failure:
                    return events
                if events:
                    await send({"type": "http.response.body", "body": events, "more_body": True})
                if said.failure:
                    raise said.failure
            return None

        last = await pass_on(range(_FEW_READS))
        while last is None:
            # In a task of its own, a chunk does not have to resume each of this method's callers.
            last = await create_task(pass_on(repeat(None)))
        self._reply_usage = stream.usage
        self._call_usage = splice.engine_usage if splice else stream.usage
        # Reading to the end keeps the connection for the next request.
        if not splice:
            with suppress(ConnectionError, RegionFailed):
                await source.read_all()
        return last

    def _begin(self, said: Transcript, counted: Usage | None) -> bytes:
        if self._said:
            return b""
        self._said, placement = said, self.placement
        self.metrics.ttft(self.model.pool.name).observe(monotonic() - self.arrived_s)
        expected = Usage(placement.job.prompt_tokens, placement.predicted_cached_tokens, 0)
        self._opening_usage = counted or expected
        self._correct_reason(counted)
        return self.reply.begin(marks.as_reported(self._opening_usage, placement))

    def _tally(self, usage: Usage) -> Tally:
        read, written = usage.cached_tokens or 0, sum(usage.written_tokens.values())
        tally = Tally(read, written, usage.prompt_tokens - read - written, usage.output_tokens)
        if read:
            tally.saved_s = read * self.placement.saved_token_s
        return tally
