"""Gives every prefix a home, on which routers agree without having talked."""

from collections.abc import Iterator, Sequence
from math import ceil

from uhashring import HashRing
from xxhash import xxh3_64_intdigest

from warmroute.router.core.job import Job
from warmroute.router.core.view import WorkerView

# A worker with more than this many times the mean load passes its prefixes on.
_LOAD_BOUND = 1.25


def _hash(key: str | int) -> int:
    return key if isinstance(key, int) else xxh3_64_intdigest(key.encode())


class Ring:
    def __init__(self, views: Sequence[WorkerView]) -> None:
        self._views = {view.info.name: view for view in views}
        self._ring = HashRing(list(self._views), hash_fn=_hash, vnodes=64)

    def walk(self, job: Job) -> Iterator[WorkerView]:
        """The workers that can serve a job, in the order in which they would be its home."""
        if self._views:
            views = map(self._views.__getitem__, self._ring.iterate_nodes(job.home_key))
            yield from (view for view in views if view.serves(job))

    def home(self, job: Job, in_flight: int) -> WorkerView | None:
        """`in_flight` is the whole fleet's."""
        bound = ceil(_LOAD_BOUND * (in_flight + 1) / max(len(self._views), 1))
        return next((view for view in self.walk(job) if view.in_flight <= bound), None)
