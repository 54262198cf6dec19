"""The calls that other regions make. Each checks who is calling, and for which tenants."""

import asyncio
import functools
import secrets
from collections.abc import Awaitable, Callable, Mapping, Sequence
from typing import Any

import grpc
from msgspec.msgpack import encode

from warmroute.protos import regions_pb2 as pb
from warmroute.protos.regions_pb2_grpc import RegionServicer
from warmroute.router.core.abroad import SUMMARY_S
from warmroute.router.errors import ApiError
from warmroute.router.gateway import Gateway
from warmroute.router.regions import tls
from warmroute.router.regions.guests import serve_guest
from warmroute.router.regions.peer import BEAT_S, Peer
from warmroute.router.regions.sharing import CHANGES, Sharing
from warmroute.router.regions.summaries import SummaryExchange
from warmroute.router.regions.terms import offers
from warmroute.router.store import Store
from warmroute.router.store.records import Change
from warmroute.router.tenants import Tenants

Context = grpc.aio.ServicerContext[Any, Any]


def _call(
    handle: Callable[["Service", Peer, Any, Context], Awaitable[Any]],
) -> Callable[["Service", Any, Context], Awaitable[Any]]:
    @functools.wraps(handle)
    async def checked(service: "Service", message: Any, context: Context) -> Any:
        if (caller := tls.caller_among(context, service.peers)) is None:
            problem = "it does not list the region that this one's certificate names"
            await context.abort(grpc.StatusCode.PERMISSION_DENIED, problem)
        try:
            return await handle(service, service.peers[caller], message, context)
        except ApiError as error:
            await context.abort(grpc.StatusCode.UNAVAILABLE, error.message)

    return checked


class Service(RegionServicer):
    def __init__(
        self,
        peers: Mapping[str, Peer],
        gateway: Gateway,
        tenants: Tenants,
        store: Store,
        summaries: SummaryExchange,
        sharing: Sharing,
        max_request_bytes: int,
    ) -> None:
        self.peers = peers
        self.stopping = False
        # Forwarded requests that are being served.
        self.guests = 0
        self._gateway = gateway
        self._tenants = tenants
        self._store = store
        self._summaries = summaries
        self._sharing = sharing
        self._max_request_bytes = max_request_bytes

    @_call
    async def Watch(self, peer: Peer, _: pb.Empty, context: Context) -> None:
        told = None
        while not self.stopping:
            terms = pb.Terms(tenants=peer.agreement.own, offers=offers(self._gateway.fleet))
            await context.write(pb.Beat(terms=None if terms == told else terms))
            told = terms
            await asyncio.sleep(BEAT_S)

    @_call
    async def Follow(self, peer: Peer, _: pb.Empty, context: Context) -> None:
        stream = secrets.token_hex(8)
        while not self.stopping:
            await context.write(await self._summaries.next(stream))
            await asyncio.sleep(SUMMARY_S)

    @_call
    async def Ping(self, peer: Peer, _: pb.Padding, context: Context) -> pb.Empty:
        return pb.Empty()

    @_call
    async def Serve(self, peer: Peer, forwarded: pb.Forwarded, context: Context) -> None:
        tenant = self._tenants.named(forwarded.tenant)
        if not (tenant and peer.agreement.shared({tenant.name: forwarded.terms})):
            problem = "this region does not share that tenant with the caller's"
            await context.abort(grpc.StatusCode.PERMISSION_DENIED, problem)
        peer.counts["received"] += 1
        await context.send_initial_metadata(())
        self.guests += 1
        try:
            max_bytes = self._max_request_bytes
            await serve_guest(self._gateway, tenant, forwarded, max_bytes, context.write)
        finally:
            self.guests -= 1

    @_call
    async def ListChanges(
        self, peer: Peer, wanted: pb.ChangesWanted, context: Context
    ) -> pb.ChangeList:
        tenants = await self._shared(peer, wanted.tenants, context)
        changes, last, more = await self._store.changes_after(wanted.after)
        shared = [change for change in changes if change.tenant in tenants]
        return pb.ChangeList(changes=encode(shared), last=last, more=more)

    @_call
    async def Fetch(self, peer: Peer, wanted: pb.RecordsWanted, context: Context) -> None:
        tenants = await self._shared(peer, wanted.tenants, context)
        asked = CHANGES.decode(wanted.changes)
        left: Sequence[Change] = [change for change in asked if change.tenant in tenants]
        while left:
            copies, left = await self._store.copies(left)
            await context.write(pb.Packed(copies=encode(copies)))

    @_call
    async def CatchUp(self, peer: Peer, _: pb.Empty, context: Context) -> pb.Empty:
        await self._sharing.pull(peer)
        return pb.Empty()

    async def _shared(
        self, peer: Peer, theirs: Mapping[str, pb.TenantTerms], context: Context
    ) -> frozenset[str]:
        """All or none, or the caller would move its cursor past changes that it was not shown."""
        if len(tenants := peer.agreement.shared(theirs)) < len(theirs):
            problem = "this region does not share all of those tenants with the caller's"
            await context.abort(grpc.StatusCode.PERMISSION_DENIED, problem)
        return tenants
