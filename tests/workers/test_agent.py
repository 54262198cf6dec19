"""The agent between real ZMQ sockets and a real gRPC client, with the events scripted."""

import asyncio
import socket
from contextlib import asynccontextmanager
from itertools import count

import pytest

from tests.support.scripted_engine import MODEL, digests, removed, scripted_engine, stored
from tests.support.watching import eventually, watch
from warmroute.protos.heartbeat_pb2 import BLIND, CPU, DISK, EXACT, UNCERTAIN, WorkerInfo
from warmroute.protos.relearn import RELEARN_SESSION
from warmroute.workers import agent as agent_module
from warmroute.workers import feed
from warmroute.workers.agent import run_agents
from warmroute.workers.errors import EngineError
from warmroute.workers.events import AllBlocksCleared

MARKS = count(10_000)


@pytest.fixture(autouse=True)
def impatient_agents(monkeypatch):
    monkeypatch.setattr(agent_module, "_POLL_S", 0.05)
    monkeypatch.setattr(feed, "_QUIET_MS", 100)


@pytest.fixture
async def engine():
    async with scripted_engine(replay_batches=4) as engine:
        yield engine


@asynccontextmanager
async def watching(engine):
    async with run_agents("w", engine.url) as (agent,), watch(agent) as watcher:
        yield watcher


@pytest.fixture
async def watcher(engine):
    async with watching(engine) as watcher:
        yield watcher


async def resident_after(engine, watcher, *events):
    """The GPU tier once the router has heard of `events`, which a block of its own marks."""
    mark = next(MARKS)
    engine.publish(*events, stored(mark))
    await eventually(lambda: digests(mark)[0] in watcher.resident)
    engine.publish(removed(mark))
    await eventually(lambda: digests(mark)[0] not in watcher.resident)
    return watcher.resident


async def test_an_idle_engine_is_described_and_keeps_beating(engine, watcher):
    assert watcher.info == WorkerInfo(
        name="w",
        url=engine.url,
        models=[MODEL, "alias"],
        model_source="hub/x",
        block_size=4,
        capacity_blocks=100,
        context_tokens=99,
    )
    await eventually(lambda: len(watcher.beats) > 3)
    assert {(beat.knowledge, beat.serving) for beat in watcher.beats} == {(EXACT, True)}
    assert not any(beat.HasField("worker") for beat in watcher.beats[1:])


async def test_adapters_load_and_health_are_followed_and_the_cache_is_kept(engine, watcher):
    await resident_after(engine, watcher, stored(1))
    engine.adapters, engine.running = ["poet"], 3
    await eventually(lambda: watcher.info.adapters == ["poet"] and watcher.last.load.running == 3)
    engine.healthy = False
    await eventually(lambda: not watcher.last.serving)
    engine.adapters, engine.healthy = [], True
    await eventually(lambda: watcher.last.serving and not watcher.info.adapters)
    assert watcher.resident == set(digests(1))


async def test_each_data_parallel_rank_is_a_worker():
    async with scripted_engine(ranks=2) as engine:
        engine.publish(stored(1), rank=0)
        engine.publish(stored(2), rank=1)
        async with run_agents("w", f"{engine.url}/v1/") as agents:
            assert len(agents) == 2
            for rank, agent in enumerate(agents):
                async with watch(agent) as watcher:
                    info = watcher.info
                    assert (info.name, info.data_parallel_rank) == (f"w-dp{rank}", rank)
                    assert (info.url, info.capacity_blocks) == (engine.url, 100)
                    assert watcher.last.load.running == rank
                    assert watcher.resident == set(digests(rank + 1))


async def test_two_stores_and_one_removal_stay_resident(engine, watcher):
    assert await resident_after(engine, watcher, stored(1), stored(1), removed(1)) == {*digests(1)}
    assert await resident_after(engine, watcher, removed(1)) == set()


async def test_removal_is_per_tier(engine, watcher):
    offloads = stored(1, 2, medium="CPU"), stored(1, medium="STORAGE")
    await resident_after(engine, watcher, stored(1, 2, medium="GPU"), *offloads)
    await resident_after(engine, watcher, removed(2, medium="GPU"), removed(1, medium="CPU"))
    first, second = digests(1, 2)
    assert (watcher.resident, watcher.tiers[CPU], watcher.tiers[DISK]) == (
        {first},
        {second},
        {first},
    )


async def test_adapters_and_salts_never_alias(engine, watcher):
    resident = await resident_after(
        engine,
        watcher,
        stored(1, 2, texts=(7, 8), lora_name="x", extra_keys=[["x"], ["x"]]),
        stored(3, 4, texts=(7, 8), extra_keys=[["x"], None]),
        stored(5, 6, texts=(7, 8), lora_name="x", extra_keys=[["x", "x"], ["x"]]),
    )
    assert len(resident) == 6
    assert resident == {
        *digests(7, 8, adapter="x"),
        *digests(7, 8, salt="x"),
        *digests(7, 8, adapter="x", salt="x"),
    }


async def test_a_block_is_resident_only_while_every_group_has_it(engine, watcher):
    both = stored(1, 2, group_idx=0), stored(1, 2, group_idx=1)
    assert await resident_after(engine, watcher, stored(9)) == set(digests(9))
    engine.publish(*both)
    await eventually(lambda: watcher.resident == set(digests(1, 2)))
    engine.publish(removed(2, group_idx=1))
    await eventually(lambda: watcher.resident == set(digests(1)))


async def test_the_same_text_after_a_different_prefix_is_no_match(engine, watcher):
    resident = await resident_after(engine, watcher, stored(1), stored(2), stored(3, parent=1))
    assert digests(1, 3)[1] in resident
    assert digests(2, 3)[1] not in resident


async def test_a_restart_at_the_same_address_clears_residency(engine, watcher):
    await resident_after(engine, watcher, stored(1, 2))
    epoch = watcher.last.epoch
    await engine.stop()
    engine.start()
    # The new engine gets further than the old one had, so sequence numbers give nothing away.
    for text in (5, 6, 7, 8):
        engine.publish(stored(text))
    await eventually(lambda: watcher.resident == {digests(text)[0] for text in (5, 6, 7, 8)})
    assert watcher.last.epoch != epoch
    assert watcher.last.knowledge == EXACT


async def test_block_size_is_learned_again_after_a_restart(engine, watcher):
    await resident_after(engine, watcher, stored(1, 2))
    await engine.stop()
    engine.config["effective_attention_block_size"] = 8
    engine.start()
    await eventually(lambda: watcher.info.block_size == 8 and watcher.last.knowledge == EXACT)
    assert watcher.resident == set()


async def test_a_reset_clears_residency(engine, watcher):
    await resident_after(engine, watcher, stored(1, 2))
    assert await resident_after(engine, watcher, AllBlocksCleared(), stored(3)) == {*digests(3)}
    assert watcher.last.knowledge == EXACT


@pytest.mark.parametrize(
    ("evidence", "left"),
    [(stored(1, 2), digests(1, 2)), (stored(*range(100, 198)), [])],
    ids=["a miss on resident blocks", "more blocks than fit"],
)
async def test_a_reset_whose_event_never_comes_clears_residency(engine, watcher, evidence, left):
    await resident_after(engine, watcher, stored(1, 2, 3), stored(4))
    engine.publish(evidence)
    await eventually(lambda: watcher.last.knowledge == UNCERTAIN)
    assert watcher.resident == set(left)


async def test_a_gap_is_filled_by_replay(engine, watcher):
    engine.publish_unheard(stored(1, 2))
    assert await resident_after(engine, watcher, stored(3, parent=2)) == set(digests(1, 2, 3))
    assert {beat.knowledge for beat in watcher.beats} == {EXACT}


async def test_a_lost_last_batch_is_noticed(engine, watcher):
    await resident_after(engine, watcher, stored(1, 2))
    engine.publish_unheard(removed(2))
    await eventually(lambda: watcher.resident == set(digests(1)))
    assert watcher.last.knowledge == EXACT


async def test_events_lost_beyond_replay_make_it_uncertain_until_it_converges(engine, watcher):
    await resident_after(engine, watcher, stored(1, 2), stored(9))
    engine.publish_unheard(removed(9))
    for text in range(3, 7):
        engine.publish_unheard(stored(text, parent=text - 1))
    await eventually(lambda: watcher.last.knowledge == UNCERTAIN)
    assert watcher.resident == set()

    engine.publish(stored(1, 2, session_id=RELEARN_SESSION))
    await eventually(lambda: watcher.resident == set(digests(1, 2, 3, 4, 5, 6)))
    assert watcher.last.knowledge == UNCERTAIN
    await resident_after(engine, watcher)
    assert watcher.last.knowledge == EXACT


async def test_without_replay_it_is_uncertain_from_the_start(engine):
    engine.publish(stored(1))
    engine.sources[0]["replay_endpoint"] = None
    async with watching(engine) as watcher:
        assert (watcher.last.knowledge, watcher.resident) == (UNCERTAIN, set())


async def test_a_garbled_batch_counts_as_a_lost_one(engine, watcher):
    await resident_after(engine, watcher, stored(1))
    engine.publish({"type": "BlockRemoved", "block_hashes": "1"})
    await eventually(lambda: watcher.last.knowledge == UNCERTAIN)
    assert await resident_after(engine, watcher, stored(2)) == set(digests(2))


async def test_a_wildcard_endpoint_is_reached_at_the_engines_host(engine):
    port = engine.ranks[0]._live.bind_to_random_port("tcp://127.0.0.1")
    engine.sources[0]["endpoint"] = f"tcp://*:{port}"
    async with watching(engine) as watcher:
        assert await resident_after(engine, watcher, stored(1)) == set(digests(1))


@pytest.mark.parametrize(
    ("spoil", "reason"),
    [
        (lambda e: setattr(e, "sources", None), "--kv-events-config"),
        (lambda e: e.sources.clear(), "--kv-events-config"),
        (lambda e: e.sources[0].update(publisher="null"), "--kv-events-config"),
        (lambda e: e.config.update(enable_prefix_caching=False), "--enable-prefix-caching"),
        (lambda e: e.sources[0].update(endpoint=e.ranks[0].endpoint + "2"), "nothing answers"),
        (lambda e: e.publish(stored(1, kv_cache_spec_kind="mamba")), "mamba layers"),
    ],
)
async def test_an_engine_with_no_usable_events_is_blind_and_says_why(engine, spoil, reason):
    spoil(engine)
    async with run_agents("w", engine.url) as (agent,), watch(agent) as watcher:
        assert reason in agent.blind_reason
        assert (watcher.last.knowledge, watcher.last.serving) == (BLIND, True)


async def test_what_cannot_be_attached_is_told_the_cause(engine):
    async def cause(url):
        with pytest.raises(EngineError) as raised:
            async with run_agents("w", url):
                pass
        return str(raised.value)

    with socket.socket() as closed:
        closed.bind(("127.0.0.1", 0))
        assert "Cannot reach" in await cause(f"http://127.0.0.1:{closed.getsockname()[1]}")
    assert "/health with 404" in await cause(f"{engine.url}/elsewhere")
    engine.config.clear()
    assert "--disable-log-stats" in await cause(engine.url)


async def test_heartbeats_carry_no_tokens_or_salts(engine, watcher):
    await resident_after(engine, watcher, stored(1, texts=[0x0BADCAFE], extra_keys=[["pepper"]]))
    wire = b"".join(beat.SerializeToString() for beat in watcher.beats)
    assert b"pepper" not in wire
    assert (0x0BADCAFE).to_bytes(4, "little") not in wire


async def test_stopping_leaves_no_task_behind(engine):
    before = asyncio.all_tasks()
    async with watching(engine):
        pass
    # gRPC ends its own tasks a moment later.
    await eventually(lambda: asyncio.all_tasks() <= before)
