"""Gives every prefix a home, on which routers agree without having talked."""

from bisect import bisect
from collections.abc import Iterator, Sequence
from functools import lru_cache
from math import ceil

import numpy as np
from uhashring import HashRing
from xxhash import xxh3_64_intdigest

from warmroute.router.core.digest_set import Digests, as_array
from warmroute.router.core.job import Job
from warmroute.router.core.view import WorkerView

# A worker with more than this many times the mean load passes its prefixes on.
_LOAD_BOUND = 1.25
_POINTS = 64


@lru_cache(1 << 14)
def _points(name: str) -> Digests:
    ring = HashRing([name], hash_fn=lambda key: xxh3_64_intdigest(key.encode()), vnodes=_POINTS)
    return as_array([point for point, _ in ring.get_points()])


class Ring:
    """It does its own look-ups, since each of uhashring's copies the ring."""

    def __init__(self, views: Sequence[WorkerView]) -> None:
        self.views = views
        points = np.concatenate([as_array(()), *(_points(view.info.name) for view in views)])
        order = points.argsort(kind="stable")
        self._points, self._owners = points[order].data, (order // _POINTS).data

    def walk(self, job: Job) -> Iterator[WorkerView]:
        """The workers that can serve a job, in the order in which they would be its home."""
        owners, start = self._owners, bisect(self._points, job.home_key)
        seen = set()
        for index in range(start - len(owners), start):
            if (owner := owners[index]) not in seen:
                seen.add(owner)
                if self.views[owner].serves(job):
                    yield self.views[owner]
                if len(seen) == len(self.views):
                    return

    def home(self, job: Job, in_flight: int) -> WorkerView | None:
        """`in_flight` is the whole fleet's."""
        bound = ceil(_LOAD_BOUND * (in_flight + 1) / (len(self.views) or 1))
        for view in self.walk(job):
            if len(view.running) <= bound:
                return view
        return None
