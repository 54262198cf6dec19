import json

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from warmroute.protos.relearn import RELEARN_FIELDS
from warmroute.router.dialects.engine_request import engine_body
from warmroute.router.dialects.openai import read_request
from warmroute.router.errors import ApiError


def relayed(body, salt=None, relearn=False):
    return engine_body(read_request("chat", body)[0], "m", salt, relearn)


def test_values_reach_the_engine_byte_for_byte():
    value = rb'[ {"b": 1.50, "a": "\u00e9"}, 123456789012345678901234567890 ]'
    assert relayed(b'{"new": %s}' % value) == b'{"new":%s,"model":"m"}' % value


@pytest.mark.parametrize(
    "fields",
    [
        '"kv_transfer_params": {"do_remote_decode": true}, "ec_transfer_params": {}',
        '"priority": -5, "cache_salt": "theirs"',
        json.dumps(RELEARN_FIELDS)[1:-1],
        '"vllm_xargs": {"a": 1}, "vllm_xargs": {"a": 2}',
        r'"\u0076llm_xargs": {"a": 1}, "cache\u005fsalt": "theirs"',
    ],
)
def test_engine_controls_are_dropped_however_they_are_spelled(fields):
    assert relayed(b"{%s}" % fields.encode()) == b'{"model":"m"}'


def test_the_engine_sees_only_the_copy_of_a_key_that_the_router_read():
    body = b'{"stream": true, "stream": false}'
    assert not read_request("chat", body)[0].streams
    assert relayed(body) == b'{"stream":false,"model":"m"}'


def test_the_router_sets_its_own_controls():
    sent = json.loads(relayed(b'{"cache_salt": "theirs"}', salt="ours", relearn=True))
    assert sent == {"model": "m", "cache_salt": "ours", **RELEARN_FIELDS}


@pytest.mark.parametrize(
    ("options", "sent"),
    [
        (None, {"include_usage": True}),
        ({"include_usage": False, "new": 1}, {"include_usage": True, "new": 1}),
        ({"continuous_usage_stats": True}, {"include_usage": True}),
        ({"include_usage": True, "continuous_usage_stats": True},) * 2,
    ],
)
def test_every_stream_asks_for_usage(options, sent):
    body = json.dumps({"stream": True, "stream_options": options}).encode()
    assert json.loads(relayed(body))["stream_options"] == sent


@pytest.mark.parametrize(
    ("field", "value"),
    [
        ("model", 1),
        ("model", "m" * 2000),
        ("stream", "yes"),
        ("stream_options", []),
        ("priority", 0.5),
        ("priority", 2**31),
        ("cache_salt", {}),
    ],
)
def test_a_bad_field_is_named(field, value):
    with pytest.raises(ApiError) as raised:
        read_request("chat", json.dumps({field: value}).encode())
    assert (raised.value.status, raised.value.field) == (400, field)


def test_a_body_saved_with_a_bom_and_crlf_is_read():
    assert read_request("chat", b'\xef\xbb\xbf{\r\n"model": "m"\r\n}\r\n\r\n')[0].model == "m"


@settings(derandomize=True, deadline=None, max_examples=300)
@given(st.integers(0, 80), st.integers(0, 3), st.binary(max_size=3))
def test_a_damaged_body_is_relayed_or_refused_with_400(at, cut, noise):
    body = b'{"model":"m","stream":true,"stream_options":{"include_usage":false},"priority":1}'
    try:
        sent = relayed(body[:at] + noise + body[at + cut :])
    except ApiError as error:
        assert error.status == 400
    else:
        assert "priority" not in json.loads(sent.decode(errors="replace"))
