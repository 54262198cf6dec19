"""What every peer rule keeps track of.

Peers get the same heartbeats as warmroute, so their residency is exact and their engine metrics
are a step old at most. The real programs poll far less often.
"""

from abc import ABC, abstractmethod
from collections import Counter
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field
from heapq import heappop, heappush
from itertools import count
from random import Random

from warmroute.protos.heartbeat_pb2 import Heartbeat, Load
from warmroute.router.core.job import Job, Placement, Refusal
from warmroute.router.core.residency import Residency, held_blocks, reusable_tokens


@dataclass(eq=False)
class Backend:
    name: str
    block_size: int
    residency: Residency = field(default_factory=Residency)
    load: Load = field(default_factory=Load)
    in_flight: int = 0
    # Uncached tokens of the requests that have no first token yet.
    prefill_tokens: int = 0
    # The prompt blocks of the requests in flight.
    active: Counter[int] = field(default_factory=Counter)
    # Every block ever sent here, for the rules that remember requests instead of reading events.
    remembered: set[int] = field(default_factory=set)

    def digests(self, job: Job) -> Sequence[int]:
        return job.digests[self.block_size]

    def cached_tokens(self, job: Job) -> int:
        """Blocks on their way count too, as with a speculative index."""
        digests = self.digests(job)
        blocks = held_blocks(digests, self.active, held_blocks(digests, self.residency.blocks))
        return reusable_tokens(blocks, self.block_size, job.prompt_tokens)

    def uncached_tokens(self, job: Job) -> int:
        return job.prompt_tokens - self.cached_tokens(job)

    def remembered_tokens(self, job: Job) -> int:
        return held_blocks(self.digests(job), self.remembered) * self.block_size


class Rule(ABC):
    """Picks a worker at once, or holds requests while `saturated` and picks on release."""

    wake_at_s: float | None = None

    def __init__(self, random: Random) -> None:
        self.random = random
        self.backends: dict[str, Backend] = {}
        # From where a job entered to a worker, by its name.
        self.round_trip_s: Callable[[Job, str], float] = lambda job, worker: 0.0
        self._queue: list[tuple[float, int, Job]] = []
        self._order = count()
        self._waiting: set[Job] = set()
        self._placed: dict[Job, Backend] = {}
        self._prefill_tokens: dict[Job, int] = {}

    @abstractmethod
    def pick(self, job: Job) -> Backend: ...

    def saturated(self) -> bool:
        return False

    def rank(self, job: Job) -> float:
        """The queue's order, lowest first; equals leave in order of arrival."""
        return 0.0

    def lowest(
        self, cost: Callable[[Backend], float], among: Iterable[Backend] | None = None
    ) -> Backend:
        costs = {backend: cost(backend) for backend in among or self.backends.values()}
        best = min(costs.values())
        return self.random.choice([backend for backend in costs if costs[backend] == best])

    def least_loaded(self, among: Iterable[Backend] | None = None) -> Backend:
        return self.lowest(lambda backend: backend.in_flight, among)

    def observe(self, name: str, heartbeat: Heartbeat, now_s: float) -> None:
        if heartbeat.snapshot:
            self.backends[name] = Backend(name, heartbeat.worker.block_size)
        self.backends[name].residency.apply(heartbeat)
        self.backends[name].load = heartbeat.load

    def submit(self, job: Job, now_s: float) -> None:
        self._waiting.add(job)
        heappush(self._queue, (self.rank(job), next(self._order), job))

    def poll(self, now_s: float) -> list[Placement | Refusal]:
        placements: list[Placement | Refusal] = []
        while self._waiting and not self.saturated():
            job = heappop(self._queue)[-1]
            if job in self._waiting:
                self._waiting.remove(job)
                placements.append(self.place(job, self.pick(job)))
        return placements

    def place(self, job: Job, backend: Backend) -> Placement:
        uncached_tokens = self._prefill_tokens[job] = backend.uncached_tokens(job)
        self._placed[job] = backend
        backend.in_flight += 1
        backend.prefill_tokens += uncached_tokens
        backend.active.update(backend.digests(job))
        backend.remembered.update(backend.digests(job))
        return Placement(job, backend.name, job.prompt_tokens - uncached_tokens)

    def first_token(self, job: Job, now_s: float) -> None:
        self._placed[job].prefill_tokens -= self._prefill_tokens.pop(job)

    def finish(
        self,
        job: Job,
        now_s: float,
        cached_tokens: int | None = None,
        output_tokens: int | None = None,
    ) -> None:
        self._waiting.discard(job)
        if backend := self._placed.pop(job, None):
            backend.in_flight -= 1
            backend.prefill_tokens -= self._prefill_tokens.pop(job, 0)
            for digest in backend.digests(job):
                if users := backend.active.pop(digest) - 1:
                    backend.active[digest] = users
