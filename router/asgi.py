"""The little of ASGI that the router needs: bounded bodies, whole replies and disconnects."""

import asyncio
from collections.abc import Awaitable, Callable, Iterable, Mapping
from functools import lru_cache
from io import BytesIO
from typing import Any, TypeVar
from urllib.parse import quote

from warmroute.router.errors import ApiError

Scope = Mapping[str, Any]
Receive = Callable[[], Awaitable[Mapping[str, Any]]]
Send = Callable[[dict[str, Any]], Awaitable[None]]
Header = tuple[bytes, bytes]

_T = TypeVar("_T")

JSON = b"application/json"


@lru_cache(maxsize=4096)
def header_value(name: str) -> bytes:
    return quote(name, safe="/:@").encode()


async def read_body(
    headers: Mapping[bytes, bytes], receive: Receive, max_bytes: int
) -> bytes | None:
    """The request's body, or None if the client left before it had sent it all."""
    if int(headers.get(b"content-length", 0)) > max_bytes:
        raise _too_large(max_bytes)
    # Not a list of parts, which a body sent byte by byte would make many times its size.
    body = BytesIO()
    while (message := await receive())["type"] == "http.request":
        part: bytes = message.get("body", b"")
        if body.tell() + len(part) > max_bytes:
            raise _too_large(max_bytes)
        if not message.get("more_body") and not body.tell():
            return part
        body.write(part)
        if not message.get("more_body"):
            return body.getvalue()
    return None


def _too_large(max_bytes: int) -> ApiError:
    message = f"The request body is larger than the limit of {max_bytes:,} bytes."
    return ApiError(413, message, code="request_too_large")


async def respond(
    send: Send, status: int, body: bytes, headers: Iterable[Header] = (), content_type: bytes = JSON
) -> None:
    sized = [(b"content-type", content_type), (b"content-length", b"%d" % len(body)), *headers]
    await send({"type": "http.response.start", "status": status, "headers": sized})
    await send({"type": "http.response.body", "body": body})


async def while_connected(receive: Receive, work: Awaitable[_T]) -> _T | None:
    """The result of `work`, or None if the client left, which cancels it. Read the body first."""
    task = asyncio.current_task()
    assert task is not None

    async def watch() -> None:
        await receive()  # After the body, the only message is the disconnect.
        task.cancel()

    watcher = asyncio.create_task(watch())
    try:
        return await work
    except asyncio.CancelledError:
        # The server may cancel too, and then it must see the cancellation come back.
        if not watcher.done() or task.uncancel():
            raise
        return None
    finally:
        watcher.cancel()
