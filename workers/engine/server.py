"""Runs the built-in engine in this process, behind the routes that a vLLM would have."""

import asyncio
import time
from collections.abc import AsyncIterator, Callable, Sequence
from contextlib import AsyncExitStack, asynccontextmanager
from dataclasses import dataclass, field, replace
from typing import Any, Literal

from aiohttp import web
from prometheus_client import CollectorRegistry, Gauge, Info, generate_latest

from warmroute.protos.addresses import host_port
from warmroute.workers.engine.completions import Completions, report_errors
from warmroute.workers.engine.generation import Executor, Tokenizer
from warmroute.workers.engine.profile import Profile
from warmroute.workers.engine.publisher import Publisher, run_publisher
from warmroute.workers.engine.runner import Runner
from warmroute.workers.engine.sim import SimExecutor
from warmroute.workers.errors import EngineError
from warmroute.workers.guard import has_key
from warmroute.workers.tasks import cancel

_MAX_BODY_BYTES = 64 * 2**20
# 750 MB for a 135M model, in steps short enough on a CPU that streams keep moving.
_TORCH_PROFILE = Profile(cache_tokens=16_384, batch_tokens=2048, batch_sequences=16)


@dataclass(frozen=True)
class BuiltinSettings:
    executor: Literal["sim", "torch"]
    model: str
    """A hub name or a folder."""
    served_names: Sequence[str] = ()
    """The names that clients use; `model` if there are none."""
    adapters: Sequence[str] = ()
    """Names for `sim` to serve as LoRA adapters, each with its own prefixes."""
    profile: Profile | None = None
    """The step times of `sim`, and the cache and batch limits of either executor."""
    block_size: int = 16
    cache_tokens: int | None = None
    context_tokens: int | None = None
    """These two override the profile's."""
    host: str = "127.0.0.1"
    port: int = 0
    """0 picks a free one."""
    api_key: str = field(default="", repr=False)
    """If set, every route needs it."""


@asynccontextmanager
async def run_builtin(settings: BuiltinSettings, tokenizer: Tokenizer) -> AsyncIterator[str]:
    """Yields the engine's URL once it serves. Raises EngineError if it cannot."""
    models = settings.served_names or [settings.model]
    async with AsyncExitStack() as stack:
        executor = await _load_executor(settings, tokenizer, stack)
        publisher = await stack.enter_async_context(run_publisher())
        runner = Runner(executor, settings.block_size, publisher.publish)
        stack.push_async_callback(cancel, asyncio.create_task(runner.run()))

        app = web.Application(client_max_size=_MAX_BODY_BYTES, middlewares=[report_errors])
        if settings.api_key:
            app.middlewares.insert(0, _guard(settings.api_key))
        app.add_routes(Completions(runner, tokenizer, models, settings.adapters).routes())
        app.add_routes(_status_routes(settings, models, runner, publisher))
        # Cancelling a handler when its client leaves is what aborts the request.
        server = web.AppRunner(
            app, handler_cancellation=True, access_log=None, shutdown_timeout=0.1
        )
        await server.setup()
        stack.push_async_callback(server.cleanup)
        await web.TCPSite(server, settings.host, settings.port, backlog=2048).start()
        yield f"http://{host_port(settings.host, server.addresses[0][1])}"


def _guard(key: str) -> Any:
    @web.middleware
    async def guard(request: web.Request, handler: Any) -> Any:
        if not has_key(request.headers.get("Authorization", "").encode(errors="replace"), key):
            raise web.HTTPUnauthorized
        return await handler(request)

    return guard


async def _load_executor(
    settings: BuiltinSettings, tokenizer: Tokenizer, stack: AsyncExitStack
) -> Executor:
    profile = settings.profile or (Profile() if settings.executor == "sim" else _TORCH_PROFILE)
    profile = replace(
        profile,
        cache_tokens=settings.cache_tokens or profile.cache_tokens,
        context_tokens=settings.context_tokens or profile.context_tokens,
    )
    if profile.cache_tokens < settings.block_size:
        raise EngineError(f"A cache of {profile.cache_tokens} tokens is smaller than one block")
    if settings.executor == "sim":
        return SimExecutor(profile, tokenizer)
    if settings.adapters:
        raise EngineError("The torch engine cannot load LoRA adapters; use vLLM")
    # Importing torch takes seconds, and only this executor needs it.
    from warmroute.workers.engine.transformer import load_transformer

    return await stack.enter_async_context(
        load_transformer(settings.model, profile, settings.block_size)
    )


def _status_routes(
    settings: BuiltinSettings, models: Sequence[str], runner: Runner, publisher: Publisher
) -> list[web.RouteDef]:
    card = {"object": "model", "created": int(time.time()), "owned_by": "warmroute"}
    base = {**card, "root": settings.model, "max_model_len": runner.batcher.context_tokens}
    cards = [{"id": name, **base, "parent": None} for name in models]
    cards += [{"id": name, **card, "root": name, "parent": models[0]} for name in settings.adapters]
    source = {
        "enable_kv_cache_events": True,
        "publisher": "zmq",
        "endpoint": publisher.endpoint,
        "replay_endpoint": publisher.replay_endpoint,
        "topic": "",
    }
    registry = _metrics(runner, models[0])

    def answer(body: Callable[[], Any]) -> Any:
        async def handle(request: web.Request) -> web.Response:
            return web.json_response(body())

        return handle

    async def metrics(request: web.Request) -> web.Response:
        return web.Response(body=generate_latest(registry), content_type="text/plain")

    return [
        web.get("/health", answer(dict)),
        web.get("/version", answer(lambda: {"version": f"warmroute-{settings.executor}"})),
        web.get("/v1/models", answer(lambda: {"object": "list", "data": cards})),
        web.get("/kv_event_sources", answer(lambda: {"0": source})),
        web.get("/metrics", metrics),
        web.post("/reset_prefix_cache", answer(lambda: {"success": runner.reset_cache()})),
    ]


def _metrics(runner: Runner, model: str) -> CollectorRegistry:
    registry, batcher = CollectorRegistry(), runner.batcher
    readings: dict[str, Callable[[], float]] = {
        "num_requests_running": lambda: len(batcher.running),
        "num_requests_waiting": lambda: len(batcher.waiting),
        "kv_cache_usage_perc": lambda: batcher.kv_usage,
        "prefix_cache_queries_total": lambda: runner.prompt_tokens,
        "prefix_cache_hits_total": lambda: runner.cached_tokens,
    }
    for name, read in readings.items():
        gauge = Gauge(f"vllm:{name}", "As in vLLM.", ["engine", "model_name"], registry=registry)
        gauge.labels("0", model).set_function(read)
    Info("vllm:cache_config", "As in vLLM.", registry=registry).info(
        {
            "engine": "0",
            "block_size": str(batcher.block_size),
            # vLLM's count includes a block that it keeps for itself.
            "num_gpu_blocks": str(batcher.pool.capacity_blocks + 1),
        }
    )
    return registry
