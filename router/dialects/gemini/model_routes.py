"""The `models` resource: listing, generating and counting."""

import re
from collections.abc import Awaitable, Callable
from functools import partial

from msgspec import Struct

from warmroute.router.dialects import Request
from warmroute.router.dialects.engine_request import Name, chat_fields
from warmroute.router.dialects.gemini.caches import PREFIX, NamedCaches
from warmroute.router.dialects.gemini.reply import GeminiReply
from warmroute.router.dialects.gemini.request import Fields, translate
from warmroute.router.dialects.gemini.wire import (
    KEY_HEADER,
    VERSIONS,
    Object,
    error_body,
    picked,
    top_level,
)
from warmroute.router.errors import ApiError
from warmroute.router.fleet import Fleet
from warmroute.router.routes import Route, Visit

_METHODS = ("generateContent", "streamGenerateContent", "countTokens", "createCachedContent")


class _Cached(Struct):
    cached_content: Name | None = None


class _Model(Struct):
    model: str


def _cache_id(fields: Fields) -> str | None:
    name = picked(_Cached, fields).cached_content if "cached_content" in fields else None
    return name.removeprefix(PREFIX) if name else None


async def _read(
    caches: NamedCaches, visit: Visit, fields: Fields, streams: bool
) -> tuple[Request, bool]:
    """The request, and whether its reply shows thoughts."""
    name, cache_id = visit.parameters["model"], _cache_id(fields)
    model = visit.find(name)
    stored = await caches.content(visit.tenant, cache_id) if cache_id else b""

    def read() -> tuple[Request, bool]:
        cache = top_level(stored) if stored else None
        if cache and visit.gateway.fleet.models.get(meant := picked(_Model, cache).model) != model:
            raise ApiError(400, f"The cached content is for `{meant}`, not `{name}`.")
        translated = translate(fields, cache)
        request = Request(
            kind="chat",
            model=name,
            fields=chat_fields(translated.chat, streams),
            body_bytes=len(visit.body) + len(stored),
            streams=streams,
            conversation=cache_id.encode() if cache_id else None,
            loose_max_tokens=translated.chat["max_tokens"],
        )
        return request, translated.shows_thoughts

    return await visit.parse(read, stored)


async def _generate(caches: NamedCaches, streams: bool, visit: Visit) -> None:
    fields = await visit.parse(lambda: top_level(visit.body))
    request, shows_thoughts = await _read(caches, visit, fields, streams)
    as_events = streams and visit.query.get("alt") == "sse"
    await visit.generate(request, GeminiReply(visit.parameters["model"], shows_thoughts, as_events))


async def _count(caches: NamedCaches, visit: Visit) -> None:
    fields = await visit.parse(lambda: top_level(visit.body))
    if wrapped := fields.get("generate_content_request"):
        fields = await visit.parse(partial(top_level, wrapped))
    request, _ = await _read(caches, visit, fields, streams=False)
    counts = {"totalTokens": await visit.gateway.count(visit.tenant, request)}
    if cache_id := _cache_id(fields):
        counts["cachedContentTokenCount"] = (await caches.get(visit.tenant, cache_id)).tokens
    await visit.respond(counts)


async def _refuse(visit: Visit) -> None:
    raise ApiError(404, f"The method `{visit.parameters['method']}` is not served.")


async def _list(visit: Visit) -> None:
    fleet = visit.gateway.fleet
    await visit.respond({"models": [_shown(fleet, name) for name in fleet.models]})


async def _get(visit: Visit) -> None:
    await visit.respond(_shown(visit.gateway.fleet, visit.parameters["model"]))


def _shown(fleet: Fleet, name: str) -> Object:
    context_tokens = fleet.find(name).pool.context_tokens
    return {
        "name": f"models/{name}",
        "displayName": name,
        "inputTokenLimit": context_tokens,
        "outputTokenLimit": context_tokens,
        "supportedGenerationMethods": _METHODS,
    }


def model_routes(caches: NamedCaches) -> list[Route]:
    calls: dict[str, Callable[[Visit], Awaitable[None]]] = {
        "generateContent": partial(_generate, caches, False),
        "streamGenerateContent": partial(_generate, caches, True),
        "countTokens": partial(_count, caches),
        "(?P<method>[a-zA-Z]+)": _refuse,
    }
    one = "/models/(?P<model>.+)"
    return [
        *(
            Route("POST", re.compile(f"{VERSIONS}{one}:{method}"), call, error_body)
            for method, call in calls.items()
        ),
        Route("GET", "/v1beta/models", _list, error_body),
        Route("GET", re.compile("/v1beta" + one), _get, error_body),
        # The other dialects have these two paths as well.
        Route("GET", "/v1/models", _list, error_body, header=KEY_HEADER),
        Route("GET", re.compile("/v1" + one), _get, error_body, header=KEY_HEADER),
    ]
