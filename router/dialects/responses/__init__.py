"""OpenAI's Responses API, with its stored conversations."""

import re
from collections.abc import Awaitable, Callable
from functools import partial

from msgspec import Raw

from warmroute.router.dialects import Request
from warmroute.router.dialects.engine_request import chat_fields
from warmroute.router.dialects.openai import error_body
from warmroute.router.dialects.openai_cache import read_cache_controls
from warmroute.router.dialects.responses.history import History, said_in
from warmroute.router.dialects.responses.items import Item, as_messages, read_items
from warmroute.router.dialects.responses.reply import ResponsesReply
from warmroute.router.dialects.responses.request import Asked, read_request
from warmroute.router.dialects.turns import with_late_system
from warmroute.router.errors import ApiError
from warmroute.router.routes import Route, Visit
from warmroute.router.store import Store

_Handler = Callable[[History, Visit], Awaitable[None]]

_PATH = "/v1/responses"
_PAGE_SIZES = {str(size): size for size in range(1, 101)}


async def _translate(history: History, visit: Visit) -> tuple[Asked, Request]:
    def read() -> tuple[Asked, list[Item]]:
        asked = read_request(visit.body)
        return asked, read_items(asked.input)

    asked, items = await visit.parse(read)
    settings = asked.settings
    model = visit.find(settings.model)
    asked.echo["model"] = settings.model or model.pool.name
    in_place = visit.gateway.reader(model).keeps_late_system
    if any(item.is_reference for item in items):
        asked.input = await history.resolved(asked.input, items)
        items = await visit.parse(lambda: read_items(asked.input))
    turns = b"[]"
    if settings.previous_response_id:
        turns = await history.turns(settings.previous_response_id)
    return asked, await visit.parse(
        lambda: _as_request(asked, said_in(turns) + items, len(visit.body), in_place), turns
    )


def _as_request(asked: Asked, items: list[Item], body_bytes: int, in_place: bool) -> Request:
    settings = asked.settings
    if not (messages := as_messages(settings.instructions, items)):
        raise ApiError(400, "`input` is required, and must not be empty.", field="input")
    messages, _ = with_late_system(messages, (), in_place)
    streams = bool(settings.stream)
    fields = chat_fields(asked.chat | {"messages": messages}, streams)
    request = Request(
        kind="chat",
        model=settings.model,
        fields=fields,
        body_bytes=max(body_bytes, len(fields["messages"])),
        streams=streams,
        priority=settings.priority or 0,
        client_salt=settings.cache_salt or None,
        loose_max_tokens=settings.max_output_tokens,
    )
    read_cache_controls(request, bytes(fields["messages"]))
    return request


async def _create(history: History, visit: Visit) -> None:
    asked, request = await _translate(history, visit)
    keep = None
    if asked.settings.store is not False:
        keep = partial(history.add, asked.settings.previous_response_id or None, asked.input)
    reply = ResponsesReply(asked.echo, asked.tools, keep, asked.prewarms)
    if options := asked.settings.prompt_cache_options:
        reply.compared_id = options.comparison_response_id
    await visit.generate(request, reply)


async def _count(history: History, visit: Visit) -> None:
    _, request = await _translate(history, visit)
    tokens = await visit.gateway.count(visit.tenant, request)
    await visit.respond({"object": "response.input_tokens", "input_tokens": tokens})


async def _retrieve(history: History, visit: Visit) -> None:
    if visit.query.get("stream") == "true":
        raise ApiError(400, "A stored response cannot be streamed again.", field="stream")
    await visit.respond(Raw(await history.body(visit.parameters["id"])))


async def _delete(history: History, visit: Visit) -> None:
    await history.delete(visit.parameters["id"])
    await visit.respond({"id": visit.parameters["id"], "object": "response", "deleted": True})


async def _list_input(history: History, visit: Visit) -> None:
    query = visit.query
    size, order = _PAGE_SIZES.get(query.get("limit", "20")), query.get("order", "desc")
    if size is None or order not in ("asc", "desc"):
        raise ApiError(400, "`limit` must be from 1 to 100, and `order` `asc` or `desc`.")
    items = await history.listed(visit.parameters["id"])
    if order == "desc":
        items.reverse()
    start = 0
    if after := query.get("after"):
        # The last of them, so that paging ends even if a client has repeated an id.
        start = max((at + 1 for at, item in enumerate(items) if item["id"] == after), default=0)
        if not start:
            raise ApiError(400, f"The input has no item `{after}`.", field="after")
    page = items[start : start + size]
    ends = {"first_id": page[0]["id"], "last_id": page[-1]["id"]} if page else {}
    more = start + size < len(items)
    await visit.respond({"object": "list", "data": page, "has_more": more, **ends})


async def _cancel(history: History, visit: Visit) -> None:
    raise ApiError(400, "Only background responses can be cancelled, and they are not served.")


async def _compact(history: History, visit: Visit) -> None:
    raise ApiError(400, "Compaction is not served. Shorten the conversation in the client.")


def routes(store: Store) -> list[Route]:
    async def serve(handle: _Handler, visit: Visit) -> None:
        await handle(History(store, visit.tenant.name), visit)

    one = f"{_PATH}/(?P<id>[^/]+)"
    table: list[tuple[str, str | re.Pattern[str], _Handler]] = [
        ("POST", _PATH, _create),
        ("POST", f"{_PATH}/input_tokens", _count),
        ("POST", f"{_PATH}/compact", _compact),
        ("GET", re.compile(one), _retrieve),
        ("DELETE", re.compile(one), _delete),
        ("GET", re.compile(f"{one}/input_items"), _list_input),
        ("POST", re.compile(f"{one}/cancel"), _cancel),
    ]
    return [Route(method, path, partial(serve, do), error_body) for method, path, do in table]
