"""One request's trip to another region, as its entry router sees it."""

import asyncio
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from time import monotonic
from typing import Any, Self

import grpc
from msgspec.json import encode

from warmroute.protos.regions_pb2 import Forwarded, Piece
from warmroute.router.asgi import Header
from warmroute.router.core.job import Job, Placement
from warmroute.router.dialects import Request
from warmroute.router.errors import ApiError
from warmroute.router.regions import RegionFailed
from warmroute.router.regions.peer import Line, Peer
from warmroute.router.regions.wire import SERVED, as_error, shrink

# Any region would give these. With any other status, another region may do better.
_CLIENTS_FAULTS = frozenset({400, 413, 422})


class Trip:
    """Entered once the other region has a first token or a whole reply. Leaving it aborts the
    work there. Raises ApiError if the request is at fault, and otherwise RegionFailed."""

    placement: Placement
    headers: Sequence[Header]
    fates: Sequence[str]
    marked_tokens: Sequence[int | None]

    def __init__(self, peer: Peer, job: Job, tenant: str, request: Request) -> None:
        self._peer = peer
        self._job = job
        self._tenant = tenant
        self._request = request
        self._line: Line | None = None
        self._unread = b""

    async def __aenter__(self) -> Self:
        try:
            await self._begin()
        except BaseException as error:
            await self.__aexit__(type(error))
            raise
        return self

    async def __aexit__(self, kind: type[BaseException] | None, *_: Any) -> None:
        if self._line:
            self._line.trips -= 1
            self._call.cancel()
        self._peer.counts["failed" if kind is RegionFailed else "forwarded"] += 1

    async def read(self) -> bytes:
        """What has come of the reply, or nothing at its end."""
        data, self._unread = self._unread, b""
        while not data and (piece := await self._next()):
            data = piece.data
        return data

    async def read_all(self) -> bytes:
        parts = []
        while data := await self.read():
            parts.append(data)
        return b"".join(parts)

    async def _begin(self) -> None:
        peer, began_s = self._peer, monotonic()
        plain = encode(self._request)
        data, deflated = await shrink(plain)
        # Checked here, at the last moment, whatever the scheduler believed.
        if not (peer.line and self._tenant in peer.tenants):
            raise self._lost()
        terms = peer.agreement.own[self._tenant]
        self._call = peer.line.calls.Serve(
            Forwarded(tenant=self._tenant, terms=terms, request=data, deflated=deflated)
        )
        self._line = peer.line
        self._line.trips += 1
        with self._guard():
            await self._call.initial_metadata()
        uploaded_s = monotonic()
        if not (first := await self._next()):
            raise self._lost()
        peer.gauge.uploaded(len(plain), uploaded_s - began_s, uploaded_s)
        served = SERVED.decode(first.served)
        self.placement = replace(served.placement, job=self._job)
        self.headers, self.fates = served.headers, served.fates
        self.marked_tokens, self._unread = served.marked_tokens, first.data

    async def _next(self) -> Piece | None:
        with self._guard():
            piece: Piece = await self._call.read()
        if not isinstance(piece, Piece):
            return None
        if piece.HasField("failure"):
            error = as_error(piece.failure)
            raise error if error.status in _CLIENTS_FAULTS else RegionFailed(self._peer.name, error)
        return piece

    @contextmanager
    def _guard(self) -> Iterator[None]:
        try:
            yield
        except grpc.aio.AioRpcError:
            raise self._lost() from None
        except asyncio.CancelledError:
            # gRPC raises this too when the peer closes its channel on a cut.
            task = asyncio.current_task()
            if task and task.cancelling():
                raise
            raise self._lost() from None

    def _lost(self) -> RegionFailed:
        name = self._peer.name
        error = ApiError(502, f"The region {name} stopped answering.", code="region_lost")
        return RegionFailed(name, error)
