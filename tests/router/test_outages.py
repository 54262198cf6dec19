"""A database that is down, and more work than the fleet can do."""

import asyncio
from contextlib import contextmanager, suppress
from dataclasses import replace

import openai
import pytest

from tests.support.builtin import MODEL, QUICK
from tests.support.fleet import chat, new_text, run_fleet
from tests.support.postgresql import run_postgresql
from tests.support.watching import eventually
from warmroute.router.core.job import QueueLimits
from warmroute.router.store import StoreSettings
from warmroute.workers.tasks import cancel


@contextmanager
def stopped(server):
    server.crash()
    try:
        yield
    finally:
        server.start()


async def test_generations_go_on_while_the_database_is_stopped_or_hung(monkeypatch):
    monkeypatch.setattr("warmroute.router.store.store.TICK_S", 0.05)
    with run_postgresql() as server:
        async with run_fleet(store=StoreSettings(server.new_database())) as fleet:
            await fleet.add_worker("w0")
            responses = fleet.client.responses
            asked = {"model": MODEL, "input": "Hi", "max_output_tokens": 2}
            stored = await responses.create(**asked)
            for outage in (stopped(server), server.frozen()):
                with monkeypatch.context() as patch, outage:
                    patch.setattr("warmroute.router.store.store.CALL_TIMEOUT_S", 0.2)
                    # More than the store has threads, so that all of them are taken.
                    for _ in range(6):
                        with pytest.raises(openai.InternalServerError, match="is unavailable"):
                            await responses.retrieve(stored.id)
                    await fleet.serve(**chat(new_text(2000), stream=True))
                    assert (await fleet.anthropic.messages.create(**chat())).content
                    assert (await responses.create(**asked, store=False)).output_text
                    assert (await fleet.get("/health"))[0] == 200
                found = None
                async with asyncio.timeout(60):
                    while not found:
                        with suppress(openai.InternalServerError):
                            found = await responses.retrieve(stored.id)
                assert found.output_text == stored.output_text


async def test_work_that_would_wait_too_long_is_refused_on_arrival():
    # Waiting for this long would outlast the test.
    async with run_fleet(queue=QueueLimits(max_wait_s=600)) as fleet:
        await fleet.add_worker("w0", profile=replace(QUICK, prefill_token_s=0.1))
        await fleet.serve(model=MODEL, prompt="A few words.", max_tokens=1)
        fleet.pool.dispatcher.scheduler.rates.pace.token_s = 0.1
        tasks = [
            asyncio.create_task(fleet.serve(**chat(new_text(4000), stream=True))) for _ in range(8)
        ]
        await eventually(lambda: any(task.done() for task in tasks))
        refusal = next(task for task in tasks if task.done()).exception()
        assert isinstance(refusal, openai.RateLimitError)
        assert "overloaded" in refusal.message
        assert int(refusal.response.headers["Retry-After"]) >= 1
        for task in tasks:
            with suppress(openai.RateLimitError):
                await cancel(task)
        await fleet.drained()
