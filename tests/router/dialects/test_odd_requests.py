"""Requests that SDKs seldom write, and ones that would cost far more than their size."""

import json

import pytest
from aiohttp import web

from tests.support.bodies import GEMINI, LOOK
from tests.support.builtin import MODEL
from warmroute.router.dialects.gemini.tools import json_schema
from warmroute.router.dialects.responses.items import as_messages, read_items
from warmroute.router.dialects.responses.tools import MAX_NAMESPACE_CHARS
from warmroute.router.errors import ApiError

RESPONSES = "/v1/responses"


async def post(fleet, path, body):
    data = json.dumps(body) if isinstance(body, dict) else body
    async with fleet.http.post(fleet.url + path, data=data) as reply:
        return reply.status, await reply.text()


async def test_an_indented_request_gets_events_of_one_line_each(fleet, worker):
    echoed = {"tools": [{"type": "function", **LOOK}], "metadata": {"a": "two\nlines"}}
    body = json.dumps({"input": "Hi", "stream": True, "max_output_tokens": 2, **echoed}, indent=2)
    _, text = await post(fleet, RESPONSES, body.replace("\n", "\r\n"))
    *_, last = [json.loads(line[6:]) for line in text.splitlines() if line.startswith("data: ")]
    assert echoed.items() <= last["response"].items()


async def test_a_response_would_not_repeat_bytes_that_are_not_text(fleet, worker):
    status, text = await post(fleet, RESPONSES, b'{"input": "Hi", "user": "\xff"}')
    assert status == 400 and "not valid UTF-8" in text


async def test_a_namespace_has_a_short_name(fleet, worker):
    for chars, expected in ((MAX_NAMESPACE_CHARS, 200), (MAX_NAMESPACE_CHARS + 1, 400)):
        tool = {"type": "namespace", "name": "n" * chars, "tools": [{"type": "function", **LOOK}]}
        assert (await post(fleet, RESPONSES, {"input": "Hi", "tools": [tool]}))[0] == expected


def test_neighbouring_reasoning_items_are_joined():
    items = read_items(json.dumps([{"type": "reasoning", "content": c} for c in "abc"]).encode())
    assert as_messages(None, items) == [{"role": "assistant", "content": "", "reasoning": "abc"}]


@pytest.mark.parametrize(
    "schema",
    [
        {"type": "NUMBER", "enum": ["inf"]},
        {"type": "NUMBER", "enum": [10**400]},
        {"type": "INTEGER", "enum": [1.5]},
        {"maxItems": True},
        {"properties": ["b"] * 200_000, "propertyOrdering": ["a"] * 200_000},
    ],
)
def test_a_schema_that_would_change_its_meaning_is_refused(schema):
    with pytest.raises(ApiError, match="not a valid schema"):
        json_schema(schema, "responseSchema")


def test_a_schemas_numbers_may_be_quoted_or_floats():
    given = {"type": "NUMBER", "enum": ["1.5", 2], "minItems": "3", "max_items": 4.0}
    expected = {"type": "number", "enum": [1.5, 2], "minItems": 3, "maxItems": 4}
    assert json_schema(given, "responseSchema") == expected


async def test_a_wrapped_request_to_count_must_be_an_object(fleet, worker):
    assert (await post(fleet, f"{GEMINI}:countTokens", {"generateContentRequest": 0}))[0] == 400


async def test_a_system_message_may_be_for_one_turn_or_have_no_content(fleet, worker):
    def once(text):
        return {"role": "system", "content": text, "clear_at": "next_user_message"}

    first, reply = {"role": "user", "content": "Hi"}, {"role": "assistant", "content": "Yes?"}
    settings = {"role": "system", "output_config": {"effort": "low"}}
    messages = [first, once("Old note"), reply, first, settings, once("New note")]
    await fleet.anthropic.beta.messages.create(model=MODEL, max_tokens=1, messages=messages)
    sent = worker.tap.last_body["messages"]
    assert sent[:2] == [first, reply] and "New note" in json.dumps(sent[2:])
    status, text = await post(fleet, "/v1/messages", {"messages": [{"role": "user"}]})
    assert status == 400 and "needs `content`" in text


async def test_a_batch_is_held_to_the_limit_of_values_only_if_it_names_media(fleet, worker):
    async def embed(request):
        return web.json_response({"data": []})

    worker.tap.handlers["/v1/embeddings"] = embed
    batch = [[0] * 2**21]
    assert (await post(fleet, "/v1/embeddings", {"input": batch, "cache_salt": "a"}))[0] == 200
    named = {"input": [*batch, {"uuid": "u"}], "cache_salt": "a"}
    status, text = await post(fleet, "/v1/embeddings", named)
    assert status == 400 and "commas and brackets" in text
