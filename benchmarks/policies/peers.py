"""The routing rules of other routers, with their published defaults."""

from dataclasses import dataclass
from itertools import count
from math import sqrt
from random import Random
from statistics import fmean

from uhashring import HashRing

from warmroute.benchmarks.policies.base import Backend, Rule
from warmroute.router.core.job import Job
from warmroute.router.core.residency import held_blocks

# What Dynamo reads from a vLLM worker as its batch size.
BATCH_TOKENS = 8192


@dataclass
class Seeded(Rule):
    random: Random

    def __post_init__(self) -> None:
        super().__init__(self.random)


class RoundRobin(Seeded):
    def __post_init__(self) -> None:
        super().__post_init__()
        self._turns = count()

    def pick(self, job: Job) -> Backend:
        return list(self.backends.values())[next(self._turns) % len(self.backends)]


class LeastLoaded(Seeded):
    def pick(self, job: Job) -> Backend:
        return self.least_loaded()


@dataclass
class Dynamo(Seeded):
    """Also the rule of Ray Serve's `KVAwareRouter`."""

    prefill_scale: float = 1.0
    overlap_credit: float = 1.0
    # The router's queue holds requests once every worker has this many batches pending.
    queue_batches: float | None = None
    shortest_first: bool = False

    def pick(self, job: Job) -> Backend:
        def cost(backend: Backend) -> float:
            digests = backend.digests(job)
            credit_tokens = self.overlap_credit * backend.cached_tokens(job)
            prefill_tokens = backend.prefill_tokens + job.prompt_tokens - credit_tokens
            active_blocks = len(backend.active) - held_blocks(digests, backend.active)
            return self.prefill_scale * prefill_tokens / backend.block_size + active_blocks

        return self.lowest(cost)

    def saturated(self) -> bool:
        return self.queue_batches is not None and all(
            backend.prefill_tokens > self.queue_batches * BATCH_TOKENS
            for backend in self.backends.values()
        )

    def rank(self, job: Job) -> float:
        if self.shortest_first:
            return min(backend.uncached_tokens(job) for backend in self.backends.values())
        return 0.0


@dataclass
class LlmD(Seeded):
    """llm-d's optional flow control, which both of its rules can use."""

    flow_control: bool = False

    def saturated(self) -> bool:
        def saturation(backend: Backend) -> float:
            # Requests sent since the last report count as waiting, or one report would free all.
            waiting = max(backend.load.waiting, backend.in_flight - backend.load.running)
            return max(waiting / 5, backend.load.kv_usage / 0.8)

        return self.flow_control and fmean(map(saturation, self.backends.values())) >= 1


@dataclass
class LlmDChart(LlmD):
    queue_weight: float = 2.0

    def pick(self, job: Job) -> Backend:
        queues = [backend.load.waiting for backend in self.backends.values()]
        longest, spread = max(queues), max(queues) - min(queues)

        def cost(backend: Backend) -> float:
            prefix_share = backend.cached_tokens(job) / job.prompt_tokens
            queue_score = (longest - backend.load.waiting) / spread if spread else 1.0
            free_share = 1 - backend.load.kv_usage
            return -(3 * prefix_share + self.queue_weight * queue_score + 2 * free_share)

        return self.lowest(cost)


@dataclass
class LlmDGuide(LlmD):
    holder_share: float = 0.8
    penalty_s: float = 18.0

    def pick(self, job: Job) -> Backend:
        backends = list(self.backends.values())
        enough = self.holder_share * job.prompt_tokens
        if holders := [backend for backend in backends if backend.cached_tokens(job) >= enough]:
            extra_tokens = min(backend.prefill_tokens for backend in holders) - min(
                backend.prefill_tokens for backend in backends
            )
            if extra_tokens / 15_928 <= self.penalty_s:
                backends = holders
        return self.lowest(lambda b: b.prefill_tokens + b.uncached_tokens(job), backends)


@dataclass
class Remembering(Seeded):
    """A rule that follows the longest prefix it has sent, if that is enough of the prompt."""

    holder_share: float = 0.3

    def matched_tokens(self, backend: Backend, job: Job) -> int:
        return backend.remembered_tokens(job)

    def holders(self, job: Job, backends: list[Backend]) -> list[Backend]:
        tokens = {backend: self.matched_tokens(backend, job) for backend in backends}
        longest = max(tokens.values())
        if longest <= self.holder_share * job.prompt_tokens:
            return []
        return [backend for backend in backends if tokens[backend] == longest]


class VllmRouter(Remembering):
    def pick(self, job: Job) -> Backend:
        backends = list(self.backends.values())
        loads = [backend.in_flight for backend in backends]
        if max(loads) > max(min(loads) + 64, 1.5 * min(loads)):
            return self.least_loaded()
        return self.least_loaded(self.holders(job, backends))


@dataclass
class Smg(Remembering):
    overload_protection: bool = True
    # It follows KV events when it reaches its engines over gRPC.
    events: bool = False

    def matched_tokens(self, backend: Backend, job: Job) -> int:
        return backend.cached_tokens(job) if self.events else backend.remembered_tokens(job)

    def pick(self, job: Job) -> Backend:
        backends = list(self.backends.values())
        mean = fmean(backend.in_flight for backend in backends)
        limit = max(mean + min(64, max(4, 2 * sqrt(mean))), 1.5 * mean)
        calm = backends
        if self.overload_protection:
            calm = [b for b in backends if b.load.waiting < 8 and b.load.kv_usage < 0.8]
        holders = self.holders(job, calm) if calm else []
        return self.least_loaded([b for b in holders if b.in_flight <= limit] or calm)


class LMetric(Seeded):
    """Also the rule of vllm-router's `kv_aware`."""

    def pick(self, job: Job) -> Backend:
        return self.lowest(
            lambda b: (b.prefill_tokens + b.uncached_tokens(job)) * (b.in_flight + 1)
        )


@dataclass
class KubeAi(Seeded):
    """Workloads have no text, so the key is warmroute's own: the conversation's opening."""

    def __post_init__(self) -> None:
        super().__post_init__()
        self._ring: HashRing | None = None

    def pick(self, job: Job) -> Backend:
        self._ring = self._ring or HashRing(list(self.backends))
        total = sum(backend.in_flight for backend in self.backends.values())
        bound = 1.25 * (total + 1) / len(self.backends)
        for node in self._ring.iterate_nodes(job.home_key):
            if self.backends[node].in_flight <= bound:
                return self.backends[node]
        return self.least_loaded()


@dataclass
class Gorgo(Seeded):
    queue_weight: float = 1.0
    # The tokens that a second of round trip counts as: by default, what an H100 prefills in it.
    trip_weight: float = 31_000.0

    def pick(self, job: Job) -> Backend:
        def cost(backend: Backend) -> float:
            trip_tokens = self.trip_weight * self.round_trip_s(job, backend.name)
            queued_tokens = self.queue_weight * backend.prefill_tokens
            return trip_tokens + queued_tokens + backend.uncached_tokens(job)

        return self.lowest(cost)
