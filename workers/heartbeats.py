"""Turns a worker's state into the stream of heartbeats that each router watches."""

import asyncio
import secrets
import time
from collections import defaultdict
from collections.abc import AsyncIterator, Iterable, Mapping
from contextlib import suppress
from itertools import count, islice

from warmroute.protos.heartbeat_pb2 import (
    BLIND,
    Change,
    Heartbeat,
    Knowledge,
    Load,
    Tier,
    WatchRequest,
    WorkerInfo,
)
from warmroute.workers.mirror import Changes, record

_IDLE_S = 0.2
# A change after a lull goes out at once; those that follow it closely share a heartbeat.
_SPACING_S = 0.003
# Keeps a heartbeat of all three tiers under the 4 MiB that gRPC accepts. The rest follows at once.
_MAX_DIGESTS_PER_TIER = 150_000


class _Backlog:
    """What one router has yet to hear. Being a net change, it never outgrows twice the cache."""

    def __init__(self) -> None:
        self.changes: Changes = defaultdict(dict)
        self.needs_snapshot = True
        self.due = asyncio.Event()

    def take(self) -> Iterable[Change]:
        for tier, change in self.changes.items():
            if part := list(islice(change.items(), _MAX_DIGESTS_PER_TIER)):
                for digest, _ in part:
                    del change[digest]
                if change:
                    self.due.set()
                yield Change(
                    tier=tier,
                    stored=[digest for digest, resident in part if resident],
                    removed=[digest for digest, resident in part if not resident],
                )


class Heartbeats:
    """The gRPC `Agent` service. Its owner sets the public fields, then calls `announce`."""

    def __init__(self) -> None:
        self.info = WorkerInfo()
        self.load = Load()
        self.knowledge: Knowledge = BLIND
        self.serving = False
        self._backlogs: set[_Backlog] = set()
        self.open_epoch({})

    @property
    def watched(self) -> bool:
        return bool(self._backlogs)

    def open_epoch(self, resident: Mapping[Tier, Iterable[int]]) -> None:
        """Sends every router a snapshot. Later ones are read from `resident` too."""
        self._epoch = secrets.randbits(64)
        self._resident = resident
        for backlog in self._backlogs:
            backlog.needs_snapshot = True
            backlog.changes.clear()
            backlog.due.set()

    def announce(self, changes: Changes | None = None, prefilled: bool = True) -> None:
        for backlog in self._backlogs:
            if changes and not backlog.needs_snapshot:
                for tier, change in changes.items():
                    for digest, resident in change.items():
                        record(backlog.changes[tier], digest, resident)
            backlog.due.set()

    async def Watch(self, request: WatchRequest, context: object) -> AsyncIterator[Heartbeat]:
        backlog = _Backlog()
        self._backlogs.add(backlog)
        told = None
        try:
            for sequence in count():
                backlog.due.clear()
                if snapshot := backlog.needs_snapshot:
                    backlog.needs_snapshot = False
                    for tier, digests in self._resident.items():
                        backlog.changes[tier] = dict.fromkeys(digests, True)
                news, told = (self.info if snapshot or self.info != told else None), self.info
                yield Heartbeat(
                    epoch=self._epoch,
                    sequence=sequence,
                    made_at_s=time.monotonic(),
                    snapshot=snapshot,
                    worker=news,
                    changes=list(backlog.take()),
                    load=self.load,
                    knowledge=self.knowledge,
                    serving=self.serving,
                )
                await asyncio.sleep(_SPACING_S)
                with suppress(TimeoutError):
                    async with asyncio.timeout(_IDLE_S):
                        await backlog.due.wait()
        finally:
            self._backlogs.discard(backlog)
