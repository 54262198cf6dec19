"""Streams that go on with another worker when theirs breaks off."""

import asyncio
import json
import random
from functools import partial

import openai
import pytest
from aiohttp import web

from tests.support.builtin import MODEL
from tests.support.fleet import CHAT, Tap, Worker, chat
from tests.support.gemini import gemini_client
from warmroute.router.dialects.engine_reply import EventStream
from warmroute.router.exchange import MAX_ATTEMPTS
from warmroute.router.resume.transcript import Transcript
from warmroute.workers.engine.wire import event

COMPLETION = "/v1/completions"
DONE = b"data: [DONE]\n\n"
ENDINGS = {
    "cut": b'data: {"choi',
    "error": b'data: {"error":{"message":"The core died.","code":500}}\n\n' + DONE,
    "abort": b'data: {"choices":[{"index":0,"delta":{},"finish_reason":"abort"}]}\n\n' + DONE,
}
TURN = "{%% for m in messages %%}<|im_start|>{{ m.role }}\n%s<|im_end|>\n{%% endfor %%}"
OPENING = "{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
TRIMS = TURN % "{{ m.content | trim }}" + OPENING
REWRITES = TURN % "{{ '[said] ' if m.role == 'assistant' }}{{ m.content }}" + OPENING
TOOLS = [{"type": "function", "function": {"name": "look", "parameters": {"type": "object"}}}]


def answer_next(workers, *scripts):
    """Each script answers one call, whichever worker gets it. It is given the engine's events."""
    scripts = list(scripts)

    def handler(tap):
        async def handle(request):
            async with tap.session.post(tap.engine_url + request.path, json=tap.last_body) as reply:
                events = [each + b"\n\n" for each in (await reply.read()).split(b"\n\n")[:-1]]
            response = web.StreamResponse()
            await response.prepare(request)
            await response.write(b"".join(scripts.pop(0)(events) if scripts else events))
            return response

        return handle

    for worker in workers:
        worker.tap.handlers |= dict.fromkeys((CHAT, COMPLETION), handler(worker.tap))


def breaks_after(count, ending="cut"):
    return lambda events: [*events[:count], ENDINGS[ending]]


def says(*deltas, finish=None):
    choices = [{"index": 0, "delta": delta} for delta in deltas]
    events = [{"id": "one", "choices": [choice]} for choice in choices]
    if finish:
        events.append({"choices": [{"index": 0, "delta": {}, "finish_reason": finish}]})
    lines = [b"data: %s\n\n" % json.dumps(event).encode() for event in events]
    return lambda _: [*lines, DONE] if finish else lines


def texts(*pieces, finish=None):
    return says(*({"content": piece} for piece in pieces), finish=finish)


async def add_workers(fleet, count=2, **settings):
    return [await fleet.add_worker(f"w{n}", **settings) for n in range(count)]


async def heard(fleet, **request):
    """A stream's text, reason and token counts."""
    is_chat = "messages" in request
    api = fleet.client.chat.completions if is_chat else fleet.client.completions
    stream = await api.create(**request, stream=True, stream_options={"include_usage": True})
    chunks = [chunk async for chunk in stream]
    choices = [chunk.choices[0] for chunk in chunks if chunk.choices]
    if chunks[0].object:
        assert len({(each.id, each.object, each.created, each.model) for each in chunks}) == 1
        assert sum(is_chat and bool(choice.delta.role) for choice in choices) == is_chat
    text = "".join((each.delta.content if is_chat else each.text) or "" for each in choices)
    (reason,) = filter(None, (choice.finish_reason for choice in choices))
    usage = chunks[-1].usage
    return text, reason, usage and (usage.prompt_tokens, usage.completion_tokens)


def last_call(workers):
    return max((json.loads(body) for each in workers for _, body in each.tap.requests), key=size)


def size(body):
    return "prompt" in body, len(body.get("messages", ()))


async def test_a_stream_is_the_same_wherever_it_breaks(fleet):
    workers = await add_workers(fleet)
    prefill = [{"role": "user", "content": "Hi"}, {"role": "assistant", "content": "Well,"}]
    goes_on = {"continue_final_message": True, "add_generation_prompt": False}
    requests = [
        chat(max_tokens=30),
        chat(max_tokens=None, max_completion_tokens=22, tools=TOOLS),
        chat(max_tokens=None),
        chat(max_tokens=40, stop=["runs no", "never written"]),
        chat(max_tokens=25, messages=prefill, extra_body=goes_on),
        {"model": MODEL, "prompt": "Once upon a time."},
        {"model": MODEL, "prompt": [100, 200, 300], "max_tokens": 25},
    ]
    for request in requests:
        answer_next(workers)
        unbroken = await heard(fleet, **request)
        # The last two break after the reason for finishing, and after the usage.
        for count in (1, 2, 7, 10, 13, -3, -2, -1):
            answer_next(workers, breaks_after(count))
            broken = await heard(fleet, **request)
            # The token that ends a reply, or a stop string's, is not part of its text.
            fields = 2 if count in (-2, -1) and unbroken[1] == "stop" else 3
            assert broken[:fields] == unbroken[:fields], (request, count)
    await fleet.drained()


@pytest.mark.parametrize("ending", ENDINGS)
async def test_a_long_stream_may_break_more_than_once(fleet, monkeypatch, ending):
    monkeypatch.setattr("warmroute.router.resume.transcript._MAX_UNPARSED_BYTES", 1000)
    workers = await add_workers(fleet, MAX_ATTEMPTS)
    unbroken = await heard(fleet, **chat(max_tokens=60))
    answer_next(workers, *[breaks_after(25, ending)] * (MAX_ATTEMPTS - 1))
    assert await heard(fleet, **chat(max_tokens=60)) == unbroken
    assert await fleet.metric("worker_failures_total") == MAX_ATTEMPTS - 1
    await fleet.drained()


async def test_every_dialect_goes_on(fleet):
    workers = await add_workers(fleet)

    async def anthropic():
        async with fleet.anthropic.messages.stream(**chat(max_tokens=30)) as stream:
            message = await stream.get_final_message()
        (block,), usage = message.content, message.usage
        prompt_tokens = usage.input_tokens + usage.cache_read_input_tokens
        return block.text, message.stop_reason, prompt_tokens, usage.output_tokens

    async def responses():
        create = fleet.client.responses.create
        stream = await create(model=MODEL, input="Hi", max_output_tokens=30, stream=True)
        events = [event async for event in stream]
        assert [event.sequence_number for event in events] == list(range(len(events)))
        stored = await fleet.client.responses.retrieve(events[0].response.id)
        text = "".join(each.delta for each in events if each.type == "response.output_text.delta")
        assert stored.output_text == text
        return text, stored.status, stored.usage.input_tokens, stored.usage.output_tokens

    async def gemini():
        generate = gemini_client(fleet).models.generate_content_stream
        stream = await generate(model=MODEL, contents="Hi", config={"max_output_tokens": 30})
        chunks = [chunk async for chunk in stream]
        usage, reason = chunks[-1].usage_metadata, chunks[-1].candidates[0].finish_reason
        text = "".join(chunk.text or "" for chunk in chunks)
        return text, reason, usage.prompt_token_count, usage.candidates_token_count

    for call in (anthropic, responses, gemini):
        answer_next(workers)
        unbroken = await call()
        answer_next(workers, breaks_after(20))
        assert await call() == unbroken
        assert unbroken[3] == 30
    assert await fleet.metric("continuations_total", outcome="continued") == 3


@pytest.mark.parametrize("template", [TRIMS, REWRITES], ids=["trims", "rewrites"])
async def test_a_template_that_changes_the_reply_is_passed_by(fleet, template):
    workers = await add_workers(fleet, chat_template=template)
    for request in (chat(max_tokens=30), chat(max_tokens=None)):
        answer_next(workers)
        unbroken = await heard(fleet, **request)
        answer_next(workers, breaks_after(6))
        assert await heard(fleet, **request) == unbroken
        assert "prompt" in last_call(workers)


async def test_with_tools_only_a_template_that_trims_is_tolerated(fleet):
    workers = await add_workers(fleet, chat_template=TRIMS)
    answer_next(workers, texts("One.", "\n\n"), texts("\n", "\nTwo.", finish="stop"))
    assert (await heard(fleet, **chat(max_tokens=30, tools=TOOLS)))[0] == "One.\n\nTwo."
    assert last_call(workers)["messages"][-1] == {"role": "assistant", "content": "One."}


async def test_a_word_that_is_written_otherwise_stays_as_the_client_has_it(fleet):
    workers = await add_workers(fleet)
    scripts = texts("A ca"), texts(" do", "g.", finish="stop"), texts("t.", finish="stop")
    answer_next(workers, *scripts)
    assert (await heard(fleet, **chat(max_tokens=30, stop="END")))[0] == "A cat."


@pytest.mark.parametrize(("included", "text"), [(False, "日本EN"), (True, "日本END")])
async def test_a_stop_string_across_the_seam_ends_the_reply(fleet, included, text):
    workers = await add_workers(fleet)
    answer_next(workers, texts("日本", "EN"), texts("D and", " more", finish="length"))
    options = {"stop": "END", "extra_body": {"include_stop_str_in_output": included}}
    assert (await heard(fleet, **chat(max_tokens=30, **options)))[:2] == (text, "stop")
    await fleet.drained()


async def test_what_cannot_be_continued_ends_with_an_error_that_says_why(fleet):
    workers = await add_workers(fleet, chat_template=REWRITES)
    call = {"tool_calls": [{"index": 0, "function": {"name": "look"}}]}
    cases = [
        ({}, says({"content": "a"}, call), "a tool call"),
        ({}, says({"reasoning": "Hm"}, {"content": "a"}), "reasoning"),
        ({"n": 2}, texts("a"), "several choices"),
        ({"logprobs": True}, texts("a"), "`logprobs`"),
        ({"response_format": {"type": "json_object"}}, texts("{"), "structured output"),
        ({"extra_body": {"include_reasoning": False}}, texts("a"), "hidden reasoning"),
        ({"tools": TOOLS}, texts("a"), "tools or media"),
        ({"extra_body": {"min_tokens": "many"}}, texts("a"), "fields that the router cannot read"),
    ]
    for options, script, cause in cases:
        answer_next(workers, script)
        with pytest.raises(openai.APIError, match=f"cannot be continued, since it has {cause}"):
            await heard(fleet, **chat(max_tokens=30, **options))
    assert sum(len(worker.tap.requests) for worker in workers) == len(cases)
    await fleet.drained()


async def test_a_sequel_that_cannot_be_read_is_given_to_another_worker(fleet):
    workers = await add_workers(fleet, 3)
    garbled = [b'data: {"choices":[7]}\n\n', DONE]
    answer_next(workers, texts("A"), lambda _: garbled, texts(" cat.", finish="stop"))
    assert (await heard(fleet, **chat(max_tokens=30)))[:2] == ("A cat.", "stop")


async def test_a_completion_with_only_embeddings_cannot_be_continued(fleet):
    async def renders_nothing(request):
        return web.Response(status=404)

    workers = await add_workers(fleet)
    for worker in workers:
        worker.tap.handlers[f"{COMPLETION}/render"] = renders_nothing
    answer_next(workers, lambda _: [event({"choices": [{"text": "a"}]})])
    with pytest.raises(openai.APIError, match="cannot be continued"):
        await heard(fleet, model=MODEL, prompt=openai.omit, extra_body={"prompt_embeds": "AAAA"})


async def test_a_whole_reply_that_its_engine_aborted_is_retried(fleet):
    workers = await add_workers(fleet)
    aborted = asyncio.Event()

    def abort_once(text):
        if aborted.is_set():
            return text
        aborted.set()
        return '{"choices":[{"finish_reason":"abort"}]}'

    for worker in workers:
        worker.tap.edits[CHAT] = abort_once
    reply = await fleet.client.chat.completions.with_raw_response.create(**chat())
    assert json.loads(reply.text)["choices"][0]["finish_reason"] == "length"


async def test_a_stream_goes_on_from_one_vllm_to_another(vllm_engines, fleet):
    """Their output is filler that depends on the context's length alone. Its text does not always
    encode to the tokens that it came from, so only a break after one token gives the same text."""
    workers = []
    for number, engine in enumerate(vllm_engines):
        tap = Tap(fleet.http, engine.url)
        await tap.start()
        fleet.stack.push_async_callback(tap.kill)
        await fleet.attach(f"v{number}", tap.url)
        workers.append(Worker(f"v{number}", tap, None))
    # With thinking off, Qwen3's template lets a reply be continued. With it on, it adds to it.
    plain = {"chat_template_kwargs": {"enable_thinking": False}}
    requests = [
        (chat(max_tokens=20), 2, "prompt"),
        (chat(max_tokens=20, tools=TOOLS, extra_body=plain), 2, "continue_final_message"),
        ({"model": MODEL, "prompt": "Once upon a time"}, 1, "prompt"),
    ]
    for request, first_token, sign in requests:
        for worker in workers:
            worker.tap.requests.clear()
        answer_next(workers)
        unbroken = await heard(fleet, **request)
        # A busy vLLM puts several tokens in a chunk, so the first comes from a call of its own.
        first = (await heard(fleet, **request | {"max_tokens": 1}))[0]
        answer_next(workers, partial(only_first_token, first_token, first))
        text, *rest = await heard(fleet, **request)
        assert rest == list(unbroken[1:])
        # Here the continued chat has the same text as the first, but not the same tokens.
        assert text.startswith(first) if "tools" in request else text == unbroken[0]
        assert sign in last_call(workers)
    await fleet.drained()


def only_first_token(count, text, events):
    chunk = json.loads(events[count - 1][6:])
    choice = chunk["choices"][0]
    choice |= {"delta": {"content": text}} if "delta" in choice else {"text": text}
    choice["finish_reason"] = None
    return [*events[: count - 1], b"data: %s\n\n" % json.dumps(chunk).encode()]


async def test_a_chat_keeps_its_media(fleet):
    workers = await add_workers(fleet)
    picture = {"type": "image_url", "image_url": {"url": "data:image/png;base64,AAAA"}}
    parts = [picture, {"type": "text", "text": "What is it?"}]
    answer_next(workers, texts("A", " cat"), texts(".", finish="stop"))
    assert (await heard(fleet, **chat(parts, max_tokens=30)))[0] == "A cat."
    sequel = last_call(workers)
    assert [message["content"] for message in sequel["messages"]] == [parts, "A cat"]
    assert sequel["max_tokens"] == 28


@pytest.mark.parametrize("seed", range(3))
def test_the_transcript_is_what_was_passed_on_however_the_bytes_are_cut(monkeypatch, seed):
    monkeypatch.setattr("warmroute.router.resume.transcript._MAX_UNPARSED_BYTES", 500)
    rng = random.Random(seed)
    words = [
        "日本",
        "👩‍👩‍👧",
        "\n\ndata: {",
        '{"error"',
        '"finish_reason":"abort"',
        "\\",
        "[DONE]\n\n",
    ]
    for _ in range(100):
        pieces = rng.choices(words, k=rng.randint(1, 30))
        events = [event({"choices": [{"delta": {"content": piece}}]}) for piece in pieces]
        whole = b": ping\n\n".join(events)
        ending = rng.choice([b"", events[0][: rng.randrange(len(events[0]))], ENDINGS["error"]])
        data, passed = whole + ending, b""
        stream, said = EventStream(False, None), Transcript()
        while data and not said.failure:
            size = rng.choice([1, 7, 300])
            passed += said.keep(stream.feed(data[:size]))
            data = data[size:]
        said.catch_up()
        assert (passed, said.text, said.obstacle) == (whole, "".join(pieces), None)
        assert bool(said.failure) == (ending == ENDINGS["error"])
