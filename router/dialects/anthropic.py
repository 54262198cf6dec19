"""The routes of Anthropic's API."""

import re
from typing import Any

from warmroute.router.dialects import Request
from warmroute.router.dialects.anthropic_reply import MessageReply, error_body
from warmroute.router.dialects.anthropic_request import Body, as_request, read_body
from warmroute.router.dialects.engine_request import for_one_token
from warmroute.router.errors import ApiError
from warmroute.router.fleet import Fleet
from warmroute.router.routes import Route, Visit

# Anthropic's SDKs send this on every request, and OpenAI's have the same path for models.
VERSION_HEADER = b"anthropic-version"


async def _read(visit: Visit) -> tuple[Body, Request]:
    def read() -> tuple[Body, Request]:
        body = read_body(visit.body)
        reader = visit.gateway.reader(visit.find(body.model or None))
        return body, as_request(body, len(visit.body), reader.keeps_late_system)

    return await visit.parse(read)


async def _create(visit: Visit) -> None:
    body, request = await _read(visit)
    if body.max_tokens is None:
        raise ApiError(400, "`max_tokens` is required.")
    if body.max_tokens == 0:
        _check_prewarm(body)
        request = for_one_token(request)
    reply = MessageReply(body.model or visit.model_name, body.max_tokens)
    if body.diagnostics:
        reply.compared_id = body.diagnostics.previous_message_id
    # The body holds a second copy of the prompt, which a long wait should not keep.
    del body
    await visit.generate(request, reply)


def _check_prewarm(body: Body) -> None:
    needs_output = {
        "streaming": body.stream,
        "enabled thinking": body.thinking and body.thinking.type == "enabled",
        "an output format": body.format,
        "a forced tool": body.tool_choice and body.tool_choice.type in ("any", "tool"),
    }
    for name, is_asked in needs_output.items():
        if is_asked:
            raise ApiError(400, f"`max_tokens` of 0 cannot be used with {name}.")


async def _count_tokens(visit: Visit) -> None:
    _, request = await _read(visit)
    await visit.respond({"input_tokens": await visit.gateway.count(visit.tenant, request)})


async def _list_models(visit: Visit) -> None:
    fleet = visit.gateway.fleet
    names = list(fleet.models)
    first, last = (names[0], names[-1]) if names else (None, None)
    entries = [_model_entry(fleet, name) for name in names]
    await visit.respond({"data": entries, "has_more": False, "first_id": first, "last_id": last})


async def _get_model(visit: Visit) -> None:
    await visit.respond(_model_entry(visit.gateway.fleet, visit.parameters["model"]))


def _model_entry(fleet: Fleet, name: str) -> dict[str, Any]:
    return {
        "type": "model",
        "id": name,
        "display_name": name,
        # Anthropic's value for a release date that is not known.
        "created_at": "1970-01-01T00:00:00Z",
        "lifecycle": "active",
        "max_input_tokens": fleet.find(name).pool.context_tokens,
    }


ROUTES = [
    Route("POST", "/v1/messages", _create, error_body),
    Route("POST", "/v1/messages/count_tokens", _count_tokens, error_body),
    Route("GET", "/v1/models", _list_models, error_body, header=VERSION_HEADER),
    Route(
        "GET", re.compile("/v1/models/(?P<model>.+)"), _get_model, error_body, header=VERSION_HEADER
    ),
]
