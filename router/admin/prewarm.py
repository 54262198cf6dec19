"""Prewarming: a request in any dialect is computed and leased, and generates nothing.

The dialect's own handler reads the body, so the tokens are those of the requests that will follow.
"""

import re
from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from functools import partial
from itertools import takewhile
from typing import Annotated

import msgspec
from msgspec import Meta, Raw
from msgspec.json import Decoder, encode

from warmroute.router.dialects import TOOLS, Marker, Reply, Request
from warmroute.router.dialects.engine_request import decode
from warmroute.router.dialects.openai import error_body
from warmroute.router.errors import ApiError
from warmroute.router.prompt.messages import INSTRUCTION_ROLES
from warmroute.router.routes import Route, Visit
from warmroute.router.tenants import Tenants
from warmroute.router.tenants.access import DEFAULT_TENANT

MAX_LIFETIME_S = 366 * 86400

Finder = Callable[[str, Mapping[bytes, bytes]], list[tuple[Route, dict[str, str]]]]

_PATH = re.compile(
    "/admin/prewarm(?P<path>/v1/(?:chat/completions|completions|messages|responses)"
    "|/v1(?:beta)?/models/.+:generateContent)"
)
_EMPTY_QUESTION = Raw(b'{"role":"user","content":""}')


class _Options(msgspec.Struct, forbid_unknown_fields=True):
    lifetime_s: Annotated[float, Meta(gt=0, le=MAX_LIFETIME_S)] = 3600.0
    tenant: str = DEFAULT_TENANT


class _Message(msgspec.Struct):
    role: str | None = None


_ITEMS = Decoder(list[Raw])
_MESSAGE = Decoder(_Message)


@dataclass(slots=True)
class _Prewarm(Visit):
    """To a dialect's handler, a visit like any other."""

    lifetime_s: float = 0.0

    async def generate(self, request: Request, reply: Reply) -> None:
        exchange = await self.gateway.prewarm(self.tenant, _marked(request, self.lifetime_s))
        usage, placement = exchange.usage, exchange.placement
        assert usage
        result = {
            "worker": placement.worker,
            "prompt_tokens": usage.prompt_tokens,
            "cached_tokens": usage.cached_tokens,
            "leased_tokens": max((lease.tokens for lease in placement.leases), default=0),
            "markers": exchange.fates,
        }
        await self.respond(result)


def _marked(request: Request, lifetime_s: float) -> Request:
    """With its own markers, or else with one at its end and one after its instructions.

    Only a hit on all of a lease renews it, and later requests may share only the instructions.
    """
    fields, ends = dict(request.fields), {0}
    if request.kind == "chat":
        messages = decode(_ITEMS, fields.get("messages", b"[]"), "messages")
        roles = [decode(_MESSAGE, message, "messages").role for message in messages]
        instructions = len(list(takewhile(INSTRUCTION_ROLES.__contains__, roles)))
        ends = {count - 1 for count in (instructions, len(messages)) if count}
        if not instructions and "tools" in fields:
            ends.add(TOOLS)
        if not ends:
            raise ApiError(400, "The request has no messages and no tools to prewarm.")
        # Many templates refuse a system prompt that no user follows.
        if "user" not in roles:
            fields["messages"] = Raw(encode([*messages, _EMPTY_QUESTION]))
    own = [replace(marker, lifetime_s=lifetime_s) for marker in request.markers]
    markers = own or [Marker(lifetime_s, end) for end in sorted(ends)]
    return replace(request, fields=fields, markers=markers)


async def _prewarm(find: Finder, tenants: Tenants, visit: Visit) -> None:
    try:
        options = msgspec.convert(visit.query, _Options, strict=False)
    except msgspec.ValidationError as error:
        raise ApiError(400, f"The query is not valid: {error}") from None
    tenant = tenants.named(options.tenant)
    if tenant is None:
        problem = f"There is no tenant {options.tenant}" if "tenant" in visit.query else None
        raise ApiError(400, f"{problem or 'Name the tenant: each has a cache of its own'}.")
    tenants.check_region(tenant)
    path = visit.parameters["path"]
    for route, parameters in find(path, visit.headers):
        if route.method == "POST":
            inner = _Prewarm(
                *(visit.gateway, visit.scope, visit.receive, visit.send),
                *(visit.headers, visit.arrived_s, parameters),
            )
            inner.tenant, inner.body, inner.lifetime_s = tenant, visit.body, options.lifetime_s
            await route.handle(inner)
            return
    raise ApiError(404, f"There is no route POST {path}.")


def routes(find: Finder, tenants: Tenants) -> list[Route]:
    return [Route("POST", _PATH, partial(_prewarm, find, tenants), error_body, "admin")]
