"""An engine that does no work, so that routers in front of it can be driven at full speed."""

import asyncio
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from typing import Any

import msgspec
from aiohttp import web
from msgspec.json import encode


class _Request(msgspec.Struct):
    stream: bool = False
    stream_options: dict[str, bool] = {}
    max_tokens: int = 1


@asynccontextmanager
async def run_stub(model: str, context_tokens: int, token_s: float) -> AsyncIterator[str]:
    """Serves chats and the routes by which routers discover a vLLM. It publishes no KV events."""
    head = {"id": "chatcmpl-" + "0" * 32, "created": 1_700_000_000, "model": model}
    usage = {"prompt_tokens": 100, "completion_tokens": 1, "total_tokens": 101}
    said = {"role": "assistant", "content": " word"}
    choice = {"index": 0, "logprobs": None, "finish_reason": None}
    whole = {"object": "chat.completion", "choices": [choice | {"message": said}], "usage": usage}

    def event(**fields: Any) -> bytes:
        return b"data: %s\n\n" % encode(head | {"object": "chat.completion.chunk"} | fields)

    token = event(choices=[choice | {"delta": said}])

    async def chat(request: web.Request) -> web.StreamResponse:
        asked = msgspec.json.decode(await request.read(), type=_Request)
        if not asked.stream:
            return web.Response(body=encode(head | whole), content_type="application/json")
        reply = web.StreamResponse(headers={"Content-Type": "text/event-stream"})
        await reply.prepare(request)
        for _ in range(asked.max_tokens):
            await asyncio.sleep(token_s)
            await reply.write(token)
        if asked.stream_options.get("include_usage"):
            await reply.write(event(choices=[], usage=usage))
        await reply.write_eof(b"data: [DONE]\n\n")
        return reply

    card = {"id": model, "object": "model", "owned_by": "vllm", "max_model_len": context_tokens}
    pages = {
        "/health": b"",
        "/version": encode({"version": "0.36.0"}),
        "/v1/models": encode({"object": "list", "data": [card]}),
        "/metrics": b'vllm:cache_config_info{block_size="16",num_gpu_blocks="%d"} 1\n' % (1 << 17),
    }

    async def page(request: web.Request) -> web.Response:
        return web.Response(body=pages[request.path], content_type="application/json")

    app = web.Application(client_max_size=1 << 26)
    app.add_routes([web.post("/v1/chat/completions", chat), *(web.get(p, page) for p in pages)])
    runner = web.AppRunner(app, access_log=None)
    await runner.setup()
    try:
        await web.TCPSite(runner, "127.0.0.1", 0).start()
        yield f"http://127.0.0.1:{runner.addresses[0][1]}"
    finally:
        await runner.cleanup()
