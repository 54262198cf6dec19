import asyncio
import json
from contextlib import asynccontextmanager

import pytest
from aiohttp import test_utils, web

from warmroute.benchmarks.endpoint import RequestFailed, open_endpoint
from warmroute.benchmarks.live import replay
from warmroute.benchmarks.workload import BenchError, Request, Workload

SESSION = [
    Request(100, 3, [1, 2, 3, 4], arrival_s=0),
    Request(150, 1, [1, 2, 3, 5, 6], after=0, delay_s=0.05),
    Request(70, 6, [1, 7, 8], after=1),
]
ROLE = {"choices": [{"delta": {"role": "assistant", "content": ""}}]}
LAST = {"choices": [{"text": "x", "finish_reason": "stop"}]}


async def play(endpoint, requests, speed=1):
    workload = Workload("w", 32, requests)
    return await replay(workload, endpoint, speed=speed, timeout_s=60, on_done=lambda: None)


def stream(*chunks):
    events = "".join(f": ping\r\n\r\ndata:{json.dumps(chunk)}\r\n\r\n" for chunk in chunks)
    return web.Response(text=events + "data: [DONE]\r\n\r\n", content_type="text/event-stream")


@asynccontextmanager
async def scripted(answer, **options):
    """An endpoint that passes the trial request, and leaves the others to `answer`."""

    async def complete(request):
        body = await request.json()
        if "ignore_eos" in body:
            return web.Response(status=400)
        return stream(LAST) if body["prompt"] == "Hello" else await answer(body)

    async def models(request):
        allowed = request.headers.get("Authorization") == "Bearer key"
        return web.json_response({"data": [{"id": "m"}]}, status=200 if allowed else 401)

    defaults = {"api": "completions", "api_key": "key"}
    app = web.Application()
    app.add_routes([web.post("/v1/completions", complete), web.get("/v1/models", models)])
    async with (
        test_utils.TestServer(app, host="127.0.0.1") as server,
        open_endpoint(str(server.make_url("/v1/")), **defaults | options) as endpoint,
    ):
        yield endpoint


async def test_vllm_gets_exact_lengths_and_each_run_starts_cold(vllm_engines):
    async with open_endpoint(vllm_engines[0].url, api="completions") as endpoint:
        for _ in range(2):
            result = await play(endpoint, SESSION)
            assert [a.prompt_tokens for _, a in result.answers] == [100, 150, 70]
            assert [a.output_tokens for _, a in result.answers] == [3, 1, 6]
            assert [o.cached_tokens for o in result.outcomes] == [0, 96, 32]
            assert [o.tpot_s is None for o in result.outcomes] == [False, True, False]
            first, second, _ = result.outcomes
            assert second.arrival_s >= first.ttft_s + 0.05


async def test_chat_counts_the_template_and_a_refusal_fails_only_its_request(vllm_engines):
    too_long = Request(5120, 1, range(160), arrival_s=0)
    async with open_endpoint(vllm_engines[0].url) as endpoint:
        result = await play(endpoint, [*SESSION, too_long])
    assert [o.failed for o in result.outcomes] == [False, False, False, True]
    assert result.outcomes[0].request.prompt_tokens > 100
    assert result.outcomes[1].cached_tokens >= 96
    assert result.outcomes[3].ttft_s == 60
    assert "1 failed: HTTP 400." in result.notes()


async def test_the_loop_is_open_and_a_plain_server_is_remarked_on():
    everyone = asyncio.Barrier(150)

    async def answer(_body):
        await everyone.wait()
        return stream(LAST)

    requests = [Request(5, 2, [index], arrival_s=float(index)) for index in range(150)]
    async with scripted(answer) as endpoint:
        result = await play(endpoint, requests[::-1], speed=1000)
    assert not result.failures
    assert [o.arrival_s for o in result.outcomes] == [r.arrival_s / 1000 for r in requests[::-1]]
    assert "no cached tokens" in result.notes()[0]
    assert "150 answers ended before" in result.notes()[1]


@pytest.mark.parametrize(
    ("chunks", "cause"),
    [
        ([{"choices": [{"text": "x"}]}], "stream ended early"),
        ([{"choices": [{"text": "x"}]}, {"error": {"message": "died"}}], "error in the stream"),
        (["text"], "malformed stream"),
    ],
)
async def test_a_broken_stream_is_a_failure_and_its_session_goes_on(chunks, cause):
    async def answer(_body):
        return stream(*chunks)

    async with scripted(answer) as endpoint:
        assert (await play(endpoint, SESSION)).failures == {cause: 3}


async def test_a_role_is_not_a_token():
    async def answer(_body):
        return stream(ROLE, LAST)

    async with scripted(answer) as endpoint:
        assert (await endpoint.ask(["x"], 1, timeout_s=60)).output_tokens == 1


async def test_silence_times_out():
    async with scripted(lambda _body: asyncio.Event().wait()) as endpoint:
        with pytest.raises(RequestFailed, match="timed out"):
            await endpoint.ask(["x"], 1, timeout_s=0.05)


async def test_a_wrong_key_is_reported_before_any_load():
    with pytest.raises(BenchError, match="HTTP 401"):
        async with scripted(None, api_key="wrong"):
            pass
