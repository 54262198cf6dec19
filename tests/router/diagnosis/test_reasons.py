"""Each reason, planted through a real router and engines."""

import asyncio
import json
import random
from contextlib import AsyncExitStack
from dataclasses import replace

import pytest

from tests.support.builtin import MODEL, QUICK
from tests.support.fleet import CHAT, new_text, run_fleet
from tests.support.regions import World, tenant
from tests.support.watching import eventually
from warmroute.router.diagnosis.verdict import REASONS
from warmroute.router.dialects.openai_cache import LIFETIMES_S
from warmroute.router.team import TeamSettings
from warmroute.router.tenants import TenantSettings, TenantsSettings

WORDS = "the a cache router worker block prompt token lease region is has keeps sends reads".split()  # noqa: SIM905
_random = random.Random(0)
TEMPLATE = (
    "{{ reasoning_effort }}{{ tools | tojson if tools }}{% for m in messages %}"
    "<|im_start|>{{ m.role }}\n{{ m.content }}<|im_end|>\n{% endfor %}<|im_start|>assistant\n"
)


def prose(words=200):
    return " ".join(_random.choices(WORDS, k=words))


def tool(name):
    parameters = {"type": "object", "properties": {}}
    function = {"name": name, "description": prose(60), "parameters": parameters}
    return {"type": "function", "function": function}


def turns(system, *texts):
    said = [{"role": ("user", "assistant")[at % 2], "content": t} for at, t in enumerate(texts)]
    return [{"role": "system", "content": system}, *said] if system else said


async def post(fleet, body, path=CHAT, key="any"):
    body = {"model": MODEL, "max_tokens": 2} | body
    headers = {"Authorization": f"Bearer {key}"}
    async with fleet.http.post(fleet.url + path, json=body, headers=headers) as reply:
        assert reply.status == 200, await reply.text()
        await reply.read()
        return reply.headers


async def told(fleet, messages, key="any", **options):
    return (await post(fleet, {"messages": messages, **options}, key=key))["x-warmroute-cache"]


async def why(fleet, messages, **options):
    return (await told(fleet, messages, **options)).partition("; missed")[0]


@pytest.fixture
async def fleet():
    async with run_fleet(chat_templates={MODEL: TEMPLATE}) as fleet:
        await fleet.add_worker("w0", chat_template=TEMPLATE, adapters=["sql"], cache_tokens=4096)
        yield fleet


async def flush(fleet):
    for _ in range(3):
        await told(fleet, turns(None, new_text(2000)))


@pytest.mark.parametrize("stream", [False, True])
async def test_turns_and_new_conversations_are_not_changes(fleet, stream):
    system, said = prose(400), [prose(20)]
    assert await why(fleet, turns(system, *said), stream=stream) == "first_sight"
    for words in (10, 1500, 10):
        said += [prose(20), prose(words)]
        assert await told(fleet, turns(system, *said), stream=stream) == "hit"
    assert await told(fleet, turns(system, prose(50)), stream=stream) == "hit"
    assert await why(fleet, turns(system, prose(900)), stream=stream) == "first_sight"
    assert await why(fleet, turns(prose(400), prose(20)), stream=stream) == "first_sight"


async def test_shared_examples_and_common_answers_are_not_changes(fleet):
    examples = [prose(100) for _ in range(4)]
    await told(fleet, turns(None, *examples, prose(100)))
    assert await told(fleet, turns(None, *examples, prose(100))) == "hit"
    await told(fleet, turns(None, prose(), prose(), "Go on"))
    assert await why(fleet, turns(None, prose(), prose(), "Go on")) == "first_sight"


@pytest.mark.parametrize(
    "stamped",
    [
        lambda text, at: f"It is 10:0{at}.\n{text}",
        lambda text, at: f"Memory: {prose(20 + 40 * at)}\n{text}",
        lambda text, at: f"It is 10:0{at}.\n{text}\nSession {at}",
        lambda text, at: f"{text[:600]} {prose(3 + at)} {text[600:]}",
    ],
)
async def test_a_changing_system_prompt_is_found_under_any_question(fleet, stamped):
    text = prose(400)
    await told(fleet, turns(stamped(text, 0), prose(20)))
    reason, _, tokens = (await told(fleet, turns(stamped(text, 1), prose(20)))).partition("; ")
    assert reason == "system_changed"
    assert 250 < int(tokens.removeprefix("missed_tokens=")) < 450


async def test_a_stamp_at_the_systems_end_costs_only_a_conversation(fleet):
    text, said = prose(400), [prose(300)]
    await told(fleet, turns(f"{text} 10:00", *said))
    assert await told(fleet, turns(f"{text} 10:01", prose(10))) == "hit"
    assert await why(fleet, turns(f"{text} 10:02", *said, "Yes", "Go on")) == "system_changed"


async def test_tools_in_another_order(fleet):
    tools = [tool(name) for name in "abc"]
    await told(fleet, turns(None, prose(10)), tools=tools)
    assert await told(fleet, turns(None, prose(10)), tools=tools) == "hit"
    assert await why(fleet, turns(None, prose(10)), tools=tools[::-1]) == "tools_changed"
    system = prose()
    await told(fleet, turns(system, prose(10)), tools=tools)
    assert await why(fleet, turns(system, prose(10)), tools=[tool("d"), *tools]) == "tools_changed"


@pytest.mark.parametrize("goes_on", [[], ["Yes", "Go on"]])
@pytest.mark.parametrize("at", [1, 2, 4])
async def test_a_rewritten_message_is_named(fleet, at, goes_on):
    system, said = prose(), [prose(80) for _ in range(5)]
    await told(fleet, turns(system, *said))
    said[at - 1] = prose(80)
    assert await why(fleet, turns(system, *said, *goes_on)) == f"message_changed; message={at}"


async def test_a_sliding_window(fleet):
    system, said = prose(), [prose(80) for _ in range(7)]
    await told(fleet, turns(system, *said[:5]))
    assert await why(fleet, turns(system, *said[2:])) == "message_changed; message=1"


async def test_another_model_or_rendering(fleet):
    messages = turns(prose(), prose(10))
    await told(fleet, messages)
    assert await why(fleet, messages, reasoning_effort="high") == "template_changed"
    assert await why(fleet, messages, model="sql") == "model_changed"
    assert await told(fleet, messages) == "hit"


async def test_completions(fleet):
    async def why(prompt, **options):
        headers = await post(fleet, {"prompt": prompt, **options}, "/v1/completions")
        return headers["x-warmroute-cache"].partition(";")[0]

    text = prose()
    assert await why("Hi") == await why("Hi") == "too_short"
    assert await why(text) == "first_sight"
    assert await why(text, model="sql") == "model_changed"
    assert await why(f"{text} {prose(500)}") == "hit"


async def test_evicted_expired_and_too_short_for_a_lease(fleet, monkeypatch):
    monkeypatch.setitem(LIFETIMES_S, "5m", 0.01)
    marked = {"cache_control": {"type": "ephemeral"}}
    plain, leased, short = (turns(prose(words), "Hello") for words in (600, 600, 100))
    await told(fleet, plain)
    await told(fleet, leased, **marked)
    await told(fleet, short, **marked)
    await asyncio.sleep(0.02)
    await flush(fleet)
    assert await why(fleet, plain) == "evicted"
    assert await why(fleet, leased, **marked) == "expired"
    assert await why(fleet, short, **marked) == "too_short"


async def test_the_engines_count_overrides_the_prediction():
    async with run_fleet() as fleet:
        worker = await fleet.add_worker("w0")
        messages = turns(prose(), "Hello")
        await told(fleet, messages)

        def without_hits(text):
            body = json.loads(text)
            body["usage"]["prompt_tokens_details"]["cached_tokens"] = 0
            return json.dumps(body)

        worker.tap.edits[CHAT] = without_hits
        headers = await post(fleet, {"messages": messages})
        predicted = headers["x-warmroute-predicted-cached-tokens"]
        assert headers["x-warmroute-cache"] == f"evicted; missed_tokens={predicted}"
        assert await fleet.metric("missed_tokens_total", reason="evicted") == int(predicted) > 0


async def test_a_burst_spreads_for_load():
    async with run_fleet() as fleet:
        for name in ("w0", "w1"):
            await fleet.add_worker(name, profile=replace(QUICK, step_s=0.01))
        system = prose(300)
        home = (await post(fleet, {"messages": turns(system, "Hello")}))["x-warmroute-worker"]
        bodies = [{"messages": turns(system, prose(200)), "max_tokens": 30} for _ in range(48)]
        replies = await asyncio.gather(*(post(fleet, body) for body in bodies))
        missed = {
            (headers["x-warmroute-worker"], headers["x-warmroute-cache"].partition(";")[0])
            for headers in replies
            if headers["x-warmroute-cache"] != "hit"
        }
        assert missed == {({"w0": "w1", "w1": "w0"}[home], "load")}


async def test_a_retry_blames_the_lost_worker_and_counts_once():
    async with run_fleet() as fleet:
        workers = {name: await fleet.add_worker(name) for name in ("w0", "w1")}
        messages = turns(prose(2000), "Hello")
        home = (await post(fleet, {"messages": messages}))["x-warmroute-worker"]
        await workers[home].tap.kill()
        assert await why(fleet, messages) == "worker_lost"
        assert await fleet.metric("cache_requests_total") == 2
        assert not fleet.router.journal.open


async def test_a_prompt_that_the_engine_refused_was_not_seen(fleet):
    body = {"model": MODEL, "messages": turns(prose(), "Hello")}
    async with fleet.http.post(fleet.url + CHAT, json=body | {"max_tokens": 10**7}) as reply:
        assert reply.status == 400
    assert await why(fleet, body["messages"]) == "first_sight"


async def test_tenants_and_salts_share_no_history():
    tenants = [TenantSettings(name, keys=[name * 20]) for name in "ab"]
    async with run_fleet(tenants=TenantsSettings(tenants)) as fleet:
        await fleet.add_worker("w0")
        text = prose(300)
        others = [{"key": "a" * 20}, {"key": "b" * 20}, {"key": "a" * 20, "cache_salt": "x"}]
        for at, other in enumerate(others):
            assert await why(fleet, turns(f"{at} {text}", "Hello"), **other) == "first_sight"
        for other in others:
            assert await why(fleet, turns(f"9 {text}", "Hello"), **other) == "system_changed"


async def test_a_flood_pushes_out_only_its_own_tenants_history(monkeypatch):
    for name, value in {"HISTORY_BYTES": 20_000, "_HISTORY_CACHES": 0, "_FORGET_BYTES": 1}.items():
        monkeypatch.setattr(f"warmroute.router.diagnosis.journal.{name}", value)
    tenants = [TenantSettings(name, keys=[name * 20]) for name in "ab"]
    async with run_fleet(tenants=TenantsSettings(tenants)) as fleet:
        await fleet.add_worker("w0")
        text = prose(300)
        for key in ("a" * 20, "b" * 20):
            await told(fleet, turns(f"1 {text}", "Hello"), key)
        for _ in range(30):
            await told(fleet, turns(None, new_text()), "b" * 20)
        assert sum(each.size_bytes for each in fleet.router.journal.histories.values()) <= 20_001
        assert await why(fleet, turns(f"2 {text}", "Hello"), key="a" * 20) == "system_changed"
        assert await why(fleet, turns(f"2 {text}", "Hello"), key="b" * 20) == "first_sight"


async def test_routers_share_one_history():
    async with run_fleet(team=TeamSettings()) as fleet:
        other = await fleet.add_router()
        await fleet.add_worker("w0")
        text = prose(300)
        await told(fleet, turns(f"1 {text}", "Hello"))
        assert await why(other, turns(f"2 {text}", "Hello")) == "system_changed"
        assert await why(fleet, turns(f"3 {text}", "Hello")) == "system_changed"

        async def counted():
            return await other.metric("cache_requests_total", reason="system_changed") == 2

        await eventually(counted)


async def test_metrics_account_for_every_token(fleet):
    text = prose(300)
    for stamp in (1, 1, 2):
        await told(fleet, turns(f"{stamp} {text}", "Hello"))
    await flush(fleet)
    await told(fleet, turns(f"1 {text}", "Hello"))
    counts = {each: await fleet.metric("cache_requests_total", reason=each) for each in REASONS}
    expected = {"first_sight": 4, "hit": 1, "system_changed": 1, "evicted": 1}
    assert {reason: count for reason, count in counts.items() if count} == expected
    prompt, cached, missed, reusable = [
        await fleet.metric(f"{name}_tokens_total")
        for name in ("prompt", "cached", "missed", "reusable")
    ]
    assert missed == prompt - cached
    assert reusable == cached + await fleet.metric("missed_tokens_total", reason="evicted")
    await eventually(lambda: fleet.metric("evicted_blocks_total", worker="w0"))


@pytest.mark.parametrize("stream", [False, True])
async def test_anthropics_diagnostics(fleet, stream):
    asked = {"model": MODEL, "max_tokens": 2, "system": prose(), "messages": turns(None, prose())}

    async def send(previous, **changes):
        request = asked | changes | {"diagnostics": {"previous_message_id": previous}}
        if not stream:
            return await fleet.anthropic.messages.create(**request)
        async with fleet.anthropic.messages.stream(**request) as events:
            return await events.get_final_message()

    first = await send(None)
    assert first.diagnostics is None
    longer = [*asked["messages"], *turns(None, "", "Yes", "Go on")[1:]]
    assert (await send(first.id, messages=longer)).diagnostics is None
    cases = {
        "model_changed": {"model": "sql"},
        "system_changed": {"system": prose()},
        "tools_changed": {"tools": [{"name": "a", "input_schema": {"type": "object"}}]},
        "messages_changed": {"messages": turns(None, prose(220))},
    }
    for name, changes in cases.items():
        message = await send(first.id, **changes)
        reason = message.diagnostics.cache_miss_reason
        reusable = first.usage.input_tokens // 16 * 16 - message.usage.cache_read_input_tokens
        assert reason.type == name
        assert reusable - 16 <= reason.cache_missed_input_tokens <= reusable
    other_effort = await send(first.id, output_config={"effort": "low"})
    assert other_effort.diagnostics.cache_miss_reason.type == "unavailable"
    assert (await send("msg_x")).diagnostics.cache_miss_reason.type == "previous_message_not_found"


@pytest.mark.parametrize("stream", [False, True])
async def test_openais_diagnostics(fleet, stream):
    asked = {"model": MODEL, "max_output_tokens": 2, "instructions": prose(), "input": prose()}

    async def compare(compared, **changes):
        options = {"comparison_response_id": compared, "mode": "explicit"}
        reply = await fleet.client.responses.create(
            **asked | changes, prompt_cache_options=options, stream=stream
        )
        response = [event async for event in reply][-1].response if stream else reply
        assert response.prompt_cache_options.comparison_response_id == compared
        return response.prompt_cache_diagnostics

    first = await fleet.client.responses.create(**asked)
    assert first.prompt_cache_diagnostics is None
    assert (await compare(first.id, previous_response_id=first.id)).type == "cache_hit"
    function = {"type": "function", "name": "a", "parameters": {"type": "object"}}
    for name, changes in [
        ("model_changed", {"model": "sql"}),
        ("tools_changed", {"tools": [function]}),
        ("input_changed", {"instructions": prose(220)}),
        ("input_changed", {"input": prose(220)}),
        ("reasoning_effort_changed", {"reasoning": {"effort": "low"}}),
    ]:
        found = await compare(first.id, **changes)
        assert (found.type, found.reason) == ("cache_miss", name)
        assert 150 < found.cache_missed_tokens <= found.comparison_reusable_tokens
        assert found.comparison_reusable_tokens <= first.usage.input_tokens
    assert (await compare("resp_x")).type == "comparison_response_not_found"
    salted = await compare(first.id, extra_body={"cache_salt": "x"})
    assert salted.type == "comparison_response_not_found"
    await flush(fleet)
    assert (await compare(first.id)).type == "unavailable"


async def test_the_serving_region_explains_and_the_entry_compares():
    async with AsyncExitStack() as stack:
        world = await World(stack, ("us", "eu")).start()
        us, eu = [await world.add(name, [tenant("any")]) for name in ("us", "eu")]
        await eu.add_worker("w0")
        await world.joined()
        text = prose(600)
        await told(eu, turns(f"1 {text}", "Hello"))
        assert await why(us, turns(f"2 {text}", "Hello")) == "system_changed"
        assert await eu.metric("cache_requests_total") == 2
        assert await us.metric("cache_requests_total") == 0

        asked = {"model": MODEL, "max_tokens": 2, "messages": turns(None, prose())}
        first = await us.anthropic.messages.create(**asked)
        compared = {"previous_message_id": first.id}
        second = await us.anthropic.messages.create(**asked, system="Hi", diagnostics=compared)
        assert second.diagnostics.cache_miss_reason.type == "system_changed"

        await us.add_worker("w1")
        await world.cut_and_noticed("eu")
        assert await why(us, turns(f"2 {text}", "Hello")) == "region"
