"""The life of a request: read its prompt, wait for a worker, relay, and retry if that one fails."""

from dataclasses import dataclass, replace
from time import monotonic

from warmroute.protos import digest
from warmroute.protos.heartbeat_pb2 import UNCERTAIN
from warmroute.router.asgi import Header, Send
from warmroute.router.core.job import Job, Placement, Refusal
from warmroute.router.dialects import Request, openai, openai_reply
from warmroute.router.errors import ApiError
from warmroute.router.fleet import Model
from warmroute.router.metrics import Metrics
from warmroute.router.prompt import PromptError
from warmroute.router.relay import Relay, WorkerFailed, header_value

# A request that itself brings engines down must not be offered to the whole fleet.
MAX_ATTEMPTS = 3


@dataclass(slots=True)
class Exchange:
    metrics: Metrics
    region: str
    request: Request
    model: Model
    salt: str | None
    send: Send
    arrived_s: float

    async def run(self) -> int:
        """Returns the status that the request ended with. Raises ApiError if nothing was sent."""
        job = await self._read_prompt()
        while True:
            try:
                return await self._attempt(job)
            except WorkerFailed as failure:
                job = replace(job, avoid=job.avoid | {failure.worker})
                usable = {view.info.name for view in self.model.pool.usable()}
                if len(job.avoid) == MAX_ATTEMPTS or usable <= job.avoid:
                    raise failure.error from None

    async def _read_prompt(self) -> Job:
        request, (pool, adapter) = self.request, self.model
        if pool.reader is None:
            raise ApiError(503, f"The model `{pool.name}` is still loading.", retry_after_s=1)
        seed = digest.seed(pool.name, adapter, self.salt)
        try:
            prompt = await pool.reader.read(
                request.kind, request.fields, seed, pool.block_sizes, pool.any_worker().url
            )
        except PromptError as error:
            raise ApiError(400, str(error)) from None
        if prompt.exact and prompt.token_count >= pool.context_tokens:
            raise ApiError(
                400,
                f"This model's maximum context length is {pool.context_tokens} tokens, with the "
                f"reply. The prompt alone has at least {prompt.token_count}.",
                code="context_length_exceeded",
            )
        return Job(
            prompt_tokens=prompt.token_count,
            digests=prompt.digests,
            home_key=prompt.home_key,
            adapter=adapter,
            streams=request.streams,
            priority=request.priority,
            body_bytes=request.body_bytes,
        )

    async def _attempt(self, job: Job) -> int:
        pool, adapter = self.model
        dispatcher, metrics = pool.dispatcher, self.metrics

        def on_first_token() -> None:
            dispatcher.first_token(job)
            metrics.ttft(pool.name).observe(monotonic() - self.arrived_s)

        usage = None
        submitted_s = monotonic()
        try:
            decision = await dispatcher.submit(job)
            if isinstance(decision, Refusal):
                raise ApiError(
                    decision.status, decision.reason, retry_after_s=decision.retry_after_s
                )
            metrics.queue_wait(pool.name).observe(monotonic() - submitted_s)
            view = pool.workers[decision.worker]
            relearn = view.knowledge == UNCERTAIN
            body = openai.engine_body(self.request, adapter or pool.name, self.salt, relearn)
            relay = Relay(self.request, self.send, self._headers(decision), on_first_token)
            status, rest = await relay.run(pool, view.info, body)
            if usage := relay.usage:
                metrics.count_usage(
                    pool.name, decision.worker, decision.predicted_cached_tokens, usage
                )
        except WorkerFailed as failure:
            metrics.count_failure(pool.name, failure.worker)
            if not failure.answered:
                dispatcher.suspect(failure.worker)
            if not relay.started:
                raise
            status, rest = failure.error.status, openai_reply.error_event(failure.error)
        finally:
            dispatcher.finish(job, usage)
        await relay.finish(status, rest)
        return status

    def _headers(self, placement: Placement) -> list[Header]:
        return [
            (b"x-warmroute-worker", header_value(placement.worker)),
            (b"x-warmroute-region", header_value(self.region)),
            (b"x-warmroute-predicted-cached-tokens", b"%d" % placement.predicted_cached_tokens),
        ]
