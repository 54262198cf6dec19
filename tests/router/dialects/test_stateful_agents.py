"""Ten turns of tool calls through the Responses and Gemini SDKs, on both kinds of engine."""

import random
from functools import partial

import pytest
from google.genai import types

from tests.support.builtin import MODEL
from tests.support.fleet import run_fleet
from tests.support.gemini import gemini_client
from tests.support.vllm import trl_template
from warmroute.benchmarks.prompts import WORDS

SCHEMA = {"type": "object", "properties": {"path": {"type": "string"}}, "required": ["path"]}
READ = {"name": "read", "description": "Reads a file.", "parameters": SCHEMA}


def words(rng, count):
    return "".join(rng.choices(WORDS, k=count))


async def responses_turns(fleet, rng, stored):
    """Yields each turn's prompt tokens and how many of them were read from the cache."""
    options = {"model": MODEL, "instructions": words(rng, 400), "max_output_tokens": 3}
    options |= {"tools": [{"type": "function", **READ}], "store": stored}
    items = [{"role": "user", "content": words(rng, 400)}]
    for turn in range(10):
        response = await fleet.client.responses.create(input=items, stream=turn % 2 == 1, **options)
        if turn % 2:
            response = [each async for each in response][-1].response
        yield response.usage.input_tokens, response.usage.input_tokens_details.cached_tokens
        if stored:
            items, options["previous_response_id"] = [], response.id
        else:
            items += response.output
        call = {"call_id": f"call{turn:05}", "name": "read", "arguments": '{"path": "a"}'}
        result = {"call_id": call["call_id"], "output": words(rng, 40)}
        items += [{"type": "function_call", **call}, {"type": "function_call_output", **result}]


async def gemini_turns(fleet, rng, named):
    client = gemini_client(fleet)
    config = {"system_instruction": words(rng, 400), "tools": [{"function_declarations": [READ]}]}
    if named:
        cache = await client.caches.create(model=MODEL, config=config)
        config = {"cached_content": cache.name}
    contents = [types.UserContent(words(rng, 400))]
    asked = {"model": MODEL, "contents": contents, "config": config | {"max_output_tokens": 3}}
    for turn in range(10):
        if turn % 2:
            chunks = [each async for each in await client.models.generate_content_stream(**asked)]
        else:
            chunks = [await client.models.generate_content(**asked)]
        usage = chunks[-1].usage_metadata
        if named:
            assert usage.cached_content_token_count >= cache.usage_metadata.total_token_count - 16
        yield usage.prompt_token_count, usage.cached_content_token_count
        call = types.Part.from_function_call(name="read", args={"path": "a"})
        result = types.Part.from_function_response(name="read", response={"text": words(rng, 40)})
        contents += [each.candidates[0].content for each in chunks]
        contents += [types.ModelContent([call]), types.UserContent([result])]


CLIENTS = {
    "responses, stored": partial(responses_turns, stored=True),
    "responses, resent": partial(responses_turns, stored=False),
    "gemini": partial(gemini_turns, named=False),
    "gemini, named cache": partial(gemini_turns, named=True),
}


@pytest.fixture(params=["built-in", "vllm"])
async def two_workers(request):
    source = trl_template("qwen3")
    async with run_fleet(chat_templates={MODEL: source}) as fleet:
        for number, name in enumerate(("w0", "w1")):
            if request.param == "vllm":
                await fleet.attach(name, request.getfixturevalue("vllm_engines")[number].url)
            else:
                await fleet.add_worker(name, chat_template=source, context_tokens=4096)
        yield fleet


async def test_each_turn_reads_the_whole_of_the_turn_before(two_workers):
    for name, client in CLIENTS.items():
        turns = [turn async for turn in client(two_workers, random.Random(name))]
        prompt_tokens, read_tokens = zip(*turns, strict=True)
        assert prompt_tokens == tuple(sorted(set(prompt_tokens)))
        assert sum(read_tokens[1:]) / sum(prompt_tokens[:-1]) >= 0.95, name


async def test_a_prompt_with_tools_is_one_prefix_in_three_dialects(two_workers):
    client, gemini = two_workers.client, gemini_client(two_workers)
    rng = random.Random(0)
    rules, text = words(rng, 300), words(rng, 300)
    tools = [{"function_declarations": [READ]}]
    forced = {"function_calling_config": {"mode": "ANY"}}
    config = {"system_instruction": rules, "contents": text, "tools": tools, "tool_config": forced}
    cache = await gemini.caches.create(model=MODEL, config=config)
    warmed = await client.responses.create(
        model=MODEL,
        instructions=rules,
        input=text,
        tools=[{"type": "function", "strict": False, **READ}],
        tool_choice="required",
        prompt_cache_options={"prewarm": True},
    )
    messages = [{"role": "system", "content": rules}, {"role": "user", "content": text}]
    served = await two_workers.serve(
        model=MODEL, messages=messages, tools=[{"type": "function", "function": READ}], max_tokens=1
    )
    assert served.prompt_tokens == warmed.usage.input_tokens
    assert served.cached_tokens == warmed.usage.input_tokens_details.cached_tokens
    assert served.cached_tokens >= cache.usage_metadata.total_token_count // 16 * 16 > 600


async def test_an_output_limit_past_the_context_ends_at_the_context(two_workers):
    context_tokens = two_workers.pool.context_tokens
    text = words(random.Random(1), context_tokens - 50)
    response = await two_workers.client.responses.create(
        model=MODEL, input=text, max_output_tokens=65_536, extra_body={"ignore_eos": True}
    )
    assert (response.status, response.usage.total_tokens) == ("incomplete", context_tokens)
    reply = await gemini_client(two_workers).models.generate_content(
        model=MODEL, contents=text, config={"max_output_tokens": 65_536}
    )
    assert response.usage.input_tokens < reply.usage_metadata.total_token_count <= context_tokens
