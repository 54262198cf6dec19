import asyncio
import time

from tests.support.watching import Watcher
from warmroute.protos.heartbeat_pb2 import CPU, DISK, GPU, WatchRequest
from warmroute.workers.heartbeats import Heartbeats


async def test_a_router_that_stops_reading_is_owed_only_the_net_change():
    heartbeats, watcher = Heartbeats(), Watcher()
    heartbeats.open_epoch({GPU: [0]})
    stream = heartbeats.Watch(WatchRequest(), None)
    watcher.take(await anext(stream))
    for digest in range(10_000):
        heartbeats.announce({GPU: {digest: False, digest + 1: True}})
    (backlog,) = heartbeats._backlogs
    assert backlog.changes == {GPU: {0: False, 10_000: True}}

    asked_at_s = time.monotonic()
    watcher.take(await anext(stream))
    assert watcher.resident == {10_000}
    assert watcher.last.made_at_s >= asked_at_s
    await stream.aclose()
    assert not heartbeats._backlogs


async def test_a_huge_cache_comes_in_messages_that_grpc_accepts():
    heartbeats, watcher = Heartbeats(), Watcher()
    heartbeats.open_epoch(dict.fromkeys((GPU, CPU, DISK), range(200_000)))
    stream = heartbeats.Watch(WatchRequest(), None)
    for _ in range(2):
        watcher.take(await anext(stream))
        assert watcher.last.ByteSize() < 4 * 2**20
    assert [len(digests) for digests in watcher.tiers.values()] == [200_000] * 3
    await stream.aclose()


async def test_only_prefills_may_come_sooner_than_the_router_asks_and_only_a_few(monkeypatch):
    monkeypatch.setattr("warmroute.workers.heartbeats._IDLE_S", 1000)
    heartbeats, watcher = Heartbeats(), Watcher()
    stream = heartbeats.Watch(WatchRequest(spacing_s=100), None)
    watcher.take(await anext(stream))

    async def is_sent(beat):
        (backlog,) = heartbeats._backlogs
        if due := backlog.due_s < time.monotonic() + 10:
            watcher.take(await beat)
        return due

    beat = asyncio.ensure_future(anext(stream))
    heartbeats.announce({GPU: {0: True}})
    assert not await is_sent(beat)
    for digest in range(1, 20):
        heartbeats.announce({GPU: {digest: True}}, prefilled=True)
        if await is_sent(beat):
            beat = asyncio.ensure_future(anext(stream))
    assert watcher.resident == set(range(9))

    heartbeats.serving = True
    heartbeats.announce()
    assert await is_sent(beat)
    assert watcher.resident == set(range(20))
    await stream.aclose()
