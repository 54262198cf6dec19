"""Stored responses and named caches, from other regions than the one that made them."""

import subprocess
from contextlib import AsyncExitStack

import openai
import pytest
from google.genai import errors

from tests.support.builtin import MODEL
from tests.support.fleet import new_text
from tests.support.gemini import gemini_client
from tests.support.postgresql import run_postgresql
from tests.support.regions import tenant
from tests.support.watching import eventually
from warmroute.router.dialects.gemini import caches

ANY = [tenant("any")]
pytestmark = pytest.mark.filterwarnings("ignore:Inheritance class AiohttpClientSession")


@pytest.fixture(autouse=True)
def quick_sync(monkeypatch):
    monkeypatch.setattr(caches, "SYNC_S", 0.05)


@pytest.fixture
def no_polling(monkeypatch):
    """What then works, works at once."""
    monkeypatch.setattr("warmroute.router.regions.sharing.PULL_S", 3600)
    monkeypatch.setattr("warmroute.router.regions.sharing.WAIT_S", 60)


async def with_workers(world, *names, tenants=ANY, place=lambda name: None):
    fleets = [await world.add(name, tenants, place=place(name)) for name in names]
    workers = [await fleet.add_worker("w0") for fleet in fleets]
    await world.joined()
    return fleets, workers


async def respond(client, text, **options):
    return await client.responses.create(model=MODEL, input=text, max_output_tokens=2, **options)


async def create(client):
    return await client.caches.create(model=MODEL, config={"contents": new_text()})


async def ask(client, cache):
    config = {"cached_content": cache.name, "max_output_tokens": 1}
    return await client.models.generate_content(model=MODEL, contents="Well?", config=config)


def leased(fleet):
    return [lease.name for lease in fleet.pool.dispatcher.scheduler.leases]


async def has(fleet, id):
    """Without asking any other region."""
    return bool(await fleet.router.store._call(lambda sql: sql.response("any", id)))


async def test_a_response_works_elsewhere_at_once(no_polling, world):
    (us, eu), _ = await with_workers(world, "us", "eu")
    first = await respond(us.client, new_text())
    second = await respond(eu.client, "And then?", previous_response_id=first.id)
    assert second.usage.input_tokens > first.usage.input_tokens
    assert await us.client.responses.retrieve(second.id) == second
    assert len((await us.client.responses.input_items.list(second.id)).data) == 3

    third = await respond(us.client, "Unseen in eu")
    await eu.client.responses.delete(third.id)
    await us.client.responses.delete(second.id)
    for fleet in (us, eu):
        for gone in (second, third):
            with pytest.raises(openai.NotFoundError):
                await fleet.client.responses.retrieve(gone.id)


async def test_a_named_cache_works_elsewhere_at_once(no_polling, world):
    fleets, _ = await with_workers(world, "us", "eu")
    us, eu = map(gemini_client, fleets)
    listed = await create(us)
    assert [each async for each in await eu.caches.list()] == [listed]
    used = await create(us)
    assert (await ask(eu, used)).usage_metadata.prompt_token_count > 200
    changed = await eu.caches.update(name=(await create(us)).name, config={"ttl": "99s"})
    assert await us.caches.get(name=changed.name) == changed
    await eu.caches.delete(name=used.name)
    with pytest.raises(errors.ClientError, match="403"):
        await ask(us, used)
    await eventually(lambda: used.name not in leased(fleets[0]))


async def test_a_caches_lease_follows_its_use(world, monkeypatch):
    (us, eu), (_, eu_worker) = await with_workers(world, "us", "eu")
    client = gemini_client(eu)
    cache = await create(gemini_client(us))
    await client.caches.get(name=cache.name)
    await eu.router._caches._sync()
    assert (leased(us), leased(eu), eu_worker.tap.requests) == ([cache.name], [], [])

    for _ in range(caches.USES):
        await ask(client, cache)
    await eventually(lambda: leased(eu) == [cache.name])
    assert leased(us) == [cache.name]
    monkeypatch.setattr(caches, "IN_USE_S", 0)
    await eventually(lambda: not leased(us))
    assert leased(eu) == [cache.name]


async def test_a_cache_for_another_regions_model_is_leased_there(world, monkeypatch):
    us, eu = await world.add("us", ANY), await world.add("eu", ANY)
    await eu.add_worker("w0")
    await world.joined()
    client = gemini_client(us)
    cache = await create(client)
    assert leased(eu) == [cache.name]
    assert (await ask(client, cache)).usage_metadata.cached_content_token_count > 150
    await client.caches.delete(name=cache.name)
    # Too briefly for eu to have read of it.
    await client.caches.delete(name=(await create(client)).name)
    monkeypatch.setattr(caches, "STRAY_S", 0)
    await eventually(lambda: not leased(eu))


async def test_a_region_that_is_cut_off_serves_alone_and_catches_up(world):
    (us, eu), _ = await with_workers(world, "us", "eu")
    kept, doomed = await respond(us.client, "Kept"), await respond(us.client, "Doomed")
    await eventually(lambda: has(eu, doomed.id))
    await world.cut_and_noticed("eu")

    await us.client.responses.delete(doomed.id)
    theirs = await respond(us.client, "Theirs")
    ours = await respond(eu.client, "Ours", previous_response_id=kept.id)
    await respond(eu.client, "Too late", previous_response_id=doomed.id)
    with pytest.raises(openai.NotFoundError):
        await eu.client.responses.retrieve(theirs.id)

    world.heal()
    await eventually(lambda: has(eu, theirs.id))
    await eventually(lambda: has(us, ours.id))
    assert not await has(us, doomed.id) and not await has(eu, doomed.id)


async def test_a_region_that_lost_its_store_gets_it_back_and_is_still_heard(world):
    us = await world.add("us", ANY)
    await us.router.store.add_response("any", "ours", None, b"x")
    for made in ("before", "after"):
        async with AsyncExitStack() as stack:
            eu = await stack.enter_async_context(world.region("eu", ANY))
            await eu.router.store.add_response("any", made, None, b"x")
            await eventually(lambda made=made: has(us, made))
            for id in ("ours", "before"):
                await eventually(lambda eu=eu, id=id: has(eu, id))


async def test_content_never_reaches_a_region_that_its_tenant_may_not_use(world, tmp_path):
    tenants = [*ANY, tenant("atlantic", "us", "eu")]
    (us, eu, asia), _ = await with_workers(
        world, "us", "eu", "asia", tenants=tenants, place=lambda name: tmp_path / name / "store.db"
    )
    await respond(us.client.with_options(api_key="atlantic"), "CONFIDENTIAL")
    await create(gemini_client(eu, "atlantic"))
    for fleet in (us, eu):
        last = await respond(fleet.client, "PUBLIC")
        for other in (us, eu, asia):
            await eventually(lambda other=other, last=last: has(other, last.id))

    def on_disk(name):
        return subprocess.check_output(["cat", *(tmp_path / name).iterdir()])

    assert b"CONFIDENTIAL" in on_disk("eu") and b"PUBLIC" in on_disk("asia")
    assert b"CONFIDENTIAL" not in on_disk("asia") and b"atlantic" not in on_disk("asia")


async def test_regions_on_one_database_copy_nothing(world):
    with run_postgresql() as postgresql:
        url, tenants = postgresql.new_database(), [*ANY, tenant("domestic", "us")]
        (us, eu), (_, eu_worker) = await with_workers(
            world, "us", "eu", tenants=tenants, place=lambda name: url
        )
        await create(gemini_client(us, "domestic"))
        await us.router.store.add_response("any", "r", None, bytes(4 << 20))
        await eu.router.store.abroad.catch_up("any")
        await eu.router._caches._sync()
        assert await has(eu, "r") and not eu_worker.tap.requests
        assert sum(wire.carried_bytes for wire in world.wires.values()) < 2 << 20
        assert await eu.router.store.delete_response("any", "r") and not await has(us, "r")
        await world.stack.aclose()
