"""What a router believes about another region."""

from collections import deque
from math import inf

from warmroute.protos.summary_pb2 import Summary
from warmroute.router.core.abroad.landmarks import SUMMARY_S, marked_blocks
from warmroute.router.core.abroad.prices import WORKS, price_s, shared_work
from warmroute.router.core.job import Job
from warmroute.router.core.residency import StreamGap, reusable_tokens
from warmroute.router.core.spans import common_blocks

# A region that has been silent this long gets no more jobs.
_STALE_S = 10 * SUMMARY_S


class Region:
    def __init__(self, name: str) -> None:
        self.name = name
        # The latest, without its landmarks.
        self.summary = Summary()
        # These two are assumed until they have been measured.
        self.round_trip_s = 0.1
        self.upload_bytes_per_s = 1e7
        self.landmarks: set[int] = set()
        self._heard_s = -inf
        self._expected: int | None = None
        # The jobs sent there that the summary cannot show yet, each with its time and its work.
        self._unseen: deque[tuple[float, float]] = deque()
        # The prompts that it is to store, and when to stop expecting each.
        self._promised: dict[Job, float] = {}

    def observe(self, summary: Summary, now_s: float) -> None:
        if summary.snapshot:
            self.landmarks.clear()
        elif summary.sequence != self._expected:
            self.lose()
            raise StreamGap(f"summary {summary.sequence} does not follow the last one")
        self.landmarks.difference_update(summary.removed)
        self.landmarks.update(summary.stored)
        self.summary.CopyFrom(summary)
        del self.summary.stored[:], self.summary.removed[:]
        self._expected, self._heard_s = summary.sequence + 1, now_s
        while self._unseen and self._unseen[0][0] + self.round_trip_s <= now_s:
            self._unseen.popleft()
        self._promised = {job: end_s for job, end_s in self._promised.items() if now_s < end_s}

    def lose(self) -> None:
        self._expected, self._heard_s = None, -inf
        self.landmarks.clear()
        self._promised.clear()

    def usable(self, now_s: float) -> bool:
        summary = self.summary
        fresh = now_s < self._heard_s + _STALE_S + self.round_trip_s
        return fresh and summary.workers > 0 and len(summary.prices_s) == len(WORKS)

    def serves(self, job: Job, now_s: float) -> bool:
        return (
            self.name in job.regions
            and self.usable(now_s)
            and job.prompt_tokens < self.summary.context_tokens
            and (job.adapter is None or job.adapter in self.summary.adapters)
        )

    def cached_tokens(self, job: Job) -> int:
        tokens = 0
        for size in self.summary.block_sizes:
            if digests := job.digests.get(size):
                blocks = marked_blocks(digests, size, self.landmarks)
                for other in self._promised:
                    blocks = max(blocks, common_blocks(digests, other.digests.get(size, ())))
                tokens = max(tokens, reusable_tokens(blocks, size, job.prompt_tokens))
        return tokens

    def trip_s(self, job: Job) -> float:
        return self.round_trip_s + job.body_bytes / self.upload_bytes_per_s

    def price_s(self, work: float) -> float:
        summary = self.summary
        unseen_work = shared_work(work, (other for _, other in self._unseen))
        return price_s(summary.prices_s, work) + unseen_work * summary.token_s

    def sent(self, job: Job, work: float, now_s: float) -> None:
        self._unseen.append((now_s + job.body_bytes / self.upload_bytes_per_s, work))
        self._promised[job] = inf

    def prefilled(self, job: Job, now_s: float) -> None:
        """Its blocks are now in the next summary, or will never be."""
        if self._promised.get(job) == inf:
            self._promised[job] = now_s + 2 * SUMMARY_S
