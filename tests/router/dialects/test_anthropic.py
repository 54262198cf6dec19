"""Anthropic's SDK, on the built-in engine."""

import asyncio

import anthropic
import pytest
from aiohttp import web

from tests.support.builtin import MODEL
from tests.support.fleet import CHAT, chat, new_text
from tests.support.said import DONE, answers, chunk, event, stream_of
from tests.support.watching import eventually

MARK = {"cache_control": {"type": "ephemeral"}}
HOUR = {"cache_control": {"type": "ephemeral", "ttl": "1h"}}


def ask(text="Hello", **options):
    messages = [{"role": "user", "content": text}]
    return {"model": MODEL, "messages": messages, "max_tokens": 2, **options}


@pytest.fixture(params=["whole", "streamed"])
def create(request, fleet):
    async def create(**options):
        if request.param == "whole":
            return await fleet.anthropic.messages.create(**options)
        async with fleet.anthropic.messages.stream(**options) as stream:
            return await stream.get_final_message()

    return create


async def test_writes_are_split_by_lifetime_and_then_read(fleet, worker, create):
    system = [{"type": "text", "text": new_text(600), **HOUR}]
    request = ask(new_text(300), system=system, extra_body={"ignore_eos": True}, **MARK)
    total = (
        await fleet.anthropic.messages.count_tokens(
            model=MODEL, system=system, messages=request["messages"]
        )
    ).input_tokens
    cold = await create(**request)
    assert (cold.stop_reason, cold.usage.output_tokens) == ("max_tokens", 2)
    assert cold.content[0].text
    usage, split = cold.usage, cold.usage.cache_creation
    assert usage.cache_read_input_tokens == 0
    assert split.ephemeral_1h_input_tokens == 608
    assert usage.cache_creation_input_tokens == 608 + split.ephemeral_5m_input_tokens
    assert usage.cache_creation_input_tokens + usage.input_tokens == total
    assert usage.input_tokens < 32

    warm = (await create(**request)).usage
    assert warm.cache_read_input_tokens == (total - 1) // 16 * 16
    assert warm.cache_creation_input_tokens == warm.cache_creation.ephemeral_1h_input_tokens == 0


async def test_a_read_count_is_the_engines_and_not_the_prediction(fleet, worker):
    answers(worker.tap, {"content": "a"})
    stream = await fleet.anthropic.messages.create(**ask(new_text(), stream=True))
    start, *_ = [each async for each in stream]
    assert stream.response.headers["x-warmroute-predicted-cached-tokens"] == "0"
    assert start.message.usage.cache_read_input_tokens == 32


async def test_a_prewarm_is_hit_through_another_dialect(fleet, worker):
    text = new_text(600)
    warmed = await fleet.anthropic.messages.create(**ask(text, max_tokens=0, **MARK))
    assert (warmed.content, warmed.stop_reason, warmed.usage.output_tokens) == ([], "max_tokens", 0)
    served = await fleet.serve(**chat(text))
    assert served.cached_tokens >= warmed.usage.cache_creation_input_tokens >= 600
    with pytest.raises(anthropic.BadRequestError, match="streaming"):
        await fleet.anthropic.messages.create(**ask(max_tokens=0, stream=True))


async def test_thinking_text_and_tool_calls_come_back_as_they_went_out(worker, create):
    function = {"name": "search", "arguments": '{"q":"é"}'}
    call = {"id": "c1", "type": "function", "function": function}
    message = {"role": "assistant", "reasoning": "Hm.", "content": "Yes.", "tool_calls": [call]}
    answers(worker.tap, message, "tool_calls")
    reply = await create(**ask())
    thinking, text, use = reply.content
    assert (thinking.thinking, text.text, use.input) == ("Hm.", "Yes.", {"q": "é"})
    assert reply.stop_reason == "tool_use"
    result = {"type": "tool_result", "tool_use_id": use.id, "content": "Found."}
    later = [{"role": "assistant", "content": reply.content}, {"role": "user", "content": [result]}]
    await create(**ask(messages=ask()["messages"] + later))
    assert worker.tap.last_body["messages"][1] == message


async def test_a_stop_sequence_is_named(worker, create):
    answers(worker.tap, {"content": "a"}, stop_reason="END")
    reply = await create(**ask(stop_sequences=["END"]))
    assert (reply.stop_reason, reply.stop_sequence) == ("stop_sequence", "END")


async def test_errors_have_anthropics_shape(fleet, create):
    with pytest.raises(anthropic.APIStatusError) as raised:
        await create(**ask())
    assert (raised.value.status_code, raised.value.body["error"]["type"]) == (
        503,
        "overloaded_error",
    )
    await fleet.add_worker("w0", context_tokens=100)
    with pytest.raises(anthropic.NotFoundError, match="not_found_error"):
        await create(**ask(model="claude"))
    with pytest.raises(anthropic.BadRequestError, match="prompt is too long"):
        await create(**ask(new_text()))
    with pytest.raises(anthropic.BadRequestError, match=r"top_p.*invalid_request_error"):
        await create(**ask(extra_body={"top_p": 7}))


async def test_an_error_in_mid_stream_is_raised_after_the_text_before_it(fleet, worker):
    async def fails_late(request):
        error = event({"error": {"message": "Dead.", "code": 500}})
        return web.Response(body=chunk(content="a") + error + DONE)

    worker.tap.handlers[CHAT] = fails_late
    async with fleet.anthropic.messages.stream(**ask()) as stream:
        assert await anext(stream.text_stream) == "a"
        with pytest.raises(anthropic.APIStatusError, match=r"Dead.*api_error"):
            await stream.until_done()
    assert await fleet.metric("requests_total", status="500") == 1


@pytest.mark.parametrize("ending", ["answer", "retry", "error"])
async def test_a_long_wait_gets_pings_and_can_still_be_retried(fleet, monkeypatch, ending):
    monkeypatch.setattr("warmroute.router.outlet.PING_S", 0.02)
    go_on = asyncio.Event()
    statuses = {"answer": [200], "retry": [500, 200], "error": [400]}[ending]

    async def slowly(request):
        await go_on.wait()
        if (status := statuses.pop(0)) != 200:
            return web.json_response({"error": {"message": "No."}}, status=status)
        return web.Response(body=stream_of({"content": "a"}, "stop"))

    for name in ("w0", "w1"):
        (await fleet.add_worker(name)).tap.handlers[CHAT] = slowly
    async with fleet.http.post(
        fleet.url + "/v1/messages?beta=true", json=ask(stream=True)
    ) as reply:
        for _ in range(2):
            assert (
                await reply.content.readuntil(b"\n\n") == b'event: ping\ndata: {"type":"ping"}\n\n'
            )
        go_on.set()
        names = [line async for line in reply.content if line.startswith(b"event")]
    assert names.count(b"event: message_start\n") == (ending != "error")
    assert names[-1] == (b"event: error\n" if ending == "error" else b"event: message_stop\n")
    await eventually(lambda: not fleet.in_flight())


async def test_models_are_listed_in_anthropics_shape(fleet):
    await fleet.add_worker("w0", context_tokens=1000)
    assert [model.id async for model in fleet.anthropic.models.list()] == [MODEL]
    assert (await fleet.anthropic.models.retrieve(MODEL)).max_input_tokens == 1000
