"""Named caches, through Gemini's SDK."""

import asyncio
from datetime import UTC, datetime, timedelta
from time import monotonic

import pytest
from google.genai import errors

from tests.support.builtin import MODEL
from tests.support.fleet import CHAT, new_text, run_fleet
from tests.support.gemini import gemini_client
from tests.support.watching import eventually
from warmroute.router.store import StoreSettings
from warmroute.router.tenants import TenantSettings, TenantsSettings

TOOLS = [{"function_declarations": [{"name": "search", "description": "Finds things."}]}]


@pytest.fixture(autouse=True)
def quick_sync(monkeypatch):
    monkeypatch.setattr("warmroute.router.dialects.gemini.caches.SYNC_S", 0.05)


@pytest.fixture
def client(fleet):
    return gemini_client(fleet)


def leases(fleet):
    """By name, the seconds that each has left."""
    held = fleet.pool.dispatcher.scheduler.leases
    return {lease.name: lease.expires_s - monotonic() for lease in held}


async def create(client, **config):
    return await client.caches.create(model=MODEL, config=config or {"contents": new_text()})


async def ask(client, cache, model=MODEL, **config):
    config |= {"cached_content": cache.name, "max_output_tokens": 1}
    reply = await client.models.generate_content(model=model, contents="Well?", config=config)
    return reply.usage_metadata


async def assert_out_of_reach(client, cache):
    assert cache.name not in [each.name async for each in await client.caches.list()]
    for call in (
        client.caches.get(name=cache.name),
        client.caches.update(name=cache.name, config={"ttl": "60s"}),
        client.caches.delete(name=cache.name),
        ask(client, cache),
    ):
        with pytest.raises(errors.ClientError, match="403 PERMISSION_DENIED"):
            await call


@pytest.mark.parametrize("held", ["contents", "system_instruction"])
async def test_a_cache_is_warm_from_creation_and_leased_until_deleted(fleet, worker, client, held):
    await fleet.add_worker("w1")
    cache = await create(client, display_name="Notes", **{held: new_text()})
    tokens = cache.usage_metadata.total_token_count
    assert (cache.model, cache.display_name) == (f"models/{MODEL}", "Notes")
    assert (cache.expire_time - cache.create_time).total_seconds() == pytest.approx(3600, abs=1)
    assert await client.caches.get(name=cache.name) == cache
    assert 3000 < leases(fleet)[cache.name] <= 3600
    usage = await ask(client, cache)
    assert usage.prompt_token_count > tokens > 200
    assert usage.cached_content_token_count == tokens // 16 * 16

    await client.caches.delete(name=cache.name)
    assert not leases(fleet)
    await assert_out_of_reach(client, cache)


async def test_a_patch_moves_the_expiry_and_the_lease(fleet, worker, client):
    cache = await create(client)
    later = datetime.now(UTC).replace(microsecond=0) + timedelta(hours=5)
    patched = await client.caches.update(name=cache.name, config={"expire_time": later})
    assert (patched.expire_time, patched.create_time) == (later, cache.create_time)
    await eventually(lambda: leases(fleet)[cache.name] > 4 * 3600)

    await client.caches.update(name=cache.name, config={"ttl": "0.2s"})
    await eventually(lambda: not leases(fleet))
    await assert_out_of_reach(client, cache)


async def test_a_read_count_is_the_engines_and_not_the_caches_size(fleet, worker, client):
    cache = await create(client)
    # The tap hides from the router that the engine behind it is now a cold one.
    worker.tap.engine_url = (await fleet.add_worker("cold", attach=False)).tap.engine_url
    assert (await ask(client, cache)).cached_content_token_count == 0


async def test_caches_are_listed_in_pages(worker, client):
    names = sorted([(await create(client)).name for _ in range(5)])
    pager = await client.caches.list(config={"page_size": 2})
    assert len(pager.page) == 2
    assert [each.name async for each in pager] == names


async def test_a_cache_brings_its_tools_and_a_request_may_not_add_any(fleet, worker, client):
    await fleet.add_worker("other", served_names=["other"])
    cache = await create(client, tools=TOOLS)
    await ask(client, cache)
    assert worker.tap.last_body["tools"][0]["function"]["name"] == "search"
    for options in ({"tools": TOOLS}, {"system_instruction": "Hi."}):
        with pytest.raises(errors.ClientError, match=r"400.*Put them in the cache"):
            await ask(client, cache, **options)
    with pytest.raises(errors.ClientError, match=r"400.*not `other`"):
        await ask(client, cache, model="other")


async def test_counting_includes_the_cache(fleet, worker, client):
    cache = await create(client)
    asked = {"cachedContent": cache.name, "contents": [{"parts": [{"text": "Well?"}]}]}
    url = f"{fleet.url}/v1beta/models/{MODEL}:countTokens"
    async with fleet.http.post(url, json={"generateContentRequest": asked}) as reply:
        assert await reply.json() == {
            "totalTokens": (await ask(client, cache)).prompt_token_count,
            "cachedContentTokenCount": cache.usage_metadata.total_token_count,
        }


async def test_a_refused_cache_leaves_nothing(fleet, client):
    await fleet.add_worker("w0", context_tokens=100)
    for cause, config in {
        "context length": {"contents": new_text()},
        "needs `contents`": {"ttl": "5s"},
        "number of seconds": {"contents": "a", "ttl": "5m"},
        "in the future": {"contents": "a", "expire_time": datetime(2020, 1, 1, tzinfo=UTC)},
        "within ten years": {"contents": "a", "ttl": "999999999999s"},
        "not both": {"contents": "a", "ttl": "5s", "expire_time": datetime.now(UTC)},
    }.items():
        with pytest.raises(errors.ClientError, match=f"400 INVALID_ARGUMENT.*{cause}"):
            await create(client, **config)
    assert not (await client.caches.list()).page and not leases(fleet)


async def test_tenants_reach_neither_each_others_caches_nor_their_prefixes():
    tenants = TenantsSettings([TenantSettings(name, [f"key-{name}"]) for name in "ab"])
    async with run_fleet(tenants=tenants) as fleet:
        await fleet.add_worker("w0")
        owner, other = (gemini_client(fleet, f"key-{name}") for name in "ab")
        text = new_text()
        cache = await create(owner, contents=text)
        await assert_out_of_reach(other, cache)
        reply = await other.models.generate_content(
            model=MODEL, contents=text, config={"max_output_tokens": 1}
        )
        assert reply.usage_metadata.cached_content_token_count == 0
        assert (await ask(owner, cache)).cached_content_token_count > 200
        with pytest.raises(errors.ClientError, match="401 UNAUTHENTICATED"):
            await gemini_client(fleet, "wrong").caches.list()


async def test_another_router_warms_a_stored_cache_and_follows_its_deletion(tmp_path):
    store = StoreSettings(tmp_path / "store.db")
    async with run_fleet(store=store) as fleet:
        await fleet.add_worker("w0")
        cache = await create(gemini_client(fleet))
    async with run_fleet(store=store) as fleet, run_fleet(store=store) as second:
        worker = await fleet.add_worker("cold")
        await eventually(lambda: cache.name in leases(fleet))
        await fleet.drained()
        assert len(worker.tap.requests) == 1
        assert (await ask(gemini_client(fleet), cache)).cached_content_token_count > 200
        await gemini_client(second).caches.delete(name=cache.name)
        await eventually(lambda: not leases(fleet))


async def test_a_client_that_leaves_during_creation_leaves_no_cache(fleet, worker, client):
    worker.tap.handlers[CHAT] = lambda request: asyncio.Future()
    creating = asyncio.create_task(create(client))
    await eventually(lambda: worker.tap.open_generations)
    creating.cancel()
    await eventually(lambda: not worker.tap.open_generations)
    await fleet.drained()
    assert not leases(fleet)
    assert not [each async for each in await client.caches.list()]
