"""An engine that does no work, so that routers in front of it can be driven at full speed.

It reports usage and KV events as vLLM would, from tokens that it is given beforehand. Its cache
never fills.
"""

import asyncio
import time
from collections.abc import AsyncIterator, Mapping, Sequence
from contextlib import asynccontextmanager
from dataclasses import dataclass
from typing import Any

import msgspec
from aiohttp import web
from msgspec.json import encode

from warmroute.router.core.residency import held_blocks, reusable_tokens
from warmroute.workers.engine.publisher import Publisher, run_publisher
from warmroute.workers.events import BlockStored

BLOCK_SIZE = 16
CONTEXT_TOKENS = 1 << 18
_CAPACITY_BLOCKS = 1 << 22
# A stream for this `user` has a chunk each millisecond, which says when it was written.
TIMED_USER = "timed"


@dataclass(frozen=True)
class Tokenized:
    tokens: Sequence[int]
    # One for each full block, covering all that comes before it.
    hashes: Sequence[int]


class _Request(msgspec.Struct):
    # Names the request's prompt. Every router passes this field on, and none routes by it.
    seed: int
    stream: bool = False
    stream_options: dict[str, bool] = {}
    max_tokens: int = 1
    user: str = ""


class _Stub:
    def __init__(
        self, model: str, prompts: Mapping[int, Tokenized], token_s: float, publisher: Publisher
    ) -> None:
        self._head = {"id": "chatcmpl-" + "0" * 32, "created": 1_700_000_000, "model": model}
        self._prompts = prompts
        self._token_s = token_s
        self._publisher = publisher
        self._held: set[int] = set()

    async def chat(self, request: web.Request) -> web.StreamResponse:
        asked = msgspec.json.decode(await request.read(), type=_Request)
        usage = self._prefill(self._prompts[asked.seed], asked.max_tokens)
        said = {"role": "assistant", "content": " word"}
        choice = {"index": 0, "logprobs": None, "finish_reason": None}
        if not asked.stream:
            whole = {"choices": [choice | {"message": said}], "usage": usage}
            body = encode(self._head | {"object": "chat.completion"} | whole)
            return web.Response(body=body, content_type="application/json")
        reply = web.StreamResponse(headers={"Content-Type": "text/event-stream"})
        await reply.prepare(request)
        token = first = self._event(choices=[choice | {"delta": said}])
        if asked.stream_options.get("continuous_usage_stats"):
            counts = {name: count for name, count in usage.items() if name.endswith("_tokens")}
            token = self._event(choices=[choice | {"delta": said}], usage=counts)
            first = self._event(choices=[choice | {"delta": said}], usage=usage)
        await reply.write(first)
        for _ in range(asked.max_tokens - 1):
            if asked.user == TIMED_USER:
                await asyncio.sleep(0.001)
                token = self._event(choices=[choice | {"delta": said}], written_s=time.monotonic())
            else:
                await asyncio.sleep(self._token_s)
            await reply.write(token)
        if asked.stream_options.get("include_usage"):
            await reply.write(self._event(choices=[], usage=usage))
        await reply.write_eof(b"data: [DONE]\n\n")
        return reply

    def _prefill(self, prompt: Tokenized, output_tokens: int) -> dict[str, Any]:
        held, count = held_blocks(prompt.hashes, self._held), len(prompt.tokens)
        if new := prompt.hashes[held:]:
            self._held.update(new)
            parent = prompt.hashes[held - 1] if held else None
            tokens = prompt.tokens[held * BLOCK_SIZE : len(prompt.hashes) * BLOCK_SIZE]
            self._publisher.publish([BlockStored(list(new), parent, list(tokens), BLOCK_SIZE)])
        return {
            "prompt_tokens": count,
            "completion_tokens": output_tokens,
            "total_tokens": count + output_tokens,
            "prompt_tokens_details": {"cached_tokens": reusable_tokens(held, BLOCK_SIZE, count)},
        }

    def _event(self, **fields: Any) -> bytes:
        return b"data: %s\n\n" % encode(self._head | {"object": "chat.completion.chunk"} | fields)


@asynccontextmanager
async def as_vllm(
    card: dict[str, Any], capacity_blocks: int, route: web.RouteDef, sources: object = None
) -> AsyncIterator[str]:
    """Serves `route`, and the pages by which routers discover a vLLM."""
    card = {"parent": None, "object": "model", "owned_by": "vllm"} | card
    cache = f'block_size="{BLOCK_SIZE}",num_gpu_blocks="{capacity_blocks}"'
    pages = {
        "/health": b"",
        "/version": encode({"version": "0.36.0"}),
        "/v1/models": encode({"object": "list", "data": [card]}),
        "/kv_event_sources": encode(sources or {}),
        "/metrics": f"vllm:cache_config_info{{{cache}}} 1\n".encode(),
    }

    async def page(request: web.Request) -> web.Response:
        return web.Response(body=pages[request.path], content_type="application/json")

    app = web.Application(client_max_size=1 << 26)
    app.add_routes([route, *(web.get(path, page) for path in pages)])
    runner = web.AppRunner(app, access_log=None, shutdown_timeout=1)
    await runner.setup()
    try:
        await web.TCPSite(runner, "127.0.0.1", 0, backlog=2048).start()
        yield f"http://127.0.0.1:{runner.addresses[0][1]}"
    finally:
        await runner.cleanup()


@asynccontextmanager
async def run_stub(
    model: str, prompts: Mapping[int, Tokenized], token_s: float
) -> AsyncIterator[str]:
    """Serves the chats in `prompts`, by `seed`."""
    async with run_publisher() as publisher:
        card = {"id": model, "root": model, "max_model_len": CONTEXT_TOKENS}
        source = {"endpoint": publisher.endpoint, "replay_endpoint": publisher.replay_endpoint}
        route = web.post("/v1/chat/completions", _Stub(model, prompts, token_s, publisher).chat)
        async with as_vllm(card, _CAPACITY_BLOCKS, route, {"0": source}) as url:
            yield url
