"""Drives the pure scheduler from asyncio: it supplies the clock, the futures and the timer.

While another router leads, jobs go to that one, and the scheduler here only follows heartbeats.
"""

import asyncio
from collections.abc import Callable, Iterable, Sequence
from math import inf
from time import monotonic
from typing import Protocol

from warmroute.protos.heartbeat_pb2 import Heartbeat
from warmroute.router.core.abroad import RegionScheduler
from warmroute.router.core.job import Errand, Job, Placement, QueueLimits, Upkeep
from warmroute.router.core.residency import held_blocks
from warmroute.router.dialects import Usage
from warmroute.router.standing import Standing, Verdict

__all__ = ["Dispatcher", "Leader", "Standing", "Verdict", "Witness"]

# uvloop's timers count whole milliseconds, so a shorter one would spin.
_MIN_SLEEP_S = 0.001


class Witness:
    """Sees every router's jobs, on the leader. A job that began under another leader may be seen
    only from its first token or its end."""

    def submitted(self, pool: str, job: Job, now_s: float) -> None:
        """`finished` always follows."""

    def errand(self, pool: str, errand: Errand, now_s: float) -> None:
        pass

    def decided(self, pool: str, decision: Verdict, now_s: float) -> Verdict:
        """Returns what the job's router is to be told."""
        return decision

    def first_token(self, pool: str, job: Job, now_s: float) -> None:
        pass

    def finished(self, pool: str, job: Job, usage: Usage | None, now_s: float) -> None:
        pass


class Leader(Protocol):
    """The scheduler of another router."""

    def take(self, pool: str, job: Job, standing: Standing) -> None: ...
    def first_token(self, job: Job) -> None: ...
    def finish(self, job: Job, usage: Usage | None) -> None: ...
    def suspect(self, pool: str, worker: str) -> None: ...
    def end_lease(self, pool: str, key: str | int) -> None: ...


class Dispatcher:
    def __init__(
        self,
        pool: str,
        limits: QueueLimits,
        upkeep: Upkeep,
        start_errand: Callable[[Errand], None],
        witnesses: Sequence[Witness],
    ) -> None:
        """`start_errand` must see to it that the errand's job is finished."""
        self.scheduler = RegionScheduler(limits, upkeep)
        self.leads = True
        # While set, jobs are taken in and none is placed.
        self.paused = False
        # How many placements this router has made.
        self.placed = 0
        self._leader: Leader | None = None
        self._pool = pool
        self._start_errand = start_errand
        self._witnesses = witnesses
        self._closed = False
        self._loop = asyncio.get_running_loop()
        self._standings: dict[Job, Standing] = {}
        self._errands: dict[Job, Errand] = {}
        # Placements that count on what errands are still bringing, each with those errands' jobs.
        self._held: dict[Job, tuple[Placement, set[Job]]] = {}
        self._timer: asyncio.TimerHandle | None = None
        self._timer_at_s = inf

    def submit(self, job: Job) -> Standing:
        """The caller must `finish` the job, whatever happens."""
        standing = Standing()
        self.take(job, standing)
        return standing

    def take(self, job: Job, standing: Standing) -> None:
        """As `submit`, for a job that may have been decided already."""
        self._standings[job] = standing
        if self.leads:
            now_s = monotonic()
            self._schedule(job, standing, now_s)
            self._poll(now_s)
        elif self._leader:
            self._leader.take(self._pool, job, standing)

    def first_token(self, job: Job) -> None:
        if standing := self._standings.get(job):
            standing.started = True
        if self.leads:
            now_s = monotonic()
            self.scheduler.first_token(job, now_s)
            for witness in self._witnesses:
                witness.first_token(self._pool, job, now_s)
            self._poll(now_s)
        elif self._leader:
            self._leader.first_token(job)

    def reinstate(self, job: Job, worker: str) -> None:
        """Takes back a recall that reached the job's router too late."""
        now_s = monotonic()
        self._held.pop(job, None)
        self.scheduler.finish(job, now_s)
        self.scheduler.adopt(job, worker, False, now_s)

    def finish(self, job: Job, usage: Usage | None) -> None:
        now_s = monotonic()
        if usage is None:
            self.scheduler.finish(job, now_s)
        else:
            self.scheduler.finish(job, now_s, usage.cached_tokens, usage.output_tokens)
        if self._standings.pop(job, None) is None:
            self._end_errand(job)
        elif self.leads:
            self._held.pop(job, None)
            for witness in self._witnesses:
                witness.finished(self._pool, job, usage, now_s)
        elif self._leader:
            self._leader.finish(job, usage)
        self._poll(now_s)

    def suspect(self, name: str) -> None:
        if self._leader:
            self._leader.suspect(self._pool, name)
        elif name in self.scheduler.workers:
            self.scheduler.suspect(name, monotonic())

    def end_lease(self, key: str | int) -> None:
        if self._leader:
            self._leader.end_lease(self._pool, key)
        else:
            self.scheduler.end_lease(key)

    def observe(self, name: str, heartbeat: Heartbeat) -> None:
        now_s = monotonic()
        self.scheduler.observe(name, heartbeat, now_s)
        self._poll(now_s)

    def lose(self, name: str) -> None:
        self.scheduler.lose(name, monotonic())
        self.poll()

    def set_ejected(self, names: frozenset[str]) -> None:
        self.scheduler.set_ejected(names, monotonic())
        self.poll()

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

    def lead(self) -> None:
        """Schedules here from now on."""
        self.leads, self._leader, now_s = True, None, monotonic()
        for job, standing in self._placed_first():
            self._schedule(job, standing, now_s)
        self._poll(now_s)

    def follow(self, leader: Leader | None) -> None:
        """Gives every job to `leader`. Without one, those that are undecided wait."""
        if self.leads:
            self.leads, now_s = False, monotonic()
            self._held.clear()
            for job in self._standings:
                self.scheduler.finish(job, now_s)
                for witness in self._witnesses:
                    witness.finished(self._pool, job, None, now_s)
        self._leader = leader
        if leader:
            for job, standing in self._placed_first():
                leader.take(self._pool, job, standing)

    def poll(self) -> None:
        """For those who have told the scheduler something themselves."""
        self._poll(monotonic())

    def close(self) -> None:
        """Starts no more errands."""
        self._closed = True
        self._cancel_timer()

    def _placed_first(self) -> list[tuple[Job, Standing]]:
        return sorted(self._standings.items(), key=lambda item: item[1].decision is None)

    def _schedule(self, job: Job, standing: Standing, now_s: float) -> None:
        if standing.decision is None:
            for witness in self._witnesses:
                witness.submitted(self._pool, job, now_s)
            self.scheduler.submit(job, now_s)
        elif isinstance(standing.decision, Placement):
            self.scheduler.adopt(job, standing.decision.worker, standing.started, now_s)

    def _cancel_timer(self) -> None:
        if self._timer is not None:
            self._timer.cancel()

    def _poll(self, now_s: float) -> None:
        if self._closed or self.paused or not self.leads:
            return
        for decision in self.scheduler.poll(now_s):
            if isinstance(decision, Errand):
                self._errands[decision.job] = decision
                self._start_errand(decision)
                for witness in self._witnesses:
                    witness.errand(self._pool, decision, now_s)
                continue
            self.placed += isinstance(decision, Placement)
            for witness in self._witnesses:
                decision = witness.decided(self._pool, decision, now_s)
            if not (self._errands and self._holds(decision)):
                self._standings[decision.job].tell(decision)
        # A timer that turns out early only polls once more, which is cheaper than moving it.
        wake_at_s = self.scheduler.wake_at_s
        if wake_at_s is not None and wake_at_s < self._timer_at_s:
            self._cancel_timer()
            self._timer_at_s = wake_at_s
            self._timer = self._loop.call_later(max(wake_at_s - now_s, _MIN_SLEEP_S), self._wake)

    def _holds(self, decision: Verdict) -> bool:
        """An errand has first to tokenize its prompt, or to ask a source for the blocks. A job
        that was sent at once would get to the engine before them, and compute them itself."""
        self._held.pop(decision.job, None)
        if not isinstance(decision, Placement):
            return False
        view = self.scheduler.workers[decision.worker]
        digests = view.digests(decision.job)
        first = held_blocks(digests, view.residency.blocks)
        if first >= decision.predicted_cached_tokens // view.block_size:
            return False
        awaited = {
            job
            for job, errand in self._errands.items()
            if errand.worker == decision.worker
            if digests[first] in view.digests(job)[first : first + 1]
        }
        if awaited:
            self._held[decision.job] = decision, awaited
        return bool(awaited)

    def _end_errand(self, errand_job: Job) -> None:
        self._errands.pop(errand_job, None)
        for job, (placement, awaited) in list(self._held.items()):
            awaited.discard(errand_job)
            if not awaited:
                del self._held[job]
                self._standings[job].tell(placement)

    def _wake(self) -> None:
        self._timer_at_s = inf
        self.poll()
