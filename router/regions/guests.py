"""Serves a request that another region has forwarded."""

import logging
import traceback
from collections.abc import Awaitable, Callable
from dataclasses import replace
from time import monotonic
from typing import Any

import grpc
from msgspec.msgpack import encode

from warmroute.protos.regions_pb2 import Forwarded, Piece
from warmroute.router.core.job import Job
from warmroute.router.dialects import Reply
from warmroute.router.errors import ApiError
from warmroute.router.exchange import Exchange
from warmroute.router.gateway import Gateway
from warmroute.router.outlet import Outlet
from warmroute.router.regions.wire import Served, as_failure, read_request
from warmroute.router.tenants import Tenant

logger = logging.getLogger(__name__)

_BLANK = Job(0, {}, 0)


class _EngineFormat(Reply):
    keeps_usage = True


async def serve_guest(
    gateway: Gateway,
    tenant: Tenant,
    forwarded: Forwarded,
    max_bytes: int,
    write: Callable[[Piece], Awaitable[None]],
) -> None:
    """`write` waits while the entry's client is behind, and so in the end does the engine."""
    served = whole = b""

    def describe(exchange: Exchange) -> bytes:
        placement = replace(exchange.placement, job=_BLANK)
        return encode(Served(placement, outlet.headers, exchange.fates, exchange.marked_tokens))

    async def send(message: dict[str, Any]) -> None:
        nonlocal served, whole
        if message["type"] == "http.response.start":
            served = describe(outlet.exchange) if outlet.exchange else b""
        elif outlet.opened:
            piece, served = Piece(served=served, data=message["body"]), b""
            await write(piece)
        else:
            whole = message["body"]

    outlet, arrived_s = Outlet(send, Reply.stream_type), monotonic()
    try:
        request = await read_request(forwarded, max_bytes)
        exchange = await gateway.serve(tenant.guest, request, _EngineFormat(), outlet, arrived_s)
        if not outlet.opened:
            await write(Piece(served=describe(exchange), data=whole))
    except ApiError as error:
        await write(Piece(failure=as_failure(error)))
    except grpc.aio.InternalError:
        pass  # The entry has left, and the cancellation is on its way.
    except Exception as error:
        # gRPC would log the message, which may quote a prompt.
        frames = "".join(traceback.format_tb(error.__traceback__))
        logger.error("A forwarded request failed with %s:\n%s", type(error).__name__, frames)
        failure = ApiError(500, f"The router of {gateway.region} failed. Its log says where.")
        await write(Piece(failure=as_failure(failure)))
