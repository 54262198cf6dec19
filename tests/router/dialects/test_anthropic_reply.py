import json

import pytest

from tests.support.said import DONE, chunk, event, stream_of
from warmroute.router.dialects.anthropic_reply import MessageReply
from warmroute.router.dialects.engine_reply import EventStream

CALLS = [
    {"id": f"c{n}", "type": "function", "function": {"name": "f", "arguments": '{"é": "\\n"}'}}
    for n in range(2)
]


@pytest.fixture(params=["whole", "byte by byte"])
def translate(request):
    def translate(data):
        stream, reply = EventStream(False, lambda usage: usage), MessageReply("m", 100)
        parts = [data] if request.param == "whole" else [bytes([byte]) for byte in data]
        return b"".join(reply.feed(stream.feed(part)) for part in parts), stream, reply

    return translate


def parsed(data):
    events = []
    for lines in data.decode().removesuffix("\n\n").split("\n\n"):
        name, payload = lines.split("\n")
        events.append(json.loads(payload.removeprefix("data: ")))
        assert name == f"event: {events[-1]['type']}"
    return events


async def test_each_block_opens_grows_and_closes_in_turn(translate):
    message = {"reasoning": "Let me see", "content": 'A "b"\n\ndata: {', "tool_calls": CALLS}
    middle, stream, reply = translate(stream_of(message, "tool_calls"))
    start, *events, delta, stop = parsed(
        reply.begin(stream.opening_usage) + middle + await reply.end(stream.usage)
    )
    blocks, is_open = [], False
    for each in events:
        assert is_open == (each["type"] != "content_block_start")
        is_open = each["type"] != "content_block_stop"
        if each["type"] == "content_block_start":
            blocks.append([each["content_block"]["type"], ""])
        elif is_open and each["delta"]["type"] != "signature_delta":
            blocks[-1][1] += list(each["delta"].values())[1]
        assert each["index"] == len(blocks) - 1
    assert not is_open
    arguments = ["tool_use", CALLS[0]["function"]["arguments"]]
    assert blocks == [["thinking", "Let me see"], ["text", message["content"]], *[arguments] * 2]
    assert start["message"]["usage"]["cache_read_input_tokens"] == 32
    assert (delta["usage"]["input_tokens"], delta["usage"]["output_tokens"]) == (8, 9)
    assert (delta["delta"]["stop_reason"], stop["type"]) == ("tool_use", "message_stop")


@pytest.mark.parametrize(
    ("bad", "status"),
    [(event({"error": {"message": "No.", "code": 400}}), 400), (b"data: {\n\n", 502)],
)
def test_what_came_before_an_error_is_kept_and_nothing_after_it(translate, bad, status):
    data, _, reply = translate(chunk(content="a") + bad + chunk(content="b") + DONE)
    assert [each["delta"]["text"] for each in parsed(data)[1:]] == ["a"]
    assert reply.failure.status == status
