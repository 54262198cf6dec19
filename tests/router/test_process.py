"""The router's process stays small and responsive, whatever its clients send."""

import asyncio
import gc
import threading
import tracemalloc

import anthropic
import pytest
from aiohttp import web

from tests.support.fleet import CHAT, chat, new_text, run_fleet
from tests.support.watching import eventually
from warmroute.router.core import returns
from warmroute.router.diagnosis import journal
from warmroute.router.prompt import local
from warmroute.router.prompt.digester import nothing_digested
from warmroute.router.prompt.encoder import Encoder


@pytest.fixture
def small_bounds(monkeypatch):
    monkeypatch.setattr(local, "CONVERSATION_BYTES", 100_000)
    monkeypatch.setattr(local, "DIGEST_BYTES", 50_000)
    monkeypatch.setattr(returns, "_CONVERSATIONS", 50)
    monkeypatch.setattr(returns, "_WATCHED", 20)
    monkeypatch.setattr(journal, "HISTORY_BYTES", 50_000)
    monkeypatch.setattr(journal, "_FORGET_BYTES", 5000)
    monkeypatch.setattr(journal, "RECENT_REQUESTS", 20)


async def test_memory_levels_off_under_endless_unique_prompts(small_bounds, fleet):
    worker = await fleet.add_worker("w0", cache_tokens=4096)

    async def held_bytes_after(requests):
        for _ in range(requests):
            body = chat(new_text(500), max_tokens=1, stream=True, cache_salt=new_text(0))
            # Names that a client makes up must not be kept either.
            for model, status in [(body["model"], 200), (new_text(100), 404)]:
                async with fleet.http.post(fleet.url + CHAT, json=body | {"model": model}) as reply:
                    assert reply.status == status
                    await reply.read()
        await fleet.drained()
        worker.tap.requests.clear()
        assert nothing_digested.cache_info().maxsize <= 4096
        nothing_digested.cache_clear()
        gc.collect()
        ours = [tracemalloc.Filter(True, f"*/{folder}/*") for folder in ("router", "protos")]
        traces = tracemalloc.take_snapshot().filter_traces(ours).traces
        return sum(trace.size for trace in traces)

    tracemalloc.start()
    try:
        full_bytes = await held_bytes_after(100)
        later_bytes = await held_bytes_after(200)
    finally:
        tracemalloc.stop()
    assert full_bytes > 50_000
    # Keeping only the digests of the later prompts would take 55,000.
    assert later_bytes - full_bytes < 30_000


async def test_health_is_answered_while_a_huge_prompt_is_tokenized(fleet, worker, monkeypatch):
    started, release, encode = threading.Event(), threading.Event(), Encoder.encode

    def held(self, texts):
        if sum(map(len, texts)) > 50_000 and not release.is_set():
            started.set()
            assert release.wait(20), "the event loop is blocked"
        return encode(self, texts)

    monkeypatch.setattr(Encoder, "encode", held)
    huge = asyncio.create_task(fleet.serve(**chat(new_text(100_000))))
    await eventually(started.is_set)
    assert (await fleet.get("/health"))[0] == 200
    assert (await fleet.serve(**chat())).worker == "w0"
    release.set()
    assert (await huge).prompt_tokens > 100_000


async def test_a_client_that_does_not_read_holds_back_its_engine(fleet, worker):
    event = b'data: {"choices": [{"index": 0, "delta": {"content": "%s"}}]}\n\n' % (b"a" * 65_000)
    events, written = 1000, 0

    async def flood(request):
        nonlocal written
        reply = web.StreamResponse()
        await reply.prepare(request)
        for written in range(1, events + 1):  # noqa: B007
            await reply.write(event)
        await reply.write(b"data: [DONE]\n\n")
        return reply

    async def has_stopped():
        before = written
        for _ in range(20):
            await fleet.get("/health")
        return written == before

    worker.tap.handlers[CHAT] = flood
    async with fleet.http.post(fleet.url + CHAT, json=chat(stream=True)) as reply:
        await eventually(has_stopped)
        assert written < events / 2
        assert sum([len(data) async for data in reply.content.iter_any()]) > events * len(event)


async def test_an_unforeseen_failure_is_logged_without_the_prompt(caplog, monkeypatch):
    def quote(kind, body, *_):
        raise KeyError(body)

    monkeypatch.setattr("warmroute.router.dialects.openai.read_request", quote)
    async with run_fleet() as fleet, fleet.http.post(fleet.url + CHAT, json=chat("secret")) as r:
        assert r.status == 500
    (line,) = [each.getMessage() for each in caplog.records if each.name == "warmroute.router.app"]
    assert "KeyError" in line and "in quote" in line and "secret" not in line
    assert "secret" not in caplog.text


@pytest.mark.parametrize("stream", [False, True])
async def test_an_unforeseen_failure_reaches_the_client_in_its_dialect(monkeypatch, stream):
    # This step comes last, so by then a stream has begun.
    monkeypatch.delattr("warmroute.router.dialects.anthropic_reply.MessageReply._ending")
    async with run_fleet() as fleet:
        await fleet.add_worker("w0")
        with pytest.raises(anthropic.APIStatusError) as raised:
            async for _ in await fleet.anthropic.messages.create(**chat(stream=stream)):
                pass
    assert raised.value.body["error"]["type"] == "api_error"
