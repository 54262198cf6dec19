"""Routers that stop, die and freeze while they have work."""

import asyncio
import json
import signal
from contextlib import AsyncExitStack
from dataclasses import replace

import pytest

from tests.support.builtin import MODEL, QUICK
from tests.support.fleet import CHAT, chat, new_text, run_fleet
from tests.support.gemini import gemini_client
from tests.support.router_process import run_routers
from tests.support.watching import eventually
from warmroute.protos.trust import PRIVATE
from warmroute.router.store import StoreSettings
from warmroute.router.team import TeamSettings
from warmroute.workers.tasks import cancel


async def get(fleet, url, path):
    async with fleet.http.get(url + path) as reply:
        return await reply.json()


async def prewarm(fleet, url, text):
    async with fleet.http.post(f"{url}/admin/prewarm{CHAT}", json=chat(text)) as reply:
        assert (await reply.json())["leased_tokens"]


async def test_two_leaders_heal_into_one_that_has_both_ones_jobs_and_leases(leader):
    other = await leader.add_router(meet=False)
    await leader.add_worker("w0", profile=replace(QUICK, step_s=0.01))
    async with AsyncExitStack() as streams:
        for each in (leader, other):
            await prewarm(each, each.url, new_text(500))
            request = chat(stream=True, max_tokens=100_000, extra_body={"ignore_eos": True})
            await streams.enter_async_context(await each.client.chat.completions.create(**request))
        await leader.meet()
        held = leader.pool.dispatcher.scheduler.leases
        await eventually(lambda: len(held) == 2 and leader.in_flight() == 2)
        assert not other.in_flight() and not other.pool.dispatcher.scheduler.leases
    await leader.drained()


async def test_a_successor_keeps_a_lease_through_eviction_and_goes_on_with_a_drain(
    leader, follower
):
    for name in ("w0", "w1"):
        await leader.add_worker(name, cache_tokens=8192)
    text = new_text(1000)
    await prewarm(leader, leader.url, text)
    (before,) = (await get(leader, leader.url, "/admin/leases"))["leases"]
    (spare,) = {"w0", "w1"} - {before["worker"]}
    leader.pool.dispatcher.drain([spare])
    duties = follower.router.member.duties
    await eventually(lambda: duties.ledger.copies and any(duties._orders.draining.values()))
    await leader.router.team.close()
    await eventually(lambda: follower.router.team.leads)

    (after,) = (await get(follower, follower.url, "/admin/leases"))["leases"]
    assert after | {"left_s": 0} == before | {"left_s": 0}
    assert 3500 < after["left_s"] < 3600
    for _ in range(12):
        assert (await follower.serve(**chat(new_text(1000)))).worker == before["worker"]
    assert (await follower.serve(**chat(text))).cached_tokens >= before["tokens"]
    assert await follower.metric("errands_total", reason="rewarm") == 0


async def test_a_lease_outlives_the_follower_that_asked_for_it(leader, follower):
    for name in ("w0", "w1"):
        await leader.add_worker(name)
    part = {"type": "text", "text": new_text(1000)}
    request = chat([part | {"cache_control": {"type": "ephemeral", "ttl": "1h"}}])
    first = await follower.serve(**request)
    await eventually(lambda: follower.router.member.duties.ledger.copies)
    await follower.stack.aclose()
    leader.pool.dispatcher.drain([first.worker])
    await eventually(lambda: leader.view(first.worker).drained)
    second = await leader.serve(**request)
    assert second.worker != first.worker and second.cached_tokens > 900


async def test_a_named_cache_is_made_used_and_deleted_through_any_router(patient, tmp_path):
    store = StoreSettings(tmp_path / "store.db")
    async with run_fleet(team=TeamSettings(), store=store) as leader:
        one, other = await leader.add_router(), await leader.add_router()
        for name in ("w0", "w1"):
            await leader.add_worker(name)
        config = {"contents": new_text(1000)}
        cache = await gemini_client(other).caches.create(model=MODEL, config=config)
        await eventually(lambda: one.router.member.duties.ledger.copies)
        await leader.router.team.close()
        await eventually(lambda: one.router.team.leads and len(one.router.team._followers) == 1)
        held = one.pool.dispatcher.scheduler.leases
        assert [lease.name for lease in held] == [cache.name]
        client, config = (
            gemini_client(other),
            {"cached_content": cache.name, "max_output_tokens": 1},
        )
        reply = await client.models.generate_content(model=MODEL, contents="Well?", config=config)
        assert reply.usage_metadata.cached_content_token_count > 900
        await client.caches.delete(name=cache.name)
        await eventually(lambda: not held)


@pytest.fixture
async def engines():
    """Its own router only starts the workers, and is sent nothing."""
    async with run_fleet() as fleet:
        profile = replace(QUICK, step_s=0.01)
        fleet.worker = await fleet.add_worker("w0", profile=profile, cache_tokens=16_384)
        yield fleet


async def test_nothing_is_lost_or_sent_twice_as_leaders_freeze_and_die(engines):
    async def status(router):
        return await get(engines, router.url, "/status")

    async def counts_are(router, in_flight, queued):
        models = (await status(router)).get("models")
        return models and (models[0]["workers"][0]["in_flight"], models[0]["queued"]) == (
            in_flight,
            queued,
        )

    async def leader_of(routers):
        async def agreed():
            views = [(await status(router)).get("routers", []) for router in routers]
            leaders[:] = [each["pid"] for each in views[0] if each["leads"]]
            whole = len(views[0]) == len(routers) and all(view == views[0] for view in views)
            return whole and len(leaders) == 1

        leaders = []
        await eventually(agreed, wait_s=60)
        return next(router for router in routers if router.process.pid == leaders[0])

    async def ask(router, text, **options):
        async with engines.http.post(router.url + CHAT, json=chat(text, **options)) as reply:
            assert reply.status == 200
            return await reply.text()

    async def hold(router):
        """A stream that leaves no room in the cache for another long prompt."""
        request = chat(new_text(10_000), stream=True, max_tokens=6000, ignore_eos=True)
        reply = await engines.http.post(router.url + CHAT, json=request)
        await reply.content.readany()
        return reply

    async with run_routers(3, PRIVATE, engines.addresses) as team:
        routers, tap = list(team.routers), engines.worker.tap
        await leader_of(routers)
        for router in routers:
            await ask(router, "Hello")
        await prewarm(engines, routers[0].url, new_text(600))

        for blow in (signal.SIGSTOP, signal.SIGKILL):
            old = await leader_of(routers)
            one, other = rest = [router for router in routers if router is not old]
            stream, text = await hold(one), new_text(10_000)
            waiting = asyncio.create_task(ask(other, text))
            await eventually(lambda one=one: counts_are(one, 1, 1))
            await asyncio.sleep(0.5)  # For the lease to be copied.
            old.process.send_signal(blow)
            await leader_of(rest)
            await eventually(lambda one=one: counts_are(one, 1, 1))
            assert not stream.content.at_eof()
            stream.close()
            assert json.loads(await waiting)["choices"]
            assert sum(text.encode() in body for _, body in tap.requests) == 1
            assert len((await get(engines, one.url, "/admin/leases"))["leases"]) == 1
            if blow == signal.SIGSTOP:
                old.process.send_signal(signal.SIGCONT)
                await leader_of(routers)
                await ask(old, "Hello")
            await eventually(lambda one=one: counts_are(one, 0, 0))

        # A follower that dies has its jobs finished.
        leader = await leader_of(rest)
        (follower,) = (router for router in rest if router is not leader)
        stream = await hold(follower)
        waiting = asyncio.create_task(ask(follower, new_text(10_000)))
        await eventually(lambda: counts_are(leader, 1, 1))
        follower.process.kill()
        await cancel(waiting)
        await eventually(lambda: counts_are(leader, 0, 0))
        stream.close()
