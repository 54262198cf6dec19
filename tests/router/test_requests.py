"""What clients get back, and what engines are sent."""

import json

import openai
import pytest

from tests.support.builtin import MODEL
from tests.support.fleet import CHAT, chat, new_text
from tests.support.watching import eventually
from warmroute.protos.relearn import RELEARN_FIELDS


async def test_a_second_turn_hits_on_every_api(fleet):
    for name in ("w0", "w1"):
        await fleet.add_worker(name)
    more = [{"role": "assistant", "content": "Yes."}, {"role": "user", "content": "Go on."}]
    for stream in (False, True):
        opening = chat(new_text(), stream=stream)
        completion = {"model": MODEL, "prompt": new_text(), "max_tokens": 2, "stream": stream}
        for first, second in [
            (opening, opening | {"messages": opening["messages"] + more}),
            (completion, completion | {"prompt": completion["prompt"] + " Go on."}),
        ]:
            held = await fleet.metric("worker_resident_blocks")
            cold = await fleet.serve(**first)
            await fleet.holds(held + 12)
            warm = await fleet.serve(**second)
            assert cold.cached_tokens == cold.predicted_tokens < 32
            assert warm.cached_tokens == warm.predicted_tokens >= 192
            assert warm.worker == cold.worker
    assert await fleet.metric("requests_total", model=MODEL, status="200") == 8
    assert await fleet.metric("exact_predictions_total") == 8
    assert await fleet.metric("ttft_seconds_count") == 4
    cached = await fleet.metric("cached_tokens_total")
    assert await fleet.metric("predicted_cached_tokens_total") == cached >= 4 * 192


async def test_a_stream_that_did_not_ask_for_usage_gets_none_but_is_counted(fleet, worker):
    request = chat(stream=True, max_tokens=5, extra_body={"ignore_eos": True})
    stream = await fleet.client.chat.completions.create(**request)
    chunks = [chunk async for chunk in stream]
    assert stream.response.headers["x-warmroute-region"] == "north"
    assert all(chunk.choices and chunk.usage is None for chunk in chunks)
    assert chunks[-1].choices[0].finish_reason == "length"
    assert await fleet.metric("output_tokens_total", worker="w0") == 5


async def test_unknown_fields_reach_the_engine_but_controls_and_headers_do_not(fleet, worker):
    controls = {"priority": -3, "kv_transfer_params": {"do_remote_decode": True}, **RELEARN_FIELDS}
    headers = {"X-data-parallel-rank": "1", "X-Vllm-Priority": "-9", "X-Session-Id": "mine"}
    body = chat(new_field={"deep": [1, None]})
    await fleet.client.post(
        "/chat/completions", body=body | controls, options={"headers": headers}, cast_to=object
    )
    assert worker.tap.last_body == body
    sent_headers, _ = worker.tap.requests[-1]
    assert {name.lower() for name in sent_headers} == {
        "host",
        "content-type",
        "content-length",
        "x-request-id",
    }


async def test_salts_and_adapters_never_share_a_prefix_and_aliases_do(fleet):
    await fleet.add_worker("w0", served_names=[MODEL, "short"], adapters=["sql"])
    request = chat(new_text())
    salted = [{"extra_body": {"cache_salt": salt}} for salt in ("a", "b/@")]
    for variant in [{}, {"model": "sql"}, *salted]:
        held = await fleet.metric("worker_resident_blocks")
        cold = await fleet.serve(**request | variant)
        await fleet.holds(held + 14)
        warm = await fleet.serve(**request | variant)
        assert cold.cached_tokens == cold.predicted_tokens == 0
        assert warm.cached_tokens == warm.predicted_tokens > 200
    alias = await fleet.serve(**request | {"model": "short"})
    assert alias.cached_tokens == alias.predicted_tokens > 200


async def test_each_model_alias_and_adapter_goes_to_a_worker_that_has_it(fleet):
    await fleet.add_worker("w0", served_names=["org/a", "short"], context_tokens=1000)
    await fleet.add_worker("w1", served_names=["org/a"], adapters=["sql"], context_tokens=1000)
    await fleet.add_worker("w2", served_names=["b"])
    listed = {model.id: model.parent async for model in fleet.client.models.list()}
    assert listed == {"org/a": None, "short": None, "sql": "org/a", "b": None}
    assert (await fleet.client.models.retrieve("org/a")).max_model_len == 1000
    assert (await fleet.client.models.retrieve("short")).root == MODEL
    for model, workers in {"short": {"w0", "w1"}, "sql": {"w1"}, "b": {"w2"}}.items():
        for _ in range(4):
            assert (await fleet.serve(**chat(new_text(), model=model))).worker in workers
    with pytest.raises(openai.NotFoundError):
        await fleet.client.models.retrieve("org/b")
    with pytest.raises(openai.BadRequestError, match="`model` is required"):
        await fleet.serve(**chat(model=None))

    status = json.loads((await fleet.get("/status"))[1])
    summary = [
        (m["name"], m["aliases"], m["adapters"], [w["name"] for w in m["workers"]])
        for m in status["models"]
    ]
    assert summary == [("b", [], [], ["w2"]), ("org/a", ["short"], ["sql"], ["w0", "w1"])]


async def test_the_only_model_need_not_be_named(fleet, worker):
    assert (await fleet.serve(**chat(model=None))).worker == "w0"


async def test_a_data_parallel_rank_is_named_to_its_engine(fleet):
    worker = await fleet.add_worker("w", attach=False)
    worker.tap.edits["/metrics"] = lambda page: page + page.replace('engine="0"', 'engine="1"')
    await fleet.attach("w", worker.tap.url)
    ranks = {}
    for address in fleet.addresses:
        fleet.router.set_agents([])
        await eventually(lambda: not fleet.pool.ready)
        fleet.router.set_agents([address])
        await eventually(lambda: fleet.pool.ready)
        served = await fleet.serve(**chat())
        ranks[served.worker] = worker.tap.requests[-1][0]["X-data-parallel-rank"]
    assert ranks == {"w-dp0": "0", "w-dp1": "1"}


async def test_a_name_that_no_header_can_hold_is_percent_encoded(fleet):
    await fleet.add_worker("größe\r\n1")
    assert (await fleet.serve(**chat())).worker == "gr%C3%B6%C3%9Fe%0D%0A1"


async def test_the_router_is_healthy_only_while_it_can_serve(fleet):
    assert (await fleet.get("/health"))[0] == 503
    async with fleet.http.post(fleet.url + CHAT, json=chat()) as reply:
        assert (reply.status, reply.headers["Retry-After"]) == (503, "1")
    await fleet.add_worker("w0")
    assert (await fleet.get("/health"))[0] == 200
    fleet.router.set_agents([])
    await eventually(lambda: not fleet.view("w0").usable)
    assert (await fleet.get("/health"))[0] == 503
