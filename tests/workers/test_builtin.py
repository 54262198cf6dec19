"""The built-in engine through the official SDK, and beside vLLM where they should agree."""

import asyncio
import re
from dataclasses import replace

import aiohttp
import openai
import pytest

from tests.support.builtin import MODEL, sim_engine, tokenizer
from tests.support.watching import eventually
from warmroute.workers.engine.profile import Profile
from warmroute.workers.engine.sim import SimExecutor

pytestmark = pytest.mark.filterwarnings("ignore:deprecated")  # The SDK on completions.

CHAT = [{"role": "user", "content": "Say something about caches. " * 12}]
PROMPT = list(range(100, 170))


@pytest.fixture
async def url():
    async with sim_engine(served_names=[MODEL, "alias"], adapters=["poet"]) as url:
        yield url


@pytest.fixture
async def client(url):
    async with openai.AsyncOpenAI(base_url=f"{url}/v1", api_key="any", max_retries=0) as client:
        yield client


async def cached_tokens(client, prompt, model=MODEL, **extra):
    reply = await client.completions.create(
        model=model, prompt=prompt, max_tokens=1, extra_body=extra
    )
    return reply.usage.prompt_tokens_details.cached_tokens


async def post(url, **request):
    async with aiohttp.request("POST", url, **request) as reply:
        return reply.status, await reply.json()


async def gauge(url, name):
    async with aiohttp.request("GET", f"{url}/metrics") as reply:
        return float(re.search(rf"^vllm:{name}\S* (.*)", await reply.text(), re.M)[1])


async def test_a_stream_says_what_the_whole_reply_says_and_hits_its_prompt(client):
    whole = await client.chat.completions.create(model=MODEL, messages=CHAT, max_tokens=40)
    stream = await client.chat.completions.create(
        model=MODEL,
        messages=CHAT,
        max_completion_tokens=40,
        stream=True,
        stream_options={"include_usage": True},
    )
    first, *middle, last = [chunk async for chunk in stream]

    assert first.choices[0].delta.role == "assistant"
    text = "".join(chunk.choices[0].delta.content for chunk in middle)
    assert text == whole.choices[0].message.content != ""
    assert [chunk.choices[0].finish_reason for chunk in middle] == [None] * 39 + ["length"]
    prompt_tokens = len(tokenizer().chat_tokens({"messages": CHAT}))
    assert (whole.usage.prompt_tokens, whole.usage.completion_tokens) == (prompt_tokens, 40)
    assert whole.usage.prompt_tokens_details.cached_tokens == 0
    assert last.choices == []
    assert last.usage.prompt_tokens_details.cached_tokens == (prompt_tokens - 1) // 16 * 16


async def test_output_is_cached_for_the_next_turn(client):
    reply = await client.completions.create(model=MODEL, prompt=PROMPT, max_tokens=30)
    output = tokenizer().text_tokens(reply.choices[0].text)
    assert await cached_tokens(client, [*PROMPT, *output, 7]) == 96


async def test_aliases_share_prefixes_while_salts_and_adapters_do_not(client):
    variants = [{}, {"model": "poet"}, {"cache_salt": "a"}, {"model": "poet", "cache_salt": "a"}]
    assert [await cached_tokens(client, PROMPT, **variant) for variant in variants] == [0] * 4
    assert [await cached_tokens(client, PROMPT, **variant) for variant in variants] == [64] * 4
    assert await cached_tokens(client, PROMPT, model="alias") == 64


async def test_a_chat_with_no_limit_ends_by_itself_unless_eos_is_ignored():
    async with sim_engine(context_tokens=160) as url:
        body = {"messages": CHAT}
        _, ended = await post(f"{url}/v1/chat/completions", json=body)
        _, filled = await post(f"{url}/v1/chat/completions", json=body | {"ignore_eos": True})
    assert ended["choices"][0]["finish_reason"] == "stop"
    assert ended["choices"][0]["message"]["content"].endswith("runs no model.")
    assert (filled["choices"][0]["finish_reason"], filled["usage"]["total_tokens"]) == (
        "length",
        160,
    )


async def test_a_stop_string_that_spans_tokens_is_never_sent(client, url):
    stream = await client.completions.create(
        model=MODEL, prompt="hi", max_tokens=900, stop=["wer is sim"], stream=True
    )
    choices = [chunk.choices[0] async for chunk in stream]
    assert "".join(choice.text for choice in choices) == " This ans"
    assert choices[-1].finish_reason == "stop"
    assert await gauge(url, "num_requests_running") == 0


@pytest.mark.parametrize("stream", [False, True])
async def test_a_disconnect_aborts_running_and_waiting_requests(stream):
    async with sim_engine(profile=Profile(step_s=0.5, batch_sequences=1)) as url:
        body = {"prompt": PROMPT, "max_tokens": 10_000, "stream": stream}

        async def listen():
            async with aiohttp.request("POST", f"{url}/v1/completions", json=body) as reply:
                await reply.read()

        async def counts_are(running, waiting, usage_above_zero):
            names = "num_requests_running", "num_requests_waiting", "kv_cache_usage_perc"
            seen = [await gauge(url, name) for name in names]
            return (*seen[:2], seen[2] > 0) == (running, waiting, usage_above_zero)

        listeners = [asyncio.create_task(listen()) for _ in range(2)]
        await eventually(lambda: counts_are(1, 1, True))
        for listener in listeners:
            listener.cancel()
        await eventually(lambda: counts_are(0, 0, False))


async def test_a_reset_empties_the_cache(client, url):
    await cached_tokens(client, PROMPT)
    assert await post(f"{url}/reset_prefix_cache") == (200, {"success": True})
    assert await cached_tokens(client, PROMPT) == 0


async def test_a_failed_step_fails_its_request_and_leaves_nothing_cached(client, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr(SimExecutor, "_next_token", lambda *_: 1 / 0)
        with pytest.raises(openai.InternalServerError):
            await cached_tokens(client, PROMPT)
        stream = await client.completions.create(model=MODEL, prompt=PROMPT, stream=True)
        with pytest.raises(openai.APIError, match="failed to run"):
            await anext(stream)
    assert await cached_tokens(client, PROMPT) == 0


async def test_preempted_requests_finish_with_their_whole_output():
    profile = replace(Profile(), step_s=0, cache_tokens=160)
    async with sim_engine(profile=profile) as url:
        bodies = [{"prompt": [token] * 40, "max_tokens": 100} for token in range(4)]
        replies = await asyncio.gather(*(post(f"{url}/v1/completions", json=b) for b in bodies))
    assert [reply["usage"]["completion_tokens"] for _, reply in replies] == [100] * 4
    assert len({reply["choices"][0]["text"] for _, reply in replies}) == 1


@pytest.mark.parametrize(
    ("body", "cause"),
    [
        (b'{"prompt": ', "truncated"),
        (b"[]", "Expected `object`"),
        (b'{"prompt": "\xff"}', "UTF-8"),
        (b'{"x": ' + b"[" * 100_000, "recursion"),
        (b"{}", "prompt"),
        (b'{"prompt": ["a", "b"]}', "one prompt"),
        (b'{"prompt": "a", "n": 2}', "one choice"),
        (b'{"prompt": "a", "max_tokens": 10000000}', "the whole context"),
        (b'{"prompt": "a", "stop": [""]}', "stop"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
async def test_a_bad_request_is_told_the_cause(url, body, cause):
    status, reply = await post(f"{url}/v1/completions", data=body)
    assert (status, reply["error"]["code"]) == (400, 400)
    assert cause in reply["error"]["message"]


async def test_statuses_usage_and_rendering_are_vllms(vllm_engines):
    vllm = vllm_engines[0]
    vllm.reset_cache()
    requests = [
        ("completions", {"prompt": PROMPT, "max_tokens": 3}),
        ("completions", {"prompt": [PROMPT], "ignore_eos": True}),
        ("completions", {"prompt": PROMPT[:64], "max_tokens": 1}),
        ("completions", {"prompt": "Some text. " * 9, "max_tokens": 2, "cache_salt": "s"}),
        ("completions", {"prompt": [5] * 4090, "max_tokens": 50}),
        ("completions", {"prompt": [5] * 4096}),
        ("completions", {"prompt": []}),
        ("completions", {"prompt": [-1]}),
        ("completions", {"prompt": [10**6]}),
        ("completions", {"prompt": "a", "model": "other"}),
        ("completions", {"prompt": "a", "max_tokens": 0}),
        ("completions", {"prompt": "a", "max_tokens": 4097}),
        ("completions", {"prompt": "a", "top_p": 0}),
        ("completions", {"prompt": "a", "cache_salt": ""}),
        ("completions", {"prompt": "a", "stream_options": {"include_usage": True}}),
        ("completions/render", {"prompt": "Some text."}),
        ("chat/completions", {"messages": CHAT, "max_tokens": 2, "unknown": 1}),
        ("chat/completions", {"messages": "hello"}),
        ("chat/completions/render", {"messages": CHAT}),
    ]

    def essence(status, reply):
        if status != 200:
            return status, reply["error"]["code"], set(reply["error"])
        if "usage" not in reply:
            return reply[0]["token_ids"] if isinstance(reply, list) else reply["token_ids"]
        usage = reply["usage"]
        counts = usage["prompt_tokens"], usage["completion_tokens"], usage["total_tokens"]
        cached = usage["prompt_tokens_details"]["cached_tokens"]
        return reply["object"], reply["choices"][0]["finish_reason"], counts, cached

    async with sim_engine(chat_template=vllm.chat_template, cache_tokens=4096) as url:
        for path, body in requests:
            ours = await post(f"{url}/v1/{path}", json=body)
            theirs = await post(f"{vllm.url}/v1/{path}", json=body)
            assert essence(*ours) == essence(*theirs), (path, str(body)[:80])
