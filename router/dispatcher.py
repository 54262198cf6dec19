"""Drives the pure scheduler from asyncio: it supplies the clock, the futures and the timer."""

import asyncio
from math import inf
from time import monotonic

from warmroute.protos.heartbeat_pb2 import Heartbeat
from warmroute.router.core.job import Job, Placement, QueueLimits, Refusal
from warmroute.router.core.scheduler import Scheduler
from warmroute.router.dialects import Usage

# uvloop's timers count whole milliseconds, so a shorter one would spin.
_MIN_SLEEP_S = 0.001


class Dispatcher:
    def __init__(self, limits: QueueLimits) -> None:
        self.scheduler = Scheduler(limits)
        self._loop = asyncio.get_running_loop()
        self._waiting: dict[Job, asyncio.Future[Placement | Refusal]] = {}
        self._timer: asyncio.TimerHandle | None = None
        self._timer_at_s = inf

    def submit(self, job: Job) -> asyncio.Future[Placement | Refusal]:
        """The job's fate, often known at once. The caller must `finish` it, whatever happens."""
        decision = self._waiting[job] = self._loop.create_future()
        now_s = monotonic()
        self.scheduler.submit(job, now_s)
        self._poll(now_s)
        return decision

    def first_token(self, job: Job) -> None:
        now_s = monotonic()
        self.scheduler.first_token(job, now_s)
        self._poll(now_s)

    def finish(self, job: Job, usage: Usage | None) -> None:
        self._waiting.pop(job, None)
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
        self.scheduler.lose(name)
        self._poll(monotonic())

    def suspect(self, name: str) -> None:
        self.scheduler.suspect(name, monotonic())

    def close(self) -> None:
        if self._timer is not None:
            self._timer.cancel()

    def _poll(self, now_s: float) -> None:
        for decision in self.scheduler.poll(now_s):
            future = self._waiting.pop(decision.job)
            # A client that has just left cancelled its future, and its `finish` is on the way.
            if not future.cancelled():
                future.set_result(decision)
        # A timer that turns out early only polls once more, which is cheaper than moving it.
        wake_at_s = self.scheduler.wake_at_s
        if wake_at_s is not None and wake_at_s < self._timer_at_s:
            self.close()
            self._timer_at_s = wake_at_s
            self._timer = self._loop.call_later(max(wake_at_s - now_s, _MIN_SLEEP_S), self._wake)

    def _wake(self) -> None:
        self._timer_at_s = inf
        self._poll(monotonic())
