"""Errands, drains and slower tiers, on a router with sim engines."""

import asyncio
import json

import pytest
from aiohttp import web

from tests.support.builtin import MODEL
from tests.support.fleet import CHAT, chat, new_text, run_fleet
from tests.support.scripted_engine import digests, removed, scripted_engine, stored
from tests.support.watching import eventually
from warmroute.protos.heartbeat_pb2 import CPU, DISK
from warmroute.router.core.job import Job, Upkeep
from warmroute.router.prompt import Content
from warmroute.workers.agent import run_agents

COMPLETIONS = "/v1/completions"
TICKET = {"do_remote_prefill": True, "remote_block_ids": [[1, 2]]}


async def two_workers(fleet, request, copy=False):
    """The worker that has served `request`, the other one, and how it was served."""
    workers = {name: await fleet.add_worker(name, attach=False) for name in ("w0", "w1")}
    for name, worker in workers.items():
        if copy:
            nixl = '\nvllm:nixl_num_failed_transfers_total{engine="0"} 0.0\n'
            worker.tap.edits["/metrics"] = lambda page, nixl=nixl: page + nixl
        await fleet.attach(name, worker.tap.url)
    served = await fleet.serve(**request)
    await fleet.holds(served.prompt_tokens // 16)
    return workers.pop(served.worker), *workers.values(), served


async def drain(fleet, name, method="POST"):
    async with fleet.http.request(method, f"{fleet.url}/admin/workers/{name}/drain") as reply:
        return reply.status, await reply.json()


async def drain_fully(fleet, name):
    assert await drain(fleet, name) == (200, {"workers": [name]})
    await eventually(lambda: fleet.view(name).drained)


async def test_an_errand_repeats_a_salted_prefix_and_is_no_users_request(fleet):
    request = chat(new_text(), extra_body={"cache_salt": "mine"})
    holder, heir, first = await two_workers(fleet, request)
    await drain_fully(fleet, holder.name)
    body = heir.tap.last_body
    assert (body["model"], body["max_tokens"]) == (MODEL, 1)
    assert body["cache_salt"] == holder.tap.last_body["cache_salt"]
    assert await fleet.metric("errands_total", reason="drain", outcome="computed") == 1
    assert await fleet.metric("errand_tokens_total") == len(body["prompt"])
    assert await fleet.metric("prompt_tokens_total") == first.prompt_tokens
    assert await fleet.metric("requests_total") == 1
    second = await fleet.serve(**request)
    assert (second.worker, second.cached_tokens) == (heir.name, len(body["prompt"]) - 1)


@pytest.mark.parametrize("status", [400, 500])
async def test_a_failed_errand_is_counted_and_does_not_hold_up_a_drain(fleet, status, caplog):
    holder, heir, _ = await two_workers(fleet, chat(new_text()))

    async def refuse(request):
        return web.json_response({"error": {"message": "quoted prompt"}}, status=status)

    heir.tap.handlers[COMPLETIONS] = refuse
    await drain_fully(fleet, holder.name)
    await fleet.drained()
    assert await fleet.metric("errands_total", outcome="failed") == len(heir.tap.requests) == 1
    assert "quoted prompt" not in caplog.text


@pytest.mark.parametrize("fault", [None, "no ticket", "source fails", "receiver fails", "stuck"])
async def test_a_copy_that_fails_is_computed(fleet, fault, monkeypatch):
    request = chat(new_text())
    holder, heir, _ = await two_workers(fleet, request, copy=True)

    async def offer(_):
        ticket = None if fault == "no ticket" else TICKET
        status = 500 if fault == "source fails" else 200
        return web.json_response({"kv_transfer_params": ticket}, status=status)

    async def fail_once(_):
        del heir.tap.handlers[COMPLETIONS]
        if fault == "stuck":
            await asyncio.Future()
        return web.Response(status=500)

    holder.tap.handlers[COMPLETIONS] = offer
    if fault == "stuck":
        monkeypatch.setattr("warmroute.router.errands._MAX_COPY_S", 1)
    if fault in ("receiver fails", "stuck"):
        heir.tap.handlers[COMPLETIONS] = fail_once
    await drain_fully(fleet, holder.name)
    assert holder.tap.last_body["kv_transfer_params"] == {"do_remote_decode": True}
    assert heir.tap.last_body.get("kv_transfer_params") == (None if fault else TICKET)
    assert await fleet.metric("errands_total", outcome="computed" if fault else "copied") == 1
    assert (await fleet.serve(**request)).cached_tokens >= 192


async def test_with_upkeep_off_a_drain_hands_nothing_over():
    async with run_fleet(upkeep=Upkeep(enabled=False)) as fleet:
        holder, heir, _ = await two_workers(fleet, chat(new_text()))
        await drain_fully(fleet, holder.name)
        assert not heir.tap.requests


async def test_a_drain_is_refused_for_a_stranger_and_for_the_last_worker(fleet):
    holder, heir, _ = await two_workers(fleet, chat())
    assert (await drain(fleet, "w2"))[0] == 404
    await drain_fully(fleet, holder.name)
    assert (await drain(fleet, heir.name))[0] == 409
    assert await fleet.metric("worker_draining") == 1
    await drain(fleet, holder.name, "DELETE")
    await drain_fully(fleet, heir.name)
    assert (await fleet.serve(**chat())).worker == holder.name


async def test_the_last_worker_with_an_adapter_is_not_drained(fleet):
    def with_adapter(page):
        return json.dumps({"data": [*json.loads(page)["data"], {"id": "sql", "parent": MODEL}]})

    await fleet.add_worker("w0")
    worker = await fleet.add_worker("w1", attach=False)
    worker.tap.edits["/v1/models"] = with_adapter
    await fleet.attach("w1", worker.tap.url)
    status, reply = await drain(fleet, "w1")
    assert status == 409 and "serve sql" in reply["error"]["message"]


async def test_a_dropped_agent_is_released_after_its_requests_and_before_its_successor(fleet):
    old = await fleet.add_worker("w0", attach=False)
    new = await fleet.add_worker("w0", attach=False)
    may_answer = asyncio.Event()

    async def slow(request):
        await may_answer.wait()
        return web.json_response({"choices": []})

    old.tap.handlers[CHAT] = slow
    async with (
        run_agents("w0", old.tap.url) as (leaving,),
        run_agents("w0", new.tap.url) as (heir,),
    ):
        fleet.router.set_agents([leaving.address])
        await eventually(lambda: fleet.router.fleet.ready, wait_s=120)
        asking = asyncio.ensure_future(fleet.http.post(fleet.url + CHAT, json=chat()))
        await eventually(lambda: old.tap.requests)
        fleet.router.set_agents([heir.address])
        released = asyncio.create_task(leaving.released())
        await eventually(lambda: fleet.view("w0").handed_over)
        assert not (await asyncio.wait([released], timeout=1))[0]
        assert fleet.view("w0").info.url == old.tap.url
        may_answer.set()
        async with await asking as reply:
            assert reply.status == 200
        await released
        await eventually(lambda: fleet.router.fleet.ready)
        await fleet.serve(**chat())
        assert len(new.tap.requests) == 1


async def test_blocks_in_slower_tiers_count_as_hits_that_take_longer(fleet):
    async with scripted_engine() as engine, run_agents("w0", engine.url) as (agent,):
        fleet.router.set_agents([agent.address])
        await eventually(lambda: fleet.router.fleet.pools)
        view, blocks = fleet.view("w0"), digests(1, 2, 3)
        job = Job(prompt_tokens=13, digests={4: blocks}, home_key=0)
        cold = view.quote(job, 0)
        engine.publish(stored(1, 2, 3), stored(1, 2, medium="CPU"), stored(3, medium="STORAGE"))
        await eventually(lambda: view.match(blocks) == 3)
        warm = view.quote(job, 3)
        engine.publish(removed(1, 2, 3))
        await eventually(lambda: not view.match(blocks))
        tiers = view.residency.tiers
        assert (tiers[CPU], tiers[DISK]) == ({*blocks[:2]}, {blocks[2]})
        offloaded = view.quote(job, 0)
        assert (cold[0], offloaded[0], warm[0]) == (0, 12, 12)
        assert warm[1] < offloaded[1] < cold[1]


async def test_a_request_that_counts_on_an_errand_does_not_overtake_it(fleet, monkeypatch):
    request = chat(new_text(2000))
    holder, heir, _ = await two_workers(fleet, request)
    tokenized, tokens = asyncio.Event(), Content.tokens

    async def slowly(self):
        await tokenized.wait()
        return await tokens(self)

    monkeypatch.setattr(Content, "tokens", slowly)
    fleet.pool.dispatcher.drain([holder.name])
    await eventually(fleet.in_flight)
    fleet.view(holder.name).suspect_until_s = float("inf")
    serving = asyncio.create_task(fleet.serve(**request))
    await eventually(lambda: fleet.pool.dispatcher.placed == 2)
    await fleet.serve(model=MODEL, prompt="Unrelated", max_tokens=1)
    assert not serving.done()
    tokenized.set()
    served = await serving
    assert served.worker == heir.name
    assert served.cached_tokens == served.predicted_tokens >= 2000
    await fleet.drained()
