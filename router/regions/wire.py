"""A forwarded request and its outcome, as they travel."""

import asyncio
import zlib
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import msgspec

from warmroute.protos.regions_pb2 import Failure, Forwarded
from warmroute.router.asgi import Header
from warmroute.router.core.job import Placement
from warmroute.router.dialects import Request
from warmroute.router.errors import ApiError

# TCP sends about this much at once after a pause, and waits a round trip for each doubling.
_FIRST_WINDOW_BYTES = 12_000

_REQUEST = msgspec.json.Decoder(Request)


@dataclass(slots=True)
class Served:
    """What the serving region decided."""

    # Its job is a blank: each region has its own.
    placement: Placement
    headers: Sequence[Header]
    fates: Sequence[str]
    marked_tokens: Sequence[int | None]


SERVED = msgspec.msgpack.Decoder(Served)


async def shrink(data: bytes) -> tuple[bytes, bool]:
    """The bytes to send, and whether they are deflated."""
    if len(data) <= _FIRST_WINDOW_BYTES:
        return data, False
    return await asyncio.to_thread(zlib.compress, data, 1), True


async def read_request(forwarded: Forwarded, max_bytes: int) -> Request:
    """Raises ApiError, with a status on which the entry serves the request itself."""

    def inflated() -> Request:
        # What is cut short at the limit is not valid JSON.
        return _REQUEST.decode(zlib.decompressobj().decompress(forwarded.request, max_bytes))

    try:
        if forwarded.deflated:
            return await asyncio.to_thread(inflated)
        return _REQUEST.decode(forwarded.request)
    except (msgspec.DecodeError, zlib.error, UnicodeDecodeError, RecursionError):
        raise ApiError(502, "The forwarded request is too large, or not understood.") from None


def as_failure(error: ApiError) -> Failure:
    return Failure(
        status=error.status,
        message=error.message,
        code=error.code,
        field=error.field,
        retry_after_s=error.retry_after_s,
    )


def as_error(failure: Failure) -> ApiError:
    given: dict[str, Any] = {"status": 502, "message": ""}
    return ApiError(**given | {field.name: value for field, value in failure.ListFields()})
