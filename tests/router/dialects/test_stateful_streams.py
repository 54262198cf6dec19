"""The Responses and Gemini translators, fed whole and byte by byte."""

import asyncio
import json

import pytest
from google.genai.types import GenerateContentResponse
from hypothesis import given, settings
from hypothesis import strategies as st
from openai.types.responses import ResponseStreamEvent
from pydantic import TypeAdapter

from tests.support.said import DONE, USAGE, chunk, event, stream_of
from warmroute.router.dialects import Usage
from warmroute.router.dialects.engine_reply import EventStream
from warmroute.router.dialects.gemini.reply import GeminiReply
from warmroute.router.dialects.responses.reply import ResponsesReply
from warmroute.router.dialects.responses.request import read_request
from warmroute.router.errors import ApiError

EVENT = TypeAdapter(ResponseStreamEvent)
texts = st.text(max_size=12) | st.sampled_from(['"\n\ndata: {', "%b%d", "[DONE]\n\n", "[]"])
calls = st.dictionaries(texts, texts, max_size=2).map(
    lambda arguments: {"id": "c", "function": {"name": "f", "arguments": json.dumps(arguments)}}
)
messages = st.fixed_dictionaries(
    {"reasoning": texts, "content": texts, "tool_calls": st.lists(calls, max_size=3)}
)
quick = settings(max_examples=40, derandomize=True, deadline=None)


def responses_reply():
    asked = read_request(b'{"tools": [{"type": "custom", "name": "free"}]}')
    return ResponsesReply(asked.echo | {"model": "m"}, asked.tools, None, prewarms=False)


def streamed(reply, data, bytewise):
    stream = EventStream(False, lambda usage: usage)
    parts = [bytes([byte]) for byte in data] if bytewise else [data]
    said = reply.begin(Usage(0, 0, 0)) + b"".join(reply.feed(stream.feed(part)) for part in parts)
    if reply.failure:
        return said + reply.error_event(reply.failure)
    return said + asyncio.run(reply.end(stream.usage))


def whole(reply, message, reason):
    body = {"choices": [{"message": message, "finish_reason": reason}], "usage": USAGE}
    return asyncio.run(reply.whole(json.dumps(body).encode(), Usage(40, 32, 9)))


def responses_events(data):
    """Each is checked against the SDK's types."""
    events = []
    for lines in data.decode().removesuffix("\n\n").split("\n\n"):
        name, payload = lines.split("\n")
        events.append(EVENT.validate_json(payload.removeprefix("data: ")))
        assert (name, events[-1].sequence_number) == (f"event: {events[-1].type}", len(events) - 1)
    return events


def item_text(item):
    return item.content[0].text if hasattr(item, "content") else item.arguments


def gemini_chunks(data):
    events = data.decode().removesuffix("\r\n\r\n").split("\r\n\r\n")
    return [GenerateContentResponse.model_validate_json(e.removeprefix("data: ")) for e in events]


@quick
@given(messages, st.sampled_from(["stop", "length"]), st.booleans())
def test_a_responses_stream_adds_up_to_the_whole_reply(message, reason, bytewise):
    data = streamed(responses_reply(), stream_of(message, reason), bytewise)
    created, _, *events, last = responses_events(data)
    assert (created.type, created.response.output) == ("response.created", [])
    assert last.type == ("response.completed" if reason == "stop" else "response.incomplete")
    said, done = {}, []
    for each in events:
        if each.type == "response.output_item.added":
            said[each.item.id] = ""
        elif each.type == "response.output_item.done":
            done.append(each.item)
        else:
            assert each.item_id == list(said)[each.output_index]
            assert each.item_id not in [item.id for item in done]
            said[each.item_id] += getattr(each, "delta", "")
    arguments = [call["function"]["arguments"] for call in message["tool_calls"]]
    expected = list(filter(None, [message["reasoning"], message["content"], *arguments]))
    assert list(said.values()) == list(map(item_text, done)) == expected
    assert done == last.response.output
    at_once = json.loads(whole(responses_reply(), message, reason))
    assert [item | {"id": ""} for item in at_once["output"]] == [
        item.to_dict() | {"id": ""} for item in done
    ]
    assert at_once["usage"] == last.response.usage.to_dict()


@quick
@given(messages, st.booleans())
def test_a_gemini_stream_adds_up_to_the_whole_reply(message, bytewise):
    chunks = gemini_chunks(streamed(GeminiReply("m", True), stream_of(message, "stop"), bytewise))
    at_once = whole(GeminiReply("m", True), message, "stop")
    for reply in (chunks, [GenerateContentResponse.model_validate_json(at_once)]):
        parts = [part for each in reply for part in each.parts]
        assert "".join(part.text for part in parts if part.thought) == message["reasoning"]
        assert "".join(part.text or "" for part in parts if not part.thought) == message["content"]
        assert [part.function_call.args for part in parts if part.function_call] == [
            json.loads(call["function"]["arguments"]) for call in message["tool_calls"]
        ]
        reasons = [each.candidates[0].finish_reason for each in reply]
        assert reasons == [None] * (len(reply) - 1) + ["STOP"]
        assert reply[-1].usage_metadata.cached_content_token_count == 32


def test_interleaved_calls_and_text_keep_their_own_pieces():
    def piece(index, arguments, **function):
        return chunk(
            tool_calls=[{"index": index, "function": {"arguments": arguments, **function}}]
        )

    data = piece(0, '{"a"', name="f") + piece(1, '{"input"', name="free") + chunk(content="x")
    data += piece(0, ":1}") + piece(1, ':"y"}') + event({"choices": [], "usage": USAGE}) + DONE
    call, custom, text = responses_events(streamed(responses_reply(), data, True))[
        -1
    ].response.output
    assert (call.arguments, custom.input, text.content[0].text) == ('{"a":1}', "y", "x")
    last = gemini_chunks(streamed(GeminiReply("m", False), data, True))[-1]
    assert [each.args for each in last.function_calls] == [{"a": 1}, {"input": "y"}]


@pytest.mark.parametrize(
    ("reason", "named"), [("tool_calls", "MALFORMED_FUNCTION_CALL"), ("length", "MAX_TOKENS")]
)
def test_gemini_names_why_a_call_is_missing(reason, named):
    message = {"tool_calls": [{"id": "c", "function": {"name": "f", "arguments": '{"a'}}]}
    (last,) = gemini_chunks(streamed(GeminiReply("m", False), stream_of(message, reason), False))
    assert (last.function_calls, last.candidates[0].finish_reason) == (None, named)


def test_an_error_after_nothing_but_pings_is_a_well_formed_stream():
    error = ApiError(429, "Full.")
    events = responses_events(responses_reply().error_event(error))
    assert [each.type for each in events[-2:]] == ["error", "response.failed"]
    assert (events[0].type, events[-1].response.error.code) == (
        "response.created",
        "rate_limit_exceeded",
    )
    array = GeminiReply.ping + GeminiReply("m", False, as_events=False).error_event(error)
    assert json.loads(array)[0]["error"]["status"] == "RESOURCE_EXHAUSTED"
