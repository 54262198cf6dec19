"""Gemini's SDK, on the built-in engine."""

import asyncio
import json

import pytest
from aiohttp import web
from google.genai import errors, types
from pydantic import BaseModel

from tests.support.builtin import MODEL
from tests.support.fleet import CHAT, chat, new_text
from tests.support.gemini import gemini_client
from tests.support.said import DONE, answers, chunk, event

SHORT = {"max_output_tokens": 2}
CALL = {"id": "c1", "type": "function", "function": {"name": "search", "arguments": '{"q":"é"}'}}


@pytest.fixture
def client(fleet):
    return gemini_client(fleet)


@pytest.fixture(params=["whole", "streamed"])
def generate(request, client):
    """Returns the reply's parts and its last chunk."""

    async def generate(contents="Hello", model=MODEL, **config):
        asked = {"model": model, "contents": contents, "config": SHORT | config}
        if request.param == "whole":
            chunks = [await client.models.generate_content(**asked)]
        else:
            chunks = [each async for each in await client.models.generate_content_stream(**asked)]
        return [part for each in chunks for part in each.parts], chunks[-1]

    return generate


async def test_a_prefix_written_through_chat_is_read_and_counted(fleet, worker, client, generate):
    text = new_text()
    served = await fleet.serve(**chat(text))
    parts, last = await generate(text)
    assert "".join(part.text for part in parts)
    assert last.candidates[0].finish_reason == types.FinishReason.MAX_TOKENS
    usage = last.usage_metadata
    assert usage.cached_content_token_count == (served.prompt_tokens - 1) // 16 * 16
    assert (usage.candidates_token_count, usage.total_token_count) == (2, served.prompt_tokens + 2)
    counted = await client.models.count_tokens(model=MODEL, contents=text)
    assert counted.total_tokens == usage.prompt_token_count == served.prompt_tokens


async def test_thoughts_text_and_calls_come_back_as_they_went_out(worker, generate):
    message = {"role": "assistant", "reasoning": "Hm, so.", "content": "Yes, I will."}
    answers(worker.tap, message | {"tool_calls": [CALL]}, "tool_calls")
    parts, last = await generate()
    assert not any(part.thought for part in parts)
    assert (last.function_calls[0].args, last.candidates[0].finish_reason) == ({"q": "é"}, "STOP")

    parts, _ = await generate(thinking_config={"include_thoughts": True})
    result = types.Part.from_function_response(name="search", response={"output": "Found."})
    said = [types.ModelContent(parts=[part]) for part in parts]
    await generate([types.UserContent("Hello"), *said, types.UserContent([result])])
    assert worker.tap.last_body["messages"][1:] == [
        message | {"tool_calls": [CALL]},
        {"role": "tool", "tool_call_id": "c1", "content": "Found."},
    ]


async def test_the_sdks_chat_keeps_a_streamed_turn(worker, client):
    answers(worker.tap, {"content": "One two three."})
    session = client.chats.create(model=MODEL)
    async for _ in await session.send_message_stream("Count."):
        pass
    await session.send_message("Again.")
    assert worker.tap.last_body["messages"][1] == {"role": "assistant", "content": "One two three."}


async def test_the_sdk_calls_a_python_function_by_itself(worker, client):
    def search(q: str, limit: int | None = None) -> str:
        """Finds things."""
        answers(worker.tap, {"content": "Done."})
        return f"Found {q}."

    answers(worker.tap, {"tool_calls": [CALL]}, "tool_calls")
    reply = await client.models.generate_content(
        model=MODEL, contents="Go.", config={"tools": [search]}
    )
    assert reply.text == "Done."
    body = worker.tap.last_body
    assert json.loads(body["messages"][-1]["content"]) == {"result": "Found é."}
    assert body["tools"][0]["function"]["parameters"]["properties"]["q"]["type"] == "string"


async def test_settings_and_a_schema_reach_the_engine(worker, generate):
    class Answer(BaseModel):
        name: str
        sizes: list[int] | None = None

    answers(worker.tap, {"content": '{"name": "a"}'})
    await generate(
        system_instruction="Be brief.",
        top_k=5,
        stop_sequences=["x"],
        thinking_config={"thinking_budget": 0},
        response_mime_type="application/json",
        response_schema=Answer,
    )
    body = worker.tap.last_body
    assert (body["top_k"], body["stop"], body["max_tokens"]) == (5, ["x"], 2)
    assert body["chat_template_kwargs"] == {"enable_thinking": False, "thinking": False}
    assert body["messages"][0]["role"] == "system"
    schema = body["response_format"]["json_schema"]["schema"]
    assert (schema["type"], schema["required"]) == ("object", ["name"])
    assert [each["type"] for each in schema["properties"]["sizes"]["anyOf"]] == ["array", "null"]


async def test_media_arrive_in_standard_base64_and_text_files_as_text(worker, generate):
    answers(worker.tap, {"content": "a"})
    image = types.Part.from_bytes(data=b"\xfb\xff\xfe\x00", mime_type="image/png")
    notes = types.Part.from_bytes(data="\ufeffé???>>>".encode(), mime_type="text/plain")
    await generate([image, notes])
    assert worker.tap.last_body["messages"][0]["content"] == [
        {"type": "image_url", "image_url": {"url": "data:image/png;base64,+//+AA=="}},
        {"type": "text", "text": "é???>>>"},
    ]


@pytest.mark.parametrize("version", ["v1", "v1beta"])
async def test_models_are_listed_in_each_dialects_shape(fleet, worker, version):
    client = gemini_client(fleet, version=version)
    (listed,) = [model async for model in await client.models.list()]
    assert listed == await client.models.get(model=MODEL)
    assert (listed.name, listed.input_token_limit) == (f"models/{MODEL}", fleet.pool.context_tokens)
    assert (
        await client.models.generate_content(model=listed.name, contents="a", config=SHORT)
    ).text
    assert (await fleet.client.models.list()).data[0].id == MODEL


async def test_errors_have_googles_shape(fleet, client, generate):
    with pytest.raises(errors.ServerError, match="503 UNAVAILABLE"):
        await generate()
    await fleet.add_worker("w0", context_tokens=100)
    with pytest.raises(errors.ClientError, match="404 NOT_FOUND"):
        await generate(model="gemini")
    with pytest.raises(errors.ClientError, match=r"404 NOT_FOUND.*mbedContent"):
        await client.models.embed_content(model=MODEL, contents="a")
    for cause, options in {
        "context length": {"contents": new_text()},
        "top_p": {"top_p": 7},
        "googleSearch": {"tools": [{"google_search": {}}]},
        "candidateCount": {"candidate_count": 2},
    }.items():
        with pytest.raises(errors.ClientError, match=f"400 INVALID_ARGUMENT.*{cause}"):
            await generate(**options)


async def test_pings_are_skipped_and_a_late_error_is_raised(worker, client, monkeypatch):
    monkeypatch.setattr("warmroute.router.outlet.PING_S", 0.01)

    async def fails_late(request):
        await asyncio.sleep(0.05)
        error = event({"error": {"message": "Dead.", "code": 500}})
        return web.Response(body=chunk(content="a") + error + DONE)

    worker.tap.handlers[CHAT] = fails_late
    stream = await client.models.generate_content_stream(model=MODEL, contents="a")
    assert (await anext(stream)).text == "a"
    with pytest.raises(errors.ServerError, match=r"500 INTERNAL.*Dead"):
        await anext(stream)


async def test_a_hand_written_request_streams_as_an_array(fleet, worker):
    answers(worker.tap, {"content": "One two."})
    body = {
        "system_instruction": {"parts": {"text": "Be brief."}},
        "contents": {"parts": {"text": "Hello"}},
        "generation_config": {"max_output_tokens": "7"},
    }
    url = f"{fleet.url}/v1beta/models/{MODEL}:streamGenerateContent"
    async with fleet.http.post(url, json=body) as reply:
        chunks = await reply.json()
    texts = [each["candidates"][0]["content"]["parts"][0]["text"] for each in chunks]
    assert "".join(texts) == "One two."
    assert (len(worker.tap.last_body["messages"]), worker.tap.last_body["max_tokens"]) == (2, 7)


@pytest.mark.parametrize("path", [f"models/{MODEL}:countTokens", "cachedContents"])
async def test_a_large_body_is_served_unless_it_has_too_many_values(fleet, worker, path):
    url, body = f"{fleet.url}/v1/{path}", {"model": MODEL, "contents": [{"parts": {"text": "a"}}]}
    async with fleet.http.post(url, json=body | {"unknown": "a" * 2**21}) as reply:
        assert reply.status == 200
    async with fleet.http.post(url, json=body | {"contents": [{}] * 2**21}) as reply:
        assert "commas and brackets" in (await reply.json())["error"]["message"]
