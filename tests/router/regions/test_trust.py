"""Who may talk to a region, and what happens when regions are configured apart."""

import grpc
import msgspec
import pytest
from msgspec import Raw
from msgspec.json import encode

from tests.support.builtin import MODEL
from tests.support.fleet import chat
from tests.support.regions import authority, tenant
from tests.support.watching import eventually
from warmroute.cluster.region_certificates import certify, make_authority
from warmroute.protos import regions_pb2 as pb
from warmroute.protos.regions_pb2_grpc import RegionStub
from warmroute.router.dialects import Request
from warmroute.router.regions.tls import certified_name, open_channel

ANY = [tenant("any")]


def forwarded(name, terms):
    fields = {key: Raw(encode(value)) for key, value in chat().items()}
    return pb.Forwarded(tenant=name, terms=terms, request=encode(Request("chat", MODEL, fields, 1)))


async def outcome(call):
    """Its status, once it has ended or sent something."""
    try:
        await (call.read() if hasattr(call, "read") else call)
    except grpc.aio.AioRpcError as error:
        return error.code().name
    call.cancel()
    return "OK"


async def outcomes(channel, terms):
    async with channel:
        stub = RegionStub(channel)
        calls = [
            stub.Watch(pb.Empty()),
            stub.Follow(pb.Empty()),
            stub.Ping(pb.Padding()),
            stub.Serve(forwarded("any", terms)),
            stub.ListChanges(pb.ChangesWanted(tenants={"any": terms})),
            stub.Fetch(pb.RecordsWanted(tenants={"any": terms}, changes=b"\x90")),
            stub.CatchUp(pb.Empty()),
        ]
        assert len(calls) == len(pb.DESCRIPTOR.services_by_name["Region"].methods)
        return {await outcome(call) for call in calls}


async def test_only_a_listed_region_with_a_certificate_is_answered(world):
    eu = await world.add("eu", ANY)
    worker = await eu.add_worker("w0")
    address, terms = f"127.0.0.1:{world.ports['eu']}", world.peer("eu", "us").agreement.own["any"]

    def with_pair(pair):
        return open_channel(world.settings("us", pair), "eu", address)

    named = [("grpc.ssl_target_name_override", certified_name("eu"))]
    for channel in (
        grpc.aio.insecure_channel(address),
        grpc.aio.secure_channel(address, grpc.ssl_channel_credentials(authority()[0]), named),
        with_pair(certify("us", make_authority(), 1)),
        with_pair(certify("us", authority(), -0.5)),
    ):
        assert await outcomes(channel, terms) == {"UNAVAILABLE"}
    unlisted = with_pair(certify("mars", authority(), 1))
    assert await outcomes(unlisted, terms) == {"PERMISSION_DENIED"}
    assert not worker.tap.requests
    assert await outcomes(with_pair(None), terms) == {"OK"}


async def test_the_serving_region_checks_the_limit_itself(world):
    eu = await world.add("eu", [*ANY, tenant("atlantic", "us", "eu")])
    worker = await eu.add_worker("w0")
    await eu.router.store.add_response("atlantic", "r", None, b"content")
    terms = world.peer("eu", "us").agreement.own["atlantic"]
    address = f"127.0.0.1:{world.ports['eu']}"
    async with open_channel(world.settings("asia"), "eu", address) as channel:
        stub = RegionStub(channel)
        for call in (
            stub.Serve(forwarded("atlantic", terms)),
            stub.ListChanges(pb.ChangesWanted(tenants={"atlantic": terms})),
        ):
            assert await outcome(call) == "PERMISSION_DENIED"
        assert b"atlantic" not in (await stub.ListChanges(pb.ChangesWanted())).changes
        changes, _, _ = await eu.router.store.changes_after(0)
        fetched = stub.Fetch(pb.RecordsWanted(changes=msgspec.msgpack.encode(changes)))
        assert changes and not [packed async for packed in fetched]
    assert not worker.tap.requests


@pytest.mark.parametrize(
    ("theirs", "problem", "shared"),
    [
        ({"secret": "another secret"}, "its `secret` is not this region's", set()),
        ({"tenants": ANY}, "other `regions`: atlantic", {"any"}),
        ({"tenants": [*ANY, tenant("atlantic")]}, "other `regions`: atlantic", {"any"}),
    ],
)
async def test_regions_share_only_the_tenants_that_they_agree_on(world, theirs, problem, shared):
    tenants = [*ANY, tenant("atlantic", "us", "eu")]
    await world.add("us", [*tenants, tenant("domestic", "us")])
    await world.add("eu", **{"tenants": tenants} | theirs)
    for peer in (world.peer("us", "eu"), world.peer("eu", "us")):
        await eventually(lambda peer=peer: peer.line)
        assert peer.problem.endswith(problem) or peer.problem.startswith(problem)
        assert peer.tenants == shared


@pytest.mark.parametrize(
    ("name", "days", "seen_from_us", "seen_from_eu"),
    [
        ("mars", 1, "is not for this region: it lacks eu.region", "does not list the region"),
        ("eu", -0.5, "certificate has expired", "this region's certificate, or its authority, exp"),
    ],
)
async def test_a_bad_certificate_is_named(world, name, days, seen_from_us, seen_from_eu):
    await world.add("us", ANY)
    eu = await world.add("eu", ANY, pair=certify(name, authority(), days))
    await eventually(lambda: seen_from_us in (world.peer("us", "eu").problem or ""))
    await eventually(lambda: seen_from_eu in (world.peer("eu", "us").problem or ""))
    await eu.add_worker("w0")
    await eu.serve(**chat())
