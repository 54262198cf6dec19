"""A scheduler that can also send a job to another region.

A job is weighed when it arrives, and again for as long as it waits. Each region's cost is its price
for the work that the job needs there, and the trip.
"""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from heapq import nsmallest
from itertools import chain, islice
from math import inf

from xxhash import xxh3_64_intdigest

from warmroute.protos.heartbeat_pb2 import BLIND, Heartbeat
from warmroute.protos.summary_pb2 import Summary
from warmroute.router.core.abroad.homing import Homing
from warmroute.router.core.abroad.landmarks import SUMMARY_S, Landmarks, Summaries
from warmroute.router.core.abroad.prices import Prices, price_s
from warmroute.router.core.abroad.region import Region
from warmroute.router.core.cost import Weights
from warmroute.router.core.job import Decision, Forward, Job, QueueLimits, Refusal, Upkeep
from warmroute.router.core.scheduler import Scheduler
from warmroute.router.core.ticket import Ticket
from warmroute.router.core.view import WorkerView

# A conversation that is sent away pays for the trip on its later turns too.
_TRIPS = 2
# How many waiting jobs are weighed again at a time, and how many count towards a price.
_REVIEWED = 64
_PRICED = 64
# The least busy workers set the price, and weighing all of a large fleet would take too long.
_SAMPLED = 6
# The homes that are weighed for a prefix which is to move here.
_DESTINATIONS = 8


@dataclass(frozen=True, slots=True)
class _Offer:
    cost_s: float
    region: Region
    cached_tokens: int
    work: float


class RegionScheduler(Scheduler):
    def __init__(
        self,
        limits: QueueLimits = QueueLimits(),  # noqa: B008
        upkeep: Upkeep = Upkeep(),  # noqa: B008
        weights: Weights = Weights(),  # noqa: B008
    ) -> None:
        super().__init__(limits, upkeep, weights)
        self.regions: dict[str, Region] = {}
        self._forwarded: dict[Job, Region] = {}
        # None until another region asks.
        self._landmarks: Landmarks | None = None
        self._prices = Prices(self._costs, self.rates)
        self._reviewed_s = -inf
        self._homing = Homing(self._errands, self._costs, self.rates) if upkeep.enabled else None

    def summaries(self) -> Summaries:
        if self._landmarks is None:
            self._landmarks = Landmarks()
            self._landmarks.regroup(self._views)
        return Summaries(self._landmarks, self._load)

    def observe_region(self, name: str, summary: Summary, now_s: float) -> None:
        """Raises StreamGap, after which the region is lost until its next snapshot."""
        self._region(name).observe(summary, now_s)
        if self._queue and now_s >= self._reviewed_s + SUMMARY_S / 2:
            self._reviewed_s = now_s
            self._review(self._queue.first(_REVIEWED), self._quote(now_s), now_s)

    def lose_region(self, name: str, now_s: float) -> None:
        self._region(name).lose()

    def measure_region(self, name: str, round_trip_s: float, upload_bytes_per_s: float) -> None:
        region = self._region(name)
        region.round_trip_s, region.upload_bytes_per_s = round_trip_s, upload_bytes_per_s

    def cached_abroad(self, job: Job) -> int:
        """The most of a job's tokens that any other region holds, open to it or not."""
        return max((region.cached_tokens(job) for region in self.regions.values()), default=0)

    def observe(self, name: str, heartbeat: Heartbeat, now_s: float) -> None:
        super().observe(name, heartbeat, now_s)
        if self._landmarks:
            self._landmarks.observe(self.workers[name], heartbeat)

    def submit(self, job: Job, now_s: float) -> None:
        super().submit(job, now_s)
        if job.regions and self.regions and (ticket := self._tickets.get(job)):
            self._review([ticket], self._quote(now_s, ticket), now_s)

    def poll(self, now_s: float) -> list[Decision]:
        decisions = super().poll(now_s)
        if self.regions:
            return [self._instead(d, now_s) if isinstance(d, Refusal) else d for d in decisions]
        return decisions

    def first_token(self, job: Job, now_s: float) -> None:
        if self._forwarded and (region := self._forwarded.get(job)):
            region.prefilled(job, now_s)
        super().first_token(job, now_s)

    def finish(
        self,
        job: Job,
        now_s: float,
        cached_tokens: int | None = None,
        output_tokens: int | None = None,
    ) -> None:
        if self._forwarded and (region := self._forwarded.pop(job, None)):
            region.prefilled(job, now_s)
        super().finish(job, now_s, cached_tokens, output_tokens)

    def _regroup(self, now_s: float) -> None:
        super()._regroup(now_s)
        if self._landmarks:
            self._landmarks.regroup(self._views)

    def _region(self, name: str) -> Region:
        if name not in self.regions:
            self.regions[name] = Region(name)
        return self.regions[name]

    def _quote(self, now_s: float, without: Ticket | None = None) -> list[float]:
        waiting = [t for t in self._queue.first(_PRICED) if t is not without] if self._queue else []
        views: Iterable[WorkerView]
        if (board := self._board) is None:
            views = nsmallest(
                _SAMPLED, self._views, lambda v: (bool(v.prefilling), v.pinned_blocks)
            )
        else:
            views = islice(chain(board.ready.among(-1), board.busy.among(-1)), _SAMPLED)
        weight = max(self.queued / _PRICED, 1) / max(len(self._views), 1)
        return self._prices.quote(list(views), waiting, weight, now_s)

    def _load(self, now_s: float) -> Summary:
        views = self._views
        capacity_blocks = sum(view.capacity_blocks for view in views)
        return Summary(
            prices_s=self._quote(now_s),
            token_s=self.rates.pace.token_s,
            workers=len(views),
            block_sizes={view.block_size for view in views},
            adapters={adapter for view in views for adapter in view.info.adapters},
            context_tokens=max((view.info.context_tokens for view in views), default=0),
            queued=self.queued,
            in_flight=sum(view.in_flight for view in views),
            cache_fill=sum(view.resident_blocks for view in views) / max(capacity_blocks, 1),
        )

    def _best_offer(self, job: Job, now_s: float) -> _Offer | None:
        regions = [region for region in self.regions.values() if region.serves(job, now_s)]
        home = None
        if regions and not job.digests:
            # Where the prompt cannot be read, its home most likely holds most of it.
            home = max(regions, key=lambda r: xxh3_64_intdigest(r.name.encode(), job.home_key))
        offers = []
        for region in regions:
            cached_tokens = region.cached_tokens(job)
            work = self.rates.work(cached_tokens, job.prompt_tokens) / (4 if region is home else 1)
            cost_s = region.price_s(work) + _TRIPS * region.trip_s(job)
            offers.append(_Offer(cost_s, region, cached_tokens, work))
        return min(offers, key=lambda offer: offer.cost_s, default=None)

    def _review(self, tickets: Iterable[Ticket], prices_s: Sequence[float], now_s: float) -> None:
        """Forwards the first job that is better off elsewhere, which then changes the prices."""
        for ticket in tickets:
            # What a recalled job has computed is here.
            offer = ticket.most_cached_tokens is None and self._best_offer(ticket.job, now_s)
            if offer and offer.cost_s < price_s(prices_s, ticket.work):
                super().finish(ticket.job, now_s)
                self._decisions.append(self._forward(ticket.job, offer, now_s))
                if self._homing and 2 * offer.work < ticket.work:
                    trip_s = offer.region.trip_s(ticket.job)
                    lost_s = offer.region.price_s(offer.work) - price_s(prices_s, offer.work)
                    views = self._destinations(ticket)
                    self._homing.note(ticket, views, min(lost_s, 0) + trip_s, now_s)
                return

    def _destinations(self, ticket: Ticket) -> list[WorkerView]:
        views = (v for v in self._ring.walk(ticket.job) if v.knowledge != BLIND)
        return [view for view in islice(views, _DESTINATIONS) if not self._errands.wishes.get(view)]

    def _instead(self, refusal: Refusal, now_s: float) -> Forward | Refusal:
        """A job that cannot be served here goes to a region that has no queue to speak of."""
        offer = self._best_offer(refusal.job, now_s)
        if offer and (
            refusal.status == 503 or offer.region.summary.queued < offer.region.summary.workers
        ):
            return self._forward(refusal.job, offer, now_s)
        return refusal

    def _forward(self, job: Job, offer: _Offer, now_s: float) -> Forward:
        region = self._forwarded[job] = offer.region
        region.sent(job, offer.work, now_s)
        return Forward(job, region.name, offer.cached_tokens)
