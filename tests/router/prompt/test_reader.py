"""The reader's local work: memory between turns, home keys, media and limits."""

import asyncio
import json
import random
import threading
import tracemalloc

import msgspec
import pytest

from tests.support import chats
from tests.support.vllm import trl_template
from warmroute.protos.digest import chain
from warmroute.router.prompt import PromptError, Tokenizer, local, template
from warmroute.router.prompt.encoder import Encoder

SYSTEM = {"role": "system", "content": "Follow the rules. " * 200}
REPLY = {"role": "assistant", "content": "Yes."}


def user(content):
    return {"role": "user", "content": content}


def chat(*messages, **more):
    return {"messages": list(messages), **more}


def fields_of(data):
    return msgspec.json.decode(data, type=dict[str, msgspec.Raw])


@pytest.fixture
def encoded(monkeypatch):
    """The length of each text that is tokenized."""
    lengths, encode = [], Encoder.encode

    def counting(self, texts):
        lengths.extend(map(len, texts))
        return encode(self, texts)

    monkeypatch.setattr(Encoder, "encode", counting)
    return lengths


@pytest.mark.parametrize(
    ("family", "name"),
    [
        ("smollm2", "qwen3"),
        ("qwen", "qwen3_5_think"),
        ("llama2", "qwen2_5"),
        ("unigram", "smollm2"),
    ],
)
async def test_remembered_equals_from_scratch(family, name, open_reader, folder_of):
    read = await open_reader(source=folder_of(family), template=trl_template(name))
    scratch = Tokenizer.load(folder_of(family), trl_template(name))
    rng = random.Random(name)
    toolsets = [None, [chats.tool(rng, "search")], [chats.tool(rng, "search")]]
    histories = [[SYSTEM, user("start")]]
    for _ in range(120):
        history = rng.choice(histories[-4:])
        messages = history + chats.turn(rng, tools=True, most=80)
        match rng.randrange(8):
            case 0:
                messages = history
            case 1:
                messages = [*history[:2], user("edited"), *history[3:]]
            case 2:
                messages = history[: rng.randint(2, len(history))]
        histories.append(messages if len(messages) < 40 else messages[:2])
        body = chat(*messages, add_special_tokens=rng.random() < 0.2, tools=rng.choice(toolsets))
        seed, sizes = rng.choice([1, 1, 1, 2]), rng.choice([(16, 3), (16, 3), (32,)])
        style = rng.choice([{}, {}, {}, {"indent": 1}, {"separators": (",", ":")}])
        prompt = await read(seed=seed, sizes=sizes, fields=fields_of(json.dumps(body, **style)))
        tokens = scratch.chat_tokens(body)
        assert prompt.token_count == len(tokens)
        assert {size: list(prompt.digests[size]) for size in sizes} == {
            size: chain(seed, tokens, size) for size in sizes
        }


async def test_only_new_text_is_tokenized_and_only_within_a_seed(open_reader, encoded):
    read = await open_reader()
    history = [SYSTEM, user("Read this. " * 5000)]
    await read(chat(*history))

    async def cost(body, seed=1):
        encoded.clear()
        await read(body, seed)
        return sum(encoded)

    assert await cost(chat(*history, REPLY, user("And?"))) < 200
    assert await cost(chat(*history, *[REPLY, user("And?")] * 10)) < 1000
    assert await cost(chat(SYSTEM, user("Another conversation"))) < 200
    assert await cost(chat(*history), seed=2) > 55_000


async def test_memory_levels_off_under_endless_unique_prompts(open_reader, monkeypatch):
    monkeypatch.setattr(local, "CONVERSATION_BYTES", 200_000)
    monkeypatch.setattr(local, "DIGEST_BYTES", 200_000)
    read = await open_reader()
    tracemalloc.start()
    try:
        for number in range(600):
            await read(chat(user(f"{number} {SYSTEM['content']}"), REPLY, user("more")), number % 7)
        held_bytes, _ = tracemalloc.get_traced_memory()
    finally:
        tracemalloc.stop()
    # Keeping them all would take 6 MB.
    assert held_bytes < 700_000


async def test_home_key_follows_the_conversation(open_reader):
    read = await open_reader()

    async def home(*messages, seed=1):
        return (await read(chat(*messages), seed)).home_key

    first = await home(SYSTEM, user("Plan a trip"))
    marked = [{"type": "text", "text": "Plan a trip", "cache_control": {"type": "ephemeral"}}]
    assert await home(SYSTEM, user("Plan a trip"), REPLY, user("By train")) == first
    assert await home(SYSTEM, user(marked), REPLY, user("By air")) == first
    assert await home(SYSTEM, user("Fix my code")) != first
    assert await home(SYSTEM, user("Plan a trip"), seed=2) != first
    blind = await open_reader(source="/no/such/folder")
    assert (await blind(chat(SYSTEM, user("Plan a trip")))).home_key == first


async def test_a_shape_follows_the_messages_and_not_their_form(open_reader):
    read = await open_reader()
    call = {"id": "1", "type": "function", "function": {"name": "f", "arguments": "{}"}}
    turns = [SYSTEM, user("a"), REPLY | {"tool_calls": [call]}]
    first = (await read(chat(*turns))).shape
    later = (await read(chat(*turns, user("b"), SYSTEM))).shape
    parts = [SYSTEM, user([{"type": "text", "text": "a"}]), REPLY]
    other = (await read(chat(*parts), seed=2)).shape
    assert (len(first.hashes), later.hashes[:24]) == (24, first.hashes)
    assert other.hashes[:16] == first.hashes[:16]
    assert other.hashes != first.hashes
    assert (later.system_count, later.system_text) == (1, SYSTEM["content"])
    assert first.text_chars == first.system_chars + len("aYes.{}")


async def test_half_a_surrogate_pair_in_a_tool_call_is_refused(open_reader):
    read = await open_reader(template=trl_template("qwen2_5"))
    function = {"name": "f", "arguments": r'{"a": "\ud800"}'}
    call = {"id": "1", "type": "function", "function": function}
    with pytest.raises(PromptError, match="surrogate"):
        await read(chat(user("a"), REPLY | {"tool_calls": [call]}))


@pytest.mark.parametrize("name", ["qwen3", "qwen3_vl"])
async def test_matching_stops_at_the_first_image(name, open_reader, folder_of):
    read = await open_reader(template=trl_template(name))

    def with_image(data):
        image = {"type": "image_url", "image_url": {"url": f"data:image/png;base64,{data}"}}
        return chat(
            SYSTEM, user([image, {"type": "text", "text": "Look. " * 99}]), REPLY, user("b")
        )

    one, other = await read(with_image("AAAA")), await read(with_image("BBBB"))
    tokenizer = Tokenizer.load(folder_of("smollm2"))
    before = tokenizer.text_tokens(f"<|im_start|>system\n{SYSTEM['content']}<|im_end|>\n")
    assert list(one.digests[16]) == list(other.digests[16]) == chain(1, before, 16)
    assert one.home_key != other.home_key
    assert not one.exact
    assert one.token_count > len(before) + 99


async def test_a_batch_is_read_by_its_first_prompt(open_reader):
    read = await open_reader(context_tokens=64)
    assert await read({"prompt": ["one two"] + ["word " * 50] * 9000}) == await read(
        {"prompt": "one two"}
    )
    assert (await read({"prompt": [[1, 2, 3]] + [[4] * 60] * 20_000})).token_count == 3


@pytest.mark.parametrize("kind", ["chat", "completion"])
async def test_a_prompt_far_past_the_context_is_not_all_tokenized(kind, open_reader, encoded):
    read = await open_reader(context_tokens=8192)
    text = "word " * 6_000_000
    encoded.clear()
    prompt = await read(chat(user(text)) if kind == "chat" else {"prompt": text})
    assert 8192 < prompt.token_count <= 6_000_000
    assert sum(encoded) < 200_000


async def test_long_text_of_few_tokens_is_counted_exactly(open_reader, folder_of):
    read = await open_reader(context_tokens=16_384)
    text = "-" * 200_000
    tokens = Tokenizer.load(folder_of("smollm2")).text_tokens(text)
    assert (await read({"prompt": text})).token_count == len(tokens) < 16_384


async def test_short_prompts_are_read_while_a_long_one_is_tokenized(open_reader, monkeypatch):
    read = await open_reader()
    started, release, encode = threading.Event(), threading.Event(), Encoder.encode

    def held(self, texts):
        if sum(map(len, texts)) > 50_000:
            started.set()
            assert release.wait(20), "the event loop is blocked"
        return encode(self, texts)

    monkeypatch.setattr(Encoder, "encode", held)
    long = asyncio.create_task(read(chat(user("word " * 50_000))))
    await asyncio.to_thread(started.wait, 20)
    assert (await read({"prompt": "short"})).token_count == 1
    release.set()
    assert (await long).token_count > 50_000


async def test_a_render_that_runs_too_long_is_given_up(open_reader, monkeypatch):
    monkeypatch.setattr(template, "MAX_RENDER_S", 0)
    read = await open_reader()
    assert not (await read(chat(*[user("a"), REPLY] * 300))).digests[16]


DEEP = "[" * 100_000 + "]" * 100_000
CALL = {"id": "1", "type": "function", "function": {"name": "f", "arguments": DEEP}}
MALFORMED = [
    ({"messages": None}, "`messages`"),
    ({"messages": []}, "`messages` is empty"),
    (chat("hello"), r"messages\[0\]"),
    (chat(user("a"), {"content": "b"}), r"messages\[1\].*role"),
    (chat(SYSTEM, user("a"), REPLY, {"content": "b"}), r"messages\[3\].*role"),
    (chat(user(5)), "content"),
    (chat(user([{"type": "text", "text": 5}])), "`text` string"),
    (chat(user([{"type": []}])), "`type`"),
    (chat(REPLY | {"tool_calls": "f"}), "tool_calls"),
    (chat(REPLY | {"tool_calls": [CALL]}), "nested too deeply"),
    (chat(user("a"), tools=[{"function": {}}]), "`tools`.*name"),
    (
        chat(user("a"), tools=msgspec.Raw('[{"function":{"parameters":{"a":' + DEEP + "}}}]")),
        "nested",
    ),
    (chat(user("a"), add_generation_prompt=[]), "add_generation_prompt"),
    (chat(user(msgspec.Raw(r'"\ud800 "'))), r"messages"),
    (chat(*[{}] * 600_000), "commas and brackets"),
    ({"model": "m"}, "`prompt` is required"),
    ({"prompt": 5}, "`prompt`"),
    ({"prompt": [1, -1]}, "`prompt`"),
    ({"prompt": [1 << 40]}, "`prompt`"),
    ({"prompt": [1] * 600_000}, "commas and brackets"),
    ({"prompt": msgspec.Raw(DEEP)}, "`prompt`"),
    ({"prompt": "a", "truncate_prompt_tokens": -2}, "truncate_prompt_tokens"),
]


async def test_malformed_requests_name_their_cause(open_reader):
    read = await open_reader()
    await read(chat(SYSTEM, user("a")))  # One of them follows this turn.
    for body, cause in MALFORMED:
        with pytest.raises(PromptError, match=cause):
            await read(body)


async def test_a_value_of_any_type_anywhere_is_read_or_refused(open_reader):
    read = await open_reader(template=trl_template("qwen3_5_think"))
    rng = random.Random(0)
    outcomes = set()
    for _ in range(1500):
        body = node = json.loads(json.dumps(chats.chat(rng)))
        while True:
            key = rng.choice(list(node) if isinstance(node, dict) else range(len(node)))
            if not (node[key] and isinstance(node[key], dict | list)) or rng.random() < 0.15:
                break
            node = node[key]
        node[key] = rng.choice([None, True, -1, 1.5, 1 << 70, "", "a", [], [[]], {}, {"type": {}}])
        try:
            outcomes.add((await read(body)).token_count > 0)
        except PromptError:
            outcomes.add("refused")
    assert outcomes == {True, "refused"}
