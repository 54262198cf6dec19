"""However a request ends, the engine stops working on it and every count returns to zero."""

import asyncio
import json
from dataclasses import replace

import pytest
from aiohttp import web

from tests.support.builtin import MODEL, QUICK
from tests.support.fleet import CHAT, chat, new_text
from tests.support.watching import eventually
from warmroute.workers.tasks import cancel

ENDLESS = {"max_tokens": 200_000, "extra_body": {"ignore_eos": True}}
TOKEN = b'data: {"choices": [{"index": 0, "delta": {"content": "a"}}]}\n\n'


async def left(fleet, worker, clients=1):
    async def all_is_idle():
        counted = await fleet.metric("requests_total", status="499") == clients
        return counted and not await worker.engine_requests()

    await eventually(all_is_idle)
    await fleet.drained()


async def test_every_route_counts_until_its_client_leaves(fleet, worker):
    completion = {"model": MODEL, "prompt": "Hello"}
    requests = [
        body | ENDLESS | {"stream": stream} for body in (chat(), completion) for stream in (0, 1)
    ]
    tasks = [
        asyncio.create_task(fleet.serve(**r | {"stream": bool(r["stream"])})) for r in requests
    ]

    async def all_are_running():
        return await worker.engine_requests() == 4 and await fleet.metric("ttft_seconds_count") == 2

    await eventually(all_are_running)
    assert await fleet.metric("worker_in_flight") == 4
    for task in tasks:
        await cancel(task)
    await left(fleet, worker, clients=4)


@pytest.mark.parametrize("stream", [False, True])
async def test_a_client_leaves_during_prefill(fleet, stream):
    profile = replace(QUICK, prefill_token_s=0.002, batch_tokens=16)
    worker = await fleet.add_worker("w0", profile=profile)
    task = asyncio.create_task(fleet.serve(**chat(new_text(100_000), stream=stream)))
    await eventually(worker.engine_requests)
    assert fleet.in_flight() == 1
    # The engine has sent its headers by now, but they are no first token.
    assert await fleet.metric("ttft_seconds_count") == 0
    await cancel(task)
    await left(fleet, worker)


async def test_a_client_leaves_while_sending_its_body(fleet, worker):
    _, writer = await asyncio.open_connection(*fleet.url.removeprefix("http://").split(":"))
    body = json.dumps(chat())
    head = f"POST {CHAT} HTTP/1.1\r\nHost: router\r\nContent-Length: {len(body) + 1}\r\n\r\n"
    writer.write((head + body).encode())
    writer.close()
    await left(fleet, worker)
    assert not worker.tap.requests


async def test_a_client_leaves_while_its_prompt_is_read(fleet, worker, monkeypatch):
    reading = asyncio.Event()

    async def read_forever(*_):
        reading.set()
        await asyncio.Future()

    monkeypatch.setattr(fleet.pool.reader, "read", read_forever)
    task = asyncio.create_task(fleet.serve(**chat()))
    await reading.wait()
    await cancel(task)
    await left(fleet, worker)
    assert not worker.tap.requests


async def test_a_client_leaves_the_queue(fleet, worker, monkeypatch):
    with monkeypatch.context() as held:
        held.setattr(type(fleet.pool.dispatcher.scheduler), "poll", lambda *_: [])
        task = asyncio.create_task(fleet.serve(**chat("left")))
        await eventually(lambda: fleet.metric("queued_requests"))
        await cancel(task)
        await left(fleet, worker)
    await fleet.serve(**chat("stayed"))
    assert [b"stayed" in body for _, body in worker.tap.requests] == [True]


async def test_the_server_may_cancel_a_request_as_ray_serve_does(fleet, worker):
    body = json.dumps(chat(max_tokens=200_000, ignore_eos=True)).encode()
    inbox = asyncio.Queue()
    inbox.put_nowait({"type": "http.request", "body": body})
    scope = {"type": "http", "method": "POST", "path": CHAT, "headers": []}
    scope["server"] = ("127.0.0.1", 80)
    task = asyncio.create_task(fleet.router(scope, inbox.get, None))
    await eventually(worker.engine_requests)
    inbox.put_nowait({"type": "http.disconnect"})
    await cancel(task)
    assert task.cancelled()
    await left(fleet, worker)


async def test_a_stream_stays_counted_however_long_it_pauses(fleet, worker, monkeypatch):
    resume = asyncio.Event()

    async def pause(request):
        reply = web.StreamResponse()
        await reply.prepare(request)
        await reply.write(TOKEN)
        await resume.wait()
        await reply.write(b"data: [DONE]\n\n")
        return reply

    worker.tap.handlers[CHAT] = pause
    async with fleet.http.post(fleet.url + CHAT, json=chat(stream=True)) as reply:
        assert await reply.content.readany() == TOKEN
        # An hour of the router's ticks and of the scheduler's clock.
        later_s = asyncio.get_running_loop().time() + 3600
        monkeypatch.setattr("warmroute.router.dispatcher.monotonic", lambda: later_s)
        for _ in range(7200):
            fleet.pool.cut_stranded_calls()
        await fleet.serve(model=MODEL, prompt="Hello", max_tokens=1)
        assert fleet.in_flight() == 1
        resume.set()
        assert await reply.read() == b"data: [DONE]\n\n"
    await fleet.drained()


async def test_more_streams_than_a_default_connection_pool_holds(fleet, worker):
    async def one_token(request):
        reply = web.StreamResponse()
        await reply.prepare(request)
        await reply.write(TOKEN)
        await asyncio.Future()

    worker.tap.handlers[CHAT] = one_token
    posts = [fleet.http.post(fleet.url + CHAT, json=chat(stream=True)) for _ in range(120)]
    replies = await asyncio.gather(*posts)
    assert fleet.in_flight() == worker.tap.open_generations == 120
    for reply in replies:
        reply.close()
    await eventually(lambda: not worker.tap.open_generations)
    await fleet.drained()


async def test_a_worker_that_flaps_keeps_its_streams_and_its_count(fleet):
    worker = await fleet.add_worker("w0", attach=False)
    agent = await fleet.attach("w0", worker.tap.url)
    stream = await fleet.client.chat.completions.create(**chat(stream=True, **ENDLESS))
    for _ in range(3):
        await agent.aclose()
        await eventually(lambda: not fleet.view("w0").usable)
        agent = await fleet.attach("w0", worker.tap.url)
        assert fleet.in_flight() == 1
        assert (await anext(stream)).choices
    await stream.close()
    await left(fleet, worker)
