"""Calls that the scheduler takes back, and requests that it refuses."""

import asyncio
from dataclasses import replace

import anthropic
import openai
import pytest

from tests.support.builtin import QUICK
from tests.support.fleet import CHAT, chat, new_text, run_fleet
from tests.support.said import answers
from tests.support.watching import eventually
from warmroute.router.connections import Connection
from warmroute.router.core.job import Placement, QueueLimits, Recall, Refusal
from warmroute.workers.tasks import cancel


class Script:
    """Adds decisions to the real scheduler's, and records what that is told of jobs."""

    def __init__(self, fleet, monkeypatch):
        self.calls = []
        self._dispatcher = fleet.pool.dispatcher
        scheduler = self._dispatcher.scheduler
        for name in ("submit", "first_token", "finish"):
            monkeypatch.setattr(scheduler, name, self._recording(name, getattr(scheduler, name)))

    def _recording(self, name, method):
        def record(job, now_s, *counts):
            self.job = job
            self.calls.append((name, *counts))
            method(job, now_s, *counts)

        return record

    def decide(self, *decisions):
        for decision in decisions:
            self._dispatcher._standings[self.job].tell(decision)

    def place_again(self):
        self.decide(Recall(self.job), Placement(self.job, "w0", 0, most_cached_tokens=16))


async def hangs(request):
    await asyncio.Future()


@pytest.fixture
def script(fleet, worker, monkeypatch):
    return Script(fleet, monkeypatch)


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize("at_once", [False, True])
async def test_a_recalled_job_is_aborted_and_served_once(fleet, worker, script, stream, at_once):
    worker.tap.handlers[CHAT] = hangs
    task = asyncio.create_task(fleet.serve(**chat(stream=stream)))
    await eventually(lambda: worker.tap.open_generations)
    answers(worker.tap, {"content": "a"})
    if not at_once:
        script.decide(Recall(script.job))
        await eventually(lambda: not worker.tap.open_generations)
        assert len(worker.tap.requests) == 1
    script.place_again()

    # The engine says 32, of which the job had found 16 and computed the rest itself.
    assert (await task).cached_tokens == 16
    assert script.calls == [("submit",), *[("first_token",)] * stream, ("finish", 32, 9)]
    assert len(worker.tap.requests) == 2
    assert await fleet.metric("cached_tokens_total") == 16
    assert await fleet.metric("recalls_total") == 1
    assert await fleet.metric("worker_failures_total") == 0
    await fleet.drained()


@pytest.mark.parametrize("stream", [False, True])
async def test_output_that_races_with_a_recall_comes_once(
    fleet, worker, script, monkeypatch, stream
):
    answers(worker.tap, {"content": "abcdef"})
    read, recalls = Connection.read, [script.place_again]

    async def recall_on_arrival(self):
        data = await read(self)
        if recalls:
            recalls.pop()()
        return data

    monkeypatch.setattr(Connection, "read", recall_on_arrival)
    reply = await fleet.client.chat.completions.create(**chat(stream=stream))
    if stream:
        assert "".join([each.choices[0].delta.content or "" async for each in reply]) == "abcdef"
        assert script.calls == [("submit",), ("first_token",), ("finish", 32, 9)]
    else:
        assert reply.choices[0].message.content == "abcdef"
        assert script.calls == [("submit",), ("finish",)]
    assert len(worker.tap.requests) == 1 + stream
    await fleet.drained()


async def test_a_recalled_job_may_be_refused(fleet, worker, script):
    worker.tap.handlers[CHAT] = hangs
    task = asyncio.create_task(fleet.serve(**chat(stream=True)))
    await eventually(lambda: worker.tap.open_generations)
    script.decide(Recall(script.job), Refusal(script.job, 429, "Overloaded.", 2.5))
    with pytest.raises(openai.RateLimitError) as raised:
        await task
    assert raised.value.response.headers["Retry-After"] == "3"
    await eventually(lambda: not worker.tap.open_generations)


async def test_a_short_prompt_passes_a_long_one_which_reports_no_hit_on_itself(fleet):
    profile = replace(QUICK, prefill_token_s=2e-4, batch_tokens=256)
    await fleet.add_worker("w0", profile=profile)
    for words in (500, 1000, 1500):  # For the router to learn the engine's pace.
        await fleet.serve(**chat(new_text(words), stream=True))
    held = fleet.view("w0").resident_blocks
    long = asyncio.create_task(fleet.serve(**chat(new_text(20_000), stream=True)))
    await fleet.holds(held + 64)
    await fleet.serve(**chat(new_text(20), stream=True))
    assert not long.done()
    assert (await long).cached_tokens < 32
    assert await fleet.metric("recalls_total") >= 1


async def test_a_full_queue_is_a_429_in_each_dialect_before_any_stream_begins():
    async with run_fleet(queue=QueueLimits(max_bytes=30_000)) as fleet:
        worker = await fleet.add_worker("w0", profile=replace(QUICK, prefill_token_s=0.01))
        waiting = []
        while not await fleet.metric("queued_requests"):
            waiting.append(asyncio.create_task(fleet.serve(**chat(new_text(4000), stream=True))))
            scheduler = fleet.pool.dispatcher.scheduler
            await eventually(lambda s=scheduler: s.queued + fleet.in_flight() == len(waiting))
        request = chat(new_text(5000), stream=True)
        for create, refusal in [
            (fleet.client.chat.completions.create, openai.RateLimitError),
            (fleet.anthropic.messages.create, anthropic.RateLimitError),
        ]:
            with pytest.raises(refusal, match="queue is full") as raised:
                await create(**request)
            assert int(raised.value.response.headers["Retry-After"]) >= 1
        assert await fleet.metric("requests_total", status="429") == 2
        for task in waiting:
            await cancel(task)
        await fleet.drained()
        await eventually(lambda: not worker.tap.open_generations)
