"""A marker covers the tokens that stay the same whatever comes after it."""

import copy
import random
from itertools import takewhile

import pytest

from tests.support import chats
from tests.support.builtin import MODEL, sim_engine, tokenizer
from tests.support.vllm import trl_template
from warmroute.protos import digest
from warmroute.router.prompt.prompt import TOOLS, Marker

TEMPLATES = ["qwen3", "qwen2_5", "llama3_1", "gemma3", "deepseekv3", "glm4moe"]


def conversation(rng):
    def parts():
        # The same few texts recur, so no search for a marked text could find its place.
        texts = rng.choices(["ok", "né 日本", 'say "a"\nb', "word " * 200], k=rng.randint(1, 3))
        return [{"type": "text", "text": text} for text in texts]

    roles = ["system", *["user", "assistant"] * rng.randint(0, 3), "user"]
    return {"messages": [{"role": role, "content": parts()} for role in roles]}


def shared_tokens(prompts):
    return len(list(takewhile(lambda column: len(set(column)) == 1, zip(*prompts, strict=False))))


def expected_tokens(tokenize, body, marker):
    """What prompts that go on in different ways all share with this one."""
    messages = body["messages"]
    at, part = marker.message, marker.part
    if part is None or part + 1 == len(messages[at]["content"]):
        at, part = at + 1, -1
    if at == len(messages):
        return shared_tokens([tokenize(body), tokenize(body | {"add_generation_prompt": False})])
    variants = [body]
    for text in ("Zebra", "7"):
        variants.append(variant := copy.deepcopy(body))
        variant["messages"][at]["content"][part + 1]["text"] = text
    prompts = list(map(tokenize, variants))
    # Some templates show only the first part of a system message.
    return None if prompts[0] == prompts[1] else shared_tokens(prompts)


def every_marker(body):
    return [
        Marker(300, at, part)
        for at, message in enumerate(body["messages"])
        for part in [*range(len(message["content"])), None]
    ]


@pytest.mark.parametrize("name", TEMPLATES)
async def test_markers_on_every_part_and_message(open_reader, name):
    template = trl_template(name)
    read, rng = await open_reader(template=template), random.Random(name)
    tokenize = tokenizer(template).chat_tokens
    for _ in range(6):
        body = conversation(rng)
        markers = every_marker(body)
        expected = [expected_tokens(tokenize, body, marker) for marker in markers]
        for _ in ("cold", "remembered"):
            prompt = await read(body, markers=markers)
            assert prompt.marked_tokens == expected
        assert prompt.digests == (await read(body)).digests


async def test_a_system_marker_covers_tools_that_the_template_puts_after_it(open_reader):
    template, rng = trl_template("qwen3"), random.Random(0)
    read, words = await open_reader(template=template), tokenizer(template)
    tools = [chats.tool(rng, name) for name in ("search", "fetch")]
    messages = [{"role": "system", "content": "Be brief."}, {"role": "user", "content": "Hello"}]
    body = {"messages": messages, "tools": tools}
    markers = [Marker(300, TOOLS, 0), Marker(300, TOOLS, 1), Marker(300, 0)]
    tokens = words.chat_tokens(body)
    prompt = await read(body, markers=markers)
    first, both, system = (words.decode(tokens[:count]) for count in prompt.marked_tokens)
    assert '"search"' in first and "fetch" not in first
    assert '"fetch"' in both and "</tools>\n\nFor" not in both
    assert system.endswith("</tool_call>\nuser\n")


async def test_a_marker_on_tools_that_the_template_leaves_out_has_no_place(open_reader):
    read = await open_reader()
    body = {"messages": [{"role": "user", "content": "a"}]}
    body["tools"] = [chats.tool(random.Random(0), "search")]
    assert not (await read(body, markers=[Marker(300, TOOLS)])).marked_tokens


@pytest.mark.parametrize("renders", ["router", "engine"])
async def test_content_and_markers_are_the_engines(open_reader, renders):
    template = trl_template("qwen3")
    tokenize = tokenizer(template).chat_tokens
    body = conversation(random.Random(3))
    markers = every_marker(body)
    async with sim_engine(chat_template=template) as url:
        # With another template than the engine's, the router has to ask it.
        read = await open_reader(url, MODEL, template if renders == "router" else None, MODEL)
        prompt = await read(body, markers=markers)
        completion = await read({"prompt": "Hello there"})
    assert prompt.marked_tokens == [expected_tokens(tokenize, body, each) for each in markers]
    tokens = await prompt.content.tokens()
    assert list(tokens) == tokenize(body)
    assert digest.chain(1, tokens, 16) == list(prompt.digests[16])
    assert list(await completion.content.tokens()) == tokenizer().text_tokens("Hello there")


async def test_there_is_no_content_with_media_or_unconfirmed_tokens(open_reader):
    image = {"type": "image_url", "image_url": {"url": "data:image/png;base64,AA=="}}
    async with sim_engine() as url:
        read = await open_reader(url, MODEL, model=MODEL)
        body = {"messages": [{"role": "user", "content": [image]}]}
        prompt = await read(body, markers=[Marker(300, 0)])
    assert prompt.content is None and not prompt.marked_tokens
    assert (await (await open_reader())({"prompt": "Hello"})).content is None
