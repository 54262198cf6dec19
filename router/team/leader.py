"""The leader's end of its connection to one follower. `follower.py` is the other."""

import asyncio
from array import array
from contextlib import suppress
from typing import Any

import msgspec

from warmroute.protos.digest import TOKEN_TYPECODE
from warmroute.protos.heartbeat_pb2 import WorkerInfo
from warmroute.router.core.job import Job, Placement, Refusal
from warmroute.router.dialects import Usage
from warmroute.router.fleet import Fleet
from warmroute.router.pool import Pool
from warmroute.router.prompt import Content
from warmroute.router.standing import Standing, Verdict
from warmroute.router.tasks import Tasks
from warmroute.router.team.codec import JOB, VERDICTS, DigestMemory, PackedDigests
from warmroute.router.team.wire import Wire

# How long a job may wait for this router to hear of its model, as the follower has.
_LAG_S = 2.0
_LAG_POLL_S = 0.005


class Borrowed(Content):
    """A prompt that a follower holds, until this object is dropped."""

    __slots__ = ("_number", "_released", "wire")

    def __init__(
        self, wire: Wire, number: int, released: list[int], adapter: str | None, salt: str | None
    ) -> None:
        super().__init__(b"", adapter=adapter, salt=salt)
        # None once the tokens are here.
        self.wire: Wire | None = wire
        self._number, self._released = number, released

    def __del__(self) -> None:
        self._released.append(self._number)

    async def tokens(self) -> "array[int]":
        if self.wire:
            self.source = array(TOKEN_TYPECODE, await self.wire.ask("tokens", self._number))
            self.wire = None
        return await super().tokens()


class _Guest(Standing):
    """A follower's job."""

    __slots__ = ("_leading", "job", "number", "pool", "told")

    def __init__(self, leading: "Leading", number: int, job: Job) -> None:
        super().__init__()
        self._leading, self.number, self.job = leading, number, job
        # None until its dispatcher has it.
        self.pool: Pool | None = None
        self.told = 0

    def tell(self, decision: Verdict) -> None:
        self.told += 1
        self._leading.pass_on(self, decision)


class Leading:
    def __init__(self, wire: Wire, fleet: Fleet) -> None:
        self._wire = wire
        self._fleet = fleet
        self._digests = DigestMemory()
        self._guests: dict[int, _Guest] = {}
        self._released: list[int] = []
        self._introduced: dict[str, WorkerInfo] = {}
        self._early = Tasks()
        self._handlers = {
            "submit": self._submit,
            "first_token": self._first_token,
            "finish": self._finish,
            "suspect": self._suspect,
            "end_lease": self._end_lease,
        }
        wire.handlers.update(self._handlers)  # type: ignore[arg-type]

    def close(self) -> None:
        """Ends the follower's jobs, and the leases whose prompts only it had."""
        for name in self._handlers:
            del self._wire.handlers[name]
        # The waiting ones first, or each would be placed in the room that another has left.
        for guest in sorted(self._guests.values(), key=lambda guest: guest.told % 2):
            self._finish(guest.number, guest.told, None)
        for pool in self._fleet.pools.values():
            for lease in pool.dispatcher.scheduler.leases:
                if isinstance(lease.job.content, Borrowed) and lease.job.content.wire is self._wire:
                    pool.dispatcher.scheduler.end_lease(lease.key)

    def release(self) -> None:
        """Tells the follower which prompts are no longer needed."""
        # The collector may add to the list at any moment, from any thread.
        if numbers := self._released[:]:
            del self._released[: len(numbers)]
            self._wire.tell("release", numbers)

    def pass_on(self, guest: _Guest, decision: Verdict) -> None:
        if isinstance(decision, Placement) and guest.pool:
            info = guest.pool.workers[decision.worker].info
            if self._introduced.get(decision.worker) is not info:
                self._introduced[decision.worker] = info
                self._wire.tell("worker", info.SerializeToString())
        kind = type(decision).__name__
        self._wire.tell("decided", guest.number, kind, VERDICTS[kind].pack(decision))

    def _submit(
        self,
        number: int,
        pool: str,
        fields: dict[str, Any],
        packed: PackedDigests,
        lent: tuple[str | None, str | None] | None,
        placed: tuple[str, bool] | None,
    ) -> None:
        digests = self._digests.unpack(fields["home_key"], packed)
        content = Borrowed(self._wire, number, self._released, *lent) if lent else None
        job = JOB.unpack(fields, digests=digests, content=content)
        guest = self._guests[number] = _Guest(self, number, job)
        if placed:
            guest.decision, guest.started = Placement(job, placed[0], 0), placed[1]
        if pool in self._fleet.pools:
            self._admit(guest, self._fleet.pools[pool])
        elif not placed:
            self._early.spawn(self._admit_later(guest, pool))

    def _admit(self, guest: _Guest, pool: Pool) -> None:
        guest.pool = pool
        pool.dispatcher.take(guest.job, guest)

    async def _admit_later(self, guest: _Guest, pool: str) -> None:
        with suppress(TimeoutError):
            async with asyncio.timeout(_LAG_S):
                while pool not in self._fleet.pools:
                    await asyncio.sleep(_LAG_POLL_S)
        if guest.number not in self._guests:
            return
        if pool in self._fleet.pools:
            self._admit(guest, self._fleet.pools[pool])
        else:
            guest.tell(Refusal(guest.job, 503, "No worker can serve this request.", 1.0))

    def _first_token(self, number: int, heard: int, worker: str | None) -> None:
        guest = self._guests.get(number)
        if guest and guest.pool:
            if heard != guest.told and worker:
                guest.pool.dispatcher.reinstate(guest.job, worker)
                guest.told = heard
            guest.pool.dispatcher.first_token(guest.job)

    def _finish(self, number: int, heard: int, fields: Any) -> None:
        guest = self._guests.pop(number, None)
        if guest and guest.pool:
            # A reply that outran its recall says nothing of where the job now stands.
            usage = msgspec.convert(fields, Usage) if fields and heard == guest.told else None
            guest.pool.dispatcher.finish(guest.job, usage)

    def _suspect(self, pool: str, worker: str) -> None:
        if pool in self._fleet.pools:
            self._fleet.pools[pool].dispatcher.suspect(worker)

    def _end_lease(self, pool: str, key: str | int) -> None:
        if pool in self._fleet.pools:
            self._fleet.pools[pool].dispatcher.end_lease(key)
