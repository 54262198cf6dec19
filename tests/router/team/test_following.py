"""A follower serves as the leader does, by the leader's scheduler."""

import asyncio
import gc
import json
from dataclasses import replace

import openai
import pytest

from tests.support.builtin import QUICK
from tests.support.fleet import CHAT, chat, new_text, run_fleet
from tests.support.watching import eventually
from warmroute.router.core.job import QueueLimits
from warmroute.router.team import TeamSettings
from warmroute.router.team.wire import Wire
from warmroute.router.tenants import TenantSettings, TenantsSettings
from warmroute.workers.tasks import cancel

SLOW = replace(QUICK, prefill_token_s=2e-4, batch_tokens=256)


def marked(text):
    part = {"type": "text", "text": text, "cache_control": {"type": "ephemeral"}}
    return chat([part]) | {"max_tokens": 1}


async def leases(fleet):
    return json.loads((await fleet.get("/admin/leases"))[1])["leases"]


@pytest.mark.parametrize("stream", [False, True])
async def test_a_prefix_written_through_one_router_is_hit_through_another(leader, follower, stream):
    for name in ("w0", "w1", "w2"):
        await leader.add_worker(name)
    for first, second in [(leader, follower), (follower, leader)]:
        request = chat(new_text(2000), stream=stream)
        cold, warm = await first.serve(**request), await second.serve(**request)
        assert warm.worker == cold.worker
        assert warm.predicted_tokens == warm.cached_tokens > 2000
    assert (leader.pool.dispatcher.placed, follower.pool.dispatcher.placed) == (4, 0)
    await leader.drained()
    await follower.drained()


async def test_a_follow_up_turn_sends_only_its_new_digests(leader, follower, monkeypatch):
    await leader.add_worker("w0")
    sizes, received = [], Wire.data_received
    monkeypatch.setattr(Wire, "data_received", lambda w, d: sizes.append(len(d)) or received(w, d))
    request = chat(new_text(60_000))
    await follower.serve(**request)
    assert sum(sizes) > 30_000
    request["messages"] += [{"role": "assistant", "content": "a"}, {"role": "user", "content": "b"}]
    sizes.clear()
    served = await follower.serve(**request)
    assert served.predicted_tokens == served.cached_tokens > 60_000
    assert max(sizes) < 2000


async def test_a_followers_long_prompt_is_recalled_for_the_leaders_short_one(leader, follower):
    await leader.add_worker("w0", profile=SLOW)
    for words in (500, 1000, 1500):
        await follower.serve(**chat(new_text(words), stream=True))
    held = leader.view("w0").resident_blocks
    long = asyncio.create_task(follower.serve(**chat(new_text(20_000), stream=True)))
    await leader.holds(held + 64)
    await leader.serve(**chat(new_text(20), stream=True))
    assert not long.done()
    assert (await long).cached_tokens < 32
    assert await leader.metric("recalls_total", router=follower.router.peer_address) >= 1
    await leader.drained()


async def test_a_recall_that_crosses_a_first_token_is_taken_back(leader, follower):
    await leader.add_worker("w0", profile=replace(QUICK, step_s=0.02))
    scheduler, view = leader.pool.dispatcher.scheduler, leader.view("w0")
    report = follower.pool.dispatcher.first_token

    def crossing(job):
        scheduler._recall(next(iter(view.running)), view, view.free_at_s)
        leader.pool.dispatcher.poll()
        report(job)

    follower.pool.dispatcher.first_token = crossing
    request = chat(stream=True, max_tokens=30, extra_body={"ignore_eos": True})
    chunks = await follower.client.chat.completions.create(**request)
    await eventually(lambda: any(ticket.adopted for ticket in view.running))
    assert (view.in_flight, scheduler.queued) == (1, 0)
    assert [chunk async for chunk in chunks][-1].choices[0].finish_reason == "length"
    assert await leader.metric("recalls_total") == 0
    await leader.drained()


async def test_the_queue_is_one_and_its_refusals_reach_a_follower(patient):
    async with run_fleet(team=TeamSettings(), queue=QueueLimits(max_bytes=30_000)) as leader:
        follower = await leader.add_router()
        await leader.add_worker("w0", profile=replace(QUICK, prefill_token_s=0.01))
        scheduler, waiting = leader.pool.dispatcher.scheduler, []
        while not scheduler.queued:
            request = chat(new_text(4000), stream=True)
            waiting.append(asyncio.create_task(follower.serve(**request)))
            await eventually(lambda: scheduler.queued + leader.in_flight() == len(waiting))
        with pytest.raises(openai.RateLimitError, match="queue is full"):
            await follower.serve(**chat(new_text(5000), stream=True))
        for task in waiting:
            await cancel(task)
        await leader.drained()


async def test_a_drain_through_a_follower_moves_a_lease_whose_prompt_it_holds(leader, follower):
    for name in ("w0", "w1"):
        await leader.add_worker(name)
    request = marked(new_text(1000))
    first = await follower.serve(**request)
    (lease,) = await leases(follower)
    assert lease["worker"] == first.worker
    async with follower.http.post(f"{follower.url}/admin/workers/{first.worker}/drain") as reply:
        assert reply.status == 200
    await eventually(lambda: leader.view(first.worker).drained)
    second = await follower.serve(**request)
    assert second.worker != first.worker and second.cached_tokens > 900
    async with follower.http.delete(f"{follower.url}/admin/leases/{lease['id']}") as reply:
        assert reply.status == 200
    assert not await leases(leader)


async def test_a_follower_lets_go_of_prompts_that_the_leader_has_dropped(leader, follower):
    await leader.add_worker("w0", cache_tokens=4096)
    for _ in range(20):
        await follower.serve(**chat(new_text(1000)))
    lent = follower.router.member.duties.following.lent

    async def few():
        gc.collect()
        await asyncio.sleep(0.3)
        return len(lent) <= 6

    await eventually(few)


async def test_a_leaving_worker_is_let_go_by_all_once_the_leader_has_drained_it(leader, follower):
    await leader.add_worker("w0", profile=replace(QUICK, step_s=0.02))
    leaving = set(leader.addresses)
    chunks = await follower.client.chat.completions.create(
        **chat(stream=True, max_tokens=100_000, extra_body={"ignore_eos": True})
    )
    await leader.add_worker("w1")
    await eventually(lambda: leaving <= set(follower.router.fleet.leaders_agents))
    for router in leader.routers:
        router.set_agents(leader.addresses - leaving)
    await eventually(lambda: leader.view("w0").handed_over)
    assert all(leaving <= set(router.fleet.agents) for router in leader.routers)
    await chunks.close()
    await eventually(lambda: all(leaving.isdisjoint(r.fleet.agents) for r in leader.routers))


async def test_a_follower_serves_on_a_worker_that_only_the_leader_has_heard_from(leader, follower):
    await leader.add_worker("w0")
    leader.routers.remove(follower.router)
    await leader.add_worker("w1")
    leader.routers.append(follower.router)
    leader.pool.dispatcher.drain(["w0"])
    assert (await follower.serve(**chat())).worker == "w1"


async def test_status_and_metrics_are_whole_through_any_router(leader, follower):
    await leader.add_worker("w0")
    for through in (leader, follower, follower):
        await through.serve(**chat(stream=True))
    await leader.drained()
    for through in (leader, follower):
        routers = json.loads((await through.get("/status"))[1])["routers"]
        assert [each["address"] for each in routers if each["leads"]] == [
            leader.router.peer_address
        ]
        assert await through.metric("requests_total", status="200") == 3
        assert await through.metric("ttft_seconds_count") == 3
        assert await through.metric("worker_usable") == 1
        assert await through.metric("routers") == 2
    follower.view("w0").info.url = "http://as.the.follower.has.it"
    assert "follower.has.it" not in (await follower.get("/status"))[1]
    assert "follower.has.it" in (await follower.get("/status?own=1"))[1]


async def test_limits_and_the_admin_key_hold_across_routers_and_restarts(patient):
    tenants = TenantsSettings([TenantSettings("a", ["key"], requests_per_minute=4)], admin_key="x")
    async with run_fleet(team=TeamSettings(), tenants=tenants) as leader:
        follower = await leader.add_router()
        await leader.add_worker("w0")

        async def status(through):
            headers = {"x-api-key": "key"}
            async with through.http.post(through.url + CHAT, json=chat(), headers=headers) as reply:
                return reply.status

        assert [await status(through) for through in (leader, follower) * 3] == [200] * 4 + [
            429
        ] * 2
        assert await status(await leader.add_router()) == 429
        assert (await follower.get("/status"))[0] == 401
        async with follower.http.get(f"{follower.url}/status", headers={"x-api-key": "x"}) as reply:
            assert reply.status == 200


async def test_a_new_router_answers_its_very_first_request_from_full_residency(leader):
    for name in ("w0", "w1", "w2"):
        await leader.add_worker(name)
    request = chat(new_text(2000))
    cold = await leader.serve(**request)
    await leader.holds(2000 // 16)
    warm = await (await leader.add_router(meet=False)).serve(**request)
    assert (warm.worker, warm.predicted_tokens) == (cold.worker, warm.cached_tokens)
