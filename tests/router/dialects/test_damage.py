"""Damaged requests and damaged replies, in every dialect. The `fleet` fixture fails a test whose
router meets an exception that it did not expect."""

import json
import random
import re
from collections import Counter

import msgspec
import pytest
from aiohttp import web

from tests.support.bodies import BODIES, CALL
from tests.support.fleet import CHAT
from tests.support.mutations import Mutator

USAGE = {
    "prompt_tokens": 50,
    "completion_tokens": 2,
    "prompt_tokens_details": {"cached_tokens": 16},
    "completion_tokens_details": {"reasoning_tokens": 1},
}
SAID = {"content": "Hi", "reasoning": "Hm", "tool_calls": [CALL]}
WHOLE = {"choices": [{"message": SAID, "finish_reason": "stop"}], "usage": USAGE}
CHUNKS = [
    {"choices": [{"index": 0, "delta": SAID}], "usage": USAGE},
    {"choices": [{"index": 0, "delta": {}, "finish_reason": "stop", "stop_reason": "END"}]},
    {"choices": [], "usage": USAGE},
]
FIELDS = msgspec.json.Decoder(dict[str, msgspec.Raw])


def answer_with(worker, write):
    async def answer(request):
        if FIELDS.decode(worker.tap.requests[-1][1]).get("stream") != msgspec.Raw(b"true"):
            return web.Response(body=write(WHOLE))
        events = [*map(write, CHUNKS), b"[DONE]"]
        return web.Response(body=b"".join(b"data: %b\n\n" % each for each in events))

    worker.tap.handlers |= dict.fromkeys((CHAT, "/v1/completions", "/v1/embeddings"), answer)


async def post(fleet, path, body):
    """The reply's status, and its JSON texts: its body, or the data of each event."""
    async with fleet.http.post(fleet.url + path, data=body) as reply:
        data = await reply.read()
    streams = reply.content_type == "text/event-stream"
    return reply.status, re.findall(rb"^data: (\{[^\r\n]*)", data, re.M) if streams else [data]


@pytest.mark.parametrize("seed", range(2))
async def test_a_damaged_request_is_served_or_refused_in_valid_json(fleet, worker, seed):
    answer_with(worker, msgspec.json.encode)
    rng, statuses = random.Random(seed), Counter()
    mutated = Mutator(rng, [body for _, body in BODIES])
    for path, body in rng.choices(BODIES, k=700):
        status, texts = await post(fleet, path, sent := mutated(body))
        assert status in (200, 400, 403, 404), (path, sent, texts)
        assert all(FIELDS.decode(text.decode()) for text in texts), (path, sent)
        statuses[status] += 1
    assert min(statuses[200], statuses[400]) > 100
    await fleet.drained()


async def test_a_damaged_reply_is_passed_on_or_blamed_on_the_engine(fleet, worker):
    rng, statuses = random.Random(0), Counter()
    mutated = Mutator(rng, [WHOLE, *CHUNKS])
    answer_with(worker, lambda value: mutated(value, spaced=False))
    for path, body in rng.choices(
        [each for each in BODIES if "input_tokens" not in each[0]], k=400
    ):
        status, texts = await post(fleet, path, json.dumps(body))
        statuses[status] += 1
        if not path.endswith(("completions", "embeddings")):
            assert not re.search(rb'(_tokens|TokenCount)":-', b"".join(texts)), texts
    assert statuses.keys() == {200, 502}
    await fleet.drained()
