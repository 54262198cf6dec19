import json
from itertools import pairwise

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from warmroute.router.dialects import Usage
from warmroute.router.dialects.engine_reply import EventStream, read_error, read_usage
from warmroute.router.errors import ApiError


def event_stream(keeps_usage):
    return EventStream(keeps_usage, lambda usage: usage)


def event(payload):
    return b"data: " + json.dumps(payload).encode() + b"\n\n"


def text(content, **more):
    return event({"choices": [{"delta": {"content": content}}], **more})


COUNTS = {
    "prompt_tokens": 40,
    "completion_tokens": 2,
    "prompt_tokens_details": {"cached_tokens": 32},
}
USAGE = event({"choices": [], "usage": COUNTS})
DONE = b"data: [DONE]\n\n"
COMMENT = b": keep-alive\n\n"


@pytest.fixture(params=["whole", "byte by byte"])
def feed(request):
    def feed(stream, data):
        parts = [data] if request.param == "whole" else [bytes([byte]) for byte in data]
        return b"".join(map(stream.feed, parts))

    return feed


@pytest.mark.parametrize("asked", [True, False])
def test_usage_is_always_read_and_passed_on_only_if_asked_for(feed, asked):
    stream = event_stream(keeps_usage=asked)
    sent = feed(stream, text("a") + COMMENT + text("b") + USAGE + DONE)
    assert sent == text("a") + COMMENT + text("b") + (USAGE if asked else b"") + DONE
    assert stream.usage == Usage(prompt_tokens=40, cached_tokens=32, output_tokens=2)
    assert stream.complete


def test_comments_before_the_first_token_are_not_a_first_token(feed):
    stream = event_stream(keeps_usage=False)
    assert feed(stream, COMMENT * 2) == b""
    assert feed(stream, COMMENT + text("a")) == text("a")


def test_half_an_event_is_held_back(feed):
    stream = event_stream(keeps_usage=False)
    assert feed(stream, text("a") + text("b")[:-1]) == text("a")
    assert not stream.complete


def test_a_chunk_with_both_text_and_usage_is_kept(feed):
    data = text("a", usage=COUNTS)
    assert feed(event_stream(keeps_usage=False), data) == data


def test_generated_text_cannot_pose_as_usage_an_error_or_the_end(feed):
    logprobs = event({"choices": [{"top_logprobs": [{"prompt_tokens": -1, "error": -2}]}]})
    data = logprobs + text(USAGE.decode()) + text("prompt_tokens") + text(DONE.decode())
    stream = event_stream(keeps_usage=False)
    assert feed(stream, data) == data
    assert stream.usage is None
    assert not stream.complete


@pytest.mark.parametrize(("code", "status"), [(400, 400), (503, 503), (200, 500), ("odd", 500)])
def test_an_error_before_the_first_token_becomes_a_status(feed, code, status):
    with pytest.raises(ApiError, match="no good") as raised:
        feed(event_stream(False), COMMENT + event({"error": {"message": "no good", "code": code}}))
    assert raised.value.status == status


def test_a_later_error_is_passed_on(feed):
    data = text("a") + event({"error": {"message": "no good", "code": 500}}) + DONE
    assert feed(event_stream(keeps_usage=False), data) == data


@settings(derandomize=True, deadline=None)
@given(st.lists(st.text(), min_size=1, max_size=4), st.sets(st.integers(1, 400)))
def test_where_the_stream_is_cut_makes_no_difference(contents, cuts):
    tokens = b"".join(map(text, contents))
    data = COMMENT + tokens + USAGE + DONE
    stream = event_stream(keeps_usage=False)
    sent = [stream.feed(data[a:b]) for a, b in pairwise([0, *sorted(cuts), None])]
    assert b"".join(sent) == tokens + DONE
    assert all(part.endswith(b"\n\n") for part in sent if part)
    assert stream.usage == Usage(40, 32, 2)


def test_cached_tokens_that_are_not_reported_are_unknown_and_not_zero():
    body = b'{"usage": {"prompt_tokens": 5, "completion_tokens": 1, "prompt_tokens_details": null}}'
    assert read_usage(body) == Usage(5, None, 1)


def test_a_reply_that_is_not_json_has_no_usage_and_a_plain_error():
    assert read_usage(b"<html>") is None
    assert read_error(502, b"<html>").message == "The engine answered 502."


@pytest.mark.parametrize("count", [b"-1", b"2147483648", b"1" + b"0" * 400, b"[" * 2000])
def test_a_wild_count_is_no_count(count):
    assert read_usage(b'{"usage": {"prompt_tokens": 5, "completion_tokens": %b}}' % count) is None


def test_no_part_of_a_count_is_more_than_the_whole():
    body = b"""{"usage": {"prompt_tokens": 5, "prompt_tokens_details": {"cached_tokens": 9},
        "completion_tokens": 2, "completion_tokens_details": {"reasoning_tokens": 3}}}"""
    assert read_usage(body) == Usage(5, 5, 2, 2)


def test_a_prompt_past_the_room_for_any_output_is_too_long():
    message = b"Input length (12) exceeds model's maximum context length (9)."
    error = read_error(400, b'{"error": {"message": "%b"}}' % message)
    assert error.code == "context_length_exceeded"
