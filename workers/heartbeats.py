"""Turns a worker's state into the stream of heartbeats that each router watches."""

import asyncio
import secrets
import time
from collections import defaultdict
from collections.abc import AsyncIterator, Iterable, Mapping
from contextlib import suppress
from itertools import count, islice
from math import inf

import numpy as np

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
from warmroute.workers.mirror import Changes

# Routers give up on an agent after 5 s of silence.
_IDLE_S = 1.5
_LEAST_SPACING_S = 0.003
# After a lull, this many heartbeats may come sooner than the router's spacing allows.
_BURST = 8
# Keeps a heartbeat of all three tiers under the 4 MiB that gRPC accepts. The rest follows at once.
_MAX_DIGESTS_PER_TIER = 150_000


class _Backlog:
    """What one router has yet to hear. Being a net change, it never outgrows twice the cache."""

    def __init__(self, spacing_s: float) -> None:
        self.changes: Changes = defaultdict(dict)
        self.needs_snapshot = True
        self.stirred = asyncio.Event()
        self._spacing_s = spacing_s
        # When the last heartbeat was sent, when it would have been at even spacing, and when the
        # next is due.
        self._sent_s = self._even_s = self.due_s = -inf

    def add(self, tier: Tier, change: Mapping[int, bool]) -> None:
        owed = self.changes[tier]
        cancelled = owed.keys() & change.keys()
        owed.update(change)
        for digest in cancelled:
            del owed[digest]

    def note(self, prefilled: bool) -> None:
        """A router may be waiting for a prefill. Other news must leave it the whole burst."""
        spacings = 1 - _BURST if prefilled else 2
        self.hurry(self._even_s + spacings * self._spacing_s)

    def hurry(self, due_s: float = -inf) -> None:
        if (due_s := max(due_s, self._sent_s + _LEAST_SPACING_S)) < self.due_s:
            self.due_s = due_s
            self.stirred.set()

    async def wait(self) -> None:
        while (wait_s := self.due_s - time.monotonic()) > 0:
            self.stirred.clear()
            with suppress(TimeoutError):
                # Timers count whole milliseconds, so a shorter one would spin.
                async with asyncio.timeout(max(wait_s, 0.001)):
                    await self.stirred.wait()

    def take(self, now_s: float) -> list[Change]:
        self._sent_s, self.due_s = now_s, now_s + _IDLE_S
        latest_s = now_s + _BURST * self._spacing_s
        self._even_s = min(max(self._even_s + self._spacing_s, now_s), latest_s)
        taken = []
        for tier, change in self.changes.items():
            if size := min(len(change), _MAX_DIGESTS_PER_TIER):
                digests = np.fromiter(change, np.uint64, size)
                resident = np.fromiter(change.values(), bool, size)
                # Sorted here, since a router has many agents and keeps its digests in order.
                stored, removed = (np.sort(digests[each]) for each in (resident, ~resident))
                taken.append(Change(tier=tier, stored=stored.tolist(), removed=removed.tolist()))
                self.changes[tier] = dict(islice(change.items(), size, None))
        if any(self.changes.values()):
            self.hurry()
        return taken


class Heartbeats:
    """The gRPC `Agent` service. Its owner sets the public fields, then calls `announce`."""

    def __init__(self) -> None:
        self.info = WorkerInfo()
        self.load = Load()
        self.knowledge: Knowledge = BLIND
        self.serving = False
        self._state = self.info, self.serving, self.knowledge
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
            backlog.hurry()

    def announce(self, changes: Changes | None = None, prefilled: bool = False) -> None:
        """`prefilled` says that the changes include part of a prompt."""
        state = self.info, self.serving, self.knowledge
        is_other, self._state = state != self._state, state
        for backlog in self._backlogs:
            if changes and not backlog.needs_snapshot:
                for tier, change in changes.items():
                    backlog.add(tier, change)
            backlog.note(prefilled)
            if is_other:
                backlog.hurry()

    async def Watch(self, request: WatchRequest, context: object) -> AsyncIterator[Heartbeat]:
        backlog = _Backlog(request.spacing_s)
        self._backlogs.add(backlog)
        told = None
        try:
            for sequence in count():
                await backlog.wait()
                now_s = time.monotonic()
                if snapshot := backlog.needs_snapshot:
                    backlog.needs_snapshot = False
                    for tier, digests in self._resident.items():
                        backlog.changes[tier] = dict.fromkeys(digests, True)
                news, told = (self.info if snapshot or self.info != told else None), self.info
                yield Heartbeat(
                    epoch=self._epoch,
                    sequence=sequence,
                    made_at_s=now_s,
                    snapshot=snapshot,
                    worker=news,
                    changes=backlog.take(now_s),
                    load=self.load,
                    knowledge=self.knowledge,
                    serving=self.serving,
                )
        finally:
            self._backlogs.discard(backlog)
