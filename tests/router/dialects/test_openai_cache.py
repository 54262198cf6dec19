import json

import pytest
from aiohttp import web
from msgspec.json import encode

from tests.support.builtin import MODEL
from tests.support.fleet import chat, new_text
from warmroute.router.dialects import TOOLS, Marker
from warmroute.router.dialects.openai import read_request
from warmroute.router.errors import ApiError

HOUR = {"cache_control": {"type": "ephemeral", "ttl": "1h"}}
POINT = {"prompt_cache_breakpoint": {"mode": "explicit"}}
TOOL = {"type": "function", "function": {"name": "f"}}


def user(*extras, **more):
    parts = [{"type": "text", "text": 'a "cache_control"', **extra} for extra in extras]
    return {"role": "user", "content": parts, **more}


def read(**body):
    body.setdefault("messages", [user({}), {"role": "assistant", "content": "b"}])
    return read_request("chat", json.dumps(body).encode())[0]


@pytest.mark.parametrize(
    ("body", "markers"),
    [
        ({}, []),
        ({"prompt_cache_key": "k", "prompt_cache_retention": "in_memory"}, []),
        ({"prompt_cache_options": {"mode": "explicit"}}, []),
        ({"prompt_cache_options": {}}, [(1800, 0)]),
        ({"prompt_cache_options": {"ttl": "12h"}}, [(43_200, 0)]),
        ({"prompt_cache_retention": "24h"}, [(86_400, 0)]),
        (HOUR, [(3600, 1)]),
        ({"tools": [TOOL | HOUR, TOOL]}, [(3600, TOOLS, 0)]),
        ({"messages": [user(HOUR, {}), user({}, **HOUR)]}, [(3600, 0, 0), (3600, 1)]),
        ({"messages": [user(POINT), user({})]}, [(1800, 0), (1800, 1)]),
        ({"messages": [user({}), user(POINT)]}, [(1800, 1)]),
        (
            {"messages": [user(*[POINT] * 5, {})]},
            [(1800, 0, 2), (1800, 0, 3), (1800, 0, 4), (1800, 0)],
        ),
        (
            {"messages": [user(*[POINT] * 5, {})], "prompt_cache_options": {"mode": "explicit"}},
            [(1800, 0, part) for part in (1, 2, 3, 4)],
        ),
    ],
)
def test_controls_become_markers_and_leave_the_engines_body(body, markers):
    request = read(**body)
    assert list(request.markers) == [Marker(*marker) for marker in markers]
    sent = encode(request.fields)
    assert b"prompt_cache" not in sent and b'"cache_control"' not in sent
    assert rb"a \"cache_control\"" in sent


def test_a_tool_parameter_with_a_markers_name_is_left_alone():
    tool = {"type": "function", "function": {"name": "f", "parameters": {"cache_control": 1}}}
    request = read(tools=[tool])
    assert (json.loads(bytes(request.fields["tools"])), request.markers) == ([tool], [])


@pytest.mark.parametrize(
    ("body", "field"),
    [
        ({"prompt_cache_options": {"ttl": "1m"}}, "prompt_cache_options"),
        ({"prompt_cache_key": 7}, "prompt_cache_key"),
        ({"messages": [user({"cache_control": {"type": "forever"}})]}, "cache_control"),
        ({"messages": [[HOUR]]}, "messages"),
    ],
)
def test_a_bad_control_is_named(body, field):
    with pytest.raises(ApiError) as raised:
        read(**body)
    assert (raised.value.status, raised.value.field) == (400, field)


@pytest.mark.parametrize("stream", [False, True])
async def test_the_reply_says_what_was_written_and_what_was_not_granted(fleet, stream):
    await fleet.add_worker("w0", cache_tokens=4096)
    parts = [{"type": "text", "text": new_text(words), **HOUR} for words in (50, 600, 2500)]
    options = {"stream": True, "stream_options": {"include_usage": True}} if stream else {}
    raw = await fleet.client.chat.completions.with_raw_response.create(**chat(parts, **options))
    reply = [each async for each in raw.parse()][-1] if stream else raw.parse()
    # The last would take more than half of the cache.
    assert raw.headers["x-warmroute-markers"] == "short, granted, refused"
    written_tokens = reply.usage.prompt_tokens_details.cache_write_tokens
    assert 650 < written_tokens < 700 and written_tokens % 16 == 0
    assert await fleet.metric("written_tokens_total") == written_tokens
    assert await fleet.metric("markers_total", fate="refused") == 1


async def test_a_conversations_name_decides_its_home(fleet, worker, monkeypatch):
    homes, submit = [], fleet.pool.dispatcher.submit
    monkeypatch.setattr(
        fleet.pool.dispatcher, "submit", lambda job: homes.append(job.home_key) or submit(job)
    )
    session = {"x-claude-code-session-id": "s"}
    namings = [
        {"prompt_cache_key": "k"},
        {"extra_headers": session},
        {"extra_headers": session | {"x-claude-code-agent-id": "a"}},
        {"extra_headers": {"session-id": "t", "thread-id": "u"}},
    ]
    for naming in namings:
        for _ in range(2):
            await fleet.serve(**chat(new_text(3), **naming))
    assert homes[::2] == homes[1::2] and len(set(homes)) == len(namings)


async def test_embeddings_are_relayed_with_the_salt_and_count_as_load(fleet, worker):
    async def embed(request):
        assert fleet.in_flight() == 1
        data = [{"object": "embedding", "index": 0, "embedding": [0.5]}]
        return web.json_response({"data": data, "usage": {"prompt_tokens": 7}})

    worker.tap.handlers["/v1/embeddings"] = embed
    extra = {"cache_salt": "mine", "priority": -1}
    reply = await fleet.client.embeddings.create(model=MODEL, input="a", extra_body=extra)
    assert reply.data[0].embedding == [0.5]
    assert "priority" not in worker.tap.last_body
    assert len(worker.tap.last_body["cache_salt"]) == 64
    assert await fleet.metric("prompt_tokens_total") == 7
    await fleet.drained()


@pytest.mark.parametrize("control", [{}, HOUR, {"prompt_cache_key": "k"}])
async def test_a_stream_is_counted_though_its_client_asks_for_no_usage(fleet, worker, control):
    request = chat(new_text(), stream=True, extra_body=control)
    for _ in range(2):
        chunks = [each async for each in await fleet.client.chat.completions.create(**request)]
        assert not any(chunk.usage for chunk in chunks)
    assert await fleet.metric("predictions_total") == 2
    assert await fleet.metric("cached_tokens_total") >= 200


@pytest.mark.parametrize("stream", [False, True])
async def test_a_chats_prewarm_leases_the_prompt_and_writes_one_token(fleet, worker, stream):
    options = {"prompt_cache_options": {"prewarm": True}, "max_completion_tokens": 50}
    await fleet.serve(**chat(new_text(600), stream=stream, extra_body=options))
    assert await fleet.metric("output_tokens_total") == 1
    assert await fleet.metric("markers_total", fate="granted") == 1
