"""What the agent reports predicts the hits of real engines."""

import asyncio
import json
import random
from contextlib import asynccontextmanager

import aiohttp
import pytest

from tests.support.builtin import MODEL, sim_engine
from tests.support.vllm import weightless_vllm
from tests.support.watching import eventually, watch
from warmroute.protos import digest
from warmroute.protos.heartbeat_pb2 import BLIND, EXACT, UNCERTAIN
from warmroute.protos.relearn import RELEARN_FIELDS
from warmroute.workers.agent import run_agents


class Client:
    """Sends prompts of token ids, predicting each one's hit from an agent's heartbeats."""

    def __init__(self, session, watcher):
        self.session = session
        self.watcher = watcher

    def digests(self, prompt, model=MODEL, cache_salt=None):
        seed = digest.seed(MODEL, None if model == MODEL else model, cache_salt)
        return digest.chain(seed, prompt, self.watcher.info.block_size)

    def predict(self, prompt, **fields):
        hits = [d in self.watcher.resident for d in self.digests(prompt[:-1], **fields)]
        return [*hits, False].index(False) * self.watcher.info.block_size

    async def send(self, prompt, max_tokens=1, **fields):
        """Returns the tokens that hit, once the agent has reported the prompt."""
        relearn = RELEARN_FIELDS if self.watcher.last.knowledge == UNCERTAIN else {}
        cached = await complete(self.session, prompt, max_tokens, **fields, **relearn)
        await eventually(lambda: self.watcher.resident.issuperset(self.digests(prompt, **fields)))
        return cached


async def complete(session, prompt, max_tokens=1, **fields):
    body = {"prompt": prompt, "max_tokens": max_tokens, "ignore_eos": True, **fields}
    async with session.post("/v1/completions", json=body) as reply:
        return (await reply.json())["usage"]["prompt_tokens_details"]["cached_tokens"]


@asynccontextmanager
async def attached(url):
    async with (
        aiohttp.ClientSession(url, raise_for_status=True) as session,
        run_agents("w", url) as (agent,),
        watch(agent) as watcher,
    ):
        yield Client(session, watcher)


def text(rng, length):
    return rng.choices(range(100, 40_000), k=length)


async def assert_predictions_hold(client, rng, variants=({},)):
    stems = [text(rng, rng.randint(500, 900)) for _ in range(6)]
    predicted, actual, possible = [], [], []
    for _ in range(60):
        stem, fields = rng.choice(stems), rng.choice(variants)
        # The new tail makes sure of a store, which tells that this request's events are in.
        prompt = stem + text(rng, rng.randint(40, 200))
        predicted.append(client.predict(prompt, **fields))
        actual.append(await client.send(prompt, **fields))
        possible.append(len(stem) - len(stem) % client.watcher.info.block_size)
    assert predicted == actual
    assert any(hit == most for hit, most in zip(actual, possible, strict=True))
    assert any(0 < hit < most for hit, most in zip(actual, possible, strict=True))


async def test_the_built_in_engine_is_predicted():
    settings = {"cache_tokens": 4096, "block_size": 8, "adapters": ["poet"]}
    async with sim_engine(**settings) as url, attached(url) as client:
        info = client.watcher.info
        assert (info.block_size, info.capacity_blocks, info.adapters) == (8, 512, ["poet"])
        variants = [{}, {"model": "poet", "cache_salt": "poet"}]
        await assert_predictions_hold(client, random.Random(1), variants)


async def test_vllm_is_predicted_with_salts_and_an_adapter_loaded_on_the_way(
    vllm_engines, tmp_path
):
    engine = vllm_engines[0]
    async with attached(engine.url) as client:
        info = client.watcher.info
        assert (info.models, info.model_source, info.context_tokens) == ([MODEL], MODEL, 4096)
        assert (info.block_size, info.capacity_blocks) == (16, engine.capacity_blocks)
        assert not info.HasField("data_parallel_rank")
        engine.reset_cache()
        engine.post("/v1/load_lora_adapter", {"lora_name": "poet", "lora_path": str(tmp_path)})
        try:
            await eventually(lambda: client.watcher.info.adapters == ["poet"])
            variants = [{}, {"cache_salt": "poet"}, {"model": "poet", "cache_salt": "s"}]
            await assert_predictions_hold(client, random.Random(2), variants)
        finally:
            engine.post("/v1/unload_lora_adapter", {"lora_name": "poet"})
        await eventually(lambda: not client.watcher.info.adapters)
        assert client.watcher.last.knowledge == EXACT


async def test_vllm_is_still_predicted_after_preemptions(vllm_engines):
    rng = random.Random(3)
    async with attached(vllm_engines[1].url) as client:

        async def preemptions():
            async with client.session.get("/metrics") as reply:
                lines = (await reply.text()).splitlines()
            return [line for line in lines if line.startswith("vllm:num_preemptions_total")]

        before = await preemptions()
        await asyncio.gather(*(complete(client.session, text(rng, 950), 400) for _ in range(4)))
        assert await preemptions() != before
        await assert_predictions_hold(client, rng)


async def test_a_warm_vllm_whose_history_is_gone_is_relearned(tmp_path):
    sockets = {name: f"ipc://{tmp_path}/{name[0]}" for name in ("endpoint", "replay_endpoint")}
    events = {"enable_kv_cache_events": True, "buffer_steps": 2, **sockets}
    rng = random.Random(4)
    system = text(rng, 320)
    turns = [system + text(rng, 100) for _ in range(4)]
    with weightless_vllm(
        block_size=32,
        capacity_blocks=128,
        extra_arguments=["--kv-events-config", json.dumps(events)],
    ) as engine:
        for turn in turns:
            engine.post("/v1/completions", {"prompt": turn, "max_tokens": 1})
        async with attached(engine.url) as client:
            assert client.watcher.info.block_size == 32
            assert (client.watcher.last.knowledge, client.watcher.resident) == (UNCERTAIN, set())

            assert await client.send(system + text(rng, 40)) == 320
            # The last two were in the replay, as orphans. The first two are still unknown.
            assert [client.predict(turn) for turn in turns] == [320, 320, 416, 416]

            for _ in range(5):
                await client.send(text(rng, 1000))
            assert client.watcher.last.knowledge == EXACT
            await assert_predictions_hold(client, rng)


@pytest.fixture
def hybrid_engine():
    with weightless_vllm(window_tokens=64, context_tokens=1024) as engine:
        yield engine


async def test_a_sliding_window_model_is_never_said_to_hold_what_would_miss(hybrid_engine):
    rng = random.Random(5)
    prompt = text(rng, 600)
    async with attached(hybrid_engine.url) as client:
        await complete(client.session, prompt)
        await eventually(lambda: client.watcher.last.knowledge == BLIND)
        # Its full-attention layers hold all of this prefix, and yet it misses.
        assert await complete(client.session, prompt[:300] + text(rng, 50)) == 0
        assert not any(beat.changes for beat in client.watcher.beats)
