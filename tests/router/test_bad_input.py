"""Bad requests get an error in OpenAI's shape, and cost no engine anything."""

import asyncio
import json

import anthropic
import openai
import pytest
from aiohttp import web
from google.genai import errors

from tests.support.builtin import MODEL
from tests.support.fleet import CHAT, chat, run_fleet
from tests.support.gemini import gemini_client


async def refusal(fleet, path, data, method="POST"):
    async with fleet.http.request(method, fleet.url + path, data=data) as reply:
        error = (await reply.json())["error"]
    assert error.keys() == {"message", "type", "param", "code"}
    return reply.status, error["message"]


async def test_malformed_requests_are_told_the_cause(fleet):
    worker = await fleet.add_worker("w0", context_tokens=1000)
    deep = "[" * 100_000 + "]" * 100_000
    cases = [
        ("", 400, "not a valid JSON object"),
        ('{"model": ', 400, "not a valid JSON object"),
        ("[]", 400, "not a valid JSON object"),
        (b'{"\xff": 1}', 400, "not a valid JSON object"),
        (f'{{"messages": {deep}}}', 400, "nested too deeply"),
        (b'{"messages": [{"role": "user", "content": "\xff"}]}', 400, "messages"),
        ("{}", 400, "messages"),
        (json.dumps(chat(messages="hello")), 400, "messages"),
        (json.dumps(chat(priority="high")), 400, "priority"),
        (json.dumps(chat(model="no-such-model")), 404, "`no-such-model` does not exist"),
        (json.dumps(chat(" word" * 1000)), 400, "maximum context length is 1000"),
        (json.dumps(chat(" word" * 200_000, stream=True)), 400, "maximum context length is 1000"),
    ]
    for body, status, cause in cases:
        got_status, message = await refusal(fleet, CHAT, body)
        assert got_status == status and cause in message, (body[:80], got_status, message)
    assert not worker.tap.requests
    assert await fleet.metric("requests_total") == len(cases)
    assert "no-such-model" not in (await fleet.get("/metrics"))[1]


@pytest.mark.parametrize("path", [CHAT, "/v1/messages"])
async def test_a_large_body_is_served_unless_it_has_too_many_values(fleet, worker, path):
    part = {"type": "text", "text": "a", "cache_control": {"type": "ephemeral"}}
    async with fleet.http.post(fleet.url + path, json=chat([part], unknown="a" * 2**21)) as reply:
        assert reply.status == 200
    async with fleet.http.post(fleet.url + path, json=chat([part] + [0] * 2**21)) as reply:
        assert reply.status == 400
        assert "commas and brackets" in (await reply.json())["error"]["message"]


async def test_an_error_quotes_little_of_a_long_name(fleet, worker):
    body = {"model": MODEL, "input": [{"type": "x" * 100_000}]}
    status, message = await refusal(fleet, "/v1/responses", json.dumps(body))
    assert status == 400 and "xxx ... xxx" in message and len(message) <= 4000


async def test_no_depth_of_nesting_is_a_server_error(fleet, worker):
    for depth in (100, *range(900, 1000, 7)):
        deep = "[" * depth + "]" * depth
        for fields in (
            f'"stream_options": {{"x": {deep}}}',
            f'"tools": {deep}',
            f'"model": {deep}',
        ):
            body = f'{{"messages": [{{"role": "user", "x": {deep}}}], "max_tokens": 1, {fields}}}'
            async with fleet.http.post(fleet.url + CHAT, data=body) as reply:
                assert reply.status in (200, 400), (depth, await reply.text())


async def test_the_context_may_be_filled_up_to_the_last_token(fleet):
    await fleet.add_worker("w0", context_tokens=100)
    reply = await fleet.client.completions.create(model=MODEL, prompt=[7] * 99, max_tokens=1)
    assert reply.usage.total_tokens == 100
    with pytest.raises(openai.BadRequestError) as raised:
        await fleet.client.completions.create(model=MODEL, prompt=[7] * 100, max_tokens=1)
    assert raised.value.code == "context_length_exceeded"


async def test_an_engines_own_refusal_is_passed_on_and_not_retried(fleet, worker):
    other = await fleet.add_worker("w1")
    for stream in (False, True):
        with pytest.raises(openai.BadRequestError, match="one choice"):
            await fleet.serve(**chat(n=2, stream=stream))
    assert len(worker.tap.requests + other.tap.requests) == 2
    await fleet.drained()


async def test_no_other_route_is_relayed(fleet, worker):
    for path in ("/reset_prefix_cache", CHAT + "/render", "/v1/models/..%2F..%2Fkv_event_sources"):
        for method in ("GET", "POST"):
            assert (await refusal(fleet, path, "{}", method))[0] in (404, 405)
    assert not worker.tap.requests
    assert (await refusal(fleet, CHAT, None, "GET"))[0] == 405


async def test_a_declared_size_past_the_limit_is_refused_before_the_body_is_sent(fleet):
    reader, writer = await asyncio.open_connection(*fleet.url.removeprefix("http://").split(":"))
    head = f"POST {CHAT} HTTP/1.1\r\nHost: router\r\nContent-Length: {(32 << 20) + 1}\r\n\r\n"
    writer.write(head.encode())
    assert (await reader.readline()).startswith(b"HTTP/1.1 413")
    writer.close()


async def test_the_size_limit_is_exact_for_declared_and_chunked_bodies():
    async def in_chunks(body):
        for start in range(0, len(body), 30_000):
            yield body[start : start + 30_000]

    async with run_fleet(max_body_bytes=200_000) as fleet:
        await fleet.add_worker("w0")
        body = json.dumps(chat()).encode().ljust(200_000)
        for send in (bytes, in_chunks):
            async with fleet.http.post(fleet.url + CHAT, data=send(body)) as reply:
                assert reply.status == 200
            status, message = await refusal(fleet, CHAT, send(body + b" "))
            assert status == 413 and "200,000 bytes" in message


async def test_an_unknown_route_is_refused_in_its_callers_dialect(fleet):
    with pytest.raises(anthropic.NotFoundError) as raised:
        await fleet.anthropic.messages.batches.list()
    assert raised.value.body["error"]["type"] == "not_found_error"
    for version in ("v1", "v1beta"):
        with pytest.raises(errors.ClientError) as raised:
            await gemini_client(fleet, version=version).files.list()
        assert raised.value.status == "NOT_FOUND"


async def test_a_route_that_the_engine_lacks_is_named(fleet, worker):
    with pytest.raises(openai.NotFoundError, match="does not serve /v1/embeddings"):
        await fleet.client.embeddings.create(model=MODEL, input="a")
    with pytest.raises(openai.NotFoundError, match="`other` does not exist"):
        await fleet.client.embeddings.create(model="other", input="a")


async def test_a_wrong_type_inside_a_body_is_not_blamed_on_its_json(fleet, worker):
    with pytest.raises(anthropic.BadRequestError, match=r"request is not valid.*messages\[0\]"):
        await fleet.anthropic.messages.create(**chat(messages=["Hello"]))


@pytest.mark.parametrize(
    "message",
    [
        "This model's maximum context length is 9 tokens. However, your prompt contains 12",
        "The decoder prompt (length 12) is longer than the maximum model length of 9.",
    ],
)
async def test_a_prompt_that_only_the_engine_finds_too_long_gets_the_same_error(
    fleet, worker, message
):
    async def refuse(request):
        return web.json_response({"error": {"message": message, "code": 400}}, status=400)

    worker.tap.handlers[CHAT] = refuse
    with pytest.raises(anthropic.BadRequestError, match="prompt is too long"):
        await fleet.anthropic.messages.create(**chat())
    with pytest.raises(openai.BadRequestError) as raised:
        await fleet.serve(**chat())
    assert raised.value.code == "context_length_exceeded"
