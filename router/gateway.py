"""Serves a dialect's `Request` for a tenant, with or without a client to answer."""

import asyncio
from collections.abc import Mapping
from dataclasses import dataclass, replace
from random import getrandbits
from time import monotonic
from typing import TYPE_CHECKING, Any

from msgspec import Raw
from xxhash import xxh3_64_intdigest

from warmroute.protos import digest
from warmroute.router.core.job import Job
from warmroute.router.diagnosis.outlining import outline
from warmroute.router.dialects import Reply, Request
from warmroute.router.dialects.engine_request import for_one_token
from warmroute.router.errors import ApiError
from warmroute.router.exchange import Exchange
from warmroute.router.fleet import Fleet, Model
from warmroute.router.marks import as_marks
from warmroute.router.metrics import Metrics
from warmroute.router.outlet import Outlet
from warmroute.router.prompt import Prompt, PromptError, PromptReader
from warmroute.router.prompt.request import HURRIED_BYTES
from warmroute.router.tenants import Tenant
from warmroute.router.tenants.media import with_own_media

if TYPE_CHECKING:
    from warmroute.router.regions.regions import Regions


async def _own_media(request: Request, salt: str) -> Mapping[str, Raw]:
    if request.body_bytes > HURRIED_BYTES:
        return await asyncio.to_thread(with_own_media, request.fields, salt)
    return with_own_media(request.fields, salt)


@dataclass(slots=True)
class Gateway:
    fleet: Fleet
    metrics: Metrics
    region: str
    min_lease_tokens: int
    regions: "Regions | None" = None

    async def serve(
        self,
        tenant: Tenant,
        request: Request,
        reply: Reply,
        outlet: Outlet,
        arrived_s: float,
        prefers_home: bool = False,
    ) -> Exchange:
        """Sends the whole reply. Raises ApiError, which is the caller's to send."""
        model = self.fleet.find(request.model)
        salt = tenant.salt(request.client_salt)
        # The region where a guest entered has done this.
        if salt and not tenant.is_guest:
            request.fields = await _own_media(request, salt)
        prompt = await self._read(model, salt, request)
        job = self._job(tenant, model, request, prompt)
        job.outline = outline(request, reply, prompt, salt, job, arrived_s)
        if self.regions and not (prefers_home and any(model.pool.usable())):
            job.regions = self.regions.open_to(tenant)
        room_tokens = model.pool.context_tokens - job.prompt_tokens
        if request.loose_max_tokens and request.loose_max_tokens > room_tokens:
            # An engine refuses a limit that does not fit, and without one it fills the context.
            request.fields = {k: v for k, v in request.fields.items() if k != "max_tokens"}
        exchange = Exchange(
            self.metrics,
            self.region,
            tenant,
            model,
            salt,
            request,
            prompt.marked_tokens,
            reply,
            outlet,
            arrived_s,
            self.regions,
        )
        try:
            if request.streams and reply.ping:
                outlet.start_pings(reply.ping)
            rest = await exchange.run(job)
        finally:
            outlet.stop_pings()
        await outlet.finish(rest)
        return exchange

    async def prewarm(self, tenant: Tenant, request: Request) -> Exchange:
        """Has a worker compute the prompt. The result holds the usage and the placement."""

        async def discard(message: dict[str, Any]) -> None:
            pass

        outlet = Outlet(discard, Reply.stream_type)
        return await self.serve(
            tenant, for_one_token(request), Reply(), outlet, monotonic(), prefers_home=True
        )

    async def count(self, tenant: Tenant, request: Request) -> int:
        """The prompt's tokens. With media, or far past the context, it is an estimate."""
        model = self.fleet.find(request.model)
        salt = tenant.salt(request.client_salt)
        fields = await _own_media(request, salt) if salt else request.fields
        unmarked = replace(request, fields=fields, markers=())
        return (await self._read(model, salt, unmarked)).token_count

    def reader(self, model: Model) -> PromptReader:
        if model.pool.reader is None:
            raise ApiError(503, f"The model `{model.pool.name}` is still loading.", retry_after_s=1)
        return model.pool.reader

    async def _read(self, model: Model, salt: str | None, request: Request) -> Prompt:
        pool, adapter = model
        seed = digest.seed(pool.name, adapter, salt)
        if request.kind is None:
            no_digests = dict.fromkeys(pool.block_sizes, ())
            # Nothing is known to be cached, so any home will do.
            tokens = min(request.estimated_tokens, pool.context_tokens)
            return Prompt(tokens, no_digests, getrandbits(64), exact=False)
        worker = pool.any_worker()
        try:
            prompt = await self.reader(model).read(
                request.kind,
                request.fields,
                seed,
                pool.block_sizes,
                worker.url,
                request.markers,
                worker.api_key,
            )
        except PromptError as error:
            raise ApiError(400, str(error)) from None
        # A completion has no parts, so a marker covers it all.
        covered = prompt.token_count if request.kind == "completion" else None
        prompt.marked_tokens = prompt.marked_tokens or [covered] * len(request.markers)
        if request.conversation:
            prompt.home_key = xxh3_64_intdigest(request.conversation, seed)
        if prompt.content:
            prompt.content.adapter, prompt.content.salt = adapter, salt
        return prompt

    def _job(self, tenant: Tenant, model: Model, request: Request, prompt: Prompt) -> Job:
        if prompt.exact and prompt.token_count >= model.pool.context_tokens:
            raise ApiError(
                400,
                f"This model's maximum context length is {model.pool.context_tokens} tokens, with "
                f"the reply. The prompt alone has at least {prompt.token_count}.",
                code="context_length_exceeded",
            )
        return Job(
            prompt_tokens=prompt.token_count,
            digests=prompt.digests,
            home_key=prompt.home_key,
            adapter=model.adapter,
            streams=request.streams,
            priority=request.priority,
            body_bytes=request.body_bytes,
            share=tenant.share,
            marks=as_marks(request.markers, prompt.marked_tokens, self.min_lease_tokens),
            content=prompt.content,
        )
