import json
import random

import pytest
from msgspec.json import encode

from warmroute.router.dialects import TOOLS, Marker
from warmroute.router.dialects.anthropic_request import as_request, read_body
from warmroute.router.errors import ApiError

MARK = {"cache_control": {"type": "ephemeral"}}
HOUR = {"cache_control": {"type": "ephemeral", "ttl": "1h"}}
SCHEMA = {"type": "object", "properties": {"q": {"type": "string"}}}
TOOL = {"name": "search", "input_schema": SCHEMA}
USE = {"type": "tool_use", "id": "t1", "name": "search", "input": {"q": "é"}}
IMAGE = {"type": "image", "source": {"type": "base64", "media_type": "image/png", "data": "AA=="}}


def text(words, **more):
    return {"type": "text", "text": words, **more}


def said(role, *content):
    return {"role": role, "content": list(content)}


def result(*content, **more):
    return {"type": "tool_result", "tool_use_id": "t1", "content": list(content), **more}


def translate(in_place=True, **body):
    body.setdefault("messages", [said("user", text("a"))])
    request = as_request(read_body(json.dumps(body).encode()), 0, in_place)
    return json.loads(encode(request.fields)), request.markers


EVERYTHING = {
    "system": [text("x-anthropic-billing-header: cch=1"), text("A", **HOUR), text("B")],
    "tools": [TOOL | HOUR],
    "messages": [
        {"role": "user", "content": "a"},
        said("user", text("b")),
        said("assistant", {"type": "thinking", "thinking": "hm", "signature": "s"}, text("c"), USE),
        said("user", result(text("d", **MARK), text("e"), IMAGE), text("f", **MARK)),
    ],
}


def test_a_conversation_with_everything():
    chat, markers = translate(**EVERYTHING)
    function = {"name": "search", "arguments": '{"q": "\\u00e9"}'}
    call = {"id": "t1", "type": "function", "function": function}
    image = {"type": "image_url", "image_url": {"url": "data:image/png;base64,AA=="}}
    assert chat["messages"] == [
        said("system", text("A"), text("B")),
        said("user", text("a"), text("b")),
        {"role": "assistant", "content": "c", "reasoning": "hm", "tool_calls": [call]},
        said("tool", text("d"), text("e")) | {"tool_call_id": "t1"},
        said("user", text("f"), image),
    ]
    assert chat["tools"][0]["function"] == {
        "name": "search",
        "description": None,
        "parameters": SCHEMA,
    }
    hour, five = 3600, 300
    assert markers == [
        Marker(hour, TOOLS, 0),
        Marker(hour, 0, 0),
        Marker(five, 3, 0),
        Marker(five, 4, 0),
    ]


def test_moving_a_marker_or_changing_the_billing_line_changes_nothing_for_the_engine():
    marked = [said("user", text("a", **MARK))]
    one, _ = translate(system="x-anthropic-billing-header: 1\nA", messages=marked)
    plain = [{"role": "user", "content": "a"}]
    other, _ = translate(system=[text("x-anthropic-billing-header: 2"), text("A")], messages=plain)
    assert one == other == {"messages": [{"role": "system", "content": "A"}, *plain]}


def test_a_top_level_marker_is_on_the_last_block_and_takes_a_slot_only_if_that_has_none():
    four = [said("user", *[text("a", **MARK)] * 4)]
    assert translate(messages=four, **MARK)[1][-1] == Marker(300, 0)
    with pytest.raises(ApiError, match="At most 4"):
        translate(messages=[*four, said("assistant", text("b"))], **MARK)


def test_a_late_system_message_stays_or_joins_the_users_turn():
    late = {"role": "system", "content": "S"}
    messages = [said("user", text("a", **MARK)), late, said("assistant", USE)]
    messages += [said("user", result(text("b"))), said("system", text("S", **MARK))]
    messages += [said("assistant", text("c")), late, said("user", text("d", **MARK))]
    chat, _ = translate(messages=messages)
    assert [at for at, message in enumerate(chat["messages"]) if message == late] == [1, 4, 6]

    chat, markers = translate(in_place=False, messages=messages)
    tagged = text("<system-reminder>\nS\n</system-reminder>")
    assert [(message["role"], message["content"]) for message in chat["messages"]] == [
        ("user", [text("a"), tagged]),
        ("assistant", ""),
        ("tool", [text("b"), tagged]),
        ("assistant", "c"),
        ("user", [tagged, text("d")]),
    ]
    assert markers == [Marker(300, 0, 0), Marker(300, 2), Marker(300, 4)]


@pytest.mark.parametrize(
    ("body", "expected"),
    [
        ({"tool_choice": {"type": "any"}, "tools": [TOOL]}, {"tool_choice": "required"}),
        (
            {
                "tool_choice": {"type": "tool", "name": "f", "disable_parallel_tool_use": True},
                "tools": [TOOL],
            },
            {
                "tool_choice": {"type": "function", "function": {"name": "f"}},
                "parallel_tool_calls": False,
            },
        ),
        (
            {"thinking": {"type": "disabled"}},
            {"chat_template_kwargs": {"enable_thinking": False, "thinking": False}},
        ),
        ({"stop_sequences": ["x"], "top_k": 3}, {"stop": ["x"], "top_k": 3}),
        ({"output_config": {"effort": "low"}}, {"reasoning_effort": "low"}),
        (
            {"output_config": {"format": {"type": "json_schema", "schema": SCHEMA}}},
            {
                "response_format": {
                    "type": "json_schema",
                    "json_schema": {"name": "output", "schema": SCHEMA},
                }
            },
        ),
        (
            {"messages": [said("user", text("a")), said("assistant", text("{"))]},
            {"continue_final_message": True, "add_generation_prompt": False},
        ),
    ],
)
def test_options(body, expected):
    chat, _ = translate(**body)
    assert {name: chat[name] for name in expected} == expected


def test_unknown_fields_and_engine_controls_go_nowhere():
    chat, _ = translate(context_management={"edits": []}, vllm_xargs={"a": 1}, cache_salt="theirs")
    assert chat.keys() == {"messages"}


@pytest.mark.parametrize(
    ("body", "cause"),
    [
        ({"messages": []}, "messages"),
        ({"messages": [said("tool", text("a"))]}, r"messages\[0\].role"),
        ({"messages": [said("user", {"type": "text"})]}, "`text`"),
        ({"messages": [said("user", {"type": "server_tool_use"})]}, "server_tool_use"),
        ({"messages": [said("user", IMAGE | {"type": "document"})]}, "document.*base64"),
        ({"messages": [said("user", text("a", **MARK), text("b", **HOUR))]}, "1h must not"),
        ({"cache_control": {"type": "ephemeral", "ttl": "2h"}}, "cache_control.ttl"),
        ({"tools": [{"type": "web_search_20250305", "name": "web_search"}]}, "web_search"),
        ({"tools": [{"name": "f"}]}, "input_schema"),
        ({"thread": {"id": "t"}}, "thread"),
        ({"max_tokens": -1}, "max_tokens"),
    ],
)
def test_a_refusal_names_its_cause(body, cause):
    with pytest.raises(ApiError, match=cause) as raised:
        translate(**body)
    assert raised.value.status == 400


def test_a_damaged_or_deep_body_is_translated_or_refused_with_400():
    rng, whole = random.Random(0), json.dumps(EVERYTHING).encode()
    bodies = []
    for _ in range(2000):
        at = rng.randrange(len(whole))
        bodies.append(
            whole[:at] + rng.randbytes(rng.randint(0, 1)) + whole[at + rng.randint(0, 9) :]
        )
    for depth in range(100, 1100, 50):
        block = b'{"type":"search_result","source":"s","content":[' * depth + b"]}" * depth
        bodies.append(b'{"messages":[{"role":"user","content":[%s]}]}' % block)
    refused = 0
    for body in bodies:
        try:
            as_request(read_body(body), 0, False)
        except ApiError as error:
            assert error.status == 400
            refused += 1
    assert 0 < refused < len(bodies)
