"""Copies of the leader's leases, prompts and all, from which its successor takes them over.

A conversation's own lease is left out: it changes with every turn, and the next turn asks again.
"""

import asyncio
from array import array
from collections.abc import Iterable, Iterator
from dataclasses import replace
from time import monotonic
from typing import Any, cast

import msgspec

from warmroute.protos.digest import TOKEN_TYPECODE
from warmroute.router.core.leases import Lease
from warmroute.router.errors import ApiError
from warmroute.router.fleet import Fleet
from warmroute.router.prompt import Content
from warmroute.router.team.codec import JOB, pack_digests, unpack_digests
from warmroute.router.team.wire import Wire

# A first turn's marker has this lifetime unless it asks for more. Most are replaced in seconds.
_BRIEF_S = 300.0


class Copy(msgspec.Struct):
    pool: str
    job: dict[str, Any]
    digests: dict[int, bytes]
    prompt: bytes
    salt: str | None
    tokens: int
    name: str | None
    uses: int
    lifetime_s: float
    worker: str
    # From the time of sending, since routers share no clock.
    left_s: float


def lasting(fleet: Fleet) -> Iterator[tuple[str, Lease]]:
    for pool in list(fleet.pools.values()):
        for lease in pool.dispatcher.scheduler.leases:
            if not lease.rolling and (lease.name or lease.uses > 1 or lease.lifetime_s > _BRIEF_S):
                yield pool.name, lease


async def copy_of(pool: str, lease: Lease) -> Copy:
    """Raises ApiError if the router that holds the prompt has gone."""
    content = cast(Content, lease.job.content)
    # An errand needs one token past the blocks that it keeps.
    prompt = (await content.tokens())[: lease.tokens + 1]
    job = replace(lease.job, prompt_tokens=len(prompt), marks=())
    digests = {size: pack_digests(d[: lease.tokens // size]) for size, d in job.digests.items()}
    return Copy(
        *(pool, JOB.pack(job), digests, prompt.tobytes(), content.salt),
        *(lease.tokens, lease.name, lease.uses),
        *(lease.lifetime_s, lease.worker, lease.expires_s - monotonic()),
    )


def restore(fleet: Fleet, copy: Copy, expires_s: float) -> None:
    pool, now_s = fleet.pools.get(copy.pool), monotonic()
    view = pool and (pool.workers.get(copy.worker) or next(pool.usable(), None))
    if pool and view and now_s < expires_s:
        digests = {size: unpack_digests(packed) for size, packed in copy.digests.items()}
        job = JOB.unpack(copy.job, digests=digests)
        job.content = Content(
            array(TOKEN_TYPECODE, copy.prompt), adapter=job.adapter, salt=copy.salt
        )
        lease = Lease(job, copy.tokens, copy.lifetime_s, copy.name, now_s, expires_s, view)
        lease.uses = copy.uses
        pool.dispatcher.scheduler.leases.restore(lease)


class Bookkeeper:
    """Keeps one follower's ledger up to date."""

    def __init__(self, wire: Wire) -> None:
        self._wire = wire
        # Holding a lease keeps its `id` from being given to another.
        self._sent: dict[Lease, tuple[str, float]] = {}

    async def update(self, leases: Iterable[tuple[str, Lease]]) -> None:
        pools = {lease: pool for pool, lease in leases}
        ended = self._sent.keys() - pools.keys()
        changed = []
        for lease, before in self._sent.items():
            if lease not in ended and (now := (lease.worker, lease.expires_s)) != before:
                self._sent[lease] = now
                left_s = lease.expires_s - monotonic()
                changed.append((id(lease), lease.lifetime_s, lease.worker, left_s))
        if ended or changed:
            self._wire.tell("leases_changed", [id(lease) for lease in ended], changed)
        for lease in ended:
            del self._sent[lease]
        for lease in pools.keys() - self._sent.keys():
            try:
                self._wire.tell("lease", id(lease), await copy_of(pools[lease], lease))
            except ApiError:
                continue
            self._sent[lease] = lease.worker, lease.expires_s
            # A new follower gets them all, which must not hold up requests.
            await asyncio.sleep(0)


class Ledger:
    """What a follower has been told by one leader."""

    def __init__(self, wire: Wire) -> None:
        self.copies: dict[int, tuple[Copy, float]] = {}
        wire.handlers |= {"lease": self._add, "leases_changed": self._change}

    def _add(self, number: int, fields: Any) -> None:
        copy = msgspec.convert(fields, Copy)
        self.copies[number] = copy, monotonic() + copy.left_s

    def _change(self, ended: list[int], changed: list[tuple[int, float, str, float]]) -> None:
        for number in ended:
            self.copies.pop(number, None)
        for number, lifetime_s, worker, left_s in changed:
            if number in self.copies:
                copy = self.copies[number][0]
                copy.lifetime_s, copy.worker = lifetime_s, worker
                self.copies[number] = copy, monotonic() + left_s
