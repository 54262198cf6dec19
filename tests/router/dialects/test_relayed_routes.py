"""The routes whose requests generate nothing, and go to an engine much as they came."""

import json

import pytest
from aiohttp import web

from tests.support.builtin import MODEL

RERANK = {"query": "Which?", "documents": ["One", "Two"], "top_n": 1}
RANKED = {"results": [{"index": 1, "relevance_score": 0.5}], "usage": {"prompt_tokens": 9}}
SCORE = {"text_1": "Which?", "text_2": ["One"]}
SCORED = {"data": [{"index": 0, "score": 0.5}], "usage": {"prompt_tokens": 9}}


@pytest.mark.parametrize(
    ("path", "asked", "answer"),
    [
        *((f"{version}/rerank", RERANK, RANKED) for version in ("", "/v1", "/v2")),
        *((f"{version}/score", SCORE, SCORED) for version in ("", "/v1")),
        ("/detokenize", {"tokens": [1, 2]}, {"prompt": "Hi"}),
    ],
)
async def test_the_engine_gets_the_request_and_the_client_its_reply(
    fleet, worker, monkeypatch, path, asked, answer
):
    calls = []

    async def forward(request, body):
        if request.path != path:
            return await usual(request, body)
        calls.append((json.loads(body), fleet.in_flight()))
        return web.Response(text=json.dumps(answer, indent=1))

    usual = worker.tap._forward
    monkeypatch.setattr(worker.tap, "_forward", forward)
    async with fleet.http.post(fleet.url + path, json=asked | {"priority": 3}) as reply:
        assert (reply.status, await reply.text()) == (200, json.dumps(answer, indent=1))
        assert reply.headers["x-warmroute-worker"] == worker.name
    async with fleet.http.post(fleet.url + path, json=asked | {"stream": True}) as reply:
        assert reply.status == 400 and "does not stream" in await reply.text()
    assert calls == [(asked | {"model": MODEL}, 1)]
    assert await fleet.metric("prompt_tokens_total") == (9 if "usage" in answer else 0)
    await fleet.drained()
