"""Follows every job on the leader: explains its miss, counts it, and remembers it for a while."""

from array import array
from collections import defaultdict, deque
from collections.abc import Mapping, Sequence
from operator import attrgetter, itemgetter

from msgspec import Struct

from warmroute.router.core.job import Errand, Forward, Job, Placement, Refusal
from warmroute.router.core.outline import HASH_BYTES, Finding, Outline
from warmroute.router.diagnosis.changes import examine
from warmroute.router.diagnosis.history import History, Record
from warmroute.router.diagnosis.losses import cause_of_loss
from warmroute.router.diagnosis.tally import Tally, Timeline
from warmroute.router.diagnosis.verdict import FIRST_SIGHT, shortfall, verdict
from warmroute.router.dialects import Usage
from warmroute.router.dispatcher import Verdict, Witness
from warmroute.router.pool import Pool

# The histories of all tenants together may take this, and the digests of twice the fleet's cache.
HISTORY_BYTES = 32 << 20
_HISTORY_CACHES = 2
# Forgetting in batches spares most requests the search for the largest history.
_FORGET_BYTES = 64 << 10
RECENT_REQUESTS = 4096
_RECENT_MOVES = 32

# A worker's name, its cached tokens, and the seconds of waiting, running and making room there.
Offer = tuple[str, int, float, float, float | None]


class Entry(Struct, gc=False):
    """One attempt to serve a request."""

    request_id: str
    tenant: str
    pool: str
    model: str
    prompt_tokens: int
    arrived_s: float
    # "queued", "running", "served", "refused", or "ended" with no count from the engine.
    state: str = "queued"
    worker: str | None = None
    # The other region that it was sent to.
    region: str | None = None
    predicted_tokens: int = 0
    most_cached_tokens: int | None = None
    offers: Sequence[Offer] = ()
    finding: Finding | None = None
    # It goes on with a stream that had its first token from another worker.
    continues: bool = False
    # Until it ends.
    record: Record | None = None
    shared_digest: int = 0
    shared_tokens: int = 0
    cached_tokens: int | None = None
    # All from its arrival.
    placed_s: float | None = None
    ttft_s: float | None = None
    took_s: float | None = None


class Move(Struct, gc=False):
    pool: str
    reason: str
    source: str | None
    worker: str
    tokens: int
    at_s: float


class Journal(Witness):
    def __init__(self, pools: Mapping[str, Pool]) -> None:
        self.recent: deque[Entry] = deque(maxlen=RECENT_REQUESTS)
        self.moves: deque[Move] = deque(maxlen=_RECENT_MOVES)
        self.timeline = Timeline()
        # By pool.
        self.tallies: dict[str, Tally] = defaultdict(Tally)
        # By pool and worker, the prompt tokens and the cached ones.
        self.worker_tokens: dict[tuple[str, str], list[int]] = defaultdict(lambda: [0, 0])
        self.open: dict[Job, Entry] = {}
        self.histories: dict[str, History] = defaultdict(History)
        self._pools = pools
        self._size_bytes = 0
        self._review_at_bytes = HISTORY_BYTES

    def submitted(self, pool: str, job: Job, now_s: float) -> None:
        if outline := job.outline:
            tenant, model, arrived_s = job.share.tenant, job.adapter or pool, now_s - outline.age_s
            entry = Entry(outline.request_id, tenant, pool, model, job.prompt_tokens, arrived_s)
            self.open[job] = entry
            self.recent.append(entry)

    def errand(self, pool: str, errand: Errand, now_s: float) -> None:
        if errand.reason != "touch":
            tokens = errand.job.prompt_tokens
            self.moves.append(
                Move(pool, errand.reason, errand.source, errand.worker, tokens, now_s)
            )

    def decided(self, pool: str, decision: Verdict, now_s: float) -> Verdict:
        job = decision.job
        entry = self.open.get(job)
        if entry is None or job.outline is None:
            return decision
        if not isinstance(decision, (Placement, Forward)):
            entry.state = "refused" if isinstance(decision, Refusal) else "queued"
            return decision
        entry.state, entry.placed_s = "running", now_s - entry.arrived_s
        entry.predicted_tokens = decision.predicted_cached_tokens
        if isinstance(decision, Placement):
            entry.worker, entry.region = decision.worker, None
            entry.most_cached_tokens = decision.most_cached_tokens
            entry.offers = self._pools[pool].dispatcher.scheduler.offers(job)
        else:
            entry.worker, entry.region = None, decision.region
        if job.outline.reads_prompt:
            decision.finding = entry.finding = self._explain(entry, job.outline, decision, now_s)
        return decision

    def first_token(self, pool: str, job: Job, now_s: float) -> None:
        if entry := self.open.get(job):
            entry.ttft_s = now_s - entry.arrived_s
            if not entry.continues:
                self.timeline.at(now_s).add_ttft(entry.ttft_s)

    def finished(self, pool: str, job: Job, usage: Usage | None, now_s: float) -> None:
        entry = self.open.pop(job, None)
        if entry is None or entry.state == "refused":
            return
        entry.state, entry.took_s = "served" if usage else "ended", now_s - entry.arrived_s
        if record := entry.record:
            record.running, record.computed = False, bool(usage or entry.ttft_s)
            entry.record = None
        if usage is None:
            return
        cached_tokens = usage.cached_tokens
        if cached_tokens is None:
            cached_tokens = entry.predicted_tokens
        elif entry.most_cached_tokens is not None:
            cached_tokens = min(cached_tokens, entry.most_cached_tokens)
        entry.prompt_tokens, entry.cached_tokens = usage.prompt_tokens, cached_tokens
        # Another region counts what it serves.
        if entry.finding and entry.worker:
            tokens = self.worker_tokens[pool, entry.worker]
            tokens[0] += usage.prompt_tokens
            tokens[1] += cached_tokens
            tallies = self.tallies[pool], self.timeline.at(now_s)
            _count(tallies, entry.finding, usage.prompt_tokens, cached_tokens)

    def _explain(
        self, entry: Entry, outline: Outline, decision: Placement | Forward, now_s: float
    ) -> Finding:
        job, history = decision.job, self.histories[entry.tenant]
        scheduler = self._pools[entry.pool].dispatcher.scheduler
        view = scheduler.workers[entry.worker] if entry.worker else None
        predicted_tokens = decision.predicted_cached_tokens
        previous = None
        if record := history.get(outline.reply):
            # After a recall or a failure. It must not be compared with itself.
            entry.continues |= record.computed and not record.running
            finding, record.running, record.computed = record.finding, True, True
            if predicted_tokens < record.predicted_tokens:
                finding.loss = "worker_lost" if job.avoid else "load"
        else:
            size = min(job.digests, default=1)
            digests = job.digests.get(size, ())
            finding = Finding(job.prompt_tokens, view.block_size if view else size)
            record = Record(outline, entry.model, finding, len(digests) * size)
            before_bytes = history.size_bytes
            previous = examine(history, record, array("Q", digests).tobytes())
            self._size_bytes += history.size_bytes - before_bytes
            if self._size_bytes > self._review_at_bytes:
                self._make_room()
        entry.record, record.predicted_tokens = record, predicted_tokens
        record.worker, record.placed_s = entry.worker, now_s
        entry.shared_digest, entry.shared_tokens = record.shared_digest, record.shared_tokens
        if not isinstance(decision, Placement):
            return finding

        if previous:
            last_view = scheduler.workers.get(previous.worker or "")
            offered = map(itemgetter(1), entry.offers)
            finding.loss = cause_of_loss(decision, finding, previous, last_view, offered, now_s)
            # A hit renews a lease.
            if now_s < previous.placed_s + previous.lifetime_s:
                record.lifetime_s = previous.lifetime_s
        for lease in decision.leases:
            record.lifetime_s = max(record.lifetime_s, lease.lifetime_s)
        if scheduler.regions and 4 * predicted_tokens < 3 * job.prompt_tokens:
            abroad_tokens = scheduler.cached_abroad(job)
            if abroad_tokens > predicted_tokens and abroad_tokens >= finding.seen_tokens:
                finding.seen_tokens, finding.loss = abroad_tokens, "region"
        return finding

    def _make_room(self) -> None:
        """At the cost of the largest history, so no tenant can push another below an even share."""
        views = (view for pool in self._pools.values() for view in pool.present())
        blocks = sum(view.info.capacity_blocks for view in views)
        most_bytes = HISTORY_BYTES + _HISTORY_CACHES * HASH_BYTES * blocks
        self._review_at_bytes = most_bytes + _FORGET_BYTES
        while self._size_bytes > most_bytes:
            largest = max(self.histories.values(), key=attrgetter("size_bytes"))
            before_bytes = largest.size_bytes
            largest.forget(min(self._size_bytes - most_bytes, _FORGET_BYTES))
            self._size_bytes -= before_bytes - largest.size_bytes


def _count(
    tallies: Sequence[Tally], finding: Finding, prompt_tokens: int, cached_tokens: int
) -> None:
    reason, _ = verdict(finding, cached_tokens)
    # With media the finding's counts are estimates, and the parts must still add up.
    computed_tokens = max(prompt_tokens - cached_tokens, 0)
    lost_tokens, changed_tokens = shortfall(finding, cached_tokens)
    lost_tokens = min(lost_tokens, computed_tokens)
    changed_tokens = min(changed_tokens, computed_tokens - lost_tokens)
    rest = "too_short" if prompt_tokens <= finding.block_size else FIRST_SIGHT
    for tally in tallies:
        tally.requests[reason] += 1
        tally.prompt_tokens += prompt_tokens
        tally.cached_tokens += cached_tokens
        tally.reusable_tokens += cached_tokens + lost_tokens
        tally.missed_tokens[rest] += computed_tokens - lost_tokens - changed_tokens
        if lost_tokens:
            tally.missed_tokens[finding.loss] += lost_tokens
        if changed_tokens and finding.difference and finding.difference.change:
            tally.missed_tokens[finding.difference.change] += changed_tokens
