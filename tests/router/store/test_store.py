"""What the store's calls return, on both databases."""

import asyncio
from dataclasses import replace

import pytest

from warmroute.router.store import HourOfUsage, NamedCache, Tally

CACHE = NamedCache("a", "c1", "model", "A manual", 4096, 7000.0, 7000.0, 9000.0)
DAY_S = 86400

pytestmark = pytest.mark.usefixtures("clock")


async def contents(store, tenant, id):
    turns = await store.conversation(tenant, id)
    return turns and [turn.content for turn in turns]


async def test_a_named_cache_from_creation_to_deletion(store):
    content = bytes(range(256)) * 8000
    await store.add_cache(CACHE, content)
    assert await store.cache("a", "c1") == CACHE
    assert await store.cache_content("a", "c1") == content
    renewed = replace(CACHE, expires_s=9999.5, updated_s=7200)
    assert await store.set_cache_expiry("a", "c1", 9999.5) == renewed
    assert await store.all_caches() == [renewed]
    assert await store.delete_cache("a", "c1")
    assert not await store.delete_cache("a", "c1")
    assert await store.cache("a", "c1") is None


async def test_pages_hold_each_cache_once(store):
    for id in "dbeac":
        await store.add_cache(replace(CACHE, id=id), b"")
    pages = [await store.caches("a", after_id, 2) for after_id in ("", "b", "d", "e")]
    assert ["".join(cache.id for cache in page) for page in pages] == ["ab", "cd", "e", ""]


@pytest.mark.parametrize("hidden_by", ["tenant", "expiry"])
async def test_no_call_reaches_another_tenants_record_or_an_expired_one(store, clock, hidden_by):
    await store.add_cache(CACHE, b"text")
    await store.add_response("a", "r1", None, b"text")
    tenant = "b"
    if hidden_by == "expiry":
        tenant, clock.now_s = "a", clock.now_s + 30 * DAY_S
    assert await store.caches(tenant) == []
    assert await store.cache(tenant, "c1") is None
    assert await store.cache_content(tenant, "c1") is None
    assert await store.set_cache_expiry(tenant, "c1", 1e12) is None
    assert not await store.delete_cache(tenant, "c1")
    assert await store.response(tenant, "r1") is None
    assert not await store.delete_response(tenant, "r1")
    await store.add_response(tenant, "r2", "r1", b"more")
    assert await store.conversation(tenant, "r2") is None
    assert await store.all_caches() == ([CACHE] if hidden_by == "tenant" else [])


async def test_any_text_is_kept_as_text(store):
    for text in ["nul\0", "lone \ud800", "'; DROP TABLE x; --", "%s :id ?", "é\\u00e9😀\n"]:
        assert await store.cache("a", text) is None
        cache = replace(CACHE, id=text, display_name=text, model=text)
        await store.add_cache(cache, b"")
        assert await store.cache("a", text) == cache


async def test_a_conversation_is_its_own_branch_and_ends_at_a_deleted_turn(store):
    for id, previous_id in [("z", None), ("m", "z"), ("left", "m"), ("right", "m")]:
        await store.add_response("a", id, previous_id, id.encode())
    await store.add_response("b", "m", None, b"another tenant's")
    assert await contents(store, "a", "right") == [b"z", b"m", b"right"]
    assert await store.delete_response("a", "m")
    assert await contents(store, "a", "right") is None
    assert (await store.response("a", "right")).content == b"right"
    assert await contents(store, "b", "m") == [b"another tenant's"]


async def test_a_turn_renews_those_before_it_and_no_others(store, clock):
    await store.add_response("a", "other", None, b"")
    await store.add_response("b", "0", None, b"")
    for turn in range(3):
        await store.add_response("a", str(turn), str(turn - 1) if turn else None, b"%d" % turn)
        clock.now_s += 20 * DAY_S
    assert await contents(store, "a", "2") == [b"0", b"1", b"2"]
    assert await store.response("a", "other") is None
    assert await store.response("b", "0") is None


async def test_a_client_that_leaves_does_not_lose_the_others_their_commit(store):
    adding = [asyncio.create_task(store.add_response("a", str(n), None, b"x")) for n in range(50)]
    await asyncio.sleep(0)
    adding[0].cancel()
    await asyncio.gather(*adding[1:])
    assert all([await store.response("a", str(n)) for n in range(1, 50)])


async def test_usage_adds_up_across_routers_by_hour_tenant_and_model(open_store, place, clock):
    one, two = open_store(place), open_store(place)
    for store in (one, two, one):
        store.count("a", "m", Tally(2**31, 2, 3, 4))
    one.count("a", "n", Tally(output_tokens=1))
    one.count("b", "m", Tally(output_tokens=2))
    clock.now_s += 3600
    two.count("a", "m", Tally(output_tokens=3))
    await two.usage(0, 0)
    assert await one.usage(7200, 10800) == [
        HourOfUsage("a", "m", 7200, Tally(3 * 2**31, 6, 9, 12, requests=3)),
        HourOfUsage("a", "n", 7200, Tally(output_tokens=1)),
        HourOfUsage("b", "m", 7200, Tally(output_tokens=2)),
    ]
    assert await one.usage(7201, 1e12) == [HourOfUsage("a", "m", 10800, Tally(output_tokens=3))]
