"""An engine that starts each reply at once, and ends none while its gate is shut."""

import asyncio
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager

import msgspec
from aiohttp import web
from msgspec.json import encode

from warmroute.benchmarks.stub_engine import BLOCK_SIZE, as_vllm

OUTPUT_TOKENS = 5


class _Request(msgspec.Struct):
    stream: bool = False


@asynccontextmanager
async def run_gated(
    name: str, source: str, cache_tokens: int, gate: asyncio.Event
) -> AsyncIterator[str]:
    """It has no KV events, and answers only streams. The router's probes get an empty reply."""
    card = {"id": name, "root": source, "max_model_len": 8192}
    head = {"id": "cmpl-0", "object": "text_completion", "created": 0, "model": name}
    usage = {"prompt_tokens": 250, "completion_tokens": OUTPUT_TOKENS, "total_tokens": 255}

    def event(**fields: object) -> bytes:
        return b"data: %s\n\n" % encode(head | fields)

    token = event(choices=[{"index": 0, "text": " word", "finish_reason": None}])
    last = event(choices=[{"index": 0, "text": " word", "finish_reason": "length"}])
    ending = token * (OUTPUT_TOKENS - 2) + last + event(choices=[], usage=usage)

    async def complete(request: web.Request) -> web.StreamResponse:
        if not msgspec.json.decode(await request.read(), type=_Request).stream:
            return web.json_response(head | {"choices": [], "usage": usage})
        reply = web.StreamResponse(headers={"Content-Type": "text/event-stream"})
        await reply.prepare(request)
        await reply.write(token)
        await gate.wait()
        await reply.write_eof(ending + b"data: [DONE]\n\n")
        return reply

    route = web.post("/v1/completions", complete)
    async with as_vllm(card, cache_tokens // BLOCK_SIZE, route) as url:
        yield url
