"""OpenAI's SDK on the Responses routes, on the built-in engine."""

import openai
import pytest
from aiohttp import web
from openai.types.responses import Response, ResponseItemList

from tests.support.builtin import MODEL
from tests.support.fleet import CHAT, chat, new_text, run_fleet
from tests.support.said import DONE, answers, chunk, event
from warmroute.router.errors import ApiError
from warmroute.router.store import StoreSettings
from warmroute.router.tenants import TenantSettings, TenantsSettings

SEARCH = {"type": "function", "name": "search", "parameters": {"type": "object"}, "strict": False}


def call(name="search", arguments='{"q":"é"}'):
    return {"id": "c1", "type": "function", "function": {"name": name, "arguments": arguments}}


def ask(text="Hello", **options):
    return {"model": MODEL, "input": text, "max_output_tokens": 2, **options}


def texts(worker):
    contents = [message["content"] for message in worker.tap.last_body["messages"]]
    return [each if isinstance(each, str) else each[0]["text"] for each in contents]


@pytest.fixture(params=["whole", "streamed"])
def create(request, fleet):
    async def create(*text, **options):
        if request.param == "whole":
            response = await fleet.client.responses.create(**ask(*text, **options))
        else:
            stream = await fleet.client.responses.create(**ask(*text, stream=True, **options))
            response = [each async for each in stream][-1].response
        return Response.model_validate(response.to_dict())

    return create


async def test_a_prefix_written_through_chat_is_read_and_counted(fleet, worker, create):
    text = new_text()
    served = await fleet.serve(**chat(text))
    response = await create(text, metadata={"a": "b"}, extra_body={"ignore_eos": True})
    assert response.output_text and response.metadata == {"a": "b"}
    assert (response.status, response.incomplete_details.reason) == (
        "incomplete",
        "max_output_tokens",
    )
    usage = response.usage
    assert usage.input_tokens_details.cached_tokens == (served.prompt_tokens - 1) // 16 * 16
    assert (usage.output_tokens, usage.total_tokens) == (2, served.prompt_tokens + 2)
    counted = await fleet.client.responses.input_tokens.count(model=MODEL, input=text)
    assert counted.input_tokens == usage.input_tokens == served.prompt_tokens


async def test_a_prewarm_writes_by_lifetime_and_is_then_read(fleet, worker, create):
    point = {"mode": "explicit", "ttl": "12h"}
    rules = [{"type": "input_text", "text": new_text(600), "prompt_cache_breakpoint": point}]
    items = [{"role": "system", "content": rules}, {"role": "user", "content": new_text(300)}]
    warmed = await create(items, prompt_cache_options={"prewarm": True})
    assert (warmed.status, warmed.output, warmed.usage.output_tokens) == ("completed", [], 0)
    cold = warmed.usage.input_tokens_details
    assert cold.cache_write_tokens_details.ttl_12h_tokens == 608
    assert cold.cache_write_tokens == 608 + cold.cache_write_tokens_details.ttl_30m_tokens > 880
    assert b"prompt_cache" not in worker.tap.requests[-1][1]
    warm = (await create([], previous_response_id=warmed.id)).usage.input_tokens_details
    assert (warm.cached_tokens >= cold.cache_write_tokens, warm.cache_write_tokens) == (True, 0)


@pytest.mark.parametrize("history", ["stored", "resent", "referenced"])
async def test_reasoning_text_and_calls_come_back_as_they_went_out(worker, create, history):
    said = {"role": "assistant", "reasoning": "Hm, so.", "tool_calls": [call()]}
    answers(worker.tap, said | {"content": "Yes, I will."}, "tool_calls")
    first = await create(tools=[SEARCH])
    assert [item.type for item in first.output] == ["reasoning", "message", "function_call"]
    assert (first.status, first.output_text) == ("completed", "Yes, I will.")
    result = {"type": "function_call_output", "call_id": "c1", "output": "Found."}
    if history == "stored":
        await create([result], previous_response_id=first.id)
    else:
        output = [
            item.to_dict() if history == "resent" else {"id": item.id} for item in first.output
        ]
        await create([{"role": "user", "content": "Hello"}, *output, result])
    assert worker.tap.last_body["messages"] == [
        {"role": "user", "content": "Hello"},
        said | {"content": [{"type": "text", "text": "Yes, I will."}]},
        {"role": "tool", "tool_call_id": "c1", "content": "Found."},
    ]


async def test_a_custom_tool_in_a_namespace_takes_free_text(worker, create):
    patch = {"type": "custom", "name": "patch"}
    tools = [{"type": "namespace", "name": "files", "description": "Files.", "tools": [patch]}]
    made = call("files__patch", '{"input":"+a\\n-b"}')
    answers(worker.tap, {"tool_calls": [made]}, "tool_calls")
    first = await create(tools=tools)
    (item,) = first.output
    assert (item.type, item.namespace, item.name) == ("custom_tool_call", "files", "patch")
    assert item.input == "+a\n-b"
    assert worker.tap.last_body["tools"][0]["function"]["name"] == "files__patch"
    result = {"type": "custom_tool_call_output", "call_id": "c1", "output": "Done."}
    await create([result], previous_response_id=first.id)
    assert worker.tap.last_body["messages"][1]["tool_calls"] == [made]


async def test_the_sdks_stream_helper_parses_a_format(fleet, worker):
    class Answer(openai.BaseModel):
        name: str

    answers(worker.tap, {"reasoning": "Hm.", "content": '{"name": "a"}', "tool_calls": [call()]})
    options = ask(
        text_format=Answer, tools=[SEARCH], tool_choice=SEARCH, reasoning={"effort": "low"}
    )
    async with fleet.client.responses.stream(**options) as stream:
        assert (await stream.get_final_response()).output_parsed == Answer(name="a")
    body = worker.tap.last_body
    assert body["response_format"]["json_schema"]["schema"]["required"] == ["name"]
    assert (body["tool_choice"]["function"], body["reasoning_effort"]) == (
        {"name": "search"},
        "low",
    )


async def test_a_response_is_retrieved_listed_and_deleted(fleet, worker, create):
    answers(worker.tap, {"content": "Said."})
    api = fleet.client.responses
    first = await create("One", instructions="Old.")
    second = await create("Two", previous_response_id=first.id, instructions="New.")
    assert texts(worker) == ["New.", "One", "Said.", "Two"]
    await create("Branch", previous_response_id=first.id)
    assert texts(worker) == ["One", "Said.", "Branch"]
    assert (await api.retrieve(second.id)).to_dict() == second.to_dict()
    listed = [item.content[0].text async for item in api.input_items.list(second.id, limit=2)]
    assert listed == ["Two", "Said.", "One"]
    page = await api.input_items.with_raw_response.list(second.id, order="asc")
    assert ResponseItemList.model_validate_json(page.content).data[0].content[0].text == "One"

    await api.delete(first.id)
    for gone in (api.retrieve(first.id), api.delete(first.id), api.input_items.list(first.id)):
        with pytest.raises(openai.NotFoundError):
            await gone
    with pytest.raises(openai.BadRequestError, match="or one before it"):
        await create(previous_response_id=second.id)


async def test_store_false_keeps_nothing_but_may_continue_a_chain(fleet, worker, create):
    first = await create("One")
    second = await create("Two", store=False, previous_response_id=first.id)
    assert texts(worker)[::2] == ["One", "Two"]
    assert await fleet.router.store.response("default", second.id) is None


async def test_a_turn_stores_only_what_it_adds(fleet, worker):
    previous = None
    for _ in range(6):
        options = ask("word " * 100, instructions=new_text(), previous_response_id=previous)
        previous = (await fleet.client.responses.create(**options)).id
    turns = await fleet.router.store.conversation("default", previous)
    assert len(turns) == 6 and all(500 < len(turn.content + turn.body) < 900 for turn in turns)


async def test_a_response_that_cannot_be_stored_is_not_acknowledged(fleet, worker, create):
    async def fails(*_):
        raise ApiError(503, "The store is down.")

    fleet.router.store.add_response = fails
    with pytest.raises(openai.APIError, match="The store is down"):
        await create()


async def test_a_chain_goes_on_through_another_router_but_not_for_another_tenant(tmp_path):
    settings = {
        "store": StoreSettings(tmp_path / "store.db"),
        "tenants": TenantsSettings([TenantSettings(name, [f"key-{name}"]) for name in "ab"]),
    }
    async with run_fleet(**settings) as fleet:
        await fleet.add_worker("w0")
        first = await fleet.client.with_options(api_key="key-a").responses.create(**ask("One"))
    async with run_fleet(**settings) as fleet:
        worker = await fleet.add_worker("w1")
        owner, other = (fleet.client.with_options(api_key=f"key-{n}").responses for n in "ab")
        for refused in (
            other.retrieve(first.id),
            other.delete(first.id),
            other.input_items.list(first.id),
            other.create(**ask([{"type": "item_reference", "id": first.output[0].id}])),
            other.create(**ask(previous_response_id=first.id)),
            other.input_tokens.count(previous_response_id=first.id),
        ):
            with pytest.raises(openai.APIStatusError, match=r"not found|No stored response"):
                await refused
        await owner.create(**ask("Two", previous_response_id=first.id))
        assert texts(worker) == ["One", first.output_text, "Two"]


async def test_a_late_developer_message_leaves_the_history_cached(worker, create):
    first = await create(
        [{"role": "developer", "content": "Be brief."}, *chat(new_text())["messages"]]
    )
    later = [{"role": "developer", "content": "Be kind."}, {"role": "user", "content": "Go on."}]
    second = await create(later, previous_response_id=first.id)
    assert second.usage.input_tokens_details.cached_tokens >= first.usage.input_tokens - 16


async def test_what_is_not_served_is_refused_by_name(fleet, worker):
    file = {"type": "input_file", "file_id": "f"}
    for cause, options in {
        "background": {"background": True},
        "conversation": {"conversation": "conv_1"},
        "web_search": {"tools": [{"type": "web_search"}]},
        "input_file": {"input": [{"role": "user", "content": [file]}]},
        "tool_search_call": {"input": [{"type": "tool_search_call", "arguments": {}}]},
        "not in `tools`": {"tools": [SEARCH], "tool_choice": {"type": "function", "name": "b"}},
        "must not be empty": {"input": []},
        "prompt_cache_options": {"prompt_cache_options": {"ttl": "2d"}},
        "top_p": {"top_p": 7},
    }.items():
        with pytest.raises(openai.BadRequestError, match=cause):
            await fleet.client.responses.create(**ask() | options)
    with pytest.raises(openai.BadRequestError, match="Compaction"):
        await fleet.client.responses.compact(model=MODEL)
    with pytest.raises(openai.BadRequestError, match="background"):
        await fleet.client.responses.cancel("resp_1")


async def test_an_error_in_mid_stream_is_raised_and_nothing_is_stored(fleet, worker):
    async def fails_late(request):
        error = event({"error": {"message": "Dead.", "code": 500}})
        return web.Response(body=chunk(content="a") + error + DONE)

    worker.tap.handlers[CHAT] = fails_late
    events = []
    with pytest.raises(openai.APIError, match="Dead"):
        async for each in await fleet.client.responses.create(**ask(stream=True)):
            events.append(each)
    assert events[-1].delta == "a"
    with pytest.raises(openai.NotFoundError):
        await fleet.client.responses.retrieve(events[0].response.id)


async def test_large_bodies_and_chains_are_served_up_to_their_limits(fleet, worker, monkeypatch):
    create = fleet.client.responses.create
    monkeypatch.setattr("warmroute.router.dialects.responses.history.MAX_HISTORY_BYTES", 3 << 20)
    large = [{"role": "user", "content": "Hello", "unknown": "a" * 2**21}]
    first = await create(**ask(large))
    second = await create(**ask(large, previous_response_id=first.id))
    with pytest.raises(openai.BadRequestError, match="conversation is larger"):
        await create(**ask(previous_response_id=second.id))
    async with fleet.http.post(fleet.url + "/v1/responses", json=ask([0] * 2**21)) as reply:
        assert "commas and brackets" in (await reply.json())["error"]["message"]
