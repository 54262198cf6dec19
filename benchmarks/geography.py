"""Where a simulated fleet's workers and clients are, and how far apart."""

from collections.abc import Sequence
from dataclasses import replace
from itertools import combinations
from random import Random
from typing import cast

import numpy as np

from warmroute.benchmarks.workload import Request, Workload
from warmroute.router.core.job import Job

ROUND_TRIP_S = (0.070, 0.150)
# One stream between regions, and a token in JSON.
UPLOAD_BYTES_PER_S = 12.5e6
_TOKEN_BYTES = 4
# A region at its peak gets this many times the new conversations of each of the others.
_PEAK = 4
# The conversations that roam, and their chance of entering elsewhere at each turn.
_ROAMING, _MOVE = 0.1, 0.25


def spread(workload: Workload, regions: int, seed: int) -> Workload:
    """Gives each request the region that it enters. The regions peak in turn, each once."""
    if regions == 1:
        return workload
    random = Random(seed)
    last_s = max(request.arrival_s or 0.0 for request in workload.requests)
    # By conversation: where it last entered, and whether it roams.
    places: dict[int, tuple[int, bool]] = {}
    requests = []
    for request in workload.requests:
        if request.conversation in places:
            region, roams = places[request.conversation]
            if roams and random.random() < _MOVE:
                region = (region + random.randrange(1, regions)) % regions
        else:
            peak = min(int(regions * (request.arrival_s or 0.0) / (last_s or 1)), regions - 1)
            weights = [_PEAK if each == peak else 1 for each in range(regions)]
            region, roams = random.choices(range(regions), weights)[0], random.random() < _ROAMING
        places[request.conversation] = region, roams
        requests.append(replace(request, region=region))
    return replace(workload, requests=requests)


class Geography:
    def __init__(self, regions: int, requests: Sequence[Request]) -> None:
        self.regions = regions
        self._requests = requests
        self.round_trips_s = [[0.0] * regions for _ in range(regions)]
        pairs = list(combinations(range(regions), 2))
        trips_s = np.linspace(*ROUND_TRIP_S, len(pairs)).tolist()
        for (one, other), trip_s in zip(pairs, trips_s, strict=True):
            self.round_trips_s[one][other] = self.round_trips_s[other][one] = trip_s

    def body_bytes(self, request: Request) -> int:
        return _TOKEN_BYTES * request.prompt_tokens if self.regions > 1 else 0

    def entry(self, job: Job) -> int:
        return self._requests[cast(int, job.content)].region

    def region_of(self, worker: str) -> int:
        """Workers are dealt out by the number that ends their names."""
        return int(worker.rpartition("-")[2]) % self.regions if self.regions > 1 else 0

    def round_trip_to_s(self, job: Job, worker: str) -> float:
        return self.round_trips_s[self.entry(job)][self.region_of(worker)]

    def way_there_s(self, job: Job, region: int) -> float:
        trip_s = self.round_trips_s[self.entry(job)][region]
        return trip_s and trip_s / 2 + job.body_bytes / UPLOAD_BYTES_PER_S
