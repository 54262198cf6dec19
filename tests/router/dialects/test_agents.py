"""Ten turns of tool calls through the official SDKs, on both kinds of engine."""

import json
import random

import pytest

from tests.support.builtin import MODEL
from tests.support.fleet import run_fleet
from tests.support.vllm import trl_template
from warmroute.benchmarks.prompts import WORDS

MARK = {"cache_control": {"type": "ephemeral"}}
SCHEMA = {"type": "object", "properties": {"path": {"type": "string"}}, "required": ["path"]}


def words(rng, count):
    return "".join(rng.choices(WORDS, k=count))


def text(content, **more):
    return {"type": "text", "text": content, **more}


async def openai_turns(fleet, rng):
    """Yields each turn's prompt tokens and how many of them were read from the cache."""
    tools = [{"type": "function", "function": {"name": "read", "parameters": SCHEMA}}]
    messages = [{"role": role, "content": words(rng, 400)} for role in ("system", "user")]
    for turn in range(10):
        options = {"prompt_cache_options": {"ttl": "30m"}, "stream": turn % 2 == 1}
        served = await fleet.serve(
            model=MODEL, messages=messages, tools=tools, max_tokens=3, **options
        )
        yield served.prompt_tokens, served.cached_tokens
        function = {"name": "read", "arguments": json.dumps({"path": words(rng, 2)})}
        call = {"id": f"call{turn:05}", "type": "function", "function": function}
        messages.append({"role": "assistant", "content": "", "tool_calls": [call]})
        messages.append({"role": "tool", "tool_call_id": call["id"], "content": words(rng, 40)})


async def anthropic_turns(fleet, rng, as_claude_code=False):
    tools = [{"name": "read", "description": "Reads a file.", "input_schema": SCHEMA}]
    system = [text(words(rng, 20), **MARK), text(words(rng, 400), **MARK)]
    messages = [{"role": "user", "content": [text(words(rng, 400))]}]
    for turn in range(10):
        *earlier, last = messages
        marked = last | {"content": [*last["content"][:-1], last["content"][-1] | MARK]}
        request = {"model": MODEL, "system": system, "tools": tools, "max_tokens": 3}
        request["messages"] = [*earlier, marked]
        if as_claude_code:
            billing = text(f"x-anthropic-billing-header: cc_version=2; cch={rng.random()};")
            reminder = {"role": "system", "content": words(rng, 15)}
            messages.append(reminder)
            request["messages"].append(reminder)
            request |= {
                "system": [billing, *system],
                "thinking": {"type": "adaptive"},
                "extra_headers": {"x-claude-code-session-id": "s"},
                "extra_body": {"context_management": {"edits": []}},
                "extra_query": {"beta": "true"},
            }
        async with fleet.anthropic.messages.stream(**request) as stream:
            first = await anext(aiter(stream))
            opening_tokens = first.message.usage.cache_read_input_tokens
            usage = (await stream.get_final_message()).usage
        read_tokens = usage.cache_read_input_tokens
        assert opening_tokens == read_tokens
        # The last marker is refused once the conversation outgrows a small cache's lease budget.
        assert stream.response.headers["x-warmroute-markers"].startswith("short, granted, ")
        yield usage.input_tokens + usage.cache_creation_input_tokens + read_tokens, read_tokens
        use = {"type": "tool_use", "id": f"call{turn:05}", "name": "read", "input": {"path": "a"}}
        thinking = {"type": "thinking", "thinking": words(rng, 10), "signature": "s"}
        result = {"type": "tool_result", "tool_use_id": use["id"], "content": words(rng, 40)}
        messages.append({"role": "assistant", "content": [thinking, use]})
        messages.append({"role": "user", "content": [result]})


CLIENTS = {
    "openai": openai_turns,
    "anthropic": anthropic_turns,
    "claude code": lambda fleet, rng: anthropic_turns(fleet, rng, as_claude_code=True),
}


async def read_share(fleet, client):
    """Each turn could reuse the whole of the turn before."""
    turns = [turn async for turn in CLIENTS[client](fleet, random.Random(client))]
    prompt_tokens, read_tokens = zip(*turns, strict=True)
    assert prompt_tokens == tuple(sorted(set(prompt_tokens)))
    return sum(read_tokens[1:]) / sum(prompt_tokens[:-1])


@pytest.mark.parametrize("client", CLIENTS)
@pytest.mark.parametrize(("template", "in_place"), [("qwen3", True), ("qwen3_5_think", False)])
async def test_on_the_built_in_engine(client, template, in_place):
    source = trl_template(template)
    async with run_fleet(chat_templates={MODEL: source}) as fleet:
        for name in ("w0", "w1"):
            await fleet.add_worker(name, chat_template=source)
        assert fleet.pool.reader.keeps_late_system == in_place
        assert await read_share(fleet, client) >= 0.95


@pytest.fixture
async def on_vllm(vllm_engines, fleet):
    for name, engine in zip(("v0", "v1"), vllm_engines, strict=True):
        await fleet.attach(name, engine.url)
    return fleet


@pytest.mark.parametrize("client", CLIENTS)
async def test_on_vllm(on_vllm, client):
    assert await read_share(on_vllm, client) >= 0.95


async def test_anthropics_other_calls_on_vllm(on_vllm):
    client, prompt = on_vllm.anthropic, words(random.Random(0), 4000)
    request = {"model": MODEL, "messages": [{"role": "user", "content": prompt}]}
    counted = (await client.messages.count_tokens(**request)).input_tokens
    async with on_vllm.http.post(on_vllm.url + "/tokenize", json=request) as reply:
        assert (await reply.json())["count"] == counted
    assert (await client.messages.create(**request, max_tokens=0)).content == []

    # Claude Code asks for more output than many a context has room for.
    reply = await client.messages.create(**request, max_tokens=8000)
    assert reply.stop_reason == "model_context_window_exceeded"
    assert reply.usage.output_tokens == 4096 - counted
    assert reply.usage.cache_read_input_tokens == (counted - 1) // 16 * 16
