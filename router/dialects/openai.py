"""OpenAI's chat and completions requests, errors and model lists, which vLLM speaks too."""

import re
from functools import partial
from time import time
from typing import Any

from msgspec import Raw
from msgspec.json import Decoder, encode

from warmroute.protos.relearn import RELEARN_FIELDS
from warmroute.router.dialects import PATHS, Kind, Reply, Request, Usage
from warmroute.router.dialects.engine_reply import read_usage, with_usage
from warmroute.router.dialects.engine_request import Name, Priority, decode, optional
from warmroute.router.dialects.openai_cache import read_cache_controls
from warmroute.router.errors import ApiError
from warmroute.router.fleet import Fleet
from warmroute.router.prompt.top_level import split_chat
from warmroute.router.routes import Route, Visit
from warmroute.router.tenants.media import may_name_media

# These steer an engine's scheduler, cache events or transfers, so they are the router's to set.
ENGINE_CONTROLS = frozenset(
    {"cache_salt", "priority", "kv_transfer_params", "ec_transfer_params", *RELEARN_FIELDS}
)

_POOLING_PATHS = ("/v1/embeddings", "/rerank", "/v1/rerank", "/v2/rerank", "/score", "/v1/score")
_RELAYED_PATHS = (*_POOLING_PATHS, "/tokenize", "/detokenize")
_TOKEN_BYTES = 4

_split = partial(decode, Decoder(dict[str, Raw]))
_OPTIONS: Decoder[dict[str, Raw] | None] = Decoder(dict[str, Raw] | None)
_NAME: Decoder[str | None] = Decoder(Name | None)
_FLAG: Decoder[bool | None] = Decoder(bool | None)
_PRIORITY: Decoder[int | None] = Decoder(Priority | None)
_TRUE = Raw(b"true")
_STARTED = int(time())


class Relayed(Reply):
    """The engine's own bytes, unless the cache counts in them have to change."""

    def __init__(self, keeps_usage: bool) -> None:
        self.keeps_usage = keeps_usage

    def error_event(self, error: ApiError) -> bytes:
        return b"data: %s\n\n" % error_body(error)

    async def whole(self, body: bytes, usage: Usage) -> bytes:
        return with_usage(body, usage) if usage.amended and read_usage(body) else body


def read_request(kind: Kind | None, body: bytes, tenant: str = "") -> tuple[Request, Relayed]:
    """Parse the top level only. The engine gets it re-encoded, so it reads the same keys as we
    do, however the client repeated or escaped them."""
    fields = split_chat(body, _split, tenant) if kind == "chat" else _split(body)
    options = optional(fields, "stream_options", _OPTIONS) or {}
    wants_usage = bool(optional(options, "include_usage", _FLAG))
    request = Request(
        kind=kind,
        model=optional(fields, "model", _NAME) or None,
        fields=fields,
        body_bytes=len(body),
        streams=bool(optional(fields, "stream", _FLAG)),
        priority=optional(fields, "priority", _PRIORITY) or 0,
        client_salt=optional(fields, "cache_salt", _NAME) or None,
    )
    for name in ENGINE_CONTROLS:
        fields.pop(name, None)
    if request.streams and not wants_usage:
        # vLLM ignores this option until usage is asked for, which the router is about to do.
        options.pop("continuous_usage_stats", None)
        fields["stream_options"] = Raw(encode(options | {"include_usage": _TRUE}))
    if kind == "chat":
        read_cache_controls(request, body)
    return request, Relayed(wants_usage)


def error_body(error: ApiError) -> bytes:
    if error.status == 429:
        kind = "rate_limit_error"
    else:
        kind = "server_error" if error.status >= 500 else "invalid_request_error"
    details = {"message": error.message, "type": kind, "param": error.field, "code": error.code}
    return encode({"error": details})


async def _read(kind: Kind | None, visit: Visit) -> tuple[Request, Relayed]:
    read = partial(read_request, kind, visit.body, visit.tenant.name)
    # A batch may hold more tokens than any context, as long as it need not be parsed.
    return await visit.parse(read) if kind == "chat" or may_name_media(visit.body) else read()


async def _generate(kind: Kind, visit: Visit) -> None:
    await visit.generate(*await _read(kind, visit))


async def _relay(path: str, visit: Visit) -> None:
    request, reply = await _read(None, visit)
    if request.streams:
        raise ApiError(400, f"{path} does not stream.", field="stream")
    request.path = path
    if path in _POOLING_PATHS:
        request.estimated_tokens += len(visit.body) // _TOKEN_BYTES
    try:
        await visit.generate(request, reply)
    except ApiError as error:
        if error.status != 404 or error.code:
            raise
        message = f"The engine of `{visit.model_name}` does not serve {path}: {error.message}"
        raise ApiError(404, message) from None


async def _list_models(visit: Visit) -> None:
    fleet = visit.gateway.fleet
    entries = [_model_entry(fleet, name) for name in fleet.models]
    await visit.respond({"object": "list", "data": entries})


async def _get_model(visit: Visit) -> None:
    await visit.respond(_model_entry(visit.gateway.fleet, visit.parameters["model"]))


def _model_entry(fleet: Fleet, name: str) -> dict[str, Any]:
    """With the fields that vLLM adds and clients look for."""
    pool, adapter = fleet.find(name)
    entry = {"id": name, "object": "model", "created": _STARTED, "owned_by": "warmroute"}
    return entry | {
        # Where a client finds the tokenizer, which an adapter shares with its model.
        "root": pool.any_worker().model_source,
        "parent": pool.name if adapter else None,
        "max_model_len": pool.context_tokens,
    }


ROUTES = [
    *(Route("POST", path, partial(_generate, kind), error_body) for kind, path in PATHS.items()),
    *(Route("POST", path, partial(_relay, path), error_body) for path in _RELAYED_PATHS),
    Route("GET", "/v1/models", _list_models, error_body),
    Route("GET", re.compile("/v1/models/(?P<model>.+)"), _get_model, error_body),
]
