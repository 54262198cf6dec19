"""Drives the pure scheduler from asyncio: it supplies the clock, the futures and the timer."""

import asyncio
from collections.abc import Callable, Iterable
from math import inf
from time import monotonic

from warmroute.protos.heartbeat_pb2 import Heartbeat
from warmroute.router.core.job import Errand, Job, Placement, QueueLimits, Recall, Refusal, Upkeep
from warmroute.router.core.scheduler import Scheduler
from warmroute.router.dialects import Usage

# uvloop's timers count whole milliseconds, so a shorter one would spin.
_MIN_SLEEP_S = 0.001


class Standing:
    """A job's standing with the scheduler."""

    __slots__ = ("_waiter", "decision", "on_recall")

    def __init__(self) -> None:
        # None while the job is in the queue. A placement holds only while it is this very object.
        self.decision: Placement | Refusal | None = None
        self.on_recall: Callable[[], None] | None = None
        self._waiter: asyncio.Future[None] | None = None

    async def decided(self) -> Placement | Refusal:
        # A placement can be recalled before its waiter has had a turn.
        while self.decision is None:
            self._waiter = asyncio.get_running_loop().create_future()
            await self._waiter
        return self.decision

    def tell(self, decision: Placement | Recall | Refusal) -> None:
        if isinstance(decision, Recall):
            self.decision = None
            if self.on_recall:
                self.on_recall()
        else:
            self.decision = decision
            if self._waiter and not self._waiter.done():
                self._waiter.set_result(None)


class Dispatcher:
    def __init__(
        self, limits: QueueLimits, upkeep: Upkeep, start_errand: Callable[[Errand], None]
    ) -> None:
        """`start_errand` must see to it that the errand's job is finished."""
        self.scheduler = Scheduler(limits, upkeep)
        self._start_errand = start_errand
        self._closed = False
        self._loop = asyncio.get_running_loop()
        self._standings: dict[Job, Standing] = {}
        self._timer: asyncio.TimerHandle | None = None
        self._timer_at_s = inf

    def submit(self, job: Job) -> Standing:
        """The caller must `finish` the job, whatever happens."""
        standing = self._standings[job] = Standing()
        now_s = monotonic()
        self.scheduler.submit(job, now_s)
        self._poll(now_s)
        return standing

    def first_token(self, job: Job) -> None:
        now_s = monotonic()
        self.scheduler.first_token(job, now_s)
        self._poll(now_s)

    def finish(self, job: Job, usage: Usage | None) -> None:
        self._standings.pop(job, None)
        now_s = monotonic()
        if usage is None:
            self.scheduler.finish(job, now_s)
        else:
            self.scheduler.finish(job, now_s, usage.cached_tokens, usage.output_tokens)
        self._poll(now_s)

    def observe(self, name: str, heartbeat: Heartbeat) -> None:
        now_s = monotonic()
        self.scheduler.observe(name, heartbeat, now_s)
        self._poll(now_s)

    def lose(self, name: str) -> None:
        self.scheduler.lose(name, monotonic())
        self._poll(monotonic())

    def suspect(self, name: str) -> None:
        self.scheduler.suspect(name, monotonic())

    def drain(self, names: Iterable[str]) -> None:
        now_s = monotonic()
        for name in names:
            self.scheduler.drain(name, now_s)
        self._poll(now_s)

    def resume(self, names: Iterable[str]) -> None:
        now_s = monotonic()
        for name in names:
            self.scheduler.resume(name, now_s)
        self._poll(now_s)

    def close(self) -> None:
        """Starts no more errands."""
        self._closed = True
        self._cancel_timer()

    def _cancel_timer(self) -> None:
        if self._timer is not None:
            self._timer.cancel()

    def _poll(self, now_s: float) -> None:
        if self._closed:
            return
        for decision in self.scheduler.poll(now_s):
            if isinstance(decision, Errand):
                self._start_errand(decision)
            else:
                self._standings[decision.job].tell(decision)
        # A timer that turns out early only polls once more, which is cheaper than moving it.
        wake_at_s = self.scheduler.wake_at_s
        if wake_at_s is not None and wake_at_s < self._timer_at_s:
            self._cancel_timer()
            self._timer_at_s = wake_at_s
            self._timer = self._loop.call_later(max(wake_at_s - now_s, _MIN_SLEEP_S), self._wake)

    def _wake(self) -> None:
        self._timer_at_s = inf
        self._poll(monotonic())
