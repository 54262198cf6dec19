"""Watches an agent over gRPC as a router would, and checks the rules of its stream."""

import asyncio
import inspect
from collections import defaultdict
from contextlib import asynccontextmanager

from warmroute.protos.heartbeat_pb2 import GPU, WatchRequest
from warmroute.protos.heartbeat_pb2_grpc import AgentStub
from warmroute.protos.trust import PRIVATE
from warmroute.workers.tasks import cancel


async def eventually(condition, wait_s=30):
    """Waits until `condition`, which may be async, returns something true."""
    async with asyncio.timeout(wait_s):
        while not (await met if inspect.isawaitable(met := condition()) else met):
            await asyncio.sleep(0.005)


class Watcher:
    def __init__(self):
        self.beats = []
        self.info = None
        self.tiers = defaultdict(set)

    @property
    def last(self):
        return self.beats[-1]

    @property
    def resident(self):
        return self.tiers[GPU]

    def take(self, beat):
        if beat.snapshot:
            assert beat.HasField("worker")
            self.tiers.clear()
        else:
            assert beat.epoch == self.last.epoch
        assert not self.beats or beat.sequence == self.last.sequence + 1
        if beat.HasField("worker"):
            self.info = beat.worker
        for change in beat.changes:
            resident = self.tiers[change.tier]
            assert resident.isdisjoint(change.stored) and resident.issuperset(change.removed)
            resident.difference_update(change.removed)
            resident.update(change.stored)
        self.beats.append(beat)


@asynccontextmanager
async def watch(agent):
    """Yields a Watcher that has had its first snapshot."""
    watcher = Watcher()
    async with PRIVATE.channel(agent.address) as channel:

        async def follow():
            async for beat in AgentStub(channel).Watch(WatchRequest()):
                watcher.take(beat)

        task = asyncio.create_task(follow())
        try:
            await eventually(lambda: watcher.beats)
            yield watcher
        finally:
            await cancel(task)
