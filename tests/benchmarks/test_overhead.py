import asyncio
import os
from dataclasses import replace

import pytest

from tests.support.fleet import run_fleet
from warmroute.benchmarks.bare_relay import bare_relay
from warmroute.benchmarks.overhead import DIRECT, MODEL, Target, measure, measure_dialects
from warmroute.benchmarks.overhead_cases import CASES, ChatWriter
from warmroute.benchmarks.overhead_dialects import DIALECTS
from warmroute.benchmarks.overhead_stalls import stalls_s
from warmroute.benchmarks.stub_engine import run_stub


@pytest.fixture(scope="module")
def writer():
    return ChatWriter(MODEL, None)


@pytest.mark.parametrize("name", ["32k", "32k-follow-up", "400k", "400k-follow-up"])
def test_bodies_are_of_the_size_that_the_case_names(writer, name):
    size_kb = int(name.partition("k")[0])
    bodies = [post.body for post in writer.round(replace(CASES[name], conversations=1))[1]]
    assert sum(map(len, bodies)) / len(bodies) == pytest.approx(size_kb * 1000, rel=0.1)


@pytest.mark.parametrize(
    ("name", "hit_share"), [("1k-whole", 0), ("32k", 0), ("32k-follow-up", 0.87), ("chunk", 0)]
)
async def test_only_follow_ups_hit_and_the_router_hears_of_every_block(writer, name, hit_share):
    case = replace(CASES[name], conversations=2, output_tokens=min(CASES[name].output_tokens, 3))
    async with (
        run_stub(MODEL, writer.prompts, token_s=0) as alone,
        run_stub(MODEL, writer.prompts, token_s=0) as behind,
        run_fleet() as fleet,
    ):
        await fleet.attach("w0", behind)
        targets = [Target(DIRECT, alone, {}), Target("ours", fleet.url, {"ours": [os.getpid()]})]
        cpu, latency = await measure(targets, writer, [case], rounds=1)
        await fleet.holds(len({each for p in writer.prompts.values() for each in p.hashes}))
        cached_tokens = await fleet.metric("cached_tokens_total")
        # Every chat starts with the template's own system prompt.
        cached_tokens -= 16 * (len(writer.prompts) - 1)
        share = cached_tokens / await fleet.metric("prompt_tokens_total")
    assert share == pytest.approx(hit_share, abs=0.05)
    assert cpu[case.title]["ours"][0] > 0
    assert list(latency.get(case.title, ())) == ([] if case.per_chunk else ["ours"])


async def test_every_dialect_is_measured_on_prompts_that_the_router_predicts(writer):
    cases = [replace(CASES[name], conversations=1) for name in ("1k-whole", "32k-follow-up")]
    async with run_stub(MODEL, writer.prompts, token_s=0) as engine, run_fleet() as fleet:
        await fleet.attach("w0", engine)
        target = Target("ours", fleet.url, {"ours": [os.getpid()]})
        cpu = await measure_dialects(target, "ours", writer, cases, rounds=1)
        predicted_tokens = await fleet.metric("predicted_cached_tokens_total")
        assert predicted_tokens == pytest.approx(
            await fleet.metric("cached_tokens_total"), rel=0.02
        )
    assert [list(columns) for columns in cpu.values()] == [list(DIALECTS)] * 2


async def test_a_frozen_relay_shows_as_a_stall(writer):
    async def freeze():
        relay.process.suspend()
        await asyncio.sleep(0.1)
        relay.process.resume()

    async with run_stub(MODEL, writer.prompts, token_s=0) as engine:
        with bare_relay(engine) as relay:
            path, body = writer.timed_stream(1000)
            assert max(await stalls_s(relay.url + path, body, [freeze] * 5)) > 0.01
