"""Request ids and trace context."""

import asyncio

import anthropic
import openai
import pytest

from tests.support.builtin import MODEL
from tests.support.fleet import CHAT, chat
from warmroute.router.trace import read_trace

PARENT = "00-4bf92f3577b34da6a3ce929d0e0e4736-00f067aa0ba902b7-01"


@pytest.mark.parametrize("stream", [False, True])
async def test_the_id_and_the_context_reach_the_engine(fleet, worker, stream):
    headers = {"X-Request-Id": "job_7:a", "traceparent": PARENT, "tracestate": "a=1, b=2"}

    async def send():
        async with fleet.http.post(
            fleet.url + CHAT, json=chat(stream=stream), headers=headers
        ) as r:
            assert r.headers.getall("x-request-id") == ["job_7:a"]
            await r.read()

    await asyncio.gather(send(), send())
    (one, _), (other, _) = worker.tap.requests
    assert one["x-request-id"].startswith("job-7-a-")
    assert one["x-request-id"] != other["x-request-id"]
    assert (one["traceparent"], one["tracestate"]) == (PARENT, "a=1, b=2")


async def test_each_sdk_finds_an_id_on_replies_and_errors(fleet, worker):
    ids = [
        (await fleet.client.chat.completions.create(**chat()))._request_id,
        (await fleet.client.responses.create(input="Hi", max_output_tokens=2))._request_id,
        (await fleet.anthropic.messages.create(**chat()))._request_id,
        (
            await fleet.anthropic.messages.count_tokens(model=MODEL, messages=chat()["messages"])
        )._request_id,
    ]
    with pytest.raises(openai.NotFoundError) as raised:
        await fleet.client.chat.completions.create(**chat(model="none"))
    ids.append(raised.value.request_id)
    with pytest.raises(anthropic.NotFoundError) as raised:
        await fleet.anthropic.messages.create(**chat(model="none"))
    assert raised.value.body["request_id"] == raised.value.request_id
    ids.append(raised.value.request_id)
    body = {"contents": [{"parts": [{"text": "Hi"}]}], "generationConfig": {"maxOutputTokens": 2}}
    for path in (f"/v1beta/models/{MODEL}:generateContent", "/nowhere", "/v1/models"):
        async with fleet.http.post(fleet.url + path, json=body) as reply:
            ids.append(reply.headers["x-request-id"])
    assert len(set(ids)) == len(ids)
    assert all(each.startswith("req_") for each in ids)


@pytest.mark.parametrize(
    "given", [b"a\r\nX-Data-Parallel-Rank: 1", b"a\n", b"a b", b"\xff", b"a" * 129]
)
def test_an_id_that_is_not_plain_is_replaced(given):
    trace = read_trace({b"x-request-id": given})
    assert trace.request_id.startswith(b"req_")
    assert trace.engine_lines().count(b"\n") == 1


@pytest.mark.parametrize(
    ("parent", "state", "passed"),
    [
        (PARENT, "a=1", 2),
        (f"01{PARENT[2:]}-later", "a=1", 2),
        (PARENT, "a=1\r\nb: 2", 1),
        (PARENT, "a" * 513, 1),
        (f"{PARENT}-more", "a=1", 0),
        (f"{PARENT}\n", "a=1", 0),
        (f"ff{PARENT[2:]}", "a=1", 0),
        (PARENT.upper(), "a=1", 0),
        (f"00-{'0' * 32}{PARENT[35:]}", "a=1", 0),
        (f"{PARENT[:36]}{'0' * 16}-01", "a=1", 0),
    ],
)
def test_only_a_valid_context_goes_on(parent, state, passed):
    headers = {b"traceparent": parent.encode(), b"tracestate": state.encode()}
    assert read_trace(headers).context == tuple(headers.items())[:passed]
