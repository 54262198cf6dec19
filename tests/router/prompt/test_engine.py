"""The reader beside an engine: checking itself, and asking where it cannot know."""

import json
import random

import pytest
from aiohttp import web

from tests.support import chats
from tests.support.vllm import trl_template
from warmroute.protos.digest import chain
from warmroute.router.prompt import PromptError, Tokenizer, reader
from warmroute.router.prompt.engine import EngineRenderer
from warmroute.router.prompt.model_files import ModelFiles
from warmroute.router.prompt.template import ChatSettings

RENDER = "/v1/chat/completions/render"
HELLO = {"messages": [{"role": "user", "content": "Hello  12 " * 9}]}


@pytest.fixture
def asked(monkeypatch):
    """The kind of each request that an engine is asked to render."""
    kinds, render = [], EngineRenderer.render

    async def counting(self, url, kind, fields, media):
        kinds.append(kind)
        return await render(self, url, kind, fields, media)

    monkeypatch.setattr(EngineRenderer, "render", counting)
    return kinds


def assert_tokens(prompt, tokens, exact=True):
    assert (prompt.token_count, prompt.exact) == (len(tokens), exact)
    assert list(prompt.digests[16]) == chain(1, tokens, 16)


@pytest.mark.parametrize("loadable", [True, False])
async def test_tokens_equal_a_live_engines(loadable, vllm_engines, open_reader, asked):
    engine = vllm_engines[0]
    # The reader is not told the engine's template.
    source = engine.model if loadable else "/no/such/folder"
    read = await open_reader(engine.url, source, None, engine.model, engine.context_tokens)
    asked.clear()
    rng = random.Random(0)
    bodies = [body for _ in range(50) if "continue_final_message" not in (body := chats.chat(rng))]
    assert any("tool_calls" in json.dumps(body) for body in bodies)
    for body in bodies:
        assert_tokens(await read(body), json.loads(engine.post(RENDER, body))["token_ids"])
    batch = {"prompt": ["a  12 " * 20, "b"]}
    first, _ = json.loads(engine.post("/v1/completions/render", batch))
    assert_tokens(await read(batch), first["token_ids"])
    assert len(asked) == (0 if loadable else len(bodies) + 1)


async def test_a_live_engine_decides_what_is_not_modelled(vllm_engines, open_reader):
    engine = vllm_engines[0]
    read = await open_reader(engine.url, engine.model, None, engine.model)
    body = {
        "messages": [{"role": "developer", "content": "Be brief", "tools": []}, *HELLO["messages"]]
    }
    assert_tokens(await read(body), json.loads(engine.post(RENDER, body))["token_ids"])
    with pytest.raises(PromptError, match="trust-request-chat-template"):
        await read(HELLO | {"chat_template": "{{ 1 }}"})


async def test_a_live_engine_without_render_routes_is_checked_by_tokenize(
    vllm_engines, open_reader, serve, asked
):
    engine = vllm_engines[0]

    async def tokenize(request):
        return web.Response(body=engine.post("/tokenize", await request.json()))

    url = await serve({"/tokenize": tokenize})
    tokens = json.loads(engine.post(RENDER, HELLO))["token_ids"]
    for template, agrees in [(engine.chat_template, True), (None, False)]:
        read = await open_reader(url, engine.model, template, engine.model)
        asked.clear()
        assert_tokens(await read(HELLO), tokens, exact=agrees)
        assert asked == ([] if agrees else ["chat"])


def render_routes(tokenizer, seen=None):
    async def render(request):
        body = await request.json()
        if seen is not None:
            seen.append(body)
        if "prompt" in body:
            return web.json_response([{"token_ids": tokenizer.text_tokens(body["prompt"])}])
        return web.json_response({"token_ids": tokenizer.chat_tokens(body)})

    return {RENDER: render, "/v1/completions/render": render}


async def test_unknown_default_kwargs_send_chats_to_the_engine(open_reader, serve, folder_of):
    files, template = ModelFiles.load(folder_of("smollm2")), trl_template("qwen3")
    settings = ChatSettings(template, default_chat_template_kwargs={"enable_thinking": False})
    engine, seen = Tokenizer(files, files.specs[0], settings), []
    read = await open_reader(await serve(render_routes(engine, seen)), template=template)
    seen.clear()
    assert_tokens(await read(HELLO | {"kv_transfer_params": {}}), engine.chat_tokens(HELLO))
    assert_tokens(await read({"prompt": "a b"}), engine.text_tokens("a b"))
    assert [set(body) for body in seen] == [{"messages", "model", "mm_payload"}]


async def test_the_pipeline_that_the_engine_runs_is_chosen(open_reader, serve, folder_of, asked):
    files = ModelFiles.load(folder_of("smollm2"))
    rebuilt, as_written = (Tokenizer(files, spec, ChatSettings()) for spec in files.specs)
    assert rebuilt.chat_tokens(HELLO) != as_written.chat_tokens(HELLO)
    read = await open_reader(await serve(render_routes(as_written)))
    asked.clear()
    assert_tokens(await read(HELLO), as_written.chat_tokens(HELLO))
    assert not asked


async def failing(request):
    return web.Response(status=500)


async def test_an_engine_that_was_failing_is_checked_later(
    open_reader, serve, folder_of, monkeypatch
):
    monkeypatch.setattr(reader, "RECHECK_S", 0)
    engine = Tokenizer.load(folder_of("smollm2"))
    read = await open_reader(await serve({RENDER: failing}))
    assert_tokens(await read(HELLO), engine.chat_tokens(HELLO), exact=False)
    assert_tokens(
        await read(HELLO, url=await serve(render_routes(engine))), engine.chat_tokens(HELLO)
    )


@pytest.mark.parametrize("routes", [{}, {RENDER: failing}])
async def test_with_no_way_to_know_the_tokens_a_request_still_goes(routes, open_reader, serve):
    read = await open_reader(await serve(routes), source="/no/such/folder")
    prompt = await read(HELLO)
    assert (prompt.exact, list(prompt.digests[16])) == (False, [])
    assert 10 < prompt.token_count < 100


async def test_the_engines_tokens_are_matched_only_up_to_its_first_media(open_reader, serve):
    async def render(request):
        spans = {"image": [{"offset": 70, "length": 9}], "audio": [{"offset": 40, "length": 9}]}
        return web.json_response(
            {"token_ids": [*range(99)], "features": {"mm_placeholders": spans}}
        )

    read = await open_reader(await serve({RENDER: render}), source="/no/such/folder")
    image = {"type": "image_url", "image_url": {"url": "data:image/png;base64,AAAA"}}
    prompt = await read({"messages": [{"role": "user", "content": [image]}]})
    assert (prompt.token_count, list(prompt.digests[16])) == (99, chain(1, range(40), 16))


async def test_the_first_engine_to_appear_is_checked_with_its_key(open_reader, serve, folder_of):
    tokenizer = Tokenizer.load(folder_of("smollm2"))

    async def render(request):
        if request.headers.get("Authorization") != "Bearer k":
            raise web.HTTPUnauthorized
        return web.json_response({"token_ids": tokenizer.chat_tokens(await request.json())})

    read = await open_reader(url="", api_key="k")
    body = {"messages": [{"role": "user", "content": "Hello"}]}
    alone = await read(body)
    assert (alone.token_count, alone.exact) == (len(tokenizer.chat_tokens(body)), False)
    assert not (await read(body | {"chat_template": "a"})).digests[16]
    assert (await read(body, url=await serve({"/v1/chat/completions/render": render}))).exact
