"""Workers that die, freeze, fail or are replaced."""

import asyncio

import openai
import pytest
from aiohttp import web

from tests.support.fleet import CHAT, chat, new_text
from tests.support.watching import eventually
from warmroute.protos.heartbeat_pb2 import Heartbeat
from warmroute.router.exchange import MAX_ATTEMPTS
from warmroute.workers.heartbeats import Heartbeats

TOKEN = b'data: {"choices": [{"index": 0, "delta": {"content": "a"}}]}\n\n'


def sends(data, then_hangs=True):
    async def handle(request):
        reply = web.StreamResponse()
        await reply.prepare(request)
        await reply.write(data)
        if then_hangs:
            await asyncio.Future()
        return reply

    return handle


async def fails(request):
    return web.json_response({"error": {"message": "The engine is dead."}}, status=500)


async def first_try_goes_to(fleet, handler, request):
    """Starts `request` on two workers. Returns the one that got it, once the other is mended."""
    workers = [await fleet.add_worker(name) for name in ("w0", "w1")]
    chosen = asyncio.Future()

    def only_once(worker):
        async def handle(request):
            for each in workers:
                del each.tap.handlers[CHAT]
            chosen.set_result(worker)
            return await handler(request)

        return handle

    for worker in workers:
        worker.tap.handlers[CHAT] = only_once(worker)
    task = asyncio.create_task(fleet.serve(**request))
    return await chosen, task


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize("fault", ["dies", "freezes"])
async def test_a_request_that_has_sent_nothing_is_retried(quick_ticks, fleet, fault, stream):
    begun = b": keep-alive\n\n" + TOKEN[:20] if stream else b'{"id":'
    first, task = await first_try_goes_to(fleet, sends(begun), chat(stream=stream))
    if fault == "dies":
        await first.tap.kill()
    else:
        first.tap.handlers["/health"] = fails
    assert (await task).worker != first.name
    assert await fleet.metric("worker_failures_total", worker=first.name) == 1
    await eventually(lambda: not first.tap.open_generations)
    await fleet.drained()


@pytest.mark.parametrize(
    "handler",
    [fails, sends(b'data: {"error": {"message": "Dead.", "code": 500}}\n\n'), sends(b"", False)],
    ids=["status", "event", "empty"],
)
async def test_an_engines_fault_is_retried(fleet, handler):
    first, task = await first_try_goes_to(fleet, handler, chat(stream=True))
    assert (await task).worker != first.name
    await fleet.drained()


async def test_a_request_that_fails_everywhere_is_not_offered_to_the_whole_fleet(fleet):
    workers = [await fleet.add_worker(f"w{n}") for n in range(MAX_ATTEMPTS + 1)]
    for worker in workers:
        worker.tap.handlers[CHAT] = fails
    with pytest.raises(openai.InternalServerError, match="The engine is dead"):
        await fleet.serve(**chat())
    assert sorted(len(worker.tap.requests) for worker in workers) == [0] + [1] * MAX_ATTEMPTS
    await fleet.drained()


async def test_the_last_workers_death_is_an_error_to_retry(fleet, worker):
    worker.tap.handlers[CHAT] = sends(b"")
    task = asyncio.create_task(fleet.serve(**chat(stream=True)))
    await eventually(lambda: worker.tap.requests)
    await worker.tap.kill()
    with pytest.raises(openai.InternalServerError) as raised:
        await task
    assert (raised.value.status_code, raised.value.code) == (502, "worker_lost")
    await eventually(lambda: not fleet.view("w0").usable)
    with pytest.raises(openai.InternalServerError) as raised:
        await fleet.serve(**chat())
    assert raised.value.status_code == 503
    assert int(raised.value.response.headers["Retry-After"]) >= 1


@pytest.mark.parametrize("fault", ["dies", "freezes", "ends early"])
async def test_a_broken_stream_ends_with_an_error_event(quick_ticks, fleet, worker, fault):
    worker.tap.handlers[CHAT] = sends(TOKEN + TOKEN[:20], then_hangs=fault != "ends early")
    stream = await fleet.client.chat.completions.create(**chat(stream=True))
    assert (await anext(stream)).choices[0].delta.content == "a"
    if fault == "dies":
        await worker.tap.kill()
    elif fault == "freezes":
        worker.tap.handlers["/health"] = fails
    with pytest.raises(openai.APIError, match="w0 stopped answering"):
        await anext(stream)
    await fleet.drained()
    assert await fleet.metric("requests_total", status="502") == 1


async def test_a_stream_outlives_its_workers_agent(quick_ticks, fleet):
    worker = await fleet.add_worker("w0", attach=False)
    agent = await fleet.attach("w0", worker.tap.url)
    request = chat(stream=True, max_tokens=1000, extra_body={"ignore_eos": True})
    stream = await fleet.client.chat.completions.create(**request)
    await agent.aclose()
    assert [chunk async for chunk in stream][-1].choices[0].finish_reason == "length"
    await eventually(lambda: not fleet.view("w0").usable)


@pytest.mark.parametrize("fault", ["silence", "gap"])
async def test_heartbeats_are_asked_for_again(quick_ticks, fleet, monkeypatch, fault):
    watch, snapshots, broken, mended = Heartbeats.Watch, [], asyncio.Event(), asyncio.Event()

    async def faulty_watch(self, request, context):
        is_first = not snapshots
        if not is_first:
            await mended.wait()
        async for heartbeat in watch(self, request, context):
            if heartbeat.snapshot:
                snapshots.append(heartbeat)
            if not (is_first and broken.is_set()):
                yield heartbeat
            elif fault == "gap":
                yield Heartbeat(
                    epoch=heartbeat.epoch, sequence=heartbeat.sequence + 1, serving=True
                )

    monkeypatch.setattr(Heartbeats, "Watch", faulty_watch)
    await fleet.add_worker("w0")
    broken.set()
    await eventually(lambda: not fleet.view("w0").usable)
    mended.set()
    await eventually(lambda: fleet.view("w0").usable)
    assert len(snapshots) > 1


async def test_of_two_agents_with_one_name_the_newer_counts_while_it_lives(fleet):
    old = await fleet.add_worker("w0")
    new = await fleet.add_worker("w0", attach=False)
    new_agent = await fleet.attach("w0", new.tap.url)
    await fleet.serve(**chat(new_text()))
    assert (len(old.tap.requests), len(new.tap.requests)) == (0, 1)
    await new_agent.aclose()
    await eventually(lambda: fleet.view("w0").usable and fleet.view("w0").info.url == old.tap.url)
    await fleet.serve(**chat(new_text()))
    assert (len(old.tap.requests), len(new.tap.requests)) == (1, 1)


async def test_the_end_of_a_replaced_agent_does_not_lose_its_successor(fleet):
    await fleet.add_worker("w0")
    old_addresses = set(fleet.addresses)
    new = await fleet.add_worker("w0")
    fleet.router.set_agents(fleet.addresses - old_addresses)
    for _ in range(5):
        await fleet.serve(**chat())
    assert len(new.tap.requests) == 5
