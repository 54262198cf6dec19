"""Engines that answer their agents, but not their requests."""

import asyncio

import pytest
from aiohttp import web

from tests.router.test_faults import TOKEN, fails
from tests.router.test_resume import heard
from tests.support.fleet import CHAT, chat, new_text
from tests.support.watching import eventually
from warmroute.router.core.health import Health
from warmroute.workers.engine.sim import SimExecutor


@pytest.fixture(autouse=True)
def quick_checkups(monkeypatch, quick_ticks):
    monkeypatch.setattr("warmroute.router.checkups.REVIEW_S", 0.05)
    monkeypatch.setattr("warmroute.router.core.health.QUIET_S", 0.5)
    monkeypatch.setattr("warmroute.router.core.health._FIRST_QUIET_S", 0.5)
    monkeypatch.setattr("warmroute.router.core.health.FIRST_REST_S", 0.2)


async def test_a_stream_leaves_a_stuck_core_which_comes_back_once_it_moves(fleet, monkeypatch):
    for name in ("w0", "w1"):
        await fleet.add_worker(name)
    unbroken = await heard(fleet, **chat(max_tokens=40))
    run, stuck, freed = SimExecutor.run, [], asyncio.Event()

    async def sticks(self, step):
        if not stuck and any(each.output_tokens == 20 for each in step.decodes):
            stuck.append(self)
            await freed.wait()
        return await run(self, step)

    monkeypatch.setattr(SimExecutor, "run", sticks)
    assert await heard(fleet, **chat(max_tokens=40)) == unbroken
    (ejected,) = [view for view in fleet.pool.workers.values() if view.ejected]
    assert ejected.usable
    for _ in range(4):
        assert (await fleet.serve(**chat(new_text()))).worker != ejected.info.name
    freed.set()
    await eventually(lambda: not ejected.ejected)
    await fleet.drained()


async def test_an_engine_that_fails_every_request_stops_getting_them(fleet):
    bad, _ = [await fleet.add_worker(name) for name in ("bad", "good")]
    bad.tap.handlers = {CHAT: fails, "/v1/completions": fails}
    async with asyncio.timeout(30):
        while not fleet.view("bad").ejected:
            assert (await fleet.serve(**chat(new_text()))).worker == "good"
    failures = await fleet.metric("worker_failures_total")
    await asyncio.gather(*(fleet.serve(**chat(new_text())) for _ in range(10)))
    assert await fleet.metric("worker_failures_total") == failures
    bad.tap.handlers = {}
    await eventually(lambda: not fleet.view("bad").ejected)


async def test_only_streams_that_can_go_on_elsewhere_leave_a_slow_worker(fleet, monkeypatch):
    slow = await fleet.add_worker("slow")

    async def trickles(request):
        reply = web.StreamResponse()
        await reply.prepare(request)
        while True:
            await reply.write(TOKEN)
            await asyncio.sleep(0.01)

    slow.tap.handlers[CHAT] = trickles
    monkeypatch.setattr("warmroute.router.pool._GRACE_TICKS", 1000)
    plain, other = [
        await fleet.client.chat.completions.create(**chat(max_tokens=600, stream=True), **options)
        for options in ({}, {"logprobs": True})
    ]
    await fleet.add_worker("quick")
    monkeypatch.setattr(Health, "ejected", {"slow": "slow"})
    assert [chunk async for chunk in plain][-1].choices[0].finish_reason == "length"
    await eventually(lambda: slow.tap.open_generations == 1)
    assert await fleet.metric("worker_failures_total") == 1
    await other.close()
