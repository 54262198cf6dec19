"""Requests that another region serves."""

import asyncio
import json
import time
from contextlib import AsyncExitStack

import openai
import pytest
from aiohttp import web

from tests.support.builtin import MODEL
from tests.support.fleet import CHAT, chat, new_text
from tests.support.regions import tenant
from tests.support.watching import eventually
from warmroute.workers.engine.profile import Profile

ANY = [tenant("any")]
# Prefill is slow enough that a trip is worth it however busy this machine is.
SLOW = Profile(step_s=1e-3, decode_context_s=0, prefill_token_s=1e-4, attention_s=0)


async def post(fleet, body, key="any", path=CHAT):
    async with fleet.http.post(fleet.url + path, json=body, headers={"x-api-key": key}) as reply:
        return reply.status, reply.headers, await reply.text()


async def usage(fleet):
    return await fleet.router.store.usage_totals(0, 1e12)


@pytest.fixture
async def pair(world):
    """Only eu has a worker."""
    us, eu = await world.add("us", ANY), await world.add("eu", ANY)
    worker = await eu.add_worker("w0")
    await world.joined()
    return us, eu, worker


async def test_a_model_that_only_another_region_serves(pair):
    us, eu, worker = pair
    assert [model.id async for model in us.client.models.list()] == [MODEL]
    text = new_text(600)
    first, second = await us.serve(**chat(text)), await us.serve(**chat(text, stream=True))
    assert (first.worker, first.cached_tokens) == ("w0", 0)
    assert second.cached_tokens == second.predicted_tokens > 550
    assert (await eu.serve(**chat(text))).cached_tokens == second.cached_tokens
    assert [tally.requests for tally in (await usage(us)).values()] == [2]
    assert [tally.requests for tally in (await usage(eu)).values()] == [1]
    assert await us.metric("region_forwards_total", region="eu", outcome="served") == 2
    assert await eu.metric("region_received_total", region="us") == 2
    seen = {each["name"]: each for each in json.loads((await us.get("/status"))[1])["regions"]}
    assert seen["eu"]["connected"] and seen["eu"]["round_trip_s"] and seen["eu"]["summary_bytes"]
    assert not seen["asia"]["connected"] and seen["asia"]["problem"]

    await worker.engine.aclose()
    await eventually(lambda: not any(eu.pool.usable()))
    assert (await post(us, chat()))[0] in (502, 503)


async def test_markers_and_reasons_come_back_in_the_entrys_dialect(pair):
    us, eu, _ = pair
    system = [{"type": "text", "text": new_text(700), "cache_control": {"type": "ephemeral"}}]
    asked = chat() | {"system": system}
    raw = await us.anthropic.messages.with_raw_response.create(**asked)
    assert raw.headers["x-warmroute-region"] == "eu"
    assert raw.headers["x-warmroute-markers"] == "granted"
    assert raw.headers["x-warmroute-cache"].startswith("first_sight")
    written = json.loads(raw.http_response.text)["usage"]["cache_creation_input_tokens"]
    assert written > 650
    async with us.anthropic.messages.stream(**asked) as stream:
        assert (await stream.get_final_message()).usage.cache_read_input_tokens >= written
    assert len(list(eu.pool.dispatcher.scheduler.leases)) == 1


async def test_a_clients_mistake_is_not_retried_and_a_large_body_passes(pair):
    us, _, worker = pair

    async def refuse(request):
        return web.json_response({"error": {"message": "Bad `seed`", "param": "seed"}}, status=400)

    padded = chat(unknown_field="x" * ((32 << 20) - 1000))
    worker.tap.handlers[CHAT] = refuse
    status, _, text = await post(us, padded)
    assert (status, json.loads(text)["error"]["param"]) == (400, "seed")
    assert len(worker.tap.requests) == 1
    assert worker.tap.last_body["unknown_field"] == padded["unknown_field"]


async def test_a_client_that_leaves_aborts_the_remote_work(world, pair):
    us, eu, worker = pair
    stream = await us.client.chat.completions.create(**chat(max_tokens=7000, stream=True))
    await anext(stream)
    await stream.close()
    await eventually(lambda: not worker.tap.open_generations)
    await eu.drained()
    assert await eu.metric("output_tokens_total") == 0
    assert world.peer("us", "eu").line.trips == 0


async def test_a_slow_client_holds_the_remote_engine_back(pair):
    us, _, worker = pair
    event = b'data: {"choices":[{"index":0,"delta":{"content":"%s"}}]}\n\n' % (b"x" * 60_000)
    written = []

    async def flood(request):
        response = web.StreamResponse()
        await response.prepare(request)
        while len(written) < 4000:
            await response.write(event)
            written.append(time.monotonic())
        return response

    worker.tap.handlers[CHAT] = flood
    headers = {"x-api-key": "any"}
    async with us.http.post(us.url + CHAT, json=chat(stream=True), headers=headers):
        await eventually(lambda: time.monotonic() - written[-1] > 1)
        assert len(written) < 2000


async def test_rate_limits_count_once_at_the_entry(world):
    tenants = [tenant("any", requests_per_minute=2, tokens_per_minute=1000)]
    us, eu = await world.add("us", tenants), await world.add("eu", tenants)
    await eu.add_worker("w0")
    await world.joined()
    await us.serve(**chat(new_text(1500)))
    with pytest.raises(openai.RateLimitError):
        await us.serve(**chat())
    await eu.serve(**chat())


async def test_a_conversation_stays_with_its_cache_unless_its_tenant_may_not_go_there(world):
    tenants = [*ANY, tenant("atlantic", "us", "eu")]
    us, eu, asia = [await world.add(name, tenants) for name in ("us", "eu", "asia")]
    workers = {fleet: await fleet.add_worker("w0", profile=SLOW) for fleet in (us, asia)}
    await world.joined()
    body = chat(new_text(6000))
    assert (await post(us, body))[1]["x-warmroute-region"] == "us"
    await eventually(lambda: asia.pool.dispatcher.scheduler.regions["us"].landmarks)

    async def served_in_us():
        # A stall of this machine can make a summary stale or a round trip long, so it may take two.
        body = chat(new_text(6000))
        await post(us, body)
        await asyncio.sleep(0.3)
        body["messages"] += [{"role": "assistant", "content": "Yes"}, chat("Why?")["messages"][0]]
        _, headers, text = await post(asia, body)
        cached = json.loads(text)["usage"]["prompt_tokens_details"]["cached_tokens"]
        return headers["x-warmroute-region"] == "us" and cached > 5900

    await eventually(served_in_us)

    status, _, text = await post(asia, chat(), "atlantic")
    assert status == 403 and "eu, us" in text
    assert (await post(eu, chat(), "atlantic"))[1]["x-warmroute-region"] == "us"
    before = len(workers[asia].tap.requests)
    await workers[us].tap.kill()
    for fleet in (us, eu):
        assert (await post(fleet, chat(), "atlantic"))[0] in (502, 503)
    assert len(workers[asia].tap.requests) == before
    for fleet in (us, eu):
        assert (await post(fleet, chat()))[1]["x-warmroute-region"] == "asia"


async def test_a_stream_goes_on_in_a_third_region_when_its_own_is_cut_off(world):
    us, eu, asia = [await world.add(name, ANY) for name in ("us", "eu", "asia")]
    workers = [await fleet.add_worker("w0") for fleet in (us, eu, asia)]
    await workers[0].tap.kill()
    await world.joined()
    asked = chat(max_tokens=600, ignore_eos=True, temperature=0, stream=True)
    raw = await us.client.chat.completions.with_raw_response.create(
        **{k: v for k, v in asked.items() if k != "ignore_eos"},
        stream_options={"include_usage": True},
        extra_body={"ignore_eos": True},
    )
    first = raw.headers["x-warmroute-region"]
    world.cut(first)
    chunks = [chunk async for chunk in raw.parse()]
    assert chunks[-1].usage.completion_tokens == 600
    assert world.peer("us", first).counts["failed"] == 1
    assert "no answer" in world.peer("us", first).problem
    assert (await post(us, chat()))[1]["x-warmroute-region"] != first

    world.heal()
    await world.joined()
    assert world.peer("us", first).problem is None


async def test_a_router_that_stops_finishes_what_it_was_sent(world):
    us = await world.add("us", ANY)
    async with AsyncExitStack() as stack:
        eu = world.fleets["eu"] = await stack.enter_async_context(world.region("eu", ANY))
        await eu.add_worker("w0")
        await world.joined()
        stream = await us.client.chat.completions.create(
            **chat(max_tokens=1000, stream=True), extra_body={"ignore_eos": True}
        )
        closing = asyncio.create_task(eu.router.gateway.regions.close())
        assert [chunk async for chunk in stream][-1].choices[0].finish_reason == "length"
        await closing
    assert world.peer("us", "eu").counts["failed"] == 0
